// The general path, which runs any program. A block's control warp takes its channel's part of the
// collectives in order, or of the transfers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/one_shot.hpp"
#include "kernels/algorithms/p2p.hpp"
#include "kernels/algorithms/steps.hpp"
#include "kernels/algorithms/zero_copy.hpp"

namespace tutti::kernels {

template <Kernel K>
TUTTI_INLINE Outcome run_collective(Block& block, const Work& work, int stripe) {
  if (block.state.phase == 0) {
    ++block.state.calls;
    block.state.cursor = 0;
  }
  block.state.hash = block.tally.hash + work.signature;
  if (K == Kernel::direct || (K == Kernel::general && work.algorithm == Algorithm::two_shot_simple)) {
    // The ranks first learn whether all of them offer their buffers. If not, this goes on as TwoShot.
    Domain domain(block);
    Exchange exchange(domain, work);
    return ZeroCopy(domain, exchange, work, stripe).run();
  }
  if (!TUTTI_ON_GPU && work.algorithm == Algorithm::one_shot_simple)
    return OneShot<ShotsInOutboxes>(block, work, stripe).run();
  if (uses_ll(work.algorithm)) return OneShot<ShotsAsPackets>(block, work, stripe).run();
  if constexpr (K == Kernel::general && kHasWindows) {
    if ((work.input_reach | work.output_reach) != kUnreachable) return Steps<true>(block, work, stripe).run();
  }
  return Steps<false>(block, work, stripe).run();
}

// Fills this block's shares of the output with NaNs, so that a failed call cannot pass as finished.
TUTTI_INLINE void poison(const Block& block, const Work& work, int stripe) {
  if (!needs_result(work, block.rank)) return;
  if (work.collective == Collective::broadcast && block.rank == work.root && work.input == work.output)
    return;
  const int chunks = work.collective == Collective::reduce_scatter ? 1 : block.ranks;
  TUTTI_NO_UNROLL
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Range share =
        work.segments == 0 ? share_of(work, chunk, stripe) : segment_of(work, chunk * work.channels + stripe);
    if (share.bytes > 0) fill_with_ones(own_warp(), work.output + share.output, share.bytes);
  }
}

// Once a block has failed, all later calls of its rank do.
TUTTI_INLINE void fail_rank(Block& block) {
  block.state.status |= ChannelState::failed;
  TUTTI_NO_UNROLL
  for (int channel = lane_index(); channel < kMaxChannels; channel += kWarpThreads)
    block.memory.sequences[channel].has_failed = 1;
}

TUTTI_INLINE const Work* following(const Work* work) {
  return reinterpret_cast<const Work*>(reinterpret_cast<const std::byte*>(work) + work->size);
}

// Returns whether the block has finished.
template <Kernel K>
TUTTI_INLINE bool run_part(Block& block, const std::byte* program) {
  const Part& part = block.part;
  std::uint16_t& item = block.state.item;
  if (item > part.calls) return true;
  const auto* work = reinterpret_cast<const Work*>(program + part.work_offset);
  TUTTI_NO_UNROLL
  for (int skipped = 0; skipped < item; ++skipped) work = following(work);
  TUTTI_NO_UNROLL
  for (; item < part.calls; ++item, work = following(work)) {
    block.channel = opaque(block.channel);
    const int stripe = stripe_of(block.channel, work->first_channel, part.channels);
    if (stripe >= work->channels) continue;
    const Outcome outcome = block.refuses_item() ? Outcome::failed : run_collective<K>(block, *work, stripe);
    if (outcome == Outcome::yielded) return false;
    if (outcome == Outcome::failed) [[unlikely]] {
      fail_rank(block);
      poison(block, *work, stripe);
    }
    block.state.phase = 0;
  }
  block.channel = opaque(block.channel);
  if (part.queues != 0) {
    Transfers<K == Kernel::general> transfers(block, program);
    const Outcome outcome = block.refuses_item() ? Outcome::failed : transfers.run();
    if (outcome == Outcome::yielded) return false;
    if (outcome == Outcome::failed) [[unlikely]] {
      fail_rank(block);
      transfers.poison();
    }
    block.state.phase = 0;
  }
  ++item;
  block.channel = opaque(block.channel);
  // On a GPU the launch ends with this turn, and the other warps can end beside what is left to do.
  if (TUTTI_ON_GPU && !block.pass.is_task) block.queue.close();
  if (part.step.calls == 0) return true;
  TUTTI_NO_UNROLL
  for (int other = lane_index(); block.channel == part.first_channel && other < part.channels;
       other += kWarpThreads)
    advance_idle_tally(block.tally, part, other);
  on_one_lane([&] { advance_own_tally(block.tally, part, block.channel); });
  return true;
}

