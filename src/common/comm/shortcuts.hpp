// Recognises the launches for which the kernel has a shortcut.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "comm/batch.hpp"

namespace tutti::comm {

// For a launch that holds only these works: Shortcut::shot, shots or none.
[[nodiscard]] kernels::Shortcut shot_shortcut(const Resources& resources, std::span<const PlannedWork> works);
// The preamble and the part are left to fill in.
kernels::ShotProgram shot_program(const Resources& resources);

// For a launch that holds only this call, unless that needs the full algorithm.
std::optional<kernels::RelayProgram> relay_program(const Resources& resources, const PlannedWork& planned);

constexpr bool is_errand(const transport::LinkShape& link, std::uint64_t share_bytes) {
  return share_bytes <= std::min(link.slot_bytes, kernels::kErrandBytes);
}

// For a launch that holds only these transfers, each in a queue of its own.
[[nodiscard]] bool are_errands(const Resources& resources, std::span<const PlannedTransfer> transfers);

}  // namespace tutti::comm
