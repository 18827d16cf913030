// Calls that are planned but not yet launched.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/program.hpp"
#include "schedule/planner.hpp"

namespace tutti::comm {

struct PlannedWork {
  kernels::Work work;
  schedule::Plan plan;
  // How far from its two addresses it reads and writes.
  std::uint64_t input_bytes = 0;
  std::uint64_t output_bytes = 0;
  std::span<const kernels::Range> pieces;  // of a bundle
};

struct PlannedTransfer {
  kernels::Transfer transfer;
  kernels::Direction direction;
  bool is_first;  // of its batch with that peer and direction
  int peer;
  // Both ends give a transfer the same stage, and all ranks run stages in rising order. So a batch can be cut
  // into launches between any two stages without a deadlock.
  std::uint64_t stage;
};

}  // namespace tutti::comm
