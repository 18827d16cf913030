// The one kernel. Each block runs its channel's part of a program: the collectives in order, then the
// transfers. There is no second kernel to load, and one launch serves any mix of calls and ranks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/one_shot.hpp"
#include "kernels/steps.hpp"
#include "kernels/transfers.hpp"
#include "kernels/zero_copy.hpp"

namespace tutti::kernels {

struct Progress {
  bool finished;
  bool moved;
};

TUTTI_INLINE Outcome run_work(Block& block, const Work& work, int lane) {
  if (block.state.phase == 0) {
    ++block.state.calls;
    block.state.hash = mix(block.state.hash, work.signature);
    block.state.cursor = 0;
  }
  if (work.algorithm == Algorithm::steps) return Steps(block, work, lane).run();
  const Outcome outcome = work.algorithm == Algorithm::one_shot ? OneShot(block, work, lane).run()
                                                                : ZeroCopy(block, work, lane).run();
  if (outcome == Outcome::done) end_epoch(block);
  return outcome;
}

// Fills this block's shares of the output with NaNs, so that a failed call cannot pass as finished.
TUTTI_INLINE void poison(const Block& block, const Work& work, int lane) {
  if (work.collective == Collective::reduce && block.rank != work.root) return;
  if (work.collective == Collective::broadcast && block.rank == work.root && work.input == work.output)
    return;
  const int chunks = work.collective == Collective::reduce_scatter ? 1 : block.ranks;
  TUTTI_NO_UNROLL
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Range share = share_of(work, chunk, lane);
    if (share.bytes > 0) fill_with_ones(whole(block.threads), work.output + share.output, share.bytes);
  }
}

// Runs an item of the program with `run`, or poisons it once the block has failed. Returns false on a yield.
template <class Run, class Poison>
TUTTI_INLINE bool run_item(Block& block, Run run, Poison poison_it) {
  ChannelState& state = block.state;
  const Outcome outcome = (state.status & ChannelState::failed) != 0 ? Outcome::failed : run();
  if (outcome == Outcome::yielded) return false;
  block.threads.sync();
  if (outcome == Outcome::failed) {
    state.status |= ChannelState::failed;
    poison_it();
  }
  state.phase = 0;
  return true;
}

// Returns whether the block has finished.
TUTTI_INLINE bool run_part(Block& block, const std::byte* program, const Part& part) {
  std::uint32_t offset = part.work_offset;
  std::uint16_t& next = block.state.item;
  TUTTI_NO_UNROLL
  for (int item = 0; item < part.calls; ++item) {
    const Work& work = *reinterpret_cast<const Work*>(program + offset);
    offset += work.size;
    if (item < next) continue;
    const int lane = lane_of(block.channel, work.first_channel, part.channels);
    if (lane < work.channels &&
        !run_item(
            block, [&] { return run_work(block, work, lane); }, [&] { poison(block, work, lane); })) {
      return false;
    }
    ++next;
  }
  if (part.queues == 0 || next > part.calls) return true;
  const Transfers transfers(block, program, part);
  if (!run_item(
          block, [&] { return transfers.run(); }, [&] { transfers.poison(); }))
    return false;
  ++next;
  return true;
}

// A stream waits for its rank's bell after each pass that may yield. If no block did, the last rings it.
TUTTI_INLINE void end_pass(const Block& block, const Part& part, bool finished) {
  const std::uint32_t mine = finished ? 1 : 1 + (1U << 16);
  const std::uint32_t exits = fetch_add(&part.state->exits, mine) + mine;
  if (exits % (1U << 16) < part.blocks) return;
  fetch_add(&part.state->exits, 0 - exits);
  if (exits == part.blocks) store_word(&block.scratch.tables.bells[part.rank].word, 1);
}

// `index` counts the launch's blocks.
TUTTI_INLINE Progress run_block(const Threads& threads, Scratch& scratch, const std::byte* program, int index,
                                Pass pass) {
  const Part* parts = reinterpret_cast<const Part*>(program + sizeof(Preamble));
  int which = 0;
  for (; index >= parts[which].blocks; ++which) index -= parts[which].blocks;
  const Part& part = parts[which];
  const int channel =
      part.first_channel + index - (part.first_channel + index < part.channels ? 0 : part.channels);

  const int arenas = least(part.ranks, kMaxPeers);
  one_each(threads, static_cast<int>(offsetof(Tables, arenas) / 8) + arenas, [&](int i) {
    store_aligned_word(reinterpret_cast<std::byte*>(&scratch.tables), i,
                       load_aligned_word(reinterpret_cast<const std::byte*>(&part.state->tables), i));
  });
  Block block = {threads, scratch, part.rank, part.ranks, channel, pass, part.state->channels[channel]};
  if (!pass.resumes) block.state.item = 0;
  const std::uint32_t moves = block.state.moves;
  threads.sync();

  const bool finished = run_part(block, program, part);
  block.ring_peers();
  if (block.is_leader()) {
    part.state->channels[channel] = block.state;
    if (pass.may_yield) end_pass(block, part, finished);
  }
  return {finished, block.state.moves != moves};
}

}  // namespace tutti::kernels
