// Puts a group on its streams.
//
// Batches that share a stream would wait for each other there, so they form one stream group and share
// launches. Stream groups take turns to launch, so that none fills its stream's queue while its peers have
// yet to start.
#include <algorithm>
#include <deque>
#include <memory>
#include <vector>

#include "base/lifetime/per_thread.hpp"
#include "comm/communicator.hpp"
#include "comm/copy_engines/copy_group.hpp"
#include "comm/enqueue/entering.hpp"
#include "comm/enqueue/programs.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/monitor/traffic.hpp"
#include "comm/monitor/watchdog.hpp"

namespace tutti::comm {
namespace {

// After this many passes a stream no longer waits for its doorbell, and the kernel spins.
constexpr std::uint64_t kMostPasses = 128;
// Above this size it pays to hand the data to the proxy's thread, if that has a core.
constexpr std::uint64_t kMostHelpedBytes = 32 << 10;

class StreamGroup {
 public:
  void reset(Batch& batch) {
    batches_.assign(1, &batch);
    streams_ = batch.streams();
    launches_ = 0;
    entered_ = 0;
  }

  [[nodiscard]] bool empty() const { return batches_.empty(); }
  // The calls of CPU ranks on the null stream run on the caller's thread.
  [[nodiscard]] bool blocks_caller() const { return runs_on_caller(batches_.front()->resources(), stream()); }

  // Takes over the other's batches if the two share a stream.
  void absorb(StreamGroup& other) {
    if (empty() || other.empty() || &device() != &other.device() ||
        std::ranges::find_first_of(streams_, other.streams_) == streams_.end())
      return;
    batches_.insert(batches_.end(), other.batches_.begin(), other.batches_.end());
    for (gpu::StreamHandle stream : other.streams_) {
      if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
    }
    other.batches_.clear();
  }

  void plan() {
    programs_.plan(batches_);
    for (const Batch* batch : batches_) batch->resources().links->pin_ahead();
  }

  void enter() {
    // The null stream carries the launch if it is among the streams. Otherwise chaining it would block the
    // caller before the launch was made.
    std::partition(streams_.begin(), streams_.end(),
                   [](gpu::StreamHandle stream) { return stream == nullptr; });
    for (gpu::StreamHandle other : std::span(streams_).subspan(1)) chain(device(), other, stream());
    while (entered_ < batches_.size()) {
      is_captured_ = enter_order(batches_[entered_]->owner(), stream(), batches_.size() == 1);
      if (++entered_ == 1) programs_.hand_over(is_captured_);
    }
  }

  [[nodiscard]] bool serves(const Resources& rank) const {
    return std::ranges::any_of(batches_, [&](const Batch* batch) { return &batch->resources() == &rank; });
  }

  // With its own calls, after `enter`.
  template <class ObserverOf>
  void note(std::span<const Request> calls, ObserverOf observer_of) {
    stamp_ = observer().note_group(calls, is_captured_, observer_of);
  }

  // Returns false if nothing was left to launch.
  bool launch_next() {
    if (!programs_.advance()) return false;
    ++launches_;
    const Resources& first = batches_.front()->resources();
    // Each peer may wake the stream for each wait, and a late ring from the call before may too.
    const bool yields = batches_.size() == 1 && !programs_.is_task_list() && first.links->waits_in_stream();
    const std::uint64_t passes =
        yields ? std::min(programs_.waits() * (first.layout().ranks - 1) + 1, kMostPasses) : 0;
    std::uint32_t* doorbell = first.links->doorbells().own();
    for (std::uint64_t pass = 0; pass < passes; ++pass) {
      device().write_value(doorbell, 0, stream());
      device().launch(stamped({.resumes = pass > 0, .may_yield = true}), stream());
      device().wait_value(doorbell, 1, stream());
    }
    const kernels::Launch last = stamped({.resumes = passes > 0});
    if (helps_proxies()) {
      device().launch_here(last, [this] { return help_proxies(); });
    } else {
      for (const Batch* batch : batches_) batch->resources().links->stop_helping();
      device().launch(last, stream());
    }
    return true;
  }

  void leave() {
    if (entered_ == 0) return;
    while (entered_ > 0) batches_[--entered_]->resources().order->leave(stream());
    if (!is_captured_) {
      for (const Batch* batch : batches_) batch->release_windows(stream());
    }
    for (gpu::StreamHandle other : std::span(streams_).subspan(1)) chain(device(), stream(), other);
  }

