#include "comm/monitor/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

namespace tutti::comm {
namespace {

const char* difference(const Signature& a, const Signature& b) {
  if (a.collective != b.collective) return "the collective";
  if (a.type != b.type) return "the type";
  if (a.count != b.count) return "the count";
  if (a.options != b.options)
    return ((a.options ^ b.options) & Signature::kBias) != 0 ? "the bias" : "the config";
  return a.op != b.op ? "the operator" : "the root";
}

struct Side {
  int rank;
  Signature call;
};

// The text is the same whichever of the two ranks writes it.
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

// The hosts know the order of the calls unless graphs replay them.
std::optional<std::string> compare_enqueued(const Snapshot& mine, const Snapshot& theirs,
                                            const RankNames& name) {
  if (mine.has_graphs || theirs.has_graphs) return std::nullopt;
  for (const Enqueued& own : mine.enqueued) {
    const auto other = std::ranges::find_if(theirs.enqueued, [&](const Enqueued& enqueued) {
      return enqueued.number == own.number && !is_transfer(enqueued.call.collective);
    });
    if (is_transfer(own.call.collective) || other == theirs.enqueued.end() || other->call == own.call)
      continue;
    return fmt::format("{} as collective {}",
                       disagree({mine.rank, own.call}, {theirs.rank, other->call}, name), own.number);
  }
  return std::nullopt;
}

// For ranks whose difference lies in calls that neither has on record.
std::string differ_up_to(const std::string& bound, const Snapshot& mine, const Snapshot& theirs,
                         const RankNames& name) {
  const auto& [a, b] = mine.rank > theirs.rank ? std::tie(mine, theirs) : std::tie(theirs, mine);
  return fmt::format("ranks disagree on {} or an earlier call: {} {}, and {} {}", bound, name(a.rank),
                     describe_activity(a), name(b.rank), describe_activity(b));
}

// In a correct job a channel's nth call has the same hash on all ranks, however it was launched.
std::optional<std::string> compare_begun(const Snapshot& mine, const Snapshot& theirs,
                                         const RankNames& name) {
  const Begun* unexplained = nullptr;
  for (const Begun& own : mine.begun) {
    const auto other = std::ranges::find_if(theirs.begun, [&](const Begun& begun) {
      return begun.channel == own.channel && begun.number == own.number;
    });
    if (other == theirs.begun.end() || other->hash == own.hash) continue;
    if (other->call != own.call) return disagree({mine.rank, own.call}, {theirs.rank, other->call}, name);
    if (unexplained == nullptr) unexplained = &own;
  }
  if (unexplained == nullptr) return std::nullopt;
  return differ_up_to(describe(unexplained->call), mine, theirs, name);
}

std::optional<std::string> compare_tallies(const Snapshot& mine, const Snapshot& theirs,
                                           const RankNames& name) {
  std::optional<std::uint32_t> first;
  for (const Tally& own : mine.tallies) {
    const auto other = std::ranges::find(theirs.tallies, own.calls, &Tally::calls);
    if (other != theirs.tallies.end() && other->hash != own.hash && (!first || precedes(own.calls, *first)))
      first = own.calls;
  }
  if (!first) return std::nullopt;
  return differ_up_to(fmt::format("collective {}", *first), mine, theirs, name);
}

// The comparisons that can name the mismatched calls come first.
constexpr std::array kComparisons = {compare_enqueued, compare_begun, compare_tallies};

}  // namespace

bool feeds(const Signature& call, int rank, int peer) {
  if (call.collective == Collective::send) return call.root == peer;
  if (call.count == 0 || !has_root(call.collective)) return false;
  const bool spreads = call.collective == Collective::broadcast || call.collective == Collective::scatter;
  return call.root == (spreads ? rank : peer);
}

bool is_needed_and_absent(const Snapshot& mine, const Snapshot& theirs) {
  if (mine.has_graphs || theirs.has_graphs) return false;
  return std::ranges::any_of(mine.enqueued, [&](const Enqueued& own) {
    const Collective collective = own.call.collective;
    return own.call.count > 0 && !is_transfer(collective) && !has_root(collective) &&
           precedes(theirs.collectives, own.number);
  });
}

std::optional<std::string> compare_calls(const Snapshot& mine, const Snapshot& theirs,
                                         const RankNames& name) {
  for (const auto compare : kComparisons) {
    if (auto text = compare(mine, theirs, name)) return text;
  }
  return std::nullopt;
}

std::optional<std::string> find_mismatch(const Snapshot& mine, const Peers& peers, const RankNames& name) {
  for (const Wait& wait : mine.waits) {
    if (wait.need == Wait::other_call && wait.call.collective == Collective::receive)
      return explain_transfer(mine.rank, wait, name);
  }
  for (const auto compare : kComparisons) {
    for (const auto& [rank, theirs] : peers) {
      if (auto text = compare(mine, theirs, name)) return text;
    }
  }
  for (const Wait& wait : mine.waits) {
    if (wait.need != Wait::other_call || !peers.contains(wait.peer)) continue;
    if ((wait.runs_as_transfers() || wait.announced != Signature{}) && wait.announced != wait.call)
      return explain_transfer(mine.rank, wait, name);
    return fmt::format("{} called {}, but {} sent data of another call", name(mine.rank), describe(wait.call),
                       name(wait.peer));
  }
  return std::nullopt;
}

}  // namespace tutti::comm
