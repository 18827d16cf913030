// Two shots: a reduce-scatter and an all-gather, pipelined slice by slice through the slots of an Exchange.
//
// A rank pushes each peer's chunk to that peer, reduces its own chunk and publishes the result, and gathers
// the results of the peers. Each of the three stages takes its next slice as soon as the peers allow it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/exchange.hpp"

namespace tutti::kernels {

class TwoShot {
 public:
  TUTTI_INLINE TwoShot(Domain& domain, Exchange& exchange, const Work& work, int stripe)
      : domain_(domain), exchange_(exchange), work_(work), stripe_(stripe) {}

  // The cursors are each stage's offset in the shares. A call of no bytes has one empty slice.
  TUTTI_INLINE Outcome run() {
    std::uint64_t& pushed = exchange_.push_cursor;
    std::uint64_t& reduced = domain_.block.state.cursor;
    std::uint64_t& gathered = exchange_.gather_cursor;
    const std::uint64_t end = work_.share_bytes + (work_.share_bytes == 0 ? 1 : 0);
    if (!has_pushes_) pushed = end;
    if (!has_results_) gathered = end;
    // What the last poll has found may allow more than one slice.
    for (bool polls = true; reduced < end || gathered < end; polls = false) {
      bool may_push = false;
      bool may_reduce = false;
      bool may_gather = false;
      const Outcome outcome = domain_.await(work_, [&] {
        if (polls) exchange_.poll();
        polls = true;
        const LaneMask push = exchange_.blocking_push();
        const LaneMask reduce = (has_pushes_ ? exchange_.silent | exchange_.blocking_consume() : 0) |
                                (has_results_ ? exchange_.blocking_publish() : 0);
        const LaneMask gather = exchange_.silent | exchange_.blocking_gather();
        may_push = pushed < end && push == 0;
        may_reduce = reduced < pushed && reduced < end && reduce == 0;
        may_gather = gathered < reduced && gathered < end && gather == 0;
        if (may_push || may_reduce || may_gather) return LaneMask{0};
        // The ranks that hold up the oldest slice are never waiting for this one, so no false cycle is
        // reported.
        return exchange_.silent != 0 ? exchange_.silent
               : gathered < reduced  ? gather
               : reduced < pushed    ? reduce
                                     : push;
      });
      if (outcome != Outcome::done) return outcome;
      if (may_reduce) reduce_slice(take(reduced));
      if (may_push) push_slice(take(pushed));
      if (exchange_.root_publishes()) reduced = pushed;
      if (may_gather) gather_slice(take(gathered));
    }
    if (!exchange_.switch_sums()) return Outcome::done;
    // A rank's memory leaves the switch when the rank goes. Its last gather shows that it outlived all sums.
    return domain_.await(work_, [&] {
      exchange_.poll();
      return exchange_.behind(&Counts::gathered, exchange_.own.gathered);
    });
  }

 private:
  TUTTI_INLINE std::uint64_t take(std::uint64_t& cursor) const {
    cursor += slice_bytes_;
    return cursor - slice_bytes_;
  }

  [[nodiscard]] TUTTI_INLINE Range slice(int owner, std::uint64_t offset) const {
    return owned_share(work_, owner, domain_.size, stripe_).slice(offset, slice_bytes_);
  }
  [[nodiscard]] TUTTI_INLINE std::uint32_t longest(std::uint64_t offset) const {
    return static_cast<std::uint32_t>(least<std::uint64_t>(work_.share_bytes - offset, slice_bytes_));
  }
  [[nodiscard]] TUTTI_INLINE bool shares_results() const {
    return work_.collective != Collective::reduce_scatter;
  }
  [[nodiscard]] TUTTI_INLINE bool is_broadcast_root() const {
    return work_.collective == Collective::broadcast && domain_.rank == work_.root;
  }

  TUTTI_INLINE void push_slice(std::uint64_t offset) {
    exchange_.push(has_data(work_, domain_.rank) ? longest(offset) : 0, is_long_, is_broadcast_root(),
                   [&](int owner) { return slice(owner, offset); });
  }

  TUTTI_INLINE void reduce_slice(std::uint64_t offset) {
    const int rank = domain_.rank;
    const Range own = slice(rank, offset);
    const bool keeps = receives(work_, rank, rank);
    // The root is the only peer of a broadcast between two ranks, and the only receiver of a reduce.
    const bool publishes =
        shares_results() && !(work_.collective == Collective::reduce && keeps) &&
        !(work_.collective == Collective::broadcast && domain_.size == 2 && rank != work_.root);
    CopyTask& task = domain_.block.queue.claim();
    const LaneMask contributors =
        reduces(work_.collective) ? domain_.all : lane_bit(has_pushes_ ? work_.root : rank);
    exchange_.add_inputs(task, contributors, plain(work_.input + own.input, is_long_));
    on_one_lane([&] {
      const bool multicasts = exchange_.multicasts_results();
      task.destinations[multicasts ? 1 : 0] = plain(work_.output + own.output, is_long_);
      task.destinations[keeps && !multicasts ? 1 : 0] = exchange_.next_result();
      task.bytes[0] = own.bytes;
    });
    exchange_.own.consumed += has_pushes_ ? 1 : 0;
    exchange_.own.published += has_results_ ? 1 : 0;
    exchange_.submit(task, {.args = domain_.args_for(work_, (keeps ? 1 : 0) + (publishes ? 1 : 0),
                                                     exchange_.switch_sums()),
                            .longest = own.bytes,
                            .fences = publishes,
                            .is_aliased = exchange_.multicasts_results()});
  }

  TUTTI_INLINE void gather_slice(std::uint64_t offset) {
    const bool needs = needs_result(work_, domain_.rank) && !is_broadcast_root() && shares_results();
    exchange_.gather(needs ? longest(offset) : 0, is_long_, [&](int owner) { return slice(owner, offset); });
  }

  Domain& domain_;
  Exchange& exchange_;
  const Work& work_;
  int stripe_;
  const std::uint32_t slice_bytes_ = exchange_.slot_bytes >> work_.slice_shift;
  const bool has_pushes_ = work_.collective != Collective::all_gather;
  // With sums in the switch, even a reduce-scatter publishes and gathers, but only empty slices.
  const bool has_results_ = shares_results() || exchange_.switch_sums();
  const bool is_long_ =
      work_.share_bytes > std::uint64_t{exchange_.slot_bytes} * domain_.block.tables.slot_count;
};

}  // namespace tutti::kernels