  // Returns the launch if it was the only one, and the same calls could be repeated by enqueuing it again.
  [[nodiscard]] std::optional<kernels::Launch> repeatable() {
    const transport::Links& links = *batches_.front()->resources().links;
    const bool is_plain = launches_ == 1 && streams_.size() == 1 && !batches_.front()->may_offer() &&
                          links.moves_without_proxy() && !links.waits_in_stream() &&
                          !programs_.is_task_list();
    return is_plain ? std::optional(programs_.launch({})) : std::nullopt;
  }

  // Some of the calls may be on their way and others not, so the ranks are out of step for good.
  void abandon(const Error& why) noexcept {
    for (const Batch* batch : batches_) batch->resources().fail(why);
    quietly([&] { leave(); });
  }

 private:
  [[nodiscard]] gpu::Device& device() const { return batches_.front()->resources().device; }
  [[nodiscard]] gpu::StreamHandle stream() const { return streams_.front(); }
  [[nodiscard]] Observer& observer() const { return *batches_.front()->resources().observer; }

  kernels::Launch stamped(kernels::Pass pass) {
    return observer().stamp(programs_.launch(pass), stamp_, launches_ == 1 && !pass.resumes,
                            programs_.is_last() && !pass.may_yield);
  }

  // A caller that waits anyway carries its own small messages, which spares them two hand-overs between
  // threads.
  [[nodiscard]] bool helps_proxies() const {
    const Batch& batch = *batches_.front();
    if (!blocks_caller() || batch.resources().links->moves_without_proxy()) return false;
    std::uint64_t bytes = 0;
    for (const PlannedWork& planned : batch.works()) bytes += planned.work.bytes;
    for (const PlannedTransfer& planned : batch.transfers()) bytes += planned.transfer.bytes();
    return bytes <= kMostHelpedBytes || batch.resources().links->lacks_core_for_proxy();
  }

  [[nodiscard]] bool help_proxies() const {
    bool moved = false;
    for (const Batch* batch : batches_) moved = batch->resources().links->help() || moved;
    return moved;
  }

  std::vector<Batch*> batches_;
  std::vector<gpu::StreamHandle> streams_;
  int launches_ = 0;
  std::size_t entered_ = 0;
  bool is_captured_ = false;
  Stamp stamp_;
  Programs programs_;
};

// A list whose elements keep their memory from one use to the next, so that a call allocates nothing.
template <class T>
class Recycled {
 public:
  void clear() { used_.clear(); }

  T& add() {
    if (used_.size() == all_.size()) all_.emplace_back();
    return *used_.emplace_back(&all_[used_.size()]);
  }

  std::vector<T*>& used() { return used_; }

 private:
  std::deque<T> all_;
  std::vector<T*> used_;
};

}  // namespace

class Launcher {
 public:
  void run(std::span<const Request> group) {
    try {
      plan(group);
      form_stream_groups();
      enqueue(group);
    } catch (...) {
      release_windows();
      throw;
    }
    release_windows();
    note_sends(group);
    for (const Batch* batch : batches_.used()) throw_failure(batch->resources());
    if (batches_.used().size() != 1) return;
    const Batch& batch = *batches_.used().front();
    if (const auto launch = stream_groups_.used().front()->repeatable())
      batch.resources().programs.offer(group, *launch, batch.streams().front(), traffic_of(batch));
  }

  // Returns false unless the group's program is known.
  static bool repeat(std::span<const Request> group) {
    const std::shared_ptr<ActiveRank>& owner = group.front().communicator->resources_;
    ActiveRank& rank = *owner;
    const ProgramCache::Entry* known = rank.programs.find(group);
    if (known == nullptr) return false;
    throw_failure(rank);
    const bool is_captured = enter_order(owner, known->stream, true);
    guarded(
        [&] {
          rank.recorder.add(known->traffic);
          for (const Request& request : group) record(request);
          const Stamp stamp = rank.observer->note_group(group, is_captured, kObserverOf);
          rank.device.launch(rank.observer->stamp(known->launch, stamp, true, true), known->stream);
          rank.order->leave(known->stream);
        },
        [&](const Error& why) {
          rank.fail(why);
          quietly([&] { rank.order->leave(known->stream); });
        });
    note_sends(group);
    throw_failure(rank);
    return true;
  }

 private:
  static constexpr auto kObserverOf = [](const Request& request) {
    return request.communicator->resources_->observer.get();
  };

