// A machine as people read it.
#pragma once

#include <string>

#include "topology/machine.hpp"

namespace tutti::topology {

// Sockets, NUMA nodes, PCI switches, GPUs with their links, and NICs, indented by depth. Each line ends in
// a newline.
std::string draw_tree(const Machine& machine);

}  // namespace tutti::topology