// A stream waits for its rank's doorbell after each pass that may yield. If no block did, the last one rings
// it.
TUTTI_INLINE void end_pass(const Block& block, bool finished) {
  const std::uint32_t mine = finished ? 1 : 1 + (1U << 16);
  const std::uint32_t exits = fetch_add(&block.memory.exits, mine) + mine;
  if (exits % (1U << 16) < block.part.blocks) return;
  fetch_add(&block.memory.exits, 0 - exits);
  if (exits == block.part.blocks) store_word(&block.tables.doorbells[block.rank].word, 1);
}

// A block's turn at a program. It lasts until the block has finished, or yields.
struct Turn {
  const std::byte* program;
  Start start;
  Pass pass;
  // The rest is for a task of a task list.
  const TaskWords* task_words = nullptr;
  std::uint64_t weight = 0;
  bool has_begun = false;
};

// What a turn, or a sweep over a block's tasks, has achieved.
enum class Progress : std::uint8_t { none, some, finished };

// Finds the rank and the channel that the block serves, and loads their state.
TUTTI_INLINE Block enter_block(CopyQueue& queue, const Turn& turn) {
  const auto* part = reinterpret_cast<const Part*>(turn.program + sizeof(Preamble));
  int index = turn.start.block;
  for (; index >= part->blocks; ++part) index -= part->blocks;
  const int channel =
      part->first_channel + index - (part->first_channel + index < part->channels ? 0 : part->channels);
  Block block = {queue, *part, turn.pass, channel, turn.task_words};
  // Another block may fail at any time, so one lane decides.
  if (one_lane_finds([&] { return block.memory.sequences[channel].has_failed != 0; }))
    block.state.status |= ChannelState::failed;
  if (!turn.pass.resumes) block.state.item = is_skipped(*part) ? part->calls + 1 : turn.start.item;
  return block;
}

TUTTI_INLINE void count_task(const Block& block, std::uint64_t weight) {
  on_one_lane([&] { store_word(&block.report().tasks, load_word(&block.report().tasks) + weight); });
}

template <Kernel K>
TUTTI_INLINE Progress take_turn(CopyQueue& queue, const Turn& turn) {
  Block block = enter_block(queue, turn);
  ChannelState& state = block.state;
  const bool is_task = K == Kernel::general && turn.pass.is_task;
  // The channel's position belongs to its collectives, so a task without any puts it aside.
  const bool borrows_state = is_task && block.part.calls == 0;
  if (borrows_state) state.phase = turn.has_begun ? kCopiedLocally : kBeforeTransfers;
  if (borrows_state || (is_task && !turn.has_begun)) state.item = 0;
  if (is_task && !turn.has_begun) count_task(block, turn.weight);

  const bool finished = run_part<K>(block, turn.program);

  const ChannelState before = !TUTTI_ON_GPU || is_task ? block.memory.channels[block.channel] : state;
  if (borrows_state) {
    state.item = before.item;
    state.phase = before.phase;
  }
  block.ring_doorbells();
  warp_sync();
  on_one_lane([&] {
    block.memory.channels[block.channel] = state;
    if (block.pass.may_yield) end_pass(block, finished);
  });
  if (is_task && finished) count_task(block, 0 - turn.weight);
  warp_sync();
  return finished ? Progress::finished : state.moves != before.moves ? Progress::some : Progress::none;
}

}  // namespace tutti::kernels
