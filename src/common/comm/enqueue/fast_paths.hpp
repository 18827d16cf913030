// Recognises the launches for which the kernel has a fast path.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "comm/enqueue/planned.hpp"
#include "comm/state/resources.hpp"

namespace tutti::comm {

// For a launch that holds only these works: FastPath::ll_single, shots or none.
[[nodiscard]] kernels::FastPath direct_fast_path(const Resources& resources,
                                                 std::span<const PlannedWork> works);
// The preamble and the part are left to fill in.
kernels::ShotProgram shot_program(const Resources& resources);

// For a launch that holds only this call, unless that needs the full algorithm.
std::optional<kernels::StepsLLProgram> steps_ll_program(const Resources& resources,
                                                        const PlannedWork& planned);

// For a launch that holds only these transfers. Leaves `pairs` empty if they are not all short.
void find_p2p_pairs(const Resources& resources, std::span<const PlannedTransfer> transfers,
                    std::vector<kernels::P2pPair>& pairs);

// Slots are the smaller the more peers a block serves.
constexpr bool is_short_share(const transport::LinkShape& link, std::uint64_t share_bytes) {
  return share_bytes <= std::max(link.ll_bytes, std::min(link.slot_bytes / 2, kernels::kP2pFastBytes));
}

// For a launch that holds only these transfers, each in a queue of its own.
[[nodiscard]] bool suit_p2p_fast(const Resources& resources, std::span<const PlannedTransfer> transfers);

}  // namespace tutti::comm
