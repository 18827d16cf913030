#include "transport/registration/registry.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <system_error>

#include "base/fallback.hpp"
#include "base/lifetime/fork.hpp"

namespace tutti::transport {
namespace {

// A registration whose target takes longer becomes usable later.
constexpr std::chrono::seconds kAttachPatience{1};
// How often automatic registrations are checked, and how often closed ones are.
constexpr std::chrono::milliseconds kReviewPeriod{50};
constexpr std::chrono::milliseconds kRetirementPeriod{10};
constexpr int kMostUnusedRegistrations = 3;
constexpr std::size_t kMostRareBuffers = 1024;

struct AutomaticBytes {
  std::atomic<std::size_t> count;
};

// The bytes count for as long as the result lives. It is null if they would exceed the cap.
std::shared_ptr<void> charge(std::size_t bytes, std::size_t cap) {
  std::atomic<std::size_t>& count = process_wide<AutomaticBytes>().count;
  for (std::size_t before = count;;) {
    if (before > cap || bytes > cap - before) return nullptr;
    if (count.compare_exchange_weak(before, before + bytes)) break;
  }
  return {&count, [bytes](std::atomic<std::size_t>* charged) { *charged -= bytes; }};
}

}  // namespace

Registry::Registry(gpu::Device& device, RankActivity rank, RegistrationTarget& target, TaskThread& thread,
                   Options options)
    : device_(device),
      rank_(std::move(rank)),
      target_(target),
      thread_(thread),
      options_(options),
      launches_(device),
      free_rows_(kRows) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
}

Serial Registry::add(std::shared_ptr<const Region> region) {
  std::unique_lock lock(mutex_);
  const auto is_explicit = [](const Entry& entry) { return !entry.is_automatic; };
  // Sharing a larger one would keep the rest of it mapped, and in graphs, once that is deregistered.
  const auto is_same = [&](const Entry& entry) {
    return is_explicit(entry) && entry.region->bytes().size() == region->bytes().size();
  };
  if (const std::optional<Serial> known = find_open(region->bytes(), is_same)) {
    ++entries_.at(*known).handles;
    return *known;
  }
  thread_.request_sweep();
  close_automatic_locked(region->bytes());
  const bool target_is_slow = std::ranges::any_of(
      entries_, [&](const auto& other) { return is_explicit(other.second) && other.second.is_pending(); });
  const Serial serial = open({.region = std::move(region), .handles = 1});
  queue(serial, kSpareRows);
  if (!target_is_slow)
    changed_.wait_for(lock, kAttachPatience, [&] { return !entries_.at(serial).is_pending(); });
  return serial;
}

void Registry::remove(Serial serial) {
  const std::lock_guard lock(mutex_);
  if (--entries_.at(serial).handles > 0) return;
  close(serial);
  thread_.request_sweep();
}

std::shared_ptr<Serial> Registry::hold(std::shared_ptr<const Region> region) {
  auto serial = std::make_unique<Serial>();
  *serial = add(std::move(region));
  return {serial.release(), [this](Serial* released) {
            const std::unique_ptr<Serial> owned(released);
            try {
              remove(*owned);
            } catch (const std::exception& error) {
              log::info(log::Subsystem::reg, "A buffer stays registered: {}", error.what());
            }
          }};
}

std::optional<bool> Registry::demand(Serial serial) {
  const std::lock_guard lock(mutex_);
  const Entry& entry = entries_.at(serial);
  if (entry.state == Entry::State::without_row) {
    thread_.request_sweep();
    queue(serial, 0);
  }
  return entry.is_pending() ? std::nullopt : std::optional(entry.state == Entry::State::usable);
}

bool Registry::keeps_anything(Serial serial) {
  const std::lock_guard lock(mutex_);
  return entries_.at(serial).preparation != nullptr;
}

std::size_t Registry::keep(Serial serial, std::shared_ptr<void> preparation) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_.at(serial);
  entry.preparation = std::move(preparation);
  return entry.row;
}

bool Registry::close_automatic(std::optional<UserBuffer> bytes) {
  const std::lock_guard lock(mutex_);
  if (!close_automatic_locked(bytes)) return false;
  thread_.request_sweep();
  return true;
}

void Registry::await_retirement(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const auto is_overdue = [this](Serial serial) {
    return entries_.contains(serial) && entries_.at(serial).is_overdue;
  };
  changed_.wait_until(lock, deadline, [&] { return std::ranges::all_of(closed_, is_overdue); });
  for (auto& [serial, entry] : entries_) entry.is_overdue = !entry.is_open;
}

