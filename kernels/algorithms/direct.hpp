// What the direct algorithms have in common. Each lane of the control warp looks after one rank.
//
// In each exchange every rank gets a header from every other. That checks that all make the same call, and
// keeps any from running more than one exchange ahead.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/shares.hpp"
#include "kernels/block.hpp"

namespace tutti::kernels {

TUTTI_INLINE std::uint64_t scalar_of(const Work& work) {
  if (!work.scalar_is_address || work.op != Operator::premul_sum) return work.scalar;
  return load_bytes(as_pointer(work.scalar), static_cast<int>(size_of(work.type)));
}

// The ranks that map each other's memory, as one channel sees them.
class Domain {
 public:
  TUTTI_INLINE explicit Domain(Block& own_block) : block(own_block) {
    const std::size_t offset = std::size_t{block.tables.area_bytes} * block.channel;
    own_ = block.tables.arenas[rank] + offset;
    each_lane(all, [&](int peer) { areas_[peer] = block.tables.arenas[peer] + offset; });
  }

  // Only the rank's own lane may ask for a peer's.
  [[nodiscard]] TUTTI_INLINE Mailbox& mailbox(int peer) const {
    return *reinterpret_cast<Mailbox*>(areas_[peer]);
  }
  [[nodiscard]] TUTTI_INLINE Mailbox& own_mailbox() const { return *reinterpret_cast<Mailbox*>(own_); }
  [[nodiscard]] TUTTI_INLINE std::uint32_t side() const { return block.state.epoch % 2; }

  // Numbers the peers from 0. Each rank and channel starts at another peer, which spreads the traffic.
  [[nodiscard]] TUTTI_INLINE int span_of(int peer) const {
    const int span = peer - rank - 1 + (peer < rank ? size : 0) + rotation_;
    return span < size - 1 ? span : span - (size - 1);
  }

  // A header of another call is never accepted. The block stalls, and the watchdog says why.
  template <class Contents>
  TUTTI_INLINE bool accept(const LoadedHeader& header, Contents& contents) const {
    return header.decode(contents, block.state.epoch) && contents.hash == block.state.hash;
  }

  // Waits until missing() returns no rank.
  template <class Missing>
  TUTTI_INLINE Outcome await(const Work& work, Missing missing) const {
    return block.await_lanes(work, missing, [&](int peer) { return wait_for(WaitKind::rank, peer); });
  }

  // The queue must be drained.
  TUTTI_INLINE void end_exchange() const {
    Mailbox& mine = own_mailbox();
    if (is_wipe_due(block.state.epoch, 2)) [[unlikely]] {
      wipe(own_warp(), mine.headers[side()], sizeof mine.headers[0]);
      wipe(own_warp(), mine.scalars[side()], sizeof mine.scalars[0]);
      wipe(own_warp(), mine.inbox[side()], sizeof mine.inbox[0]);
      warp_sync();
    }
    ++block.state.epoch;
  }

  // All ranks contribute if the collective reduces, and else one of them does. A switch makes one source of
  // all.
  [[nodiscard]] TUTTI_INLINE ReduceCopyArgs args_for(const Work& work, int destinations,
                                                     bool switch_sums = false) const {
    const auto sources = reduces(work.collective) && !switch_sums ? size : 1;
    return {.sources = sources,
            .destinations = destinations,
            .reduces = reduces(work.collective),
            .type = work.type,
            .op = work.op,
            .inputs = sources,
            .ranks = static_cast<std::uint32_t>(block.ranks)};
  }

  Block& block;
  const int rank = block.rank;
  const int size = block.ranks;
  const LaneMask all = first_lanes(size);
  const LaneMask peers = all & ~lane_bit(rank);

 private:
  int rotation_ = size > 2 ? block.channel % (size - 1) : 0;
  std::byte* own_;
  PerLane<std::byte*> areas_;
};

}  // namespace tutti::kernels
