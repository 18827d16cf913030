#include "transport/net/verbs/sender.hpp"

#include <algorithm>
#include <utility>

#include "base/fallback.hpp"
#include "base/text.hpp"
#include "transport/net/verbs/words.hpp"

namespace tutti::transport::verbs {
namespace {

using Stage = Outbound::Stage;

// A step of this size has left the NIC before a process could end, and its acknowledgement would take as long
// again. So it departs as it is posted. It also takes the first path, which keeps that one's state in cache.
constexpr std::uint32_t kSmallStepBytes = 16 << 10;
// With a route lost, a link spreads over this many, so that no other rail gets all of its load.
constexpr std::size_t kPathsAfterLoss = 3;
// Where there is another route, a path is left after this many of the NIC's tries, and not after all.
constexpr int kTriesBeforeDetour = 2;
// A sender that waits for credit finds out this often whether the credit could have been lost.
constexpr int kTicksBetweenProbes = 10;

}  // namespace

Sender::Sender(EndParts parts, SenderCommons& commons, const RailUse& origin, unsigned turn)
    : VerbsEnd(std::move(parts)), commons_(commons), turn_(turn), steps_(parts_.link.slot_count) {
  leave_from(origin);
}

void Sender::leave_from(const RailUse& origin) {
  origin_ = origin;
  homes_ = home_routes(origin_, peer_use(), turn_);
}

void Sender::give_credit(std::uint32_t /*next_step*/) {
  fail(Status::internal_error, "a sender has no credit to give");
}

void Sender::send(std::uint32_t step, const kernels::SlotHeader& header) { start(step, {header}); }

void Sender::send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* source) {
  const auto address = reinterpret_cast<std::uintptr_t>(source);
  auto keys = parts_.commons.regions.find(address, header.bytes);
  if (!keys) fail(Status::internal_error, "NET/IB: a kernel sends from {:#x}, which has no key", address);
  start(step, {header, address, std::move(keys)});
}

// A queue pair that is destroyed reads no more.
void Sender::revoke() noexcept {
  is_revoked_ = peer_has_gone_ = true;
  carriers_.clear();
  paths_.remove_if([](const Outbound& path) { return path.stage == Stage::live; });
  for (Step& step : steps_) step.keys.reset();
}

void Sender::start(std::uint32_t step, Step state) {
  steps_[slot_of(step)] = std::move(state);
  sent_ = step + 1;
  post(step);
  report_progress();
  ask_for_tick();
}

void Sender::post(std::uint32_t step) {
  if (carriers_.empty()) return;
  Step& state = steps_[slot_of(step)];
  Outbound& path = *carriers_[state.header.bytes > kSmallStepBytes ? large_steps_++ % carriers_.size() : 0];
  const std::optional<Place> source =
      state.keys ? std::optional(Place{state.source, (*state.keys)[path.route().from]->lkey}) : std::nullopt;
  state.parts_under_way = path.post_step(step, state.header, source);
  state.path = path.serial();
}

void Sender::on_acknowledged(std::uint32_t step) {
  --steps_[slot_of(step)].parts_under_way;
  troubled_since_.reset();
  report_progress();
}

// An older reply may have taken a slower path.
void Sender::on_reply(std::uint32_t freed, std::uint32_t arrived) {
  if (precedes(sent_, arrived) || precedes(arrived, freed)) reject("credit for slots that it was never sent");
  if (precedes(freed_, freed)) freed_ = freed;
  if (precedes(arrived_, arrived)) arrived_ = arrived;
  report_progress();
}

void Sender::report_progress() {
  const auto has_departed = [&](const Step& step) {
    return step.is_acknowledged() ||
           (step.path != 0 && (step.header.bytes <= kSmallStepBytes || peer_has_gone_));
  };
  const std::uint32_t departed = departed_;
  while (departed_ != sent_ && has_departed(steps_[slot_of(departed_)])) ++departed_;
  if (departed_ != departed) parts_.events.departed(departed_);
  const std::uint32_t settled = settled_;
  while (settled_ != arrived_ && steps_[slot_of(settled_)].is_acknowledged())
    steps_[slot_of(settled_++)].keys.reset();
  if (settled_ != settled) parts_.events.acknowledged(settled_);
  const std::uint32_t credited = credited_;
  while (credited_ != freed_ && credited_ != settled_) ++credited_;
  if (credited_ != credited) parts_.events.credited(credited_);
}

