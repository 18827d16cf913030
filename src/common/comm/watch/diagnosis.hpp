// Says why a rank has stalled. Kernels accept no data of another call, so every mismatch ends as a stall,
// but so does a slow peer: these functions give a cause only where the snapshots prove one. They are pure.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/watch/snapshot.hpp"

namespace tutti::comm {

// From this many collectives on, a group's calls take different channels and so run side by side. Ranks may
// differ in how they form smaller groups.
inline constexpr std::size_t kSideBySide = 8;

// Gives "rank 3 (gpu-07)".
using RankNames = std::function<std::string(int rank)>;
// The latest answers, by rank.
using Peers = std::map<int, Snapshot>;

// As in "AllReduce(count 1000, float32, sum)".
std::string describe(const Signature& call);

// Whether a rank makes a call that cannot be right with `peer` gone, and yet might not wait for it.
bool feeds(const Signature& call, int rank, int peer);

// The first number at which two ranks' tallies differ.
std::optional<std::uint32_t> find_dispute(std::span<const Tally> mine, std::span<const Tally> theirs);
// Whether `mine` has enqueued a collective that needs every rank, and `theirs` has not.
bool is_needed_and_absent(const Snapshot& mine, const Snapshot& theirs);

std::optional<std::string> find_mismatch(const Snapshot& mine, const Peers& peers, const RankNames& name);

// Wait cycles.
//
// A block needs all that it waits for before its launch can end, in whichever order it is served. So a wait
// is an edge to a peer's waits if that peer has stalled without being about to serve it. Each block follows
// one edge, and a probe follows the blocks. Only a block that waits for another call than its peer's starts
// one, and only the foremost of a cycle's gets its own back, so n ranks send about n log n.
//
// A rank that is held behind another communicator passes the probe to its rank in that one.

// Each probe goes to the peer of its last hop.
std::vector<Probe> start_probes(const Snapshot& mine, const Peers& peers);

struct Followed {
  std::optional<Probe> onward;
  bool is_back = false;
  bool crosses = false;  // it goes on in the communicator that holds this one
};
Followed follow(Probe probe, const Snapshot& mine, const Peers& peers, int ranks);
// For a probe that has crossed from a communicator that this one holds.
Followed take_over(Probe probe, const Snapshot& mine, const Peers& peers, int ranks);

std::string describe_cycle(const Probe& probe, const RankNames& name);

// The ranks that this one waits for and that do not wait themselves, or do not answer.
std::vector<int> missing_ranks(const Snapshot& mine, const Peers& peers);
// Who is missing, and which call each rank is in.
std::string describe_delay(const Snapshot& mine, const Peers& peers, double seconds, const RankNames& name);
// What a rank does, as in "waits in AllReduce(count 1000, float32, sum) for rank 3".
std::string describe_activity(const Snapshot& snapshot);
std::vector<int> awaited_ranks(const Snapshot& snapshot);

}  // namespace tutti::comm
