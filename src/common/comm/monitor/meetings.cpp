#include "comm/monitor/meetings.hpp"

#include <algorithm>
#include <exception>

#include "base/text.hpp"
#include "bootstrap/rendezvous/protocol.hpp"
#include "bootstrap/wire/crypto.hpp"
#include "comm/monitor/periodic_task.hpp"
#include "comm/monitor/snapshot.hpp"

namespace tutti::comm {
namespace {

constexpr int kTicksBeforeChase = std::chrono::seconds(1) / kTick;
// What a rank sent before its meeting may be under way for this long.
constexpr int kTicksToDeliver = std::chrono::seconds(2) / kTick;
constexpr int kTicksBetweenChases = 5;
// The delay lets all ranks hear of a conflict before the first one leaves because of it.
constexpr int kTicksToSpread = 2;
constexpr std::uint32_t kHopsInText = 6;
constexpr std::size_t kMaxChaseText = 8 << 10;

constexpr std::uint8_t bit_of(Meeting::Kind kind) { return 1U << kind; }

bool includes(const Meeting& meeting, int rank) {
  return meeting.ranks.empty() || std::ranges::find(meeting.ranks, rank) != meeting.ranks.end();
}

}  // namespace

bootstrap::Bytes Chase::encode() const {
  bootstrap::Writer writer;
  writer.put(origin).put(conflicts).put(hops).put(start).put(awaited).put(kinds);
  writer.put(std::int32_t{is_complete ? 1 : 0}).put(std::int32_t{needs_health ? 1 : 0});
  writer.put_text(std::string_view(text).substr(0, kMaxChaseText));
  return writer.put_raw(std::as_bytes(std::span(excluded))).take();
}

Chase Chase::decode(bootstrap::ByteView bytes, int ranks) {
  bootstrap::Reader reader(bytes);
  Chase chase{.origin = reader.get_index(ranks),
              .conflicts = reader.get<std::uint32_t>(),
              .hops = reader.get<std::uint32_t>(),
              .start = reader.get<std::uint64_t>(),
              .awaited = reader.get<std::uint64_t>(),
              .kinds = reader.get<std::uint8_t>(),
              .is_complete = reader.get_index(2) != 0,
              .needs_health = reader.get_index(2) != 0,
              .text = text::printable(reader.get_text(kMaxChaseText))};
  while (!reader.rest().empty()) chase.excluded.push_back(reader.get_index(ranks));
  std::ranges::sort(chase.excluded);
  return chase;
}

// After a conflict the count of meetings starts again, so that the survivors can retry with one agreed list.
Meeting Meetings::plan(Meeting::Kind kind, std::string call, std::vector<int> ranks) {
  using bootstrap::bytes_of;
  const std::lock_guard lock(mutex_);
  if (kind == Meeting::of_survivors && std::exchange(is_late_, false)) throw Error(*conflict_);
  const std::uint64_t hash =
      bootstrap::fingerprint({bootstrap::bytes_of_text(call), std::as_bytes(std::span(ranks)),
                              bytes_of(kind == Meeting::of_survivors ? conflicts_ : 0)});
  const std::uint64_t label = bootstrap::fingerprint({bytes_of(hash), bytes_of(planned_[hash]++)}) | 1U;
  return {kind, std::move(call), std::move(ranks), label, conflicts_};
}

void Meetings::hold(const Meeting& meeting, bootstrap::Mesh& where, const std::function<void()>& gather) {
  std::unique_lock lock(mutex_);
  const auto held = held_.insert(held_.end(), {meeting, where, now_});
  std::exception_ptr failure;
  try {
    enter(*held);
    lock.unlock();
    gather();
  } catch (...) {
    failure = std::current_exception();
  }
  if (!lock) lock.lock();
  const std::optional<Error> conflict = std::move(held->conflict);
  held_.erase(held);
  if (failure && conflict) throw Error(*conflict);
  if (failure) std::rethrow_exception(failure);
  if (meeting.kind == Meeting::of_survivors) last_survivors_ = meeting;
}

std::uint64_t Meetings::hold_with_all(std::string call, const std::function<void()>& gather,
                                      bool needs_health) {
  Meeting meeting = plan(Meeting::of_all, std::move(call), {});
  meeting.needs_health = needs_health;
  hold(meeting, mesh_, gather);
  return meeting.label;
}

void Meetings::enter(Held& held) {
  begun_.insert(held.meeting.label);
  if (held.meeting.kind == Meeting::of_survivors && held.meeting.conflicts != conflicts_) {
    is_late_ = false;
    throw Error(*conflict_);
  }
  for (const auto& [peer, how] : departures_) give_up_on(held, peer, how);
}

// A rank keeps the parent until its child is ready, which it cannot be while this meeting lasts.
void Meetings::give_up_on(const Held& held, int peer, bootstrap::Departure how) const {
  if (held.meeting.kind == Meeting::of_all || !includes(held.meeting, peer)) return;
  held.where.interrupt(
      {Status::remote_error,
       fmt::format("{}, and {} needs it", bootstrap::describe_departure(peer, mesh_.member(peer), how),
                   held.meeting.call)});
}

void Meetings::hear(int peer, bootstrap::Departure how) {
  const std::lock_guard lock(mutex_);
  departures_.emplace_back(peer, how);
  for (const Held& held : held_) give_up_on(held, peer, how);
}

void Meetings::tick(Activity activity) {
  const std::lock_guard lock(mutex_);
  activity_ = std::move(activity);
  if (++now_ % kTicksBetweenChases == 0) sent_on_.clear();
  if (conflict_ && now_ == conflict_due_) {
    if (breaks_mesh_) mesh_.interrupt(*conflict_);
    for (const Held& held : held_) {
      if (held.conflict) held.where.interrupt(*held.conflict);
    }
  }
  if (activity_.has_failed) {
    end_meetings_of_all();
    end_meetings_that_need_health();
  }
  if (now_ >= next_chase_) start_chases();
}

// A rank that learns of a loss in an earlier call never comes to the meeting, and may go on to shrink. So
// those that wait for it must fail for that loss too.
void Meetings::end_meetings_of_all() {
  const auto loss = std::ranges::find_if(
      departures_, [](const auto& departure) { return departure.second != bootstrap::Departure::left; });
  if (loss == departures_.end()) return;
  const auto [peer, how] = *loss;
  for (Held& held : held_) {
    if (held.meeting.kind != Meeting::of_all || held.conflict) continue;
    held.conflict.emplace(Status::remote_error, bootstrap::describe_departure(peer, mesh_.member(peer), how));
    held.where.interrupt(*held.conflict);
  }
}

void Meetings::end_meetings_that_need_health() {
  for (Held& held : held_) {
    if (!held.meeting.needs_health || held.conflict) continue;
    held.conflict.emplace(Status::invalid_usage, "comm failed or was revoked during " + held.meeting.call);
    held.where.interrupt(*held.conflict);
  }
}

const Meetings::Held* Meetings::blocking() const {
  const auto found = std::ranges::find_if(
      held_, [](const Held& held) { return held.meeting.kind != Meeting::of_subset && !held.conflict; });
  return found == held_.end() ? nullptr : &*found;
}

std::vector<int> Meetings::excluded_from(const Meeting& meeting) const {
  std::vector<int> excluded;
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    if (!std::ranges::binary_search(meeting.ranks, rank)) excluded.push_back(rank);
  }
  return excluded;
}

