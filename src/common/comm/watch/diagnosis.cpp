#include "comm/watch/diagnosis.hpp"

#include <algorithm>
#include <utility>

#include "kernels/program.hpp"

namespace tutti::comm {
namespace {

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
             return !wait.runs_as_transfers() && wait.channel == begun.channel && wait.number == begun.number;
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

std::optional<std::uint32_t> dispute_of(const Snapshot& mine, const Snapshot& theirs) {
  return mine.has_graphs || theirs.has_graphs ? std::nullopt : find_dispute(mine.tallies, theirs.tallies);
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
    if (wait.need == Wait::other_call && wait.runs_as_transfers())
      return explain_transfer(mine.rank, wait, name);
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

}  // namespace tutti::comm
