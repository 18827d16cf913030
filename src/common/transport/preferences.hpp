// What the topology says of a rank: where it sits, and the best way to the other GPUs of its host.
#pragma once

#include <span>
#include <vector>

#include "memory/pinned_pool.hpp"
#include "topology/paths.hpp"
#include "transport/context.hpp"

namespace tutti::transport {

// Enough of the machine to place memory and threads near the device.
topology::Machine own_surroundings(const gpu::Device& device, const Settings& settings);

// The device's pool, with its blocks on the device's NUMA node. Whoever may be its first user asks here.
memory::PinnedPool& pool_near(gpu::Device& device, const Settings& settings);

// Collective. By rank, the nearest path worth taking from this one, whatever the driver and the settings
// allow. Both ranks of a pair get the same answer, since only the first rank of their host asks the topology.
std::vector<Path> preferred_paths(const Context& context, std::span<const topology::Nic> gpu_direct_nics);

}  // namespace tutti::transport