void Meetings::start_chases() {
  Chase chase{.origin = mesh_.rank(), .conflicts = conflicts_};
  if (const Held* held = blocking()) {
    const std::int64_t age = now_ - held->since;
    if (age < kTicksBeforeChase) return;
    next_chase_ = now_ + std::clamp<std::int64_t>(age / 8, kTicksBetweenChases, kTicksToDeliver);
    chase.start = held->meeting.label;
    send_on(std::move(chase), held->meeting);
  } else if (!activity_.awaited.empty()) {
    next_chase_ = now_ + kTicksBetweenChases;
    add_hop(chase, "waits in " + activity_.call);
    for (const int peer : activity_.awaited) mesh_.send(peer, bootstrap::Topic::meeting, {chase.encode()});
  }
}

// In a large job it goes to the ranks that an all-gather writes to, which have links already.
void Meetings::send_on(Chase chase, const Meeting& meeting) {
  std::string call = meeting.call;
  if (meeting.kind == Meeting::of_survivors) {
    const std::vector<int> excluded = excluded_from(meeting);
    call += fmt::format("(excluding {})", excluded.empty() ? "no rank" : bootstrap::list_ranks(excluded));
    if ((chase.kinds & bit_of(meeting.kind)) == 0) chase.excluded = excluded;
    std::erase_if(chase.excluded, [&](int rank) { return !std::ranges::binary_search(excluded, rank); });
  }
  add_hop(chase, "waits in " + call);
  chase.kinds |= bit_of(meeting.kind);
  chase.awaited = meeting.label;
  chase.needs_health = meeting.needs_health;

  const std::vector<int>& ranks = meeting.ranks;
  const int size = ranks.empty() ? mesh_.size() : static_cast<int>(ranks.size());
  const auto place = ranks.empty() ? mesh_.rank() : std::ranges::find(ranks, mesh_.rank()) - ranks.begin();
  std::set<int> peers;
  for (int distance = 1; distance < size; distance += size <= kSmallJob ? 1 : distance) {
    const auto other = static_cast<int>((place + distance) % size);
    peers.insert(ranks.empty() ? other : ranks[other]);
  }
  if (chase.origin != mesh_.rank() && includes(meeting, chase.origin)) peers.insert(chase.origin);
  for (const int peer : peers) mesh_.send(peer, bootstrap::Topic::meeting, {chase.encode()});
}

