// Which jobs and calls use an NVSwitch's multicast.
#pragma once

#include <cstddef>

#include "abi/program.hpp"
#include "schedule/planner.hpp"

namespace tutti::schedule {

// Two ranks of a host would only send their data to themselves as well.
inline constexpr int kFewestMulticastRanks = 3;

// What a job would have the switch do, if its GPUs can. All ranks get the same.
kernels::Multicast wanted_multicast(const Planner& planner, NvlsChoice choice);

// Where a rank's slots lie among those of its host, and how many bytes all of those take.
struct MulticastLayout {
  kernels::MulticastSlots slots{};  // without their addresses
  std::size_t bytes = 0;
};
MulticastLayout multicast_layout(const CommLayout& layout, int rank, kernels::Multicast use);

// The shape has the limits that the application gave, and not a tuner's.
kernels::Multicast multicast_of(const CommLayout& layout, const Shape& shape, const Plan& plan);

}  // namespace tutti::schedule
