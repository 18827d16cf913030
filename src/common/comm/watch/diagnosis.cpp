#include "comm/watch/diagnosis.hpp"

#include <algorithm>
#include <utility>

#include "kernels/program.hpp"

namespace tutti::comm {
namespace {

std::string grouping_advice() {
  return fmt::format("all ranks must form each group of {} or more collectives alike", kSideBySide);
}

// Call numbers wrap.
bool is_before(std::uint32_t a, std::uint32_t b) { return static_cast<std::int32_t>(a - b) < 0; }

const char* difference(const Signature& a, const Signature& b) {
  if (a.collective != b.collective) return "the collective";
  if (a.type != b.type) return "the type";
  if (a.count != b.count) return "the count";
  return a.op != b.op ? "the operator" : "the root";
}

struct Side {
  int rank;
  Signature call;
};

// Both ranks get the same words.
std::string disagree(Side a, Side b, const RankNames& name) {
  if (a.rank < b.rank) std::swap(a, b);
  return fmt::format("ranks disagree on {}: {} called {}, but {} called {}", difference(a.call, b.call),
                     name(a.rank), describe(a.call), name(b.rank), describe(b.call));
}

std::string explain_transfer(int rank, const Wait& wait, const RankNames& name) {
  if (wait.call.collective != Collective::receive || wait.announced.collective != Collective::send)
    return disagree({rank, wait.call}, {wait.peer, wait.announced}, name);
  const auto bytes = [](const Signature& call) { return call.count * size_of(call.type); };
  return fmt::format(
      "a transfer's ends differ in size: {} sends {} bytes ({} of {}), but {} receives {} ({} of {})",
      name(wait.peer), bytes(wait.announced), wait.announced.count, name_of(wait.announced.type), name(rank),
      bytes(wait.call), wait.call.count, name_of(wait.call.type));
}

// The collective that a rank enqueued in the place of `own`, if that cannot be its partner.
const Enqueued* find_rival(const Enqueued& own, const Snapshot& mine, const Snapshot& theirs) {
  const auto in_place = [&](const Snapshot& snapshot, bool with_data) -> const Enqueued* {
    const auto found = std::ranges::find_if(snapshot.enqueued, [&](const Enqueued& other) {
      return other.number == own.number && !is_transfer(other.call.collective) &&
             (other.call.count > 0) == with_data;
    });
    return found == snapshot.enqueued.end() ? nullptr : &*found;
  };
  if (const Enqueued* rival = in_place(theirs, true)) {
    // Within a group, collectives that are made of transfers may come in any place.
    const auto group_has = [&](auto fits) {
      return std::ranges::any_of(theirs.enqueued, [&](const Enqueued& other) {
        return other.group == rival->group && fits(other.call);
      });
    };
    const bool may_be_elsewhere = rival->call == own.call || group_has([](const Signature& call) {
                                    return is_made_of_transfers(call.collective);
                                  });
    return may_be_elsewhere && group_has([&](const Signature& call) { return call == own.call; }) ? nullptr
                                                                                                  : rival;
  }
  const Enqueued* empty = in_place(theirs, false);
  const bool stands_in =
      empty != nullptr && empty->call.collective == own.call.collective && in_place(mine, false) == nullptr;
  return stands_in ? empty : nullptr;
}

// Graphs make the order of the calls unknown to the hosts.
std::optional<std::uint32_t> dispute_of(const Snapshot& mine, const Snapshot& theirs) {
  return mine.has_graphs || theirs.has_graphs ? std::nullopt : find_dispute(mine.tallies, theirs.tallies);
}

// Only the hosts know of calls that end without a wait, such as a small Gather.
std::optional<std::string> compare_enqueued(const Snapshot& mine, const Snapshot& theirs,
                                            const RankNames& name) {
  if (mine.has_graphs || theirs.has_graphs) return std::nullopt;
  const std::optional<std::uint32_t> dispute = dispute_of(mine, theirs);
  for (const Enqueued& own : mine.enqueued) {
    const auto is_stalled = [&](const Wait& wait) { return wait.call == own.call; };
    const bool is_disputed = dispute && own.call.count > 0 && !is_before(*dispute, own.number);
    if (is_transfer(own.call.collective) || (!is_disputed && std::ranges::none_of(mine.waits, is_stalled)))
      continue;
    if (const Enqueued* rival = find_rival(own, mine, theirs)) {
      return fmt::format("{} as collective {}",
                         disagree({mine.rank, own.call}, {theirs.rank, rival->call}, name), own.number);
    }
  }
  return std::nullopt;
}

bool runs_side_by_side(const Snapshot& snapshot) {
  return std::ranges::any_of(snapshot.begun, [&](const Begun& begun) {
    return begun.first_channel != 0 && std::ranges::any_of(snapshot.waits, [&](const Wait& wait) {
             return !wait.is_transfer() && wait.channel == begun.channel && wait.number == begun.number;
           });
  });
}

// In a correct job a channel's nth call has the same hash on all ranks, however it was launched.
std::optional<std::string> compare_begun(const Snapshot& mine, const Snapshot& theirs,
                                         const RankNames& name) {
  const bool grouped_alike = runs_side_by_side(mine) == runs_side_by_side(theirs);
  const Begun* unexplained = nullptr;
  for (const Begun& own : mine.begun) {
    const auto other = std::ranges::find_if(theirs.begun, [&](const Begun& begun) {
      return begun.channel == own.channel && begun.number == own.number;
    });
    if (other == theirs.begun.end() || other->hash == own.hash) continue;
    // A bundle's count is that of all its calls.
    if (other->call != own.call && other->first_channel == own.first_channel &&
        own.first_channel != kernels::kBundled && grouped_alike)
      return disagree({mine.rank, own.call}, {theirs.rank, other->call}, name);
    if (unexplained == nullptr) unexplained = &own;
  }
  if (unexplained == nullptr) return std::nullopt;
  return fmt::format("{} and {} differ in their calls or groups up to {}: {}", name(mine.rank),
                     name(theirs.rank), describe(unexplained->call), grouping_advice());
}

// While either rank still moves, its blocks may yet show the two calls.
std::optional<std::string> compare_tallies(const Snapshot& mine, const Snapshot& theirs,
                                           const RankNames& name) {
  const std::optional<std::uint32_t> dispute = dispute_of(mine, theirs);
  const auto moves = [](const Snapshot& rank) { return !rank.is_idle && rank.waits.empty(); };
  if (!dispute || moves(mine) || moves(theirs)) return std::nullopt;
  return fmt::format(
      "ranks disagree on a call that is no longer recorded: {} and {} differ in collective {} or before",
      name(std::max(mine.rank, theirs.rank)), name(std::min(mine.rank, theirs.rank)), *dispute);
}

enum class Edge {
  none,   // the peer moves, or has served the wait, or is about to
  joint,  // it has stalled in the same collective
  apart,  // it has stalled in a call that must end before it can serve the wait
};

Edge edge_of(int rank, const Wait& wait, const Snapshot& peer) {
  if ((peer.waits.empty() && !peer.is_held) || wait.need == Wait::other_call) return Edge::none;
  for (const Wait& other : peer.waits) {
    if (other.channel != wait.channel || other.is_transfer() != wait.is_transfer()) continue;
    if (!wait.is_transfer() && other.number == wait.number) return Edge::joint;
    if (wait.is_transfer() && other.peer == rank &&
        (other.need == Wait::credit) != (wait.need == Wait::credit))
      return Edge::none;
  }
  const bool has_begun = !wait.is_transfer() && std::ranges::any_of(peer.begun, [&](const Begun& begun) {
    return begun.channel == wait.channel && !is_before(begun.number, wait.number);
  });
  return has_begun ? Edge::none : Edge::apart;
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
    const Edge edge = edge_of(mine.rank, wait, peer->second);
    if (edge > best.edge) best = {&wait, edge};
  }
  return best;
}

// Scrambled, since ranks tend to wait in the order of their numbers.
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

}  // namespace

