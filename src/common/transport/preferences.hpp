// What the topology says of a rank: where it sits, and the best way to the other GPUs of its host.
#pragma once

#include <span>
#include <vector>

#include "memory/pinned_pool.hpp"
#include "topology/paths.hpp"
#include "transport/context.hpp"

namespace tutti::transport {

// Discovers just enough of the machine to place memory and threads near the device.
topology::Machine own_surroundings(const gpu::Device& device, const Settings& settings);

// Returns the device's pinned pool, set to allocate on the device's NUMA node. Any code that may be the
// pool's first user must get it here.
memory::PinnedPool& pool_near(gpu::Device& device, const Settings& settings);

// The ranks of a host share its CPU set, and those of all hosts that a machine passes for, such as
// containers, share that machine's cores.
int cores_of_rank(const Context& context);

// Collective. Returns, for each rank, the best path that the topology recommends from this one. The driver or
// the settings may still forbid it. Both ranks of a pair get the same answer, since only the first rank of
// their host asks the topology.
std::vector<Path> preferred_paths(const Context& context, std::span<const topology::Nic> gpu_direct_nics);

}  // namespace tutti::transport
