// Which bytes of a collective belong to which rank and channel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/program.hpp"

namespace tutti::kernels {

// In these each chunk has the call's count. In the others the chunks divide it.
constexpr bool has_chunk_per_rank(Collective collective) {
  return collective == Collective::reduce_scatter || collective == Collective::all_gather;
}

// `stripe` counts the call's channels from 0.
constexpr Range share_of(const Work& work, std::uint64_t chunk, int stripe) {
  const std::uint64_t skipped = has_chunk_per_rank(work.collective) ? 0 : chunk * work.channels;
  const Range whole = {work.collective == Collective::reduce_scatter ? chunk * work.bytes : 0,
                       work.collective == Collective::all_gather ? chunk * work.bytes : 0, work.bytes};
  return whole.slice((skipped + stripe) * work.share_bytes, work.share_bytes);
}

// What one rank may put into a peer's inbox.
constexpr std::uint32_t shot_slice_bytes(int ranks) {
  return kInboxData / (ranks <= 2 ? 2 : ranks <= 4 ? 4 : ranks <= 8 ? 8 : ranks <= 16 ? 16 : kMaxPeers);
}

// What one rank may put into its outbox for each peer, or for all of them.
constexpr std::uint32_t outbox_slice_bytes(Collective collective, int ranks) {
  return collective == Collective::reduce_scatter ? shot_slice_bytes(ranks) * (kOutboxBytes / kInboxData)
                                                  : kOutboxBytes;
}

// Whether a call only moves data, or makes a reduction that every kernel has.
constexpr bool is_common(Collective collective, DataType type, Operator op) {
  if (!reduces(collective)) return true;
  if (size_of(type) == 1 || type == DataType::float64) return false;
  return op == Operator::sum || (op == Operator::avg && is_floating(type));
}

// Whether the fast paths can make the shots of such a call.
constexpr bool has_fast_shots(int ranks, Collective collective, DataType type, Operator op) {
  return ranks <= kFastPathRanks && is_common(collective, type, op);
}

// Whether a switch can make such a reduction. It accumulates in float32, but rounds before an average is
// divided. That is harmless only for a power of two, and in a type with the range of float32.
constexpr bool has_switch_sum(int ranks, DataType type, Operator op) {
  const bool has_full_range = type == DataType::float32 || type == DataType::bfloat16;
  if (op == Operator::avg) return has_full_range && (ranks & (ranks - 1)) == 0;
  return op == Operator::sum && (has_full_range || type == DataType::float16);
}

// Whether a rank uses its input, and its output.
constexpr bool has_data(const Work& work, int sender) {
  return work.collective != Collective::broadcast || sender == work.root;
}

constexpr bool needs_result(const Work& work, int receiver) {
  return work.collective != Collective::reduce || receiver == work.root;
}

// In the two-shot and zero-copy algorithms each chunk has an owner, which reduces what some ranks contribute
// and passes it to those that receive it.

constexpr bool contributes(const Work& work, int rank, int owner) {
  if (work.collective == Collective::broadcast) return rank == work.root;
  return work.collective != Collective::all_gather || rank == owner;
}

constexpr bool receives(const Work& work, int rank, int owner) {
  if (work.collective == Collective::reduce) return rank == work.root;
  return work.collective != Collective::reduce_scatter || rank == owner;
}

// Among three or more ranks a broadcast's root owns nothing, so each byte leaves it only once.
constexpr int owner_count(Collective collective, int ranks) {
  return collective == Collective::broadcast && ranks > 2 ? ranks - 1 : ranks;
}

constexpr Range owned_share(const Work& work, int owner, int ranks, int stripe) {
  if (owner_count(work.collective, ranks) == ranks) return share_of(work, owner, stripe);
  return owner == work.root ? Range{} : share_of(work, owner > work.root ? owner - 1 : owner, stripe);
}

}  // namespace tutti::kernels
