// Describes the host that this process runs on.
#pragma once

#include <span>
#include <string>

#include "base/settings.hpp"
#include "topology/machine.hpp"

namespace tutti::topology {

// The host, or what TUTTI_TOPO_FILE says of it. `gpus` are the PCI ids of the ranks on it: the result has
// them all, and the links among them, which are sought only if there are two GPUs to link.
//
// What a container or a hypervisor hides is flat, so only a bad file or id throws. Each source is read once
// per process. hwloc reads the environment then, so make the first call on a caller's thread.
Machine discover(const Settings& settings, std::span<const std::string> gpus = {});

// As much of that as ranks that use no NIC need. With one GPU or none, that is the GPU's NUMA node and CPUs,
// which spares hwloc's scan of the PCI bus: in a virtual machine it takes milliseconds for each device.
Machine discover_gpus(const Settings& settings, std::span<const std::string> gpus);

}  // namespace tutti::topology
