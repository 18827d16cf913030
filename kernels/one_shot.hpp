// One shot: each rank pushes its data as lines to all that need it, and each of those combines by itself.
// It takes one hop and no fence.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/direct.hpp"

namespace tutti::kernels {

class OneShot {
 public:
  TUTTI_INLINE OneShot(Block& block, const Work& work, int lane) : block_(block), work_(work), lane_(lane) {}

  TUTTI_INLINE Outcome advance(Combination& combination) const {
    std::uint8_t& phase = block_.state.phase;
    if (phase == kCombined) return Outcome::done;
    if (phase == kFresh) {
      push();
      block_.note_news();
      phase = kPushed;
    }
    const Outcome outcome = await_ranks(
        block_, work_, [&](int peer) { return has_header(peer); }, [&] { return collect(); });
    if (outcome != Outcome::done || !reduces(work_.collective) || !gets_result(block_.rank)) return outcome;
    combination = combination_of(block_, work_, 1, share(block_.rank).bytes);
    phase = kCombined;
    return Outcome::combine;
  }

 private:
  enum Phase : std::uint8_t { kFresh, kPushed, kCombined };

  [[nodiscard]] TUTTI_INLINE bool is_broadcast() const { return work_.collective == Collective::broadcast; }
  [[nodiscard]] TUTTI_INLINE bool gets_result(int rank) const {
    return work_.collective != Collective::reduce || rank == work_.root;
  }
  [[nodiscard]] TUTTI_INLINE Range share(int chunk) const {
    return share_of(work_, has_chunk_per_rank(work_.collective) ? chunk : 0, lane_);
  }
  // Where a rank's data lies among that of all.
  [[nodiscard]] TUTTI_INLINE std::uint32_t place_of(int sender) const {
    return is_broadcast() ? 0 : sender * static_cast<std::uint32_t>(work_.share_bytes);
  }
  [[nodiscard]] TUTTI_INLINE std::byte* lines(int sender, int receiver) const {
    return mailbox_of(block_, receiver).inbox[block_.state.epoch % 2] +
           std::size_t{place_of(sender)} * (kLineBytes / kLineData);
  }

  TUTTI_INLINE void push() const {
    const std::uint32_t epoch = block_.state.epoch;
    if (!is_broadcast() || block_.rank == work_.root) {
      in_teams(block_.threads, block_.ranks - 1, [&](Team team, int i) {
        const int peer = block_.peer_at(i + 1);
        if (!gets_result(peer)) return;
        const Range range = share(peer);
        send_lines(team, lines(block_.rank, peer), work_.input + range.input, static_cast<int>(range.bytes),
                   epoch);
      });
    }
    one_each(block_.threads, block_.ranks, [&](int peer) {
      if (peer == block_.rank) return;
      post(mailbox_of(block_, peer).headers[epoch % 2][block_.rank],
           {block_.state.hash, 0, scalar_of(work_), 0}, epoch);
    });
  }

  [[nodiscard]] TUTTI_INLINE bool has_header(int peer) const {
    Operands& operands = block_.scratch.operands;
    operands.sources[peer] = block_.scratch.staging + place_of(peer);
    if (peer == block_.rank) {
      operands.destinations[0] = work_.output + share(peer).output;
      operands.scalars[peer] = scalar_of(work_);
      return true;
    }
    Notice notice;
    const bool arrived = read_notice<false>(block_, mailbox_of(block_, block_.rank).headers, peer, notice);
    operands.scalars[peer] = notice.first;
    return arrived;
  }

  // Moves what has come to the output, or to scratch memory if it is yet to be reduced.
  [[nodiscard]] TUTTI_INLINE bool collect() const {
    if (!gets_result(block_.rank)) return true;
    bool complete = true;
    in_teams(block_.threads, is_broadcast() ? 1 : block_.ranks, [&](Team team, int i) {
      const int sender = is_broadcast() ? work_.root : i;
      const Range range = share(sender);
      std::byte* to =
          reduces(work_.collective) ? block_.scratch.staging + place_of(sender) : work_.output + range.output;
      if (sender == block_.rank) {
        copy_short(team, to, work_.input + range.input, range.bytes);
      } else {
        complete = complete && receive_lines(team, to, lines(sender, block_.rank),
                                             static_cast<int>(range.bytes), block_.state.epoch);
      }
    });
    return complete;
  }

  Block& block_;
  const Work& work_;
  int lane_;
};

}  // namespace tutti::kernels
