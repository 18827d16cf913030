#include "cli/bench/rank.hpp"

#include <algorithm>
#include <thread>

#include "abi/program.hpp"

namespace tutti::cli {
namespace {

// A batch is long enough to hide its launch, and short enough to fit the driver's launch queue.
constexpr double kBatchBytes = 512 << 20;
constexpr double kBatchLaunches = 128;
constexpr double kLaunchesPerGroup = 4;  // about, however many calls it has
constexpr double kBatchSeconds = 0.05;
constexpr double kFewestIterations = 3;

Cell first_call(int ranks) { return {.ranks = ranks, .count = 1}; }

std::size_t largest_bytes(const Board& board) {
  std::size_t bytes = first_call(board.ranks).bytes();
  for (const Cell& cell : std::span(board.cells).first(board.cell_count))
    bytes = std::max(bytes, cell.bytes());
  return bytes;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// The kernel that waits for chores gets none here. It runs until the host clears its word.
struct OtherWork {
  std::uint64_t word;
  kernels::Chore chore;
};

}  // namespace

Rank::Rank(Board& board, const Library& library, gpu::Device& device, int rank)
    : board_(board),
      library_(library),
      device_(device),
      rank_(rank),
      owned_stream_(device.info().vendor == gpu::Vendor::cpu ? nullptr : device.create_stream()),
      stream_(owned_stream_ ? owned_stream_->handle() : nullptr),
      start_(device.create_event(true)),
      stop_(device.create_event(true)),
      buffers_(library, device, stream_, rank, board.method, largest_bytes(board)) {
  if (board.method.after_ms < 0 || !owned_stream_) return;
  device.prepare();
  other_work_ = device.allocate(sizeof(OtherWork), gpu::MemoryKind::pinned);
  std::fill_n(other_work_->data(), sizeof(OtherWork), std::byte{});
}

double Rank::join() {
  const bool launched = board_.local_rank >= 0;
  if (!launched) {
    team_ = std::make_unique<LocalTeam>(board_, rank_);
    team_->barrier();
  }
  const auto start = std::chrono::steady_clock::now();
  // Under a launcher NCCL_COMM_ID is set, so every rank derives the same id.
  if (launched || rank_ == 0) board_.id = library_.unique_id();
  if (!launched) team_->barrier();
  caller_.emplace(library_, board_.id, rank_, board_.ranks, stream_);
  buffers_.register_with(*caller_);
  if (launched) team_ = std::make_unique<LaunchedTeam>(device_, stream_, *caller_, rank_, board_.ranks);
  team_->barrier();

  board_.phase = Phase::lone_call;
  const Cell cell = first_call(board_.ranks);
  const std::uint64_t wrong = count_wrong(cell, eager(cell, 1));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const Sample all = team_->pool({elapsed.count(), wrong});
  if (all.wrong != 0) fail(Status::internal_error, "the first all-reduce, of one float, gave a wrong sum");
  return all.seconds;
}

Sample Rank::measure(const Cell& cell) {
  // A lone call comes first: it warms up, and its predecessor leaves no right answer in the library's slots.
  board_.phase = Phase::lone_call;
  std::uint64_t wrong = count_wrong(cell, eager(cell, 1));

  const int iterations = choose_iterations(cell);
  board_.phase = Phase::capture;
  const Launch batch = record(cell, iterations);
  board_.phase = Phase::batches;
  if (!uses_graphs()) time(batch, false);
  std::vector<double> times(board_.method.batches);
  for (double& seconds : times) {
    seconds = board_.method.after_ms < 0 ? time(batch, uses_graphs()) : time_after_other_work(batch);
    seconds /= iterations * static_cast<double>(board_.method.group) * cell.traits().legs;
  }

  // In place, each call of a batch would reduce the result of the one before.
  wrong += count_wrong(cell, cell.in_place || !uses_graphs() ? record(cell, 1) : batch);
  return team_->pool({median(std::move(times)), wrong});
}

void Rank::leave() {
  team_->barrier();
  board_.phase = Phase::teardown;
  graphs_.clear();
  team_->barrier();
}

Rank::Launch Rank::eager(const Cell& cell, int iterations) const {
  return [this, cell, iterations, calls = buffers_.operands(cell)] {
    for (int iteration = 0; iteration < iterations; ++iteration) caller_->enqueue(cell, calls);
  };
}

Rank::Launch Rank::record(const Cell& cell, int iterations) {
  if (!uses_graphs()) return eager(cell, iterations);
  team_->barrier();
  gpu::Graph* graph = graphs_.emplace_back(device_.capture(stream_, eager(cell, iterations))).get();
  finish();
  return [this, graph] { graph->launch(stream_); };
}

// Every rank arrives at the same number.
int Rank::choose_iterations(const Cell& cell) {
  if (board_.method.iterations > 0) return board_.method.iterations;
  if (board_.method.after_ms >= 0) return 1;
  const double group = board_.method.group;
  const double groups = std::min(kBatchLaunches / std::min(group, kLaunchesPerGroup) / cell.traits().legs,
                                 kBatchBytes / static_cast<double>(cell.bytes()) / group);
  // The better of two, so that one hiccup does not shorten the batches.
  const double seconds = std::min(time(eager(cell, 1), false), time(eager(cell, 1), false));
  const double affordable = kBatchSeconds / std::max(seconds, 1e-9);
  return static_cast<int>(std::max(kFewestIterations, std::min(groups, affordable)));
}

// Threads take turns in the driver, so their launches are tens of microseconds apart. With a lead-in the
// timed replay is queued behind an untimed one, which has brought the ranks into step on the device.
double Rank::time(const Launch& batch, bool lead_in) {
  team_->barrier();
  if (lead_in) {
    batch();
    team_->barrier();
  }
  start_->record(stream_);
  batch();
  stop_->record(stream_);
  finish();
  return team_->pool({.seconds = stop_->seconds_since(*start_)}).seconds;
}

// The calls are enqueued long before they start. A CPU rank does the other work itself, and calls afterwards.
double Rank::time_after_other_work(const Launch& batch) {
  const std::chrono::milliseconds work{board_.method.after_ms};
  if (!other_work_) {
    std::this_thread::sleep_for(work);
    return time(batch, false);
  }
  auto& other = *reinterpret_cast<OtherWork*>(other_work_->data());
  const kernels::ChoreProgram program = {.preamble = {.fast_path = kernels::FastPath::chores},
                                         .word = &other.word,
                                         .command = 1,
                                         .chore = &other.chore};
  device_.launch({reinterpret_cast<const std::byte*>(&program), sizeof program, 1}, stream_);
  start_->record(stream_);
  batch();
  stop_->record(stream_);
  while (__atomic_load_n(&other.word, __ATOMIC_ACQUIRE) == 0) std::this_thread::yield();
  std::this_thread::sleep_for(work);
  team_->barrier();
  __atomic_store_n(&other.word, 0, __ATOMIC_RELEASE);
  finish();
  return team_->pool({.seconds = stop_->seconds_since(*start_)}).seconds;
}

std::uint64_t Rank::count_wrong(const Cell& cell, const Launch& launch) {
  buffers_.prepare(cell, ++seed_);
  team_->barrier();
  launch();
  finish();
  return buffers_.count_wrong(cell, seed_);
}

void Rank::finish() {
  device_.synchronize(stream_);
  caller_->check_health();
  team_->barrier();
}

}  // namespace tutti::cli
