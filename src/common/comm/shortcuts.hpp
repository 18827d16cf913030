// Recognises the launches for which the kernel has a shortcut.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "comm/batch.hpp"

namespace tutti::comm {

[[nodiscard]] bool is_short_shot(const Resources& resources, const kernels::Work& work);
// For a launch that holds only short shots. The preamble and the part are left to fill in.
kernels::ShotProgram shot_program(const Resources& resources);

// For a launch that holds only this call, unless that needs the full algorithm.
std::optional<kernels::RelayProgram> relay_program(const Resources& resources, const PlannedWork& planned);

// For a launch that holds only these transfers. Leaves `errands` empty if they need the full algorithm.
void find_errands(const Resources& resources, std::span<const PlannedTransfer> transfers,
                  std::vector<kernels::Errand>& errands);

}  // namespace tutti::comm
