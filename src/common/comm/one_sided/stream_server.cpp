#include "comm/one_sided/stream_server.hpp"

#include <algorithm>
#include <utility>

#include "base/backoff.hpp"
#include "base/thread.hpp"
#include "comm/state/resources.hpp"
#include "transport/one_sided/one_sided.hpp"

namespace tutti::comm {
namespace {

using namespace std::chrono_literals;

// A stream cannot wake a thread, so the thread polls for this long after the last news. A GPU's command may
// be queued behind computation, and CPU ranks need their cores.
constexpr std::chrono::microseconds kPollingForGpu = 50ms;
constexpr std::chrono::microseconds kPollingForCpu = 1ms;
// A GPU's answer often takes only a few times as long as yielding the core does.
constexpr std::chrono::microseconds kSpinningForGpu{50};
// How often it looks for commands whose graphs are gone.
constexpr std::chrono::milliseconds kGraphReviewPeriod{100};

}  // namespace

StreamServer::StreamServer(Resources& rank, Observer& observer)
    : rank_(rank),
      observer_(observer),
      word_(memory::PinnedPool::of(rank.device, rank.settings)
                .allocate(sizeof(std::uint64_t), "one-sided calls")),
      thread_(start_thread("tutti-signals", [this] { run(); })) {}

StreamServer::~StreamServer() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void StreamServer::enqueue(Command command, gpu::StreamHandle stream, Graphs graphs) {
  // A graph may never be replayed, so a peer that deregisters does not wait for it.
  if (!graphs.empty()) {
    for (OneSidedCall& call : command) call.to.lease.reset();
  }
  gpu::Device& device = rank_.device;
  if (!needs_kernel(command)) {
    return device.enqueue_in_turn(stream, [&] {
      enqueue_copies(command);
      const std::uint32_t number = add({std::move(command), std::move(graphs), monotonic_now()});
      device.write_and_await_zero(device_word(), number, stream);
    });
  }
  if (!chores_) chores_.emplace(memory::PinnedPool::of(device, rank_.settings));
  enqueue_copies(command);
  const kernels::ChoreProgram program = {
      .preamble = {.fast_path = kernels::FastPath::chores},
      .word = reinterpret_cast<std::uint64_t*>(word_.device()),
      .command = add({std::move(command), std::move(graphs), monotonic_now(), /*has_kernel=*/true}),
      .chore = chores_->for_kernel()};
  device.launch({reinterpret_cast<const std::byte*>(&program), sizeof program, 1}, stream);
}

bool StreamServer::needs_kernel(const Command& command) const {
  const gpu::DeviceInfo& info = rank_.device.info();
  if (info.vendor == gpu::Vendor::cpu) return false;
  return !info.stream_waits || (command.back().waits() && rank_.one_sided->may_stage()) ||
         std::ranges::any_of(command, &OneSidedCall::is_staged);
}

// A CPU rank's command copies by itself.
void StreamServer::enqueue_copies(const Command& command) const {
  if (rank_.device.info().vendor == gpu::Vendor::cpu) return;
  for (const OneSidedCall& call : command) {
    if (std::byte* to = call.output(); to != nullptr && to != call.input && !rank_.health.has_failed())
      rank_.device.copy(to, call.input, call.bytes(), call.stream);
  }
}

void StreamServer::post(const Handover& handover, gpu::StreamHandle stream, Graphs graphs) {
  rank_.device.write_value(device_word(), add({handover, std::move(graphs), 0}), stream);
}

void StreamServer::await(gpu::StreamHandle stream) { rank_.device.wait_value(device_word(), 0, stream); }

// Returns the number that the stream must write.
std::uint32_t StreamServer::add(Entry entry) {
  std::unique_lock lock(mutex_);
  while (++last_number_ == 0 || entries_.contains(last_number_)) {
  }
  const std::uint32_t number = last_number_;
  entries_.emplace(number, std::move(entry));
  has_news_ = true;
  lock.unlock();
  changed_.notify_one();
  return number;
}

void StreamServer::run() {
  Clock::time_point news = Clock::now();
  Clock::time_point review = news;
  for (Clock::time_point next_sleep = news; !is_stopping_;) {
    // Pairs with the stream's write, which follows its copies.
    const std::uint32_t number = __atomic_load_n(word(), __ATOMIC_ACQUIRE);
    if (number != 0) serve(number);
    const Clock::time_point now = Clock::now();
    if (now >= review) {
      forget_graphs();
      review = now + kGraphReviewPeriod;
    }
    if (number != 0 || (has_news_ && has_news_.exchange(false))) {
      news = now;
    } else if (now >= next_sleep && now >= news + kPollingForCpu) {
      if (await_commands()) next_sleep = review;
    } else {
      pause(now - news);
    }
  }
}

// Naps grow with the time since `progress()` last changed, so they do not slow a long put down.
template <class Run, class Progress>
void StreamServer::finish(Run& run, Progress progress) {
  const Clock::time_point start = Clock::now();
  Clock::time_point moved = start;
  for (std::uint64_t last = 0; !run.advance() && !is_stopping_;) {
    const Clock::time_point now = Clock::now();
    if (const std::uint64_t latest = progress(); std::exchange(last, latest) != latest) moved = now;
    if (now - start > kPollingForCpu) run.report();
    pause(now - moved);
  }
}

void StreamServer::serve(std::uint32_t number) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end()) {
    rank_.health.suspect({Status::internal_error, "a graph has outlived its calls"});
    return __atomic_store_n(word(), 0, __ATOMIC_RELEASE);
  }
  Entry& entry = found->second;
  lock.unlock();  // Only this thread removes an entry.
  const bool is_replay = !entry.graphs.empty();
  if (is_replay) entry.replays = std::max(entry.replays + 1, 1U);
  if (Command* command = std::get_if<Command>(&entry.work)) {
    CommandRun run(rank_, observer_, *command, entry.replays, entry.enqueued,
                   entry.has_kernel ? &*chores_ : nullptr);
    finish(run, [&] { return run.progress(); });
  } else {
    HandoverRun run(rank_, std::get<Handover>(entry.work));
    finish(run, [] { return 0; });
  }
  __atomic_store_n(word(), 0, __ATOMIC_RELEASE);  // pairs with the stream's wait
  lock.lock();
  if (!is_replay) entries_.erase(number);
}

void StreamServer::forget_graphs() {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return are_gone(entry.second.graphs); });
}

// Sleeps for as long as there are none, and returns whether there were some at once.
bool StreamServer::await_commands() {
  std::unique_lock lock(mutex_);
  if (!entries_.empty()) return true;
  changed_.wait(lock, [this] { return is_stopping_ || !entries_.empty(); });
  return false;
}

void StreamServer::pause(Clock::duration waited) const {
  const bool is_gpu = rank_.device.info().vendor != gpu::Vendor::cpu;
  if (is_gpu && waited < kSpinningForGpu) return;
  if (waited < (is_gpu ? kPollingForGpu : kPollingForCpu)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(nap_after(waited));
  }
}

}  // namespace tutti::comm
