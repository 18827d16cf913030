#include "comm/monitor/timing/launch_timer.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tutti::comm {
namespace {

// The bits of a stamp above its number of blocks.
constexpr std::uint32_t kLastLaunchBit = kernels::kStampBlocks + 1;
constexpr std::uint32_t kCapturedBit = 2 * kLastLaunchBit;
constexpr int kIdShift = 11;
constexpr std::uint32_t kLastId = ~0U >> kIdShift;
static_assert(1U << kIdShift == 2 * kCapturedBit);

constexpr std::uint32_t kSampledSpans = 1 << 12;
constexpr std::uint32_t kAllSpans = 1 << 16;

std::uint32_t id_after(std::uint32_t id) { return id % kLastId + 1; }

// Ids wrap.
bool is_earlier_id(std::uint32_t a, std::uint32_t b) { return precedes(a << kIdShift, b << kIdShift); }

template <class T>
void move_all(std::vector<T>& from, std::vector<T>& to) {
  if (to.empty()) return from.swap(to);
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  from.clear();
}

}  // namespace

LaunchTimer::LaunchTimer(memory::PinnedPool& pool, bool is_on_cpu, bool times_all)
    : is_on_cpu_(is_on_cpu),
      stride_(times_all ? 1 : kEagerStride),
      budget_(kGroupsPerTick),
      ring_(pool, times_all ? kAllSpans : kSampledSpans),
      clock_(is_on_cpu) {}

std::uint32_t LaunchTimer::add(std::vector<Entry>& entries) {
  // Only if calls come faster than the monitor's thread takes their times.
  if (spans_due_ >= ring_.capacity() / 2) {
    spans_due_ = 0;
    collect();
  }
  last_id_ = id_after(last_id_);
  for (Entry& entry : entries) {
    entry.id = last_id_;
    entry.call.stand_for(untimed_);
  }
  const std::lock_guard lock(incoming_mutex_);
  incoming_.insert(incoming_.end(), std::make_move_iterator(entries.begin()),
                   std::make_move_iterator(entries.end()));
  untimed_ = 0;
  return last_id_ << kIdShift;
}

std::uint32_t LaunchTimer::add_captured(std::vector<Entry>& entries, std::uint64_t kind, bool is_large,
                                        Graphs graphs) {
  if (graphs.empty()) return 0;
  if (graph_.owner_before(graphs.back()) || graphs.back().owner_before(graph_)) kinds_.clear();
  graph_ = graphs.back();
  std::uint32_t& id = kinds_[kind];

  const std::lock_guard lock(mutex_);
  const auto known = captured_.find(id);
  if (known != captured_.end() && !is_large && known->second.groups < std::min(stride_, kCapturedStride)) {
    ++known->second.groups;
    return 0;
  }
  if (captured_.size() == kLastId) return 0;
  do {
    last_captured_id_ = id_after(last_captured_id_);
  } while (captured_.contains(last_captured_id_));
  captured_[last_captured_id_] = {entries, std::move(graphs)};
  id = last_captured_id_;
  return id << kIdShift | kCapturedBit;
}

std::uint32_t LaunchTimer::stamp_for(Stamp stamp, int blocks, bool is_last) {
  // A CPU runs all blocks of a launch in turn, and posts one span for them.
  const std::uint32_t spans =
      stamp.needs_all_blocks && !is_on_cpu_ ? std::min<std::uint32_t>(blocks, kernels::kStampBlocks) : 1;
  if ((stamp.bits & kCapturedBit) == 0) {
    spans_due_ += spans;
    const int left = budget_.load(std::memory_order_relaxed) - 1 - static_cast<int>(spans / 4);
    budget_.store(std::max(left, 0), std::memory_order_relaxed);
  }
  return stamp.bits | spans | (is_last ? kLastLaunchBit : 0);
}

void LaunchTimer::tick() {
  collect();
  const std::lock_guard lock(mutex_);
  forget_graphs();
  const std::uint64_t groups = groups_.load(std::memory_order_relaxed);
  const bool is_fast = groups - std::exchange(groups_at_renewal_, groups) > 2 * kGroupsPerTick;
  budget_.store(is_fast ? 0 : kGroupsPerTick, std::memory_order_relaxed);
}