// For credit, or for the word that a step from a buffer has arrived.
bool Sender::awaits_reply() const {
  for (std::uint32_t step = arrived_; step != sent_; ++step) {
    if (steps_[slot_of(step)].keys) return true;
  }
  return sent_ - freed_ == parts_.link.slot_count;
}

bool Sender::has_unacknowledged_steps() const {
  for (std::uint32_t step = credited_; step != sent_; ++step) {
    if (!steps_[slot_of(step)].is_acknowledged()) return true;
  }
  return false;
}

bool Sender::is_drained() const {
  // Credit may be held up on a path that does not answer a probe.
  const bool is_in_doubt =
      awaits_reply() && (carriers_.empty() || std::ranges::any_of(paths_, &Outbound::is_busy));
  return (retiring_.empty() && !has_unacknowledged_steps() && !is_in_doubt) ||
         parts_.commons.mesh.has_departed(peer());
}

void Sender::ask_for_tick() {
  if (awaits_tick_) return;
  commons_.awaiting_tick.push_back(this);
  awaits_tick_ = true;
  commons_.ticker.start();
}

void Sender::ask_for_review() {
  if (awaits_review_) return;
  commons_.awaiting_review.push_back(this);
  awaits_review_ = true;
}

bool Sender::is_home(Route route) const { return std::ranges::count(homes_, route) != 0; }

Outbound* Sender::path_on(Route route) {
  const auto path = std::ranges::find(paths_, route, &Path::route);
  return path != paths_.end() ? &*path : nullptr;
}

void Sender::on_note(Note note) {
  using Kind = Note::Kind;
  const Note::Head head = note.head;
  if (head.kind == Kind::retired) return on_retired(head);
  const auto path = std::ranges::find(paths_, head.path, &Path::serial);
  if (path == paths_.end()) return;
  if (head.kind == Kind::broken) {
    std::string_view reason = note.reason;
    text::consume(reason, "NET/IB: ");
    condemn(*path,
            {Status::remote_error, fmt::format("NET/IB: {} has no path to {}, which reports: {}",
                                               path->nic().name(), peer_name(), text::printable(reason))});
  } else if (head.kind == Kind::accept && path->stage == Stage::asked) {
    path->peer_slots = note.address.slots;
    path->peer_small_slots = note.address.small_slots;
    apply_keys(*path);
    path->stage = Stage::connecting;
    connect_path(*path, std::move(note.address), parts_.commons.settings.ib_traffic_class);
  } else if (head.kind != Kind::connected) {
    reject("a note that is not for a sender");
  } else if (const std::optional<std::string> failure = path->finish_connecting()) {
    path->stage = Stage::proving;
    condemn(*path, {Status::remote_error, fmt::format("{}, while connecting to {}", *failure, peer_name())});
  } else {
    path->greet();
    ask_for_review();
    ask_for_tick();
  }
}

void Sender::on_proved(Outbound& path) {
  RouteHealth& health = health_of(path.route());
  if (health.is_bad() && health.has_worked()) {
    Failovers::note_return(path.nic().name(),
                           fmt::format("NET/IB: {} reaches {} again", path.nic().name(), peer_name()));
  }
  health.note_success();
  path.known_losses = health.losses();
  if (!has_unacknowledged_steps()) troubled_since_.reset();
  ask_for_review();
}

void Sender::on_error(Outbound& path, const ibv_wc& completion) {
  if (path.failure) return;
  const Error error = error_of(path, completion, "sending to");
  // The memory of a receiver that has taken all and gone refuses a probe.
  if (!is_fault_of_path(completion.status) && work_of(completion) != Work::probe) throw Error(error);
  condemn(path, error);
}

void Sender::condemn(Outbound& path, const Error& why) {
  if (!path.failure) path.failure = why;
  ask_for_review();
}

void Sender::on_port_change() {
  for (Outbound& path : paths_) {
    // A NIC outlasts a short loss of the only route.
    if (path.nic().has_failed() || (!path.nic().is_up() && has_other_routes()))
      condemn(path, {Status::system_error, "NET/IB: " + path.nic().describe_loss()});
  }
  for (const Route route : homes_) {
    if (parts_.commons.nics[route.from].is_up()) health_of(route).end_pause();
  }
}