  void plan(std::span<const Request> group) {
    batches_.clear();
    group_.reset(group);
    for (const Request& request : group) batch_of(request.communicator->resources_).add(request.call);
    for (Batch* batch : batches_.used()) batch->finish();
    if (batches_.used().size() > 1) some_calls_.reserve(group.size());
  }

  // For the batches that were captured or refused.
  void release_windows() {
    for (const Batch* batch : batches_.used()) batch->release_windows(std::nullopt);
  }

  // Call it only once nothing can refuse the group, since a refused group must leave no trace.
  void record(std::span<const Request> group) {
    for (const Batch* batch : batches_.used()) batch->resources().recorder.add(traffic_of(*batch));
    for (const Request& request : group) record(request);
    for (StreamGroup* stream_group : stream_groups_.used())
      stream_group->note(stream_groups_.used().size() == 1 ? group : calls_of(*stream_group, group),
                         kObserverOf);
  }

  // It allocates nothing, since `plan` has made room.
  std::span<const Request> calls_of(const StreamGroup& stream_group, std::span<const Request> group) {
    some_calls_.clear();
    for (const Request& request : group) {
      if (stream_group.serves(*request.communicator->resources_)) some_calls_.push_back(request);
    }
    return some_calls_;
  }

  static void record(const Request& request) {
    ActiveRank& rank = *request.communicator->resources_;
    const Signature call = signature_of(request.call);
    rank.recorder.add(call);
    rank.watchdog->check(call);
  }

  static void note_sends(std::span<const Request> group) {
    const Communicator* noted = nullptr;
    for (const auto& [communicator, call] : group) {
      if (call.collective != Collective::send || communicator == noted) continue;
      if (runs_on_caller(*communicator->resources_, call.stream)) continue;
      communicator->resources_->sends.note_launch();
      noted = communicator;
    }
  }

  Batch& batch_of(const std::shared_ptr<ActiveRank>& resources) {
    for (Batch* batch : batches_.used()) {
      if (batch->owner() == resources) return *batch;
    }
    throw_failure(*resources);
    Batch& batch = batches_.add();
    batch.reset(resources, group_);
    return batch;
  }

  void form_stream_groups() {
    stream_groups_.clear();
    for (Batch* batch : batches_.used()) {
      StreamGroup& stream_group = stream_groups_.add();
      stream_group.reset(*batch);
      for (StreamGroup* earlier : stream_groups_.used()) {
        if (earlier != &stream_group) stream_group.absorb(*earlier);
      }
    }
    std::erase_if(stream_groups_.used(),
                  [](const StreamGroup* stream_group) { return stream_group->empty(); });
    for (StreamGroup* stream_group : stream_groups_.used()) stream_group->plan();
  }

  void enqueue(std::span<const Request> group) {
    std::vector<StreamGroup*>& stream_groups = stream_groups_.used();
    bool launched = false;
    const auto give_up = [&](const Error& why) {
      for (StreamGroup* stream_group : stream_groups)
        launched ? stream_group->abandon(why) : stream_group->leave();
    };
    const auto launch_all = [&] {
      for (StreamGroup* stream_group : stream_groups) stream_group->enter();
      // A stream group that blocks the caller goes after all launches of the others, which need no turns
      // beside it.
      const auto blocking =
          std::partition(stream_groups.begin(), stream_groups.end(),
                         [](const StreamGroup* stream_group) { return !stream_group->blocks_caller(); });
      launched = true;
      record(group);
      take_turns({stream_groups.begin(), blocking});
      take_turns({blocking, stream_groups.end()});
      // The events are recorded only after all launches, since an event may hold up a hardware queue that
      // another stream shares.
      for (StreamGroup* stream_group : stream_groups) stream_group->leave();
    };
    guarded(launch_all, give_up);
  }

  static void take_turns(std::span<StreamGroup* const> stream_groups) {
    for (bool more = !stream_groups.empty(); more;) {
      more = false;
      for (StreamGroup* stream_group : stream_groups) more = stream_group->launch_next() || more;
    }
  }

  Recycled<Batch> batches_;
  Recycled<StreamGroup> stream_groups_;
  GroupState group_;
  std::vector<Request> some_calls_;
};

void launch(std::span<const Request> group) {
  const auto launch_kernels = [](std::span<const Request> calls) {
    if (!Launcher::repeat(calls)) PerThread<Launcher>::get().run(calls);
  };
  if (CopyGroup::is_needed(group)) [[unlikely]]
    return CopyGroup(group).launch(launch_kernels);
  launch_kernels(group);
}

}  // namespace tutti::comm
