// Two shots: a reduce-scatter and an all-gather, pipelined through small slots that stay in cache.
//
// In round k a block pushes slice k of each peer's chunk into that peer's slot, combines slice k - 1 of its
// own chunk into its result slot, and gathers slice k - 2 from the peers' result slots. Then it signals
// once and waits for all. A round writes one side of the slots and reads the other, so that single signal
// says both "your data is here" and "my slots are free", and costs the round's only fence.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/direct.hpp"

namespace tutti::kernels {

// An all-gather has nothing to push, and a reduce-scatter nothing to gather.
constexpr int combine_lag(Collective collective) { return collective == Collective::all_gather ? 0 : 1; }

constexpr std::uint64_t two_shot_signals(Collective collective, std::uint64_t slices) {
  return slices - 1 + combine_lag(collective) + (collective == Collective::reduce_scatter ? 0 : 1);
}

class TwoShot {
 public:
  TUTTI_INLINE TwoShot(Block& block, const Work& work, int lane) : block_(block), work_(work), lane_(lane) {}

  // The state's cursor is the round, and starts at 0.
  TUTTI_INLINE Outcome run() const {
    const std::uint64_t lag = combine_lag(work_.collective);
    const std::uint64_t depth = two_shot_signals(work_.collective, 1);
    for (std::uint64_t& round = block_.state.cursor;; ++round) {
      const Range own = round >= lag ? slice(block_.rank, round - lag) : Range{};
      const Outcome outcome = await_ranks(block_, work_, [&](int peer) {
        aim(peer, own);
        return round == 0 || (has_signalled(block_, peer) && has_scalar(block_, work_, peer));
      });
      if (outcome != Outcome::done) return outcome;
      if (lag > 0) push(round);
      if (own.bytes > 0)
        combine(block_, work_, (keeps_result() ? 1 : 0) + (shares_result() ? 1 : 0), own.bytes);
      if (round > lag) gather(round - lag - 1);
      if (round >= depth && (round + 1 - depth) * block_.scratch.tables.slot_bytes >= work_.share_bytes)
        return outcome;
      signal_peers(block_, true);
    }
  }

 private:
  [[nodiscard]] TUTTI_INLINE Range slice(int owner, std::uint64_t index) const {
    const std::uint64_t most = block_.scratch.tables.slot_bytes;
    return owned_share(work_, owner, block_.ranks, lane_).slice(index * most, most);
  }

  // `age` is 0 for the side that this round writes and 1 for the side that it reads. The slot after those
  // of the ranks holds the owner's result.
  [[nodiscard]] TUTTI_INLINE std::byte* slot(int owner, int writer, std::uint32_t age) const {
    const std::size_t index = (block_.state.round - age) % 2 * (block_.ranks + 1) + writer;
    return reinterpret_cast<std::byte*>(&mailbox_of(block_, owner) + 1) +
           index * block_.scratch.tables.slot_bytes;
  }

  [[nodiscard]] TUTTI_INLINE bool keeps_result() const { return gets(work_, block_.rank, block_.rank); }
  [[nodiscard]] TUTTI_INLINE bool shares_result() const {
    return work_.collective == Collective::reduce ? !keeps_result()
                                                  : work_.collective != Collective::reduce_scatter;
  }

  // Fills in the operands that concern `peer`.
  TUTTI_INLINE void aim(int peer, const Range& own) const {
    Operands& operands = block_.scratch.operands;
    const int rank = block_.rank;
    if (gives(work_, peer, rank)) {
      operands.sources[reduces(work_.collective) ? peer : 0] =
          peer == rank ? work_.input + own.input : slot(rank, peer, 1);
    }
    if (peer != rank) return;
    std::byte* result = slot(rank, block_.ranks, 0);
    operands.destinations[0] = keeps_result() ? work_.output + own.output : result;
    operands.destinations[1] = result;
  }

  TUTTI_INLINE void push(std::uint64_t index) const {
    in_teams(block_.threads, block_.ranks - 1, [&](Team team, int i) {
      const int owner = block_.peer_at(i + 1);
      const Range range = slice(owner, index);
      if (range.bytes == 0 || !gives(work_, block_.rank, owner)) return;
      copy(team, slot(owner, block_.rank, 0), work_.input + range.input, range.bytes);
    });
  }

  TUTTI_INLINE void gather(std::uint64_t index) const {
    if (work_.collective == Collective::broadcast && block_.rank == work_.root && work_.input == work_.output)
      return;
    in_teams(block_.threads, block_.ranks - 1, [&](Team team, int i) {
      const int owner = block_.peer_at(i + 1);
      const Range range = slice(owner, index);
      if (range.bytes == 0 || !gets(work_, block_.rank, owner)) return;
      const bool has_it = work_.collective == Collective::broadcast && block_.rank == work_.root;
      copy(team, work_.output + range.output,
           has_it ? work_.input + range.input : slot(owner, block_.ranks, 1), range.bytes);
    });
  }

  Block& block_;
  const Work& work_;
  int lane_;
};

}  // namespace tutti::kernels