void Meetings::add_hop(Chase& chase, const std::string& activity) const {
  if (++chase.hops > kHopsInText) return;
  chase.text += fmt::format("{}{} {}", chase.hops == 1 ? "ranks are in different calls: " : ", but ",
                            bootstrap::name_rank(mesh_.rank(), mesh_.member(mesh_.rank())), activity);
}

// A communicator that still works may be shrunk to other ranks later.
const char* Meetings::reason_not_to_come(const Chase& chase) const {
  if (chase.awaited == 0 || chase.hops != 1) return nullptr;
  if (activity_.is_destroyed) return "has destroyed the communicator";
  if (activity_.is_finalized && held_.empty() && chase.kinds == bit_of(Meeting::of_all))
    return "has finalized the communicator";
  if (activity_.has_failed && chase.needs_health) return "has a communicator that failed or was revoked";
  const bool has_gone_on =
      activity_.has_failed && held_.empty() && last_survivors_ && !includes(*last_survivors_, chase.origin);
  return has_gone_on && chase.kinds == bit_of(Meeting::of_survivors)
             ? "has shrunk the communicator without it"
             : nullptr;
}

// Whether the chase has come full circle. Any rank of the origin's meeting counts, since none of them can
// leave it.
bool Meetings::is_back(const Chase& chase) const {
  if (chase.start == 0) return chase.origin == mesh_.rank() && !activity_.awaited.empty();
  const Held* held = blocking();
  return held != nullptr && held->meeting.label == chase.start;
}

std::optional<std::string> Meetings::hear(bootstrap::ByteView bytes) {
  Chase chase = Chase::decode(bytes, mesh_.size());
  const std::lock_guard lock(mutex_);
  if (chase.conflicts != conflicts_) return std::nullopt;
  if (chase.is_complete) return settle(chase);
  if (begun_.contains(chase.awaited)) return std::nullopt;
  // This rank's communicator need not have failed, if none of its calls has needed the lost rank.
  if ((chase.kinds & bit_of(Meeting::of_survivors)) != 0) end_meetings_of_all();

  const char* reason = reason_not_to_come(chase);
  if (reason != nullptr) add_hop(chase, reason);
  if (reason != nullptr || is_back(chase)) {
    chase.is_complete = true;
    mesh_.flood(bootstrap::Topic::meeting, chase.encode());
    return settle(chase);
  }
  const Held* held = blocking();
  if (held == nullptr || chase.hops >= static_cast<std::uint32_t>(mesh_.size())) return std::nullopt;
  // The rank's own kernels may yet serve one that waits for it.
  if (chase.awaited == 0 && (!activity_.is_idle || now_ < held->since + kTicksToDeliver)) return std::nullopt;
  if (sent_on_.emplace(chase.start, chase.start == 0 ? chase.origin : 0).second)
    send_on(std::move(chase), held->meeting);
  return std::nullopt;
}

std::optional<std::string> Meetings::settle(const Chase& conflict) {
  const bool has_kernel = conflict.start == 0;
  conflict_.emplace(Status::invalid_usage, conflict.text);
  ++conflicts_;
  conflict_due_ = now_ + kTicksToSpread;
  breaks_mesh_ = breaks_mesh_ || (conflict.kinds & bit_of(Meeting::of_all)) != 0;
  is_late_ = !has_kernel && blocking() == nullptr && (conflict.kinds & bit_of(Meeting::of_survivors)) != 0 &&
             !std::ranges::binary_search(conflict.excluded, mesh_.rank());
  for (Held& held : held_) {
    if (held.meeting.kind != Meeting::of_subset) held.conflict = conflict_;
  }
  return has_kernel ? std::optional(conflict.text) : std::nullopt;
}

}  // namespace tutti::comm
