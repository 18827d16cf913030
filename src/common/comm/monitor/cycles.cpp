#include "comm/monitor/cycles.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "abi/program.hpp"

namespace tutti::comm {
namespace {

enum class Edge {
  none,   // the peer moves, or has served the wait, or is about to
  joint,  // it has stalled in the same collective
  apart,  // it has stalled in a call that must end before it can serve the wait
};

Edge edge_of(int rank, const Wait& wait, const Snapshot& peer) {
  if ((peer.waits.empty() && !peer.is_held) || wait.need >= Wait::other_call) return Edge::none;
  for (const Wait& other : peer.waits) {
    if (other.channel != wait.channel || other.runs_as_transfers() != wait.runs_as_transfers()) continue;
    if (!wait.runs_as_transfers() && other.number == wait.number) return Edge::joint;
    // On the host's channel, one-sided calls, barriers and pipes do not serve each other.
    const bool is_same_link = other.peer == rank && other.number == wait.number &&
                              other.call.is_one_sided() == wait.call.is_one_sided();
    if (wait.runs_as_transfers() && is_same_link &&
        (other.need == Wait::credit) != (wait.need == Wait::credit))
      return Edge::none;
  }
  const bool has_begun =
      !wait.runs_as_transfers() && std::ranges::any_of(peer.begun, [&](const Begun& begun) {
        return begun.channel == wait.channel && !precedes(begun.number, wait.number);
      });
  return has_begun ? Edge::none : Edge::apart;
}

Edge edge_for_probes(int rank, const Wait& wait, const Snapshot& peer) {
  return peer.tasks == Tasks::none ? edge_of(rank, wait, peer) : Edge::none;
}

struct Lead {
  const Wait* wait = nullptr;
  Edge edge = Edge::none;
};

// The edge that a channel's block follows. If that block does not wait, the rank's next launch needs all
// the others to end.
Lead lead_of(const Snapshot& mine, const Peers& peers, int channel) {
  const bool any_will_do =
      std::ranges::none_of(mine.waits, [&](const Wait& wait) { return wait.channel == channel; });
  Lead best;
  for (const Wait& wait : mine.waits) {
    const auto peer = peers.find(wait.peer);
    if ((wait.channel != channel && !any_will_do) || peer == peers.end()) continue;
    const Edge edge = edge_for_probes(mine.rank, wait, peer->second);
    if (edge > best.edge) best = {&wait, edge};
  }
  return best;
}

// The order is scrambled, since ranks tend to wait in the order of their numbers, which would be the worst
// case.
std::pair<std::uint32_t, int> precedence(const Probe::Hop& hop) {
  return {kernels::mix(kernels::mix(0, hop.rank), hop.communicator), hop.wait.channel};
}

void extend(Probe& probe, const Probe::Hop& hop) {
  if (probe.path.size() == Probe::kNamedHops) probe.path.pop_back();
  probe.path.push_back(hop);
  ++probe.hops;
  probe.trace =
      kernels::mix(kernels::mix(kernels::mix(probe.trace, hop.rank), hop.wait.channel), hop.wait.stamp) | 1;
}

Followed go_on(Probe probe, const Snapshot& mine, const Lead& lead, int ranks) {
  // A cycle may pass through communicators that are larger than this one.
  constexpr unsigned kHopsElsewhere = 256;
  if (lead.edge == Edge::none) return {};
  const Probe::Hop first = probe.path.front();
  const Probe::Hop next = {*lead.wait, mine.rank, mine.communicator};
  if (next.communicator == first.communicator && next.rank == first.rank && next.wait == first.wait)
    return {.is_back = true};
  const bool yields = lead.edge == Edge::apart && precedence(next) >= precedence(first);
  // A probe can run into a cycle that its origin is no part of.
  if (yields || probe.hops > 4U * ranks + kHopsElsewhere) return {};
  extend(probe, next);
  return {std::move(probe)};
}

// Whether every rank waits, however indirectly, for one that is in another call. Ranks that wait only for
// each other in the same collective lack data that is under way, and will then serve those that wait for
// them.
bool all_lead_apart(const std::map<int, Lead>& leads, std::map<int, std::vector<int>>& awaited_by) {
  std::vector<int> open;
  for (const auto& [rank, lead] : leads) {
    if (lead.edge == Edge::apart) open.push_back(rank);
  }
  std::set<int> stuck(open.begin(), open.end());
  for (std::size_t i = 0; i < open.size(); ++i) {
    for (const int rank : awaited_by[open[i]]) {
      if (stuck.insert(rank).second) open.push_back(rank);
    }
  }
  return stuck.size() == leads.size();
}

}  // namespace

std::vector<Probe> start_probes(const Snapshot& mine, const Peers& peers) {
  std::vector<Probe> probes;
  int channel = -1;
  for (const Wait& wait : mine.waits) {
    if (std::exchange(channel, wait.channel) == wait.channel) continue;
    const Lead lead = lead_of(mine, peers, channel);
    if (lead.edge == Edge::apart) extend(probes.emplace_back(), {*lead.wait, mine.rank, mine.communicator});
  }
  return probes;
}

Followed follow(Probe probe, const Snapshot& mine, const Peers& peers, int ranks) {
  const Probe::Hop last = probe.path.back();
  // The sender chose this hop from a snapshot that is out of date.
  if (edge_for_probes(last.rank, last.wait, mine) == Edge::none) return {};
  if (mine.is_held) return {.crosses = true};
  return go_on(std::move(probe), mine, lead_of(mine, peers, last.wait.channel), ranks);
}

Followed take_over(Probe probe, const Snapshot& mine, const Peers& peers, int ranks) {
  constexpr int kAnyChannel = -1;
  return go_on(std::move(probe), mine, lead_of(mine, peers, kAnyChannel), ranks);
}

Knot find_knot(const Snapshot& mine, const Peers& peers) {
  const auto snapshot_of = [&](int rank) -> const Snapshot* {
    const auto found = peers.find(rank);
    return rank == mine.rank ? &mine : found != peers.end() ? &found->second : nullptr;
  };
  Knot knot = {.ranks = {mine.rank}};
  std::map<int, Lead> leads = {{mine.rank, {}}};
  std::map<int, std::vector<int>> awaited_by;
  std::uint32_t trace = 0;
  bool is_whole = true;
  for (std::size_t i = 0; i < knot.ranks.size(); ++i) {
    const Snapshot* own = snapshot_of(knot.ranks[i]);
    is_whole = is_whole && own != nullptr;
    if (own == nullptr) continue;
    if (own->waits.empty() || own->tasks == Tasks::may_move || own->has_data_under_way) return {};
    for (const Wait& wait : own->waits) {
      if (leads.try_emplace(wait.peer).second) knot.ranks.push_back(wait.peer);
      awaited_by[wait.peer].push_back(own->rank);
      const Snapshot* peer = snapshot_of(wait.peer);
      if (peer == nullptr) continue;
      const Edge edge = edge_of(own->rank, wait, *peer);
      if (edge == Edge::none) return {};
      if (edge > leads[own->rank].edge) leads[own->rank] = {&wait, edge};
      trace = kernels::mix(kernels::mix(trace, wait.peer), wait.stamp);
    }
  }
  if (!is_whole || !all_lead_apart(leads, awaited_by)) return knot;
  const auto start = std::ranges::find(leads, Edge::apart, [](const auto& lead) { return lead.second.edge; });
  Probe& cycle = knot.cycle.emplace();
  std::set<int> named;
  for (int rank = start->first; named.insert(rank).second; rank = leads[rank].wait->peer)
    extend(cycle, {*leads[rank].wait, rank, mine.communicator});
  cycle.trace = trace | 1;
  return knot;
}

std::string describe_cycle(const Probe& probe, const RankNames& name) {
  std::string text = "calls wait for each other in a cycle";
  const char* separator = ": ";
  const auto is_elsewhere = [&](const Probe::Hop& hop) {
    return hop.communicator != probe.path.front().communicator;
  };
  for (const Probe::Hop& hop : probe.path) {
    if (&hop == &probe.path.back() && probe.hops > probe.path.size())
      text += fmt::format("; {} more ranks wait", probe.hops - probe.path.size());
    text += fmt::format(
        "{}{} waits in {} for rank {}", std::exchange(separator, "; "),
        is_elsewhere(hop) ? fmt::format("on another communicator, its rank {}", hop.rank) : name(hop.rank),
        describe(hop.wait.call), hop.wait.peer);
  }
  if (std::ranges::any_of(probe.path, is_elsewhere))
    return text + "; all ranks must put the calls of communicators that share a stream in the same order";
  return text;
}

}  // namespace tutti::comm