void Sender::on_tick() {
  awaits_tick_ = false;
  const Clock::duration patience = time_of_tries(kTriesBeforeDetour, parts_.commons.settings);
  for (Outbound& path : paths_) {
    if (path.stage < Stage::proving || path.failure) continue;
    const Clock::duration quiet = ++path.quiet_ticks * Ticker::kPeriod;
    if (!path.is_busy()) {
      if (awaits_reply() && path.quiet_ticks >= kTicksBetweenProbes) path.probe();
    } else if (has_other_routes() && quiet > (path.stage == Stage::live ? patience : kTimeToProve)) {
      condemn(path,
              {Status::remote_error,
               fmt::format("NET/IB: sending to {} failed on {}: the peer does not answer. A link is down, "
                           "or the two ports have no route",
                           peer_name(), path.nic().name())});
    }
  }
  review();
}

void Sender::review() {
  awaits_review_ = false;
  if (!is_ready() || peer_has_gone_) return;
  // A receiver that has taken all and gone acknowledges nothing more.
  const bool is_amiss =
      troubled_since_ || !retiring_.empty() ||
      std::ranges::any_of(paths_, [](const Outbound& path) { return path.failure.has_value(); });
  if (is_amiss && parts_.commons.mesh.has_departed(peer())) {
    peer_has_gone_ = true;
    carriers_.clear();
    return report_progress();
  }
  carriers_.clear();
  retire_failed_paths();
  for (const Route route : homes_) try_route(route);
  take_detours();
  choose_carriers();
  for (std::uint32_t step = credited_; step != sent_; ++step) {
    if (steps_[slot_of(step)].path == 0) post(step);
  }
  report_progress();
  const bool is_needed = awaits_reply() || has_unacknowledged_steps();
  if (is_needed) give_up_if_hopeless();
  // An idle link tries no route, so its old failures say nothing of the time that has passed since.
  if (!is_needed && retiring_.empty()) troubled_since_.reset();
  if (is_needed || !retiring_.empty() || std::ranges::any_of(paths_, &Outbound::is_busy)) ask_for_tick();
}

void Sender::retire_failed_paths() {
  const bool is_detoured = std::ranges::any_of(homes_, [&](Route home) { return health_of(home).is_bad(); });
  for (auto next = paths_.begin(); next != paths_.end();) {
    const auto path = next++;
    const bool is_live = path->stage == Stage::live;
    const bool is_doomed = is_live && path->known_losses != health_of(path->route()).losses();
    if ((!path->failure && !is_doomed) || path->stage == Stage::connecting) continue;
    if (!troubled_since_)
      troubled_since_ = Clock::now() - (path->is_busy() ? path->quiet_ticks : 0) * Ticker::kPeriod;
    if (const std::optional<Error>& why = path->failure) {
      trouble_ = why;
      if (!is_doomed) note_failure(path->route(), *why, is_live, is_detoured || is_home(path->route()));
    }
    if (is_live) retiring_.push_back(path->serial());
    tell({{.path = path->serial(), .kind = Note::Kind::retire}});
    paths_.erase(path);
  }
}

void Sender::note_failure(Route route, const Error& why, bool is_loss, bool was_needed) {
  RouteHealth& health = health_of(route);
  const bool is_news = !health.is_bad() && was_needed && has_other_routes();
  health.note_failure(Clock::now(), is_loss);
  log::info(log::Subsystem::net, "{}", why.what());
  if (is_loss) {
    for (Sender* sender : commons_.by_peer[peer()]) sender->ask_for_review();
  }
  if (!is_news) return;
  const std::string& port = parts_.commons.nics[route.from].name();
  if (health.has_worked()) {
    commons_.failovers.note_loss(
        port, fmt::format("{}. The traffic takes the other ports until this path is back", why.what()));
  } else if (is_home(route)) {
    log::fallback("{}. The traffic takes other ports", why.what());
  }
}

void Sender::on_retired(const Note::Head& head) {
  std::erase(retiring_, head.path);
  if (precedes(sent_, head.arrived) || precedes(head.arrived, head.freed))
    reject("a count of steps that cannot be");
  for (std::uint32_t step = credited_; step != sent_; ++step) {
    Step& state = steps_[slot_of(step)];
    if (state.path != head.path) continue;
    state.parts_under_way = 0;
    if (!precedes(step, head.arrived)) state.path = 0;
  }
  on_reply(head.freed, head.arrived);
  ask_for_review();
}