bool feeds(const Signature& call, int rank, int peer) {
  if (call.collective == Collective::send) return call.root == peer;
  if (call.count == 0 || !has_root(call.collective)) return false;
  const bool spreads = call.collective == Collective::broadcast || call.collective == Collective::scatter;
  return call.root == (spreads ? rank : peer);
}

std::optional<std::uint32_t> find_dispute(std::span<const Tally> mine, std::span<const Tally> theirs) {
  std::optional<std::uint32_t> first;
  for (const Tally& own : mine) {
    const auto other = std::ranges::find(theirs, own.number, &Tally::number);
    if (other != theirs.end() && other->hash != own.hash && (!first || is_before(own.number, *first)))
      first = own.number;
  }
  return first;
}

bool is_needed_and_absent(const Snapshot& mine, const Snapshot& theirs) {
  if (mine.has_graphs || theirs.has_graphs) return false;
  return std::ranges::any_of(mine.enqueued, [&](const Enqueued& own) {
    const Collective collective = own.call.collective;
    return own.call.count > 0 && !is_transfer(collective) && !has_root(collective) &&
           is_before(theirs.collectives, own.number);
  });
}

std::optional<std::string> find_mismatch(const Snapshot& mine, const Peers& peers, const RankNames& name) {
  for (const Wait& wait : mine.waits) {
    if (wait.need == Wait::other_call && wait.is_transfer()) return explain_transfer(mine.rank, wait, name);
  }
  for (const auto compare : {compare_enqueued, compare_begun, compare_tallies}) {
    for (const auto& [rank, theirs] : peers) {
      if (auto text = compare(mine, theirs, name)) return text;
    }
  }
  for (const Wait& wait : mine.waits) {
    if (wait.need != Wait::other_call || !peers.contains(wait.peer)) continue;
    return fmt::format("{} called {}, but {} sent data of another call", name(mine.rank), describe(wait.call),
                       name(wait.peer));
  }
  return std::nullopt;
}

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
  // The sender went by an older snapshot.
  if (edge_of(last.rank, last.wait, mine) == Edge::none) return {};
  if (mine.is_held) return {.crosses = true};
  return go_on(std::move(probe), mine, lead_of(mine, peers, last.wait.channel), ranks);
}

Followed take_over(Probe probe, const Snapshot& mine, const Peers& peers, int ranks) {
  constexpr int kAnyChannel = -1;
  return go_on(std::move(probe), mine, lead_of(mine, peers, kAnyChannel), ranks);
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
  const bool only_collectives =
      std::ranges::none_of(probe.path, [](const Probe::Hop& hop) { return hop.wait.is_transfer(); });
  return only_collectives ? text + "; " + grouping_advice() : text;
}

}  // namespace tutti::comm
