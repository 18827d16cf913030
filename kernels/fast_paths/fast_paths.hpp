// The smallest calls spend their time on instructions, not on memory. So when a launch holds only such calls,
// the host names a fast path for it: a few straight lines of code, which all threads of a block run together.
//
// A fast path speaks the same protocol as the general path. If it meets anything unusual, a long wait
// included, it leaves the state from which that goes on. Sending the same packets twice does no harm.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/fast_paths/chores.hpp"
#include "kernels/fast_paths/ll_batch.hpp"
#include "kernels/fast_paths/p2p_fast.hpp"
#include "kernels/fast_paths/p2p_ll.hpp"
#include "kernels/fast_paths/steps_ll.hpp"

namespace tutti::kernels {

// In a block's shared memory.
union FastPathMemory {
  PeerSpans spans[2];
  P2pShare shares[kMaxPeers];
  StepsLLMemory steps;
};

TUTTI_INLINE void move_word(const WordMove& move) {
  if (move.multicast == Multicast::none) store_word(move.to, load_word(move.from));
  if (!kHasMulticast) return;
  if (move.multicast == Multicast::results) multicast_word(move.to, load_word(move.from));
  if (move.multicast == Multicast::sums) {
    store_word(move.to,
               switch_sum_word(multicast(as_pointer(address_of(move.from))), {.type = DataType::float32}, 0));
  }
}

// Returns whether the block has finished. If not, `start` says where the general path goes on. fetch()
// returns a copy of the program in shared memory, which is complete after the next barrier.
template <class Fetch>
TUTTI_INLINE bool try_fast_path(const Threads& threads, FastPathMemory& memory, const std::byte* program,
                                Start& start, Fetch fetch) {
  const FastPath path = reinterpret_cast<const Preamble*>(program)->fast_path;
  const Part& part = *reinterpret_cast<const Part*>(program + sizeof(Preamble));
  if (is_skipped(part)) [[unlikely]]
    return true;

  bool done = true;
  Tally tally{};
  if (path == FastPath::ll_single) {
    done = run_ll_single(threads, *reinterpret_cast<const ShotProgram*>(program), start.block);
  } else if (path == FastPath::p2p_ll) {
    const auto& p2p = *reinterpret_cast<const P2pLLProgram*>(program);
    const P2pPair& pair = reinterpret_cast<const P2pPair*>(&p2p + 1)[start.block];
    start.block = pair.channel - part.first_channel;
    tally = part.state->sequences[pair.channel].tally;
    done = run_p2p_ll(threads, p2p, pair);
  } else if (path == FastPath::p2p_fast) {
    const auto& p2p = *reinterpret_cast<const P2pFastProgram*>(program);
    const int channel = p2p.channels[start.block];
    start.block = channel - part.first_channel;
    tally = part.state->sequences[channel].tally;
    done = P2pFast(threads, memory.shares, p2p, channel).run();
  } else if (path == FastPath::ll_batch) {
    const int channel = part.first_channel + start.block;
    ChannelState state = part.state->channels[channel];
    const Sequence sequence = part.state->sequences[channel];
    const std::byte* nearby = fetch();
    tally = sequence.tally;
    state.hash = tally.hash;
    done = threads.all(sequence.has_failed == 0) &&
           run_ll_batch(threads, memory.spans, *reinterpret_cast<const ShotProgram*>(nearby), channel, state,
                        start);
  } else if (path == FastPath::steps_ll) {
    tally = part.state->sequences[part.first_channel + start.block].tally;
    done =
        run_steps_ll(threads, memory.steps, *reinterpret_cast<const StepsLLProgram*>(program), start.block);
  } else if (path == FastPath::chores) {
    run_chores(threads, *reinterpret_cast<const ChoreProgram*>(program));
  } else {
    one_each(threads, kMaxPeers, [&](int i) {
      const WordMove move = reinterpret_cast<const MoveProgram*>(generic(program))->moves[i];
      if (move.to != nullptr) move_word(move);
    });
  }
  // The vote publishes the state that the fast path leaves. It also shows nvcc that the threads are together
  // again, without which all that follows needs more registers.
  if (!threads.all(done)) return false;
  if (path != FastPath::ll_single && part.step.calls != 0) {
    advance_idle_tallies(tally, threads, part, part.first_channel + start.block);
    if (threads.index() == 0) advance_own_tally(tally, part, part.first_channel + start.block);
  }
  return true;
}

}  // namespace tutti::kernels