void Sender::try_route(Route route) {
  if (path_on(route) != nullptr || !health_of(route).claim_try(Clock::now())) return;
  Commons& commons = parts_.commons;
  Nic& nic = commons.nics[route.from];
  std::optional<Rail> rail = nic.current_rail();
  try {
    if (!rail) fail(Status::system_error, "NET/IB: {}", nic.describe_loss());
    paths_.emplace_back(static_cast<Owner&>(*this),
                        parts_of_path(++last_serial_, route, nic, *rail,
                                      static_cast<std::size_t>(commons.settings.ib_qps_per_connection)),
                        parts_.link);
  } catch (const Error& error) {
    // A lack of memory or of queue pairs is no fault of the network's.
    if (rail && is_home(route)) throw;
    if (!troubled_since_) troubled_since_ = Clock::now();
    trouble_ = error;
    return note_failure(route, error, false, is_home(route));
  }
  tell({{.path = last_serial_, .kind = Note::Kind::open, .is_home = is_home(route), .route = route},
        paths_.back().address()});
}

// A home route that crosses rails and never worked means that the rails are not connected. Nothing is lost
// then, and the link only needs one path that keeps to its rail.
void Sender::take_detours() {
  std::size_t wanted = 0;
  for (const Route home : homes_) {
    const RouteHealth& health = health_of(home);
    if (health.is_bad())
      wanted = std::max(wanted, home.crosses() && !health.has_worked() ? homes_.size() : kPathsAfterLoss);
  }
  if (wanted == 0) return;
  const auto count_hopeful = [&] {
    return static_cast<std::size_t>(std::ranges::count_if(paths_, [&](const Outbound& path) {
      return path.stage == Stage::live || !health_of(path.route()).is_bad();
    }));
  };
  bool is_crossing = false;
  for (const Route route : detours(origin_, peer_use(), turn_)) {
    // Routes that cross rails are the last resort.
    if (route.crosses() && !std::exchange(is_crossing, true) && count_hopeful() > 0) return;
    if (count_hopeful() >= wanted) return;
    try_route(route);
  }
}

// Detours stay open when the home routes are back, but take no more steps.
void Sender::choose_carriers() {
  for (const Route home : homes_) {
    if (Outbound* path = path_on(home); path != nullptr && path->stage == Stage::live)
      carriers_.push_back(path);
  }
  if (carriers_.size() == homes_.size()) return;
  for (Outbound& path : paths_) {
    if (path.stage == Stage::live && !is_home(path.route())) carriers_.push_back(&path);
  }
}

// A link waits as long as its NIC would for one route, and fails only once every route has.
void Sender::give_up_if_hopeless() {
  if (!troubled_since_ || !trouble_ || !carriers_.empty()) return;
  const Settings& settings = parts_.commons.settings;
  const Clock::time_point since = *troubled_since_;
  if (Clock::now() - since < time_of_tries(static_cast<int>(settings.ib_retry_count) + 1, settings) &&
      !std::ranges::all_of(parts_.commons.nics, &Nic::has_failed))
    return;
  const auto has_failed = [&](Route route) { return health_of(route).has_failed_since(since); };
  if (!std::ranges::all_of(homes_, has_failed) ||
      !std::ranges::all_of(detours(origin_, peer_use(), turn_), has_failed))
    return;
  fail(trouble_->status(), "{}{}", trouble_->what(),
       has_other_routes() ? fmt::format("; no other port reaches {} either", peer_name()) : "");
}

void Sender::renew_regions() {
  for (Outbound& path : paths_) path.renew_region();
}

// They are kept, since a path that was opening may yet be accepted with an old key.
void Sender::renew_keys(std::vector<RenewedKey> keys_of_peer) {
  keys_ = std::move(keys_of_peer);
  for (Outbound& path : paths_) apply_keys(path);
}

void Sender::apply_keys(Outbound& path) const {
  for (const RenewedKey& renewed : keys_) {
    if (renewed.rail == path.route().to && path.peer_slots.address - renewed.address < renewed.bytes)
      path.peer_slots.key = renewed.key;
  }
}

}  // namespace tutti::transport::verbs