void LaunchTimer::collect() {
  const std::lock_guard lock(mutex_);
  // A group is entered before its first span, so the ring is read first.
  readings_.clear();
  const std::uint64_t lost = ring_.read(readings_);
  const Nanoseconds now = monotonic_now();
  take_incoming();
  lost_spans_.fetch_add(lost, std::memory_order_relaxed);
  if (lost != 0) open_run_ = {};
  join_spans();

  // The spans that were overwritten are taken to have been like those that are left.
  const std::uint64_t seen = readings_.size();
  std::uint64_t carry = seen / 2;
  for (const Run& run : runs_) {
    if ((run.stamp & kCapturedBit) == 0) {
      end_group(run, now);
    } else {
      carry += seen + lost;
      end_replay(run, now, carry / seen);
      carry %= seen;
    }
  }
  const std::lock_guard tray_lock(tray_->mutex);
  move_all(ended_, tray_->calls);
}

void LaunchTimer::take_incoming() {
  pending_.erase(pending_.begin(), pending_.begin() + static_cast<std::ptrdiff_t>(next_pending_));
  next_pending_ = 0;
  const std::lock_guard lock(incoming_mutex_);
  move_all(incoming_, pending_);
}

// A communicator's launches run in order, so the spans of a group follow each other.
void LaunchTimer::join_spans() {
  runs_.clear();
  Run& run = open_run_;
  for (const SpanRing::Reading& span : readings_) {
    const std::uint32_t group = span.stamp & ~(kLastLaunchBit | kernels::kStampBlocks);
    if (group != run.stamp) run = {group, 0, span.start, span.end};
    if (DeviceClock::difference(span.start, run.start) < 0) run.start = span.start;
    if (DeviceClock::difference(span.end, run.end) > 0) run.end = span.end;
    if ((span.stamp & kLastLaunchBit) != 0 && ++run.last_blocks == (span.stamp & kernels::kStampBlocks))
      runs_.push_back(std::exchange(run, {}));
  }
}

// Earlier groups that are still pending have lost their spans.
void LaunchTimer::end_group(const Run& run, Nanoseconds now) {
  const std::uint32_t id = run.stamp >> kIdShift;
  for (; next_pending_ < pending_.size() && !is_earlier_id(id, pending_[next_pending_].id); ++next_pending_) {
    Entry& entry = pending_[next_pending_];
    if (entry.id == id) {
      CallTimes& times = entry.call.times;
      clock_.learn(times.enqueued, run.start, run.end, now);
      times.started = clock_.to_host(run.start, now);
      times.ended = clock_.to_host(run.end, now);
    }
    deliver(std::move(entry.call), entry.tray);
  }
}

void LaunchTimer::end_replay(const Run& run, Nanoseconds now, std::uint64_t replays) {
  const auto found = captured_.find(run.stamp >> kIdShift);
  if (found == captured_.end()) return;
  Captured& captured = found->second;
  captured.replays += static_cast<std::uint32_t>(replays);
  clock_.learn(0, run.start, run.end, now);
  for (const Entry& entry : captured.entries) {
    TimedCall call = entry.call;
    call.weight = replays * captured.groups;
    call.times.replay = std::max(captured.replays, 1U);
    call.times.enqueued = 0;
    call.times.started = clock_.to_host(run.start, now);
    call.times.ended = clock_.to_host(run.end, now);
    deliver(std::move(call), entry.tray);
  }
}

void LaunchTimer::deliver(TimedCall call, const std::shared_ptr<Tray>& tray) {
  if (!tray) return ended_.push_back(std::move(call));
  const std::lock_guard lock(tray->mutex);
  tray->calls.push_back(std::move(call));
}

// A graph that has ended since the ring was read may have posted more. It is only marked, by the loss of its
// list, and goes the next time.
void LaunchTimer::forget_graphs() {
  std::erase_if(captured_, [](const auto& entry) { return entry.second.graphs.empty(); });
  for (auto& [id, captured] : captured_)
    std::erase_if(captured.graphs, [](const auto& graph) { return graph.expired(); });
}

void LaunchTimer::take_ended(std::vector<TimedCall>& calls) {
  const std::lock_guard lock(tray_->mutex);
  calls.swap(tray_->calls);
}

std::vector<CallTimes> LaunchTimer::untaken() {
  const std::lock_guard lock(mutex_);
  take_incoming();
  std::vector<CallTimes> calls;
  const std::lock_guard tray_lock(tray_->mutex);
  for (const TimedCall& call : tray_->calls) {
    if (call.times.ended != 0) calls.push_back(call.times);
  }
  for (const Entry& entry : pending_) {
    if (!entry.tray) calls.push_back(entry.call.times);
  }
  return calls;
}

Nanoseconds LaunchTimer::take_waited() {
  const std::lock_guard lock(mutex_);
  return static_cast<Nanoseconds>(ring_.take_waited());
}

}  // namespace tutti::comm