std::optional<std::size_t> Registry::find(UserBuffer buffer, const Use& use) {
  std::unique_lock lock(mutex_);
  const auto may_serve = [&](const Entry& entry) {
    return !entry.is_automatic || (use.may_register && !use.is_captured());
  };
  const std::optional<Serial> serial = find_open(buffer, may_serve);
  if (!serial) {
    lock.unlock();
    if (use.may_register && buffer.size() <= options_.automatic_bytes) open_automatic(buffer, use);
    return std::nullopt;
  }
  Entry& entry = entries_.at(*serial);
  entry.last_use = Clock::now();
  if (entry.state == Entry::State::without_row) {
    queue(*serial, 0);
    if (!entry.is_pending()) {
      log::fallback("Calls on a registered buffer are staged, since {} others are mapped already", kRows);
      return std::nullopt;
    }
    thread_.request_sweep();
  }
  if (entry.state != Entry::State::usable) return std::nullopt;
  entry.is_in_graph = entry.is_in_graph || use.is_captured();
  entry.last_launch = launches_.begin();
  return entry.row;
}

void Registry::open_automatic(UserBuffer buffer, const Use& use) {
  std::shared_ptr<const Region> region = Region::of_exportable(device_, buffer);
  if (!region || (!region->is_from_tutti() && !options_.automates_foreign_memory) || use.is_captured())
    return;
  std::shared_ptr<void> charged = charge(region->bytes().size(), options_.automatic_bytes);
  if (!charged) {
    if (log::enabled(log::Level::info, log::Subsystem::reg) && log::first_time("TUTTI_AUTO_REGISTER_BYTES"))
      log::info(log::Subsystem::reg, "Some calls are staged, since TUTTI_AUTO_REGISTER_BYTES is used up");
    return;
  }
  const std::lock_guard lock(mutex_);
  if (free_rows_.empty() || is_too_rare(*region)) return;
  try {
    thread_.request_sweep();
  } catch (const std::system_error&) {
    return;  // The call needs no thread, so it must not fail for the lack of one.
  }
  queue(open({.region = std::move(region), .is_automatic = true, .charge = std::move(charged)}), 0);
}

// Of the open registrations that cover the buffer and that `accept` likes, it prefers a usable one.
template <class Accept>
std::optional<Serial> Registry::find_open(UserBuffer buffer, Accept accept) {
  std::optional<Serial> found;
  for (auto next = open_.lower_bound(buffer.data());
       next != open_.end() && overlap({next->first, largest_bytes_}, buffer); ++next) {
    const Entry& entry = entries_.at(next->second);
    if (!entry.region->covers(buffer) || !accept(entry) || !entry.region->is_live(buffer)) continue;
    found = next->second;
    if (entry.state == Entry::State::usable) break;
  }
  return found;
}

Serial Registry::open(Entry entry) {
  const UserBuffer bytes = entry.region->bytes();
  const bool is_automatic = entry.is_automatic;
  const Serial serial = ++last_serial_;
  entry.last_use = Clock::now();
  entries_.emplace(serial, std::move(entry));
  open_.emplace(bytes.data(), serial);
  largest_bytes_ = std::max(largest_bytes_, bytes.size());
  open_automatic_ += is_automatic ? 1 : 0;
  return serial;
}

// Gives the registration a row, unless no more than `rows_to_spare` are free.
void Registry::queue(Serial serial, std::size_t rows_to_spare) {
  Entry& entry = entries_.at(serial);
  const UserBuffer bytes = entry.region->bytes();
  const auto kept =
      entry.is_automatic ? rows_of_graphs_.end() : rows_of_graphs_.find({bytes.data(), bytes.size()});
  if (kept == rows_of_graphs_.end() && free_rows_.size() <= rows_to_spare) return;
  queued_.push_back(serial);
  entry.state = Entry::State::queued;
  if (kept != rows_of_graphs_.end()) {
    entry.row = rows_of_graphs_.extract(kept).mapped();
    entry.is_in_graph = true;
  } else {
    entry.row = free_rows_.back();
    free_rows_.pop_back();
  }
}

void Registry::close(Serial serial) {
  Entry& entry = entries_.at(serial);
  closed_.push_back(serial);
  entry.is_open = false;
  open_automatic_ -= entry.is_automatic ? 1 : 0;
  std::erase(queued_, serial);
  std::erase_if(open_, [&](const auto& open) { return open.second == serial; });
}

bool Registry::close_automatic_locked(std::optional<UserBuffer> bytes) {
  const std::size_t before = open_automatic_;
  if (before == 0) return false;
  for (const auto& [serial, entry] : entries_) {
    if (entry.is_open && entry.is_automatic && (!bytes || overlap(*bytes, entry.region->bytes())))
      close(serial);
  }
  return open_automatic_ != before;
}

bool Registry::is_too_rare(const Region& region) {
  const auto found = rare_.find(region.bytes().data());
  if (found == rare_.end() || found->second.unused_registrations < kMostUnusedRegistrations) return false;
  const Clock::time_point now = Clock::now();
  return now - std::exchange(found->second.last_use, now) > kLongestIdle;
}

