#include "transport/net/socket/outlet.hpp"

#include <algorithm>
#include <utility>

#include "base/fallback.hpp"
#include "bootstrap/net/loop.hpp"
#include "bootstrap/plain.hpp"

namespace tutti::transport::socket {
namespace {

using namespace std::chrono_literals;

// Several connections pass a network's limit per flow. A large job has many peers instead.
constexpr int kFlowsPerPeer = 4;
constexpr int kFlowsPerRank = 64;

// The pause before a flow calls again doubles from the first of these. A rail that never worked may be a
// mistake in the list of interfaces, and is tried less often than one that was lost.
constexpr std::chrono::milliseconds kFirstPause = 250ms;
constexpr std::chrono::milliseconds kLongestPauseAfterLoss = 2s;
constexpr std::chrono::milliseconds kLongestPause = 30s;

bool carries_data(const FrameWriter::Item& item) {
  return item.source != nullptr && item.source->is_sending();
}

FrameWriter::Item retirement_of(std::uint32_t flow, std::uint32_t generation) {
  return {{kRetirement, generation, {.hash = flow}}};
}

}  // namespace

Outlet::Outlet(OutletParts& parts, int peer)
    : parts_(parts), peer_(peer), rails_(parts.context.mesh.rails_to(peer)) {
  const Context& context = parts.context;
  const std::size_t pinned = bootstrap::names_interfaces(context.settings) ? rails_.size() : 0;
  const std::size_t wanted = context.settings.sockets_per_peer > 0
                                 ? context.settings.sockets_per_peer
                                 : std::clamp(kFlowsPerRank / context.mesh.size(), 1, kFlowsPerPeer);
  const std::size_t count = kernels::round_up(wanted, std::max<std::size_t>(pinned, 1));
  spreads_ = pinned > 1;
  flows_ = std::vector<Flow>(std::min<std::size_t>(count + 1, kMostFlows));
  for (std::uint32_t index = 0; index < flows_.size(); ++index) {
    flows_[index].connection.peer = peer;
    flows_[index].connection.flow = index;
    // Small frames to different peers take different rails.
    if (pinned > 0 && &flows_[index] != &spare())
      flows_[index].rail = rails_[(index + context.mesh.rank() + peer) % pinned];
  }
}

std::string Outlet::peer_name() const { return name_rank(peer_, parts_.context.mesh.member(peer_)); }

void Outlet::fail_to_reach() const {
  fail(Status::remote_error,
       "rank {} cannot connect to {} over TCP: it has gone, no path to it is left, or one of the two is out "
       "of descriptors (see ulimit -n){}{}",
       parts_.context.mesh.rank(), peer_name(), last_failure_.empty() ? "" : ". ", last_failure_);
}

// A part for each rail that works, so that even a lone step moves at the speed of all.
std::uint32_t Outlet::parts_for(std::uint32_t bytes) const {
  if (!spreads_) return 1;
  const auto rails = std::ranges::count(std::span(flows_).first(std::min(rails_.size(), flows_.size() - 1)),
                                        false, &Flow::is_lost);
  return static_cast<std::uint32_t>(
      std::clamp<std::size_t>(std::min<std::size_t>(rails, bytes / kLargeBytes), 1, kMostParts));
}

void Outlet::post(const FrameWriter::Item& item, bool can_wait) {
  has_data_ = has_data_ || carries_data(item);
  if (is_unreachable() && has_data_) fail_to_reach();
  if (is_given_up_) return;
  const bool is_first_large = item.data.size() >= kLargeBytes && !std::exchange(wants_all_flows_, true);
  Flow* flow = choose_flow(item.data.size());
  flow != nullptr ? place(item, *flow, can_wait) : backlog_.push_back(item);
  if (is_first_large || (flow == nullptr && !was_reached_)) call_as_needed();
  if (flow == nullptr) ask_for_tick();
}

void Outlet::halt() noexcept {
  is_given_up_ = true;
  backlog_.clear();
  for (Flow& flow : flows_) flow.connection.halted = true;
  await_calls();
}

// Rails may differ in speed and in their other load, so a large frame takes the one with the least before it.
Outlet::Flow* Outlet::choose_flow(std::size_t bytes) {
  if (!is_called_back_) return nullptr;
  const std::span<Flow> flows = regular_flows();
  const bool is_large = bytes >= kLargeBytes;
  Flow* best = nullptr;
  std::size_t least = 0;
  for (std::size_t count = 0; count < flows.size(); ++count) {
    Flow& flow = flows[((is_large ? turn_ : 0) + count) % flows.size()];
    if (!flow.is_open()) continue;
    const Connection& connection = flow.connection;
    const std::size_t load =
        is_large && spreads_
            ? connection.writer.queued_bytes() + bootstrap::unacknowledged_bytes(connection.socket.get())
            : 0;
    if (best == nullptr || load < least) std::tie(best, least) = std::pair(&flow, load);
    if (least == 0) break;
  }
  if (best == nullptr) return spare().is_open() ? &spare() : nullptr;
  if (is_large) turn_ = best->connection.flow + 1;
  return best;
}

void Outlet::place(const FrameWriter::Item& item, Flow& flow, bool can_wait) {
  Connection& connection = flow.connection;
  connection.writer.push(item);
  if (item.source != nullptr) item.source->on_placed(item.frame, connection);
  if (carries_data(item) && !std::exchange(flow.has_data, true))
    connection.metering = parts_.context.meter->watch(connection.peer, connection.socket.get());
  can_wait ? parts_.poller.write_lazily(connection) : parts_.poller.write_soon(connection);
  if (!rails_.empty()) ask_for_tick();
}

void Outlet::place_backlog() {
  for (; !backlog_.empty(); backlog_.pop_front()) {
    Flow* flow = choose_flow(backlog_.front().data.size());
    if (flow == nullptr) return;
    place(backlog_.front(), *flow, false);
  }
}

bool Outlet::is_dark(const Flow& flow) {
  if (!flow.rail || !has_other_paths()) return false;
  const auto [entry, is_new] = parts_.carriers.try_emplace(flow.rail->from.name);
  if (is_new) entry->second = bootstrap::has_carrier(entry->first);
  return !entry->second;
}

void Outlet::call(Flow& flow) {
  if (flow.is_open() || flow.is_calling || Clock::now() < flow.next_call) return;
  if (is_dark(flow)) {
    if (!flow.is_lost) leave_path_of(flow, true);
    return;
  }
  Connection& connection = flow.connection;
  bootstrap::Mesh& mesh = parts_.context.mesh;
  mesh.open_stream(
      peer_, bootstrap::to_bytes(Greeting{mesh.rank(), connection.flow, ++connection.generation}), flow.rail);
  flow.is_calling = true;
}

void Outlet::call_as_needed() {
  for (Flow& flow : regular_flows().first(wants_all_flows_ ? flows_.size() - 1 : 1)) call(flow);
}

void Outlet::ask_for_tick() {
  if (awaits_tick_) return;
  parts_.awaiting_tick.push_back(this);
  awaits_tick_ = true;
  parts_.ticker.start();
}

void Outlet::on_call() {
  is_called_back_ = true;
  if (is_given_up_) return;
  if (!was_reached_) {
    call_as_needed();
    ask_for_tick();
  }
  place_backlog();
}

// The peer gives up on calling back, or has gone without doing so.
void Outlet::on_shut_down() const {
  if (!is_called_back_) fail_to_reach();
}

void Outlet::on_answer(const Greeting& greeting, bootstrap::Stream stream) {
  if (greeting.flow >= flows_.size()) return;
  Flow& flow = flows_[greeting.flow];
  if (greeting.generation != flow.connection.generation || !std::exchange(flow.is_calling, false)) return;
  if (is_given_up_) return;
  if (!stream.socket) {
    last_failure_ = std::move(stream.failure);
    return on_no_answer(flow);
  }
  if (!flow.rail && has_other_paths()) {
    flow.rail = bootstrap::find_rail(stream.socket.get(), rails_);
    // Unless the user has named the rails, the flows all keep to the first that has worked.
    for (Flow& other : regular_flows()) {
      if (!other.rail && !other.is_calling && &flow != &spare()) other.rail = flow.rail;
    }
  }
  parts_.poller.open(flow.connection, std::move(stream), true);
  was_reached_ = true;
  stranded_since_.reset();
  flow.pause = {};
  flow.stalled_since.reset();
  if (std::exchange(flow.is_lost, false) && flow.rail && &flow != &spare()) {
    const std::string& port = flow.rail->from.name;
    Failovers::note_return(port, fmt::format("NET/Socket: {} reaches {} again", port, peer_name()));
  }
  // They go with its first frame, ahead of any repeat.
  for (const Flow& other : flows_) {
    if (other.retired) flow.connection.writer.push(retirement_of(other.connection.flow, *other.retired));
  }
  parts_.poller.write_soon(flow.connection);
  if (has_other_paths()) ask_for_tick();
  place_backlog();
}

void Outlet::on_no_answer(Flow& flow) {
  const bool took_any_way = !flow.rail;
  if (parts_.context.mesh.has_departed(peer_) || (took_any_way && !was_reached_)) return give_up();
  const Clock::duration patience = bootstrap::to_timeout(parts_.context.settings.peer_timeout);
  if (&flow == &spare() && stranded_since_ && Clock::now() - *stranded_since_ > patience &&
      std::ranges::any_of(backlog_, carries_data))
    fail_to_reach();
  flow.pause = std::clamp<Clock::duration>(
      2 * flow.pause, kFirstPause, flow.is_lost || took_any_way ? kLongestPauseAfterLoss : kLongestPause);
  flow.next_call = Clock::now() + flow.pause;
  if (!took_any_way && !flow.is_lost && std::ranges::any_of(flows_, &Flow::is_open)) {
    log::fallback("NET/Socket: rank {} cannot reach {} from {}, so the traffic takes the other paths: {}",
                  parts_.context.mesh.rank(), peer_name(), flow.rail->from.name, last_failure_);
  }
}

// A peer that has gone may have finished, so its links just stop moving.
void Outlet::give_up() {
  is_given_up_ = true;
  backlog_.clear();
  if (!was_reached_ && has_data_) fail_to_reach();
}

// A reset usually means that the peer has gone, and the next tick will know.
void Outlet::on_broken(const Connection& connection, int cause) {
  log::info(log::Subsystem::net, "NET/Socket: a connection from rank {} to {} has ended: {}",
            parts_.context.mesh.rank(), peer_name(), std::generic_category().message(cause));
  retire({&flows_[connection.flow]});
}

void Outlet::on_tick() {
  awaits_tick_ = false;
  if (was_reached_ && !backlog_.empty() && parts_.context.mesh.has_departed(peer_)) give_up();
  if (is_given_up_) return;
  for (Flow& flow : flows_) {
    if (!flow.is_open() || rails_.empty()) continue;
    const Connection& connection = flow.connection;
    const bool is_idle =
        connection.writer.empty() && bootstrap::unacknowledged_bytes(connection.socket.get()) == 0;
    const bool is_stalled = !is_idle && flow.stall_check.is_stalled(connection.socket.get());
    if (!has_other_paths()) {
      watch_only_path(flow, is_stalled);
      if (!is_idle) ask_for_tick();
    } else if (const bool dark = is_dark(flow); dark || is_stalled) {
      leave_path_of(flow, dark);
    } else if (!is_idle) {
      ask_for_tick();
    }
  }
  if (is_given_up_) return;
  call_as_needed();
  if (std::ranges::any_of(flows_, &Flow::is_open)) return;

  ask_for_tick();
  // A first call that takes any way needs no spare beside it, and has its own time limit.
  if (!was_reached_ && !flows_.front().rail) return;
  wants_all_flows_ = wants_all_flows_ || spreads_;
  if (!spare().is_calling) spare().rail.reset();
  call(spare());
  if (!stranded_since_) stranded_since_ = Clock::now();
}

// The kernel outlasts an outage by itself. But heartbeats may pass where data does not, and then only a new
// call shows that no path is left.
void Outlet::watch_only_path(Flow& flow, bool is_stalled) {
  if (!is_stalled) return flow.stalled_since.reset();
  if (!flow.stalled_since) flow.stalled_since = Clock::now();
  if (Clock::now() - *flow.stalled_since > bootstrap::to_timeout(parts_.context.settings.peer_timeout))
    retire({&flow});
}

// The other flows on that path would each take as long to stall.
void Outlet::leave_path_of(const Flow& failed, bool is_dark) {
  if (parts_.context.mesh.has_departed(peer_)) return give_up();
  std::vector<Flow*> flows;
  for (Flow& flow : flows_) {
    const bool is_alike = failed.rail && flow.rail && flow.rail->same_way(*failed.rail);
    if (&flow != &failed && !is_alike) continue;
    flow.is_lost = true;
    flow.next_call = Clock::now() + kFirstPause;
    if (flow.is_open()) flows.push_back(&flow);
  }
  note_loss(failed, is_dark);
  wants_all_flows_ = wants_all_flows_ || spreads_;
  retire(flows);
}

void Outlet::note_loss(const Flow& flow, bool is_dark) {
  const std::string port = flow.rail ? flow.rail->from.name : "its interface";
  const int rank = parts_.context.mesh.rank();
  const std::string cause = is_dark
                                ? fmt::format("{} of rank {} is down", port, rank)
                                : fmt::format("{} does not answer rank {} over {}", peer_name(), rank, port);
  parts_.failovers.note_loss(
      port, fmt::format("NET/Socket: {}. The traffic takes the other paths until this one is back", cause));
}

// Every connection tells the peer of the retirements before it carries a repeat.
void Outlet::retire(const std::vector<Flow*>& flows) {
  for (Flow* flow : flows) {
    parts_.poller.close(flow->connection);
    flow->retired = flow->connection.generation;
    flow->has_data = false;
  }
  for (const Flow* flow : flows) {
    for (Flow& other : flows_) {
      if (other.is_open()) place(retirement_of(flow->connection.flow, *flow->retired), other, false);
    }
  }
  for (const Flow* flow : flows) {
    for (SocketEnd* end : ends_) end->repeat_frames_of(flow->connection);
  }
  // Nothing is called again for a peer to which nothing is owed.
  if (!backlog_.empty()) ask_for_tick();
}

// On a single path the kernel alone does all that can be done, even after the process has ended.
bool Outlet::is_drained() const {
  const auto is_pending = [&](const Flow& flow) {
    const Connection& connection = flow.connection;
    return flow.is_open() &&
           (!connection.writer.empty() ||
            (has_other_paths() && bootstrap::unacknowledged_bytes(connection.socket.get()) > 0));
  };
  return is_given_up_ || (backlog_.empty() && std::ranges::none_of(flows_, is_pending)) ||
         parts_.context.mesh.has_departed(peer_);
}

}  // namespace tutti::transport::socket
