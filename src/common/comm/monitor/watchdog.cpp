#include "comm/monitor/watchdog.hpp"

#include <algorithm>
#include <bit>

#include "abi/other_type.hpp"
#include "base/lifetime/fork.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/state/resources.hpp"
#include "transport/registration/windows.hpp"
#include "transport/symmetric/symmetric_memory.hpp"

namespace tutti::comm {
namespace {

using bootstrap::Departure;
using bootstrap::Topic;

constexpr int kTicksPerSecond = std::chrono::seconds(1) / kTick;
// This many ticks contain one whole period between two looks, so a stall that is reported after them is not
// out of date.
constexpr int kFreshLook = 3;
// What a rank sent before it stalled or ended may still be with a proxy, or on the network, for this long.
constexpr int kCarryingTicks = 2 * kTicksPerSecond;
// The time that a flood gets to reach all ranks.
constexpr int kSettleTicks = 2;
// A report of a delay waits at least this long, by when the peers have answered and it can name who is
// missing.
constexpr double kLeastDelaySeconds = 0.7;
constexpr int kTicksPerPage = 5;
constexpr int kTicksPerAudit = kTicksPerSecond;
// Finalize waits no longer for a late peer, which then finds a mismatch by itself.
constexpr int kLastAuditTicks = 5 * kTicksPerSecond;
// Finalize waits no longer than this for a peer whose calls match so far, but which has not made its last.
constexpr int kPartingTicks = kTicksPerSecond;

double seconds_of(std::int64_t ticks) { return static_cast<double>(ticks) / kTicksPerSecond; }

// Ranks that find a cause at once take turns to flood it, twice as many in each tick, so that only a few
// have done so before the rest hear of it.
int turn_of(int rank, int ranks) {
  const unsigned place =
      static_cast<unsigned>(rank) * 0x9E3779B1U % std::bit_ceil(static_cast<unsigned>(ranks));
  return static_cast<int>(std::bit_width(place / 8));
}

}  // namespace

Watchdog::Watchdog(Resources& rank, Observer& observer)
    : rank_(rank),
      observer_(observer),
      blockages_(process_wide<Blockages>()),
      stalls_(rank),
      auditor_(rank.rank, rank.layout().ranks),
      meetings_(*rank.mesh) {
  const gpu::Vendor vendor = rank.device.info().vendor;
  end_tasks_before_unload(vendor);
  device_task_.emplace(vendor == gpu::Vendor::cpu ? ThreadKind::watchdog : ThreadKind::devices,
                       [this] { check_device(); });
  task_.emplace(ThreadKind::watchdog, [this] {
    const std::lock_guard lock(guard_->mutex);
    if (!guard_->is_alive) return;
    tick();
    publish();
  });
  const std::lock_guard lock(guard_->mutex);
  listen();
  guard_->is_alive = true;
}

Watchdog::~Watchdog() {
  const std::lock_guard lock(guard_->mutex);
  guard_->is_alive = false;
  blockages_.lift(this);
  page_->erase(this);
}

void Watchdog::listen() {
  const auto take_in = [guard = guard_](const auto& hear_news) {
    const std::lock_guard lock(guard->mutex);
    if (guard->is_alive) hear_news();
  };
  rank_.mesh->on_message(Topic::watchdog, [this, take_in](int peer, const bootstrap::Message& message) {
    take_in([&] {
      std::visit([&](auto&& note) { hear(peer, std::forward<decltype(note)>(note)); },
                 decode(message.bytes, rank_.layout().ranks));
    });
  });
  rank_.mesh->on_message(Topic::meeting, [this, take_in](int peer, const bootstrap::Message& message) {
    take_in([&] {
      if (auto text = meetings_.hear(message.bytes)) hear(peer, Verdict{Verdict::mismatch, std::move(*text)});
    });
  });
  rank_.mesh->on_departure([this, take_in](int peer, Departure how) { take_in([&] { hear(peer, how); }); });
}

// The atomics are sequentially consistent. An idle device proves only what was true before the query, so
// those facts are read before it and published after it. `device_checked_` is written after the `is_idle_`
// whose time it gives.
void Watchdog::check_device() {
  if (rank_.health.has_failed()) return;
  try {
    const bool was_closed = is_closed_ || is_finalized_;
    const std::uint64_t changes = rank_.recorder.stream_changes();
    const Clock::time_point start = Clock::now();
    is_idle_ = rank_.order->idle();
    device_checked_ = start;
    if (!is_idle_) return;
    changes_when_idle_ = changes;
    if (was_closed) has_finished_ = true;
  } catch (const Error& why) {
    rank_.health.suspect(why);
  }
}

void Watchdog::check_against_endings(const Signature& call) {
  const std::lock_guard lock(guard_->mutex);
  for (const auto& [peer, ending] : endings_) {
    if (!feeds(call, rank_.rank, peer)) continue;
    propose(blame(Verdict::departure, ending.text));
    if (pending_) enforce(pending_->verdict);
    return;
  }
}

void Watchdog::fail(const Error& why) {
  const std::lock_guard lock(guard_->mutex);
  const bool is_first = record_and_fail(why, Health::Aloud::yes);
  release_streams();
  if (!is_first) return;
  try {
    rank_.mesh->flood(Topic::watchdog,
                      encode(Verdict{Verdict::fault, name_of(rank_.rank) + " failed: " + why.what()}));
  } catch (const std::exception&) {
    // A peer that needs this rank still finds out by asking.
  }
}

void Watchdog::abort(const Error& why) {
  try {
    const bool was_busy = !rank_.health.has_failed() && !rank_.order->idle();
    if (was_busy && record_and_fail(why, Health::Aloud::no))
      rank_.mesh->flood(Topic::watchdog, encode(Abandonment{why.what()}));
  } catch (const std::exception&) {
    // A peer that waits for this rank still finds out by asking.
  }
  rank_.health.fail(why, Health::Aloud::no);
  release_streams();
}

bool Watchdog::record_and_fail(const Error& why, Health::Aloud aloud) const {
  if (!rank_.health.has_failed()) observer_.note_failure(why);
  return rank_.health.fail(why, aloud);
}

void Watchdog::release_streams() const {
  rank_.health.release();
  rank_.links->doorbells().ring();
}

// A neighbour may not have made this rank's last calls yet, and could not ask about them later, so the audit
// is sent now.
void Watchdog::close() noexcept {
  is_closed_ = true;
  if (rank_.health.has_failed()) return release_streams();
  try {
    const std::lock_guard lock(guard_->mutex);
    warn_of_other_type();
    audit();
  } catch (const std::exception&) {
    // A mismatch that makes somebody wait is still found.
  }
}

bool Watchdog::is_audited() {
  const std::lock_guard lock(guard_->mutex);
  has_finished_ = true;
  if (!last_audit_begun_) last_audit_begun_ = now_;
  warn_of_other_type();
  const Snapshot mine = snapshot();
  if (auto text = auditor_.find_mismatch(mine, names_)) propose({Verdict::mismatch, std::move(*text)});
  std::vector<int> peers = auditor_.awaited(mine);
  if (now_ <= *last_audit_begun_ + kPartingTicks) {
    for (const int peer : auditor_.unfinished()) {
      // One thread may finalize the ranks of its process in turn.
      if (!rank_.peer_table.same_process(rank_.rank, peer) && std::ranges::count(peers, peer) == 0)
        peers.push_back(peer);
    }
  }
  std::erase_if(peers, [&](int peer) { return endings_.contains(peer); });
  if (now_ > *last_audit_begun_ + kLastAuditTicks) peers.clear();
  if (now_ >= next_last_audit_) {
    send_audits(peers, mine, true);
    next_last_audit_ = now_ + 1;
  }
  return peers.empty() && (!pending_ || pending_->verdict.kind == Verdict::delay) &&
         !rank_.health.has_failed();
}

void Watchdog::tick() {
  ++now_;
  const bool waits = stalls_.look();
  looked_ = Clock::now();
  rank_.health.release_if_overdue();
  // A stream that waits for its doorbell polls only when rung.
  if (waits) rank_.links->doorbells().ring();
  tell_of_waits();
  if (rank_.health.has_failed()) return;
  for (const int peer : stalls_.awaited()) ++awaited_[peer];
  warn_of_other_type();

  if (rank_.mesh->has_lost_message()) rank_.health.suspect({Status::system_error, "out of host memory"});
  if (!own_fault_ && (own_fault_ = rank_.health.suspicion())) fault_noticed_ = now_;
  // A transport notices a broken connection before the mesh says which rank has died, so the report waits a
  // moment.
  if (own_fault_ && now_ >= fault_noticed_ + kFreshLook) propose(explain_fault(*own_fault_));

  if (!stalls_.steady().empty()) {
    last_stalled_ = now_;
    const Snapshot mine = snapshot();
    forget_early_answers(mine);
    if (auto verdict = diagnose(mine)) propose(std::move(*verdict));
    if (auto verdict = find_deadlock(mine)) propose(std::move(*verdict));
    if (now_ >= next_inquiry_) inquire(mine);
    declare_blockage(mine);
  } else if (now_ == last_stalled_ + 1) {
    blockages_.lift(this);
  } else if (now_ == last_stalled_ + kTicksPerSecond) {
    peers_.clear();
    laps_.clear();
  }
  if (now_ % kTicksPerAudit == 0) audit();
  advance_verdict();
}

void Watchdog::tell_of_waits() {
  Snapshot mine;
  if (!rank_.health.has_failed()) mine.waits = stalls_.steady();
  if (std::vector<int> awaited = awaited_ranks(mine); awaited != told_awaited_) {
    rank_.mesh->set_awaited(awaited);
    told_awaited_ = std::move(awaited);
  }

  // A program may leave a transfer pending while it goes on to a meeting, unless the call itself waits.
  const bool caller_waits = rank_.health.holds_caller();
  std::erase_if(mine.waits, [&](const Wait& wait) {
    return stalls_.age(wait.channel) < kCarryingTicks || (is_transfer(wait.call.collective) && !caller_waits);
  });
  // A graph may have been launched without the library's knowledge.
  const bool is_idle =
      Clock::now() < device_checked_.load() + kFresh && is_idle_ && !rank_.recorder.has_graphs();
  meetings_.tick({.awaited = awaited_ranks(mine),
                  .call = mine.waits.empty() ? "" : describe(mine.waits.front().call),
                  .is_idle = is_idle,
                  .has_failed = rank_.health.has_failed(),
                  .is_finalized = is_finalized_,
                  .is_destroyed = is_closed_});
}

void Watchdog::publish() {
  if (published_ && now_ % kTicksPerPage != 0) return;
  const std::tuple state(count(), has_finished_ || rank_.health.has_failed(), observer_.version());
  if (published_ == state) return;
  const Snapshot mine = snapshot();
  page_->write(this, status_section(rank_, observer_, std::get<Counters>(state), mine,
                                    mine.waits.empty() ? Peers() : peers_, is_closed_));
  published_ = state;
}

Counters Watchdog::counters() const {
  const std::lock_guard lock(guard_->mutex);
  return count();
}

Counters Watchdog::count() const {
  using transport::Path;
  const Recorder& recorder = rank_.recorder;
  Counters counters = {recorder.calls(),
                       recorder.sent(Path::peer_access),
                       recorder.sent(Path::shared_memory),
                       recorder.sent(Path::network),
                       rank_.links->failovers(),
                       seconds_of(oldest_age({.waits = stalls_.steady()}))};
  const auto most = std::ranges::max_element(awaited_, {}, &std::pair<const int, Tick>::second);
  if (most == awaited_.end()) return counters;
  counters.most_awaited_rank = most->first;
  counters.most_awaited_seconds = seconds_of(most->second);
  return counters;
}

void Watchdog::inquire(const Snapshot& mine) {
  next_inquiry_ = now_ + std::clamp(oldest_age(mine) / 4, 1, kTicksPerSecond);
  for (Probe& probe : start_probes(without_data_under_way(mine), peers_)) {
    const Wait& wait = probe.path.back().wait;
    probe.last_lap = laps_[wait.channel];
    send(wait.peer, probe);
  }

  std::vector<int> ranks = awaited_ranks(mine);
  const bool asks_all = rank_.layout().ranks <= kSmallJob && oldest_age(mine) >= kTicksPerSecond / 2;
  for (int peer = 0; asks_all && peer < rank_.layout().ranks; ++peer) ranks.push_back(peer);
  ranks.insert(ranks.end(), knot_.begin(), knot_.end());
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  for (const int peer : ranks) ask(peer);
}

void Watchdog::ask(int peer) {
  if (peer == rank_.rank || endings_.contains(peer)) return;
  const auto asked = unanswered_.find(peer);
  if (asked == unanswered_.end()) {
    send(peer, Question{});
    unanswered_.emplace(peer, now_);
  } else if (now_ > asked->second + kTicksPerSecond) {
    peers_.erase(peer);
  }
}

// Of two neighbours, the one that calls later tells the other, which has its own call to compare.
void Watchdog::audit() {
  if (stalls_.checkpoint() == audited_) return;
  const Snapshot mine = snapshot();
  audited_ = mine.checkpoint;
  if (auto text = auditor_.find_mismatch(mine, names_)) propose({Verdict::mismatch, std::move(*text)});
  send_audits(auditor_.neighbours(), mine, false);
}

void Watchdog::send_audits(const std::vector<int>& peers, const Snapshot& mine, bool wants_answers) {
  for (const int peer : peers) send(peer, auditor_.audit_for(peer, mine, wants_answers));
}

void Watchdog::warn_of_other_type() const {
  std::uint64_t& shared = rank_.health.shared().other_type;
  if (__atomic_load_n(&shared, __ATOMIC_RELAXED) == 0) return;
  const auto other = kernels::OtherType::in(__atomic_exchange_n(&shared, 0, __ATOMIC_RELAXED));
  const std::string warning =
      fmt::format("{} sends {}, but {} receives it as {}: the bytes arrive as they are, with no conversion",
                  name_of(rank_.links->link_at(other.link).peer), tutti::name_of(other.sent),
                  name_of(rank_.rank), tutti::name_of(other.own));
  if (log::first_time(warning)) log::write_alert(warning);
}

// The snapshots were taken at different times, so all must have been taken again and show the same.
std::optional<Verdict> Watchdog::find_deadlock(const Snapshot& mine) {
  Knot knot = mine.tasks == Tasks::stalled ? find_knot(mine, peers_) : Knot();
  knot_ = std::move(knot.ranks);
  if (const std::uint32_t trace = knot.cycle ? knot.cycle->trace : 0;
      std::exchange(knot_trace_, trace) != trace)
    knot_found_ = now_;
  if (!knot.cycle) return std::nullopt;
  const Tick proven = knot_found_ + (rank_.links->moves_without_proxy() ? kFreshLook : kCarryingTicks);
  if (std::ranges::any_of(knot_, [&](int peer) { return peer != rank_.rank && answered_.at(peer) < proven; }))
    return std::nullopt;
  return Verdict{Verdict::mismatch, describe_cycle(*knot.cycle, names_)};
}

void Watchdog::declare_blockage(const Snapshot& mine) {
  const std::optional<Blockages::Stream> stream = busy_stream();
  if (!stream) return;
  for (const Probe& probe : blockages_.declare(this, *stream))
    pass_on(probe, take_over(probe, without_data_under_way(mine), peers_, rank_.layout().ranks));
}

// A peer that was asked before its data came may not have made the call by then, so could not name it.
void Watchdog::forget_early_answers(const Snapshot& mine) {
  for (const Wait& wait : mine.waits) {
    if (wait.need == Wait::other_call && peers_.contains(wait.peer) &&
        answered_.at(wait.peer) <= now_ - stalls_.sightings(wait.channel))
      peers_.erase(wait.peer);
  }
}

std::optional<Verdict> Watchdog::diagnose(const Snapshot& mine) const {
  if (auto text = find_mismatch(mine, peers_, names_)) return Verdict{Verdict::mismatch, std::move(*text)};
  if (auto verdict = find_departure(mine)) return verdict;
  return find_delay(mine);
}

std::optional<Verdict> Watchdog::find_departure(const Snapshot& mine) const {
  if (endings_.empty()) return std::nullopt;
  for (const Wait& wait : mine.waits) {
    const auto ending = endings_.find(wait.peer);
    if (ending == endings_.end()) continue;
    if (wait.need == Wait::other_call)
      return Verdict{Verdict::mismatch, *find_mismatch(mine, {{wait.peer, {wait.peer}}}, names_)};
    if (now_ >= ending->second.heard + kFreshLook && !may_be_under_way(wait))
      return blame(Verdict::departure, ending->second.text);
  }
  if (abandoner_ && !std::ranges::all_of(mine.waits, &Wait::runs_as_transfers))
    return blame(Verdict::departure, endings_.at(*abandoner_).text);
  // This rank need not be waiting for the departed one directly. If a third rank reports that call as not
  // made, the departed rank never finished it.
  const Ending& ending = lost_.empty() ? endings_.begin()->second : endings_.at(lost_.front());
  for (const auto& [peer, theirs] : peers_) {
    if (answered_.at(peer) > ending.heard && is_needed_and_absent(mine, theirs))
      return blame(Verdict::departure, ending.text);
  }
  return std::nullopt;
}

// Ranks that wait directly for the missing one can name it, so the other ranks let them report first.
std::optional<Verdict> Watchdog::find_delay(const Snapshot& mine) const {
  const int age = oldest_age(mine) - (missing_ranks(mine, peers_).empty() ? 2 * kTicksPerSecond : 0);
  const auto has_waited = [&](double seconds) {
    return age >= std::max(seconds, kLeastDelaySeconds) * kTicksPerSecond;
  };
  const double limit = rank_.timeout;
  const char* prefix = limit == rank_.settings.timeout ? "timed out (TUTTI_TIMEOUT): " : "timed out: ";
  if (limit > 0 && has_waited(limit))
    return Verdict{Verdict::timeout, prefix + describe_delay(mine, peers_, limit, names_)};
  const double patience = rank_.settings.stall_report;
  const bool is_reported = delay_reported_ && *delay_reported_ >= now_ - oldest_age(mine) - kTicksPerSecond;
  if (patience > 0 && !is_reported && has_waited(patience))
    return Verdict{Verdict::delay, "still waiting: " + describe_delay(mine, peers_, patience, names_)};
  return std::nullopt;
}

// A rank that aborts breaks its neighbours' connections, and they break others as their proxies stop.
Verdict Watchdog::explain_fault(const Error& fault) const {
  const bool follows_abort = aborter_ && fault.status() == Status::remote_error;
  const std::string cause = follows_abort ? endings_.at(*aborter_).text + "; then " : "";
  return blame(Verdict::fault, cause + name_of(rank_.rank) + " failed: " + fault.what());
}

// A death makes other ranks abort and their links break, so it is blamed before either of those.
Verdict Watchdog::blame(Verdict::Kind kind, const std::string& text) const {
  const bool is_loss = std::ranges::any_of(lost_, [&](int rank) { return endings_.at(rank).text == text; });
  if (lost_.empty() || is_loss) return {kind, text};
  return {Verdict::fault, endings_.at(lost_.front()).text + "; then " + text};
}

void Watchdog::propose(Verdict verdict) {
  if (rank_.health.has_failed() || (pending_ && pending_->verdict.kind != Verdict::delay)) return;
  if (pending_ && verdict.kind == Verdict::delay) return;
  pending_ = {std::move(verdict), now_ + turn_of(rank_.rank, rank_.layout().ranks)};
}

void Watchdog::advance_verdict() {
  if (!pending_ || now_ < pending_->due) return;
  if (pending_->is_flooded) return enforce(pending_->verdict);
  rank_.mesh->flood(Topic::watchdog, encode(pending_->verdict));
  pending_->is_flooded = true;
  pending_->due = now_ + kSettleTicks;
}

void Watchdog::enforce(const Verdict& verdict) {
  if (!pending_->is_flooded) rank_.mesh->flood(Topic::watchdog, encode(verdict));
  const std::string where =
      rank_.name.empty() ? "" : fmt::format(" (on \"{}\")", text::printable(rank_.name));
  if (verdict.kind == Verdict::delay) {
    if (now_ < last_stalled_ + kTicksPerSecond) log::write_alert(verdict.text + where);
    delay_reported_ = now_;
  } else {
    const Status status = verdict.kind == Verdict::mismatch              ? Status::invalid_usage
                          : verdict.kind == Verdict::fault && own_fault_ ? own_fault_->status()
                                                                         : Status::remote_error;
    record_and_fail({status, verdict.text + where}, Health::Aloud::yes);
  }
  pending_.reset();
}

void Watchdog::hear(int peer, Question /*question*/) { send(peer, snapshot()); }

void Watchdog::hear(int peer, Snapshot theirs) {
  const auto asked = unanswered_.extract(peer);
  if (!asked) return;
  answered_[peer] = asked.mapped();
  if (!theirs.ending.empty()) note_ending(peer, theirs.ending);
  theirs.rank = peer;
  // An answer is kept only during a stall, since otherwise nothing would refresh or remove it.
  if (now_ < last_stalled_ + kTicksPerSecond) peers_[peer] = std::move(theirs);
}

void Watchdog::hear(int peer, Audit audit) {
  const bool wants_answer = audit.wants_answer;
  auditor_.hear(peer, std::move(audit));
  const Snapshot mine = snapshot();
  if (auto text = auditor_.find_mismatch(mine, names_)) propose({Verdict::mismatch, std::move(*text)});
  if (wants_answer) send_audits({peer}, mine, false);
}

void Watchdog::hear(int /*peer*/, const Probe& probe) {
  pass_on(probe, follow(probe, without_data_under_way(snapshot()), peers_, rank_.layout().ranks));
}

// One lap of a probe may have seen each wait at a different time. Two laps with the same trace prove that all
// the waits held at once.
void Watchdog::pass_on(const Probe& probe, const Followed& followed) {
  if (const auto stream = busy_stream(); stream && followed.crosses)
    blockages_.hand_over(this, *stream, probe);
  if (followed.onward) send(followed.onward->path.back().wait.peer, *followed.onward);
  if (!followed.is_back) return;
  if (probe.trace == probe.last_lap) return propose({Verdict::mismatch, describe_cycle(probe, names_)});
  laps_[probe.path.front().wait.channel] = probe.trace;
  next_inquiry_ = now_ + kFreshLook + 1;
}

void Watchdog::hear(int /*peer*/, Verdict verdict) {
  if (rank_.health.has_failed()) return;
  // Once all calls have ended, only a mismatch can still make their results wrong.
  if (is_finalized_ && has_finished_ && verdict.kind != Verdict::mismatch) return;
  if (!pending_ || !pending_->is_flooded) {
    // A delay must not displace a failure that the peers have yet to hear of.
    if (!pending_ || verdict.kind != Verdict::delay || pending_->verdict.kind == Verdict::delay)
      pending_ = {std::move(verdict), now_ + kSettleTicks, true};
  } else if (verdict < pending_->verdict) {
    pending_->verdict = std::move(verdict);
  }
}

void Watchdog::hear(int peer, Abandonment abandonment) {
  note_ending(peer, std::move(abandonment.text));
  if (!abandoner_) abandoner_ = peer;
  if (!aborter_) aborter_ = peer;
}

void Watchdog::hear(int peer, Departure how) {
  if (rank_.windows) rank_.windows->note_departure(peer);
  if (const std::optional<Error> own = rank_.mesh->failure()) {
    record_and_fail(*own, Health::Aloud::no);  // the mesh has logged it already
    return;
  }
  meetings_.hear(peer, how);
  if (how >= Departure::died && !endings_.contains(peer)) lost_.push_back(peer);
  note_ending(peer, bootstrap::describe_departure(peer, rank_.mesh->member(peer), how));
  if (how == Departure::aborted && !aborter_) aborter_ = peer;
  rank_.symmetric_memory->note_departure(peer);
}

void Watchdog::note_ending(int peer, std::string text) {
  endings_.try_emplace(peer, Ending{std::move(text), now_});
  knows_of_endings_ = true;
}

Snapshot Watchdog::snapshot() const {
  // This is read before the checkpoints, which are complete once it is set.
  const bool has_finished = has_finished_;
  Snapshot mine = {.rank = rank_.rank,
                   .begun = stalls_.begun(),
                   .enqueued = rank_.recorder.last_calls(),
                   .has_graphs = rank_.recorder.has_graphs(),
                   .checkpoint = stalls_.checkpoint(),
                   .collectives = rank_.recorder.collectives(),
                   .communicator = static_cast<std::uint32_t>(rank_.mesh->key()),
                   .tasks = stalls_.tasks()};
  mine.tallies = stalls_.tallies();
  if (const std::optional<Error> failure = rank_.health.unread_failure()) {
    mine.ending = failure->what();
  } else if (has_finished) {
    // A graph may be replayed after its communicator is destroyed.
    mine.has_finished = is_finalized_ || !mine.has_graphs;
    // What it has sent may be held up by a failover, and a peer must go on waiting for that.
    if (!rank_.links->is_drained()) return mine;
    mine.ending = is_closed_ ? bootstrap::describe_departure(rank_.rank, rank_.mesh->member(rank_.rank),
                                                             Departure::left)
                             : name_of(rank_.rank) + " has finalized the communicator";
  } else if (Clock::now() < looked_ + kFresh) {
    mine.waits = stalls_.steady();
    if (mine.waits.size() > kMaxNoteItems) {
      mine.waits.resize(kMaxNoteItems);
      mine.tasks = Tasks::may_move;
    }
    mine.has_data_under_way = !mine.waits.empty() && !rank_.links->is_drained();
    const auto stream = busy_stream();
    mine.is_held = mine.waits.empty() && stream && blockages_.holds_back(this, *stream);
  }
  return mine;
}

std::optional<Blockages::Stream> Watchdog::busy_stream() const {
  const bool is_busy = Clock::now() < device_checked_.load() + kFresh && !is_idle_;
  const std::optional<gpu::StreamHandle> handle = rank_.recorder.only_stream(changes_when_idle_);
  return is_busy && handle ? std::optional(Blockages::Stream{&rank_.device, *handle}) : std::nullopt;
}

bool Watchdog::may_be_under_way(const Wait& wait) const {
  return rank_.links->path(wait.peer) > transport::Path::peer_access &&
         stalls_.age(wait.channel) < kCarryingTicks;
}

Snapshot Watchdog::without_data_under_way(Snapshot mine) const {
  if (mine.has_data_under_way) mine.waits.clear();
  std::erase_if(mine.waits, [this](const Wait& wait) { return may_be_under_way(wait); });
  return mine;
}

int Watchdog::oldest_age(const Snapshot& mine) const {
  int oldest = 0;
  for (const Wait& wait : mine.waits) oldest = std::max(oldest, stalls_.age(wait.channel));
  return oldest;
}

std::string Watchdog::name_of(int rank) const { return bootstrap::name_rank(rank, rank_.mesh->member(rank)); }

void Watchdog::send(int peer, const Note& note) const {
  rank_.mesh->send(peer, Topic::watchdog, {.bytes = encode(note)});
}

}  // namespace tutti::comm