void Registry::note_expiry(const Entry& entry) {
  if (entry.last_launch != 0) {
    rare_.erase(entry.region->bytes().data());
    return;
  }
  if (rare_.size() >= kMostRareBuffers) rare_.clear();
  ++rare_[entry.region->bytes().data()].unused_registrations;
}

TaskThread::Delay Registry::sweep() {
  attach_queued();
  if (Clock::now() >= next_review_) {
    close_unused();
    next_review_ = Clock::now() + kReviewPeriod;
  }
  std::unique_lock lock(mutex_);
  const std::vector<Serial> closed = closed_;
  lock.unlock();
  for (const Serial serial : closed) retire_if_finished(serial);
  lock.lock();
  if (!closed_.empty()) return kRetirementPeriod;
  if (open_automatic_ == 0) return TaskThread::kLongestDelay;
  return std::chrono::ceil<std::chrono::milliseconds>(next_review_ - Clock::now());
}

void Registry::attach_queued() {
  for (std::unique_lock lock(mutex_); !queued_.empty(); lock.lock()) {
    const Serial serial = queued_.front();
    queued_.erase(queued_.begin());
    Entry& entry = entries_.at(serial);
    entry.state = Entry::State::attaching;
    Attachment attachment{serial, entry.row, entry.region, std::move(entry.charge), entry.is_in_graph};
    lock.unlock();
    target_.attach(std::move(attachment), [this, serial](bool has_worked) {
      const std::lock_guard answered(mutex_);
      Entry& attached = entries_.at(serial);
      attached.state = has_worked ? Entry::State::usable : Entry::State::refused;
      attached.last_use = Clock::now();
      changed_.notify_all();
    });
  }
}

// The driver is asked without the mutex, so that calls need not wait for all those questions.
void Registry::close_unused() {
  std::vector<std::pair<Serial, std::shared_ptr<const Region>>> automatic;
  std::unique_lock lock(mutex_);
  if (open_automatic_ == 0) return;
  for (const auto& [serial, entry] : entries_) {
    if (entry.is_open && entry.is_automatic) automatic.emplace_back(serial, entry.region);
  }
  lock.unlock();
  const std::uint64_t finished = count_finished();
  for (const auto& [serial, region] : automatic) {
    const bool is_live = region->is_live();
    const std::lock_guard reviewing(mutex_);
    Entry& entry = entries_.at(serial);
    if (entry.last_launch > finished) entry.last_use = Clock::now();
    if (!entry.is_open || (is_live && Clock::now() - entry.last_use < kLongestIdle)) continue;
    if (is_live) note_expiry(entry);
    close(serial);
  }
}

// A launch ends only once the peers have finished with its buffers, unless it fails.
void Registry::retire_if_finished(Serial serial) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_.at(serial);
  lock.unlock();  // Only this thread touches a closed entry.
  // No launch has used it, and the target must not go on to open its row.
  if (entry.state != Entry::State::usable) return retire(serial);
  if (entry.is_in_graph && !entry.is_barred) {
    target_.bar(entry.row);
    if (!rank_.order.covers_replays()) device_.synchronize_all();
    entry.is_barred = true;
  }
  if (entry.last_launch > finished_without_failure_ && entry.last_launch > count_finished()) return;
  // Replays are not counted, and a launch that has failed half way may not be.
  const bool is_uncounted = entry.is_in_graph || entry.last_launch > finished_without_failure_;
  if (!is_uncounted || rank_.order.idle()) retire(serial);
}

void Registry::retire(Serial serial) {
  std::unique_lock lock(mutex_);
  const Entry& entry = entries_.at(serial);
  lock.unlock();
  const bool may_have_failed = entry.state == Entry::State::usable &&
                               (entry.is_in_graph || entry.last_launch > finished_without_failure_);
  if (entry.state >= Entry::State::attaching) target_.detach(serial, may_have_failed && rank_.has_failed());

  lock.lock();
  const UserBuffer bytes = entry.region->bytes();
  if (entry.is_in_graph) {
    rows_of_graphs_.emplace(std::pair(bytes.data(), bytes.size()), entry.row);
  } else if (entry.state != Entry::State::without_row) {
    free_rows_.push_back(entry.row);
  }
  // This may free memory from ncclMemAlloc, which must not happen under the mutex.
  auto retired = entries_.extract(serial);
  lock.unlock();
  retired = {};

  lock.lock();
  std::erase(closed_, serial);
  changed_.notify_all();
}

std::uint64_t Registry::count_finished() {
  const std::lock_guard lock(counting_);
  const std::uint64_t finished = launches_.finished();
  if (!rank_.has_failed()) finished_without_failure_ = finished;
  return finished;
}

void Registry::retire_all() {
  while (!entries_.empty()) retire(entries_.begin()->first);
}

}  // namespace tutti::transport
