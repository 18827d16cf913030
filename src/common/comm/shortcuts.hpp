// Recognises the launches for which the kernel has a shortcut.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "comm/batch.hpp"

namespace tutti::comm {

// For a launch that holds only this call. The preamble and the part are left to fill in.
std::optional<kernels::ShotProgram> shot_shortcut(const Resources& resources, const kernels::Work& work);

// For a launch that holds only these transfers. Leaves `errands` empty if they need the full algorithm.
void find_errands(const Resources& resources, std::span<const PlannedTransfer> transfers,
                  std::vector<kernels::Errand>& errands);

}  // namespace tutti::comm
