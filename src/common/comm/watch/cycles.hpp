// Finds calls that wait for each other in a cycle. These functions are pure.
//
// A block needs all that it waits for before its launch can end, in whichever order it is served. So a wait
// is an edge to a peer's waits if that peer has stalled without being about to serve it. Each block follows
// one edge, and a probe follows the blocks. Only a block that waits for another call than its peer's starts
// one, and only the foremost of a cycle's gets its own back, so n ranks send about n log n.
//
// A rank that is held behind another communicator passes the probe to its rank in that one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/watch/wording.hpp"

namespace tutti::comm {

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

}  // namespace tutti::comm
