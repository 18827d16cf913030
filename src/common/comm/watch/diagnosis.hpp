// Says why a rank has stalled. Kernels accept no data of another call, so every mismatch ends as a stall,
// but so does a slow peer: these functions give a cause only where the snapshots prove one. They are pure.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/watch/wording.hpp"

namespace tutti::comm {

// Whether a rank makes a call that cannot be right with `peer` gone, and yet might not wait for it.
bool feeds(const Signature& call, int rank, int peer);

// The first number at which two ranks' tallies differ.
std::optional<std::uint32_t> find_dispute(std::span<const Tally> mine, std::span<const Tally> theirs);
// The same for two ranks, unless graphs make the order of the calls unknown to their hosts.
std::optional<std::uint32_t> dispute_of(const Snapshot& mine, const Snapshot& theirs);
// Whether `mine` has enqueued a collective that needs every rank, and `theirs` has not.
bool is_needed_and_absent(const Snapshot& mine, const Snapshot& theirs);

std::optional<std::string> find_mismatch(const Snapshot& mine, const Peers& peers, const RankNames& name);

}  // namespace tutti::comm
