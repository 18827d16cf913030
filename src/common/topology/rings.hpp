// The order of a host's ranks in each channel's ring.
#pragma once

#include <vector>

#include "topology/paths.hpp"

namespace tutti::topology {

// Positions in `paths`. It starts with 0, and the last sends to the first.
using RingOrder = std::vector<int>;

// Ranks that share a GPU are neighbours. Where GPUs have links of their own to each other, the first
// channels use different ones, and later channels repeat those rings. Otherwise a ring leaves each switch
// and each socket once.
//
// The result depends on the arguments alone. Containers can show ranks different machines, so ranks that
// must agree use one rank's `paths`.
std::vector<RingOrder> ring_orders(const Paths& paths, int channels);

}  // namespace tutti::topology
