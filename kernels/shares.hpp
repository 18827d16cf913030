// Which bytes of a collective belong to which rank and channel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/program.hpp"

namespace tutti::kernels {

// A range of the input and the matching range of the output.
struct Range {
  std::uint64_t input;
  std::uint64_t output;
  std::uint64_t bytes;

  // The part of at most `most` bytes that starts at `begin`. It is empty past the end.
  [[nodiscard]] constexpr Range slice(std::uint64_t begin, std::uint64_t most) const {
    return {input + begin, output + begin, begin < bytes ? least(bytes - begin, most) : 0};
  }
};

// In these each chunk has the call's count. In the others the chunks divide it.
constexpr bool has_chunk_per_rank(Collective collective) {
  return collective == Collective::reduce_scatter || collective == Collective::all_gather;
}

// `lane` counts the call's channels from 0.
constexpr Range share_of(const Work& work, std::uint64_t chunk, int lane) {
  const std::uint64_t skipped = has_chunk_per_rank(work.collective) ? 0 : chunk * work.channels;
  const Range whole = {work.collective == Collective::reduce_scatter ? chunk * work.bytes : 0,
                       work.collective == Collective::all_gather ? chunk * work.bytes : 0, work.bytes};
  return whole.slice((skipped + lane) * work.share_bytes, work.share_bytes);
}

// In the two-shot and zero-copy algorithms each chunk has an owner, which combines what some ranks give
// and passes it to those that get it.

constexpr bool gives(const Work& work, int rank, int owner) {
  if (work.collective == Collective::broadcast) return rank == work.root;
  return work.collective != Collective::all_gather || rank == owner;
}

constexpr bool gets(const Work& work, int rank, int owner) {
  if (work.collective == Collective::reduce) return rank == work.root;
  return work.collective != Collective::reduce_scatter || rank == owner;
}

// Among three or more ranks a broadcast's root owns nothing, so each byte leaves it only once.
constexpr int owner_count(Collective collective, int ranks) {
  return collective == Collective::broadcast && ranks > 2 ? ranks - 1 : ranks;
}

constexpr Range owned_share(const Work& work, int owner, int ranks, int lane) {
  if (owner_count(work.collective, ranks) == ranks) return share_of(work, owner, lane);
  return owner == work.root ? Range{} : share_of(work, owner > work.root ? owner - 1 : owner, lane);
}

}  // namespace tutti::kernels
