// Runs a schedule: rings, chains and trees are all lists of steps over links. Each lane of the control warp
// looks after one end of a link, first the receiving end of each role and then the sending ends.
//
// A result for all peers of a host may be multicast. It then lies in the sender's queue of MulticastSlots,
// and each link carries only a header that says where. Credit on all those links shows that such a slot is
// free.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/step_cursor.hpp"
#include "kernels/algorithms/direct.hpp"
#include "kernels/primitives/link.hpp"

namespace tutti::kernels {

TUTTI_INLINE const Schedule& schedule_of(const Work& work) {
  return *reinterpret_cast<const Schedule*>(&work + 1);
}

// Those that follow the schedule in its program.
TUTTI_INLINE const Step* steps_of(const Schedule& schedule, int route) {
  return reinterpret_cast<const Step*>(&schedule + 1) + route * schedule.steps;
}

// The values of ChannelState::phase.
enum StepPhase : std::uint8_t { kBeforeSteps, kInSteps };

class Steps {
 public:
  TUTTI_INLINE Steps(Block& block, const Work& work, int stripe)
      : block_(block), work_(work), stripe_(stripe) {
    each_lane(ends_, [&](int end) { links_[end] = block_.tables.links[table_index(end)]; });
    each_lane(first_lanes(CopyRing::kDepth), [&](int place) { inputs_[place] = nullptr; });
  }

  TUTTI_INLINE Outcome run() {
    if (block_.state.phase == kBeforeSteps) begin();
    StepCursor at(block_.state.cursor);
    Outcome outcome = Outcome::done;
    for (bool has_move = true; has_move; ++at.slice) {
      Move move{};
      has_move = at.seek(schedule_, steps_, [&](const Step& step, std::uint64_t offset) {
        move = {step, share_of(work_, chunk_of(schedule_, route_, step, at.repeat), stripe_)
                          .slice(offset, schedule_.slice_bytes)};
        return move.range.bytes > 0;
      });
      // The task is filled in while its data is on the way. The process may exit as soon as the call has
      // finished, so the last wait is for all data to leave.
      int prepared_place = -1;  // a copy for the host may take the place during the wait
      outcome = block_.await_lanes(
          work_,
          [&] {
            if (!has_move) return undeparted();
            if (prepared_place != block_.queue.next_place()) {
              if (const LaneMask ends = unconnected(move); ends != 0) return ends;
              prepare(move);
              prepared_place = block_.queue.next_place();
            }
            return missing(move);
          },
          [&](int end) { return wait_of(end); });
      if (!has_move || outcome != Outcome::done) break;
      submit(move);
    }
    block_.queue.drain();
    block_.state.cursor = at.packed();
    each_lane(ends_, [&](int end) { block_.tables.links[table_index(end)] = links_[end]; });
    return outcome;
  }

 private:
  // One step on one slice.
  struct Move {
    Step step;
    Range range;

    [[nodiscard]] TUTTI_INLINE bool has(Step::Flag flag) const { return (step.flags & flag) != 0; }
  };

  TUTTI_INLINE static bool is_sending(int end) { return end >= kLinkRoles; }
  [[nodiscard]] TUTTI_INLINE int table_index(int end) const {
    return schedule_link(block_.channel, 0, false) + end;
  }

  // How many bytes the partial results of so many bytes of elements take.
  [[nodiscard]] TUTTI_INLINE std::uint64_t as_partials(std::uint64_t bytes) const {
    return !schedule_.wide ? bytes : size_of(work_.type) == 1 ? bytes * 4 : bytes * 2;
  }
  [[nodiscard]] TUTTI_INLINE std::uint32_t bytes_on(int end, const Move& move) const {
    const bool is_partial = move.has(is_sending(end) ? Step::partial : Step::reduces);
    return static_cast<std::uint32_t>(is_partial ? as_partials(move.range.bytes) : move.range.bytes);
  }

  [[nodiscard]] TUTTI_INLINE bool may_multicast() const {
    return kHasMulticast && work_.multicast != Multicast::none;
  }
  // The sending ends whose data the move multicasts.
  [[nodiscard]] TUTTI_INLINE LaneMask multicast_ends(const Move& move) const {
    const bool multicasts = may_multicast() && !move.has(Step::partial) &&
                            move.range.bytes > kMaxLinkLLBytes &&
                            (move.step.sends & copies_.roles) == copies_.roles;
    return multicasts ? copies_.roles << kLinkRoles : 0;
  }
  [[nodiscard]] TUTTI_INLINE std::uint32_t multicast_offset() const {
    const std::uint32_t slot = block_.state.epoch & (copies_.slot_count - 1);
    return copies_.first + (block_.channel * copies_.slot_count + slot) * copies_.slot_bytes;
  }

  [[nodiscard]] TUTTI_INLINE SlotHeader header_for(int end, const Move& move, std::uint32_t vote) const {
    const bool is_multicast = (multicast_ends(move) >> end & 1) != 0;
    return {block_.state.hash, bytes_on(end, move), vote, is_multicast ? multicast_offset() + 1 : 0};
  }

  TUTTI_INLINE void begin() {
    block_.state.phase = kInSteps;
    // A rank that receives nothing may finish before a peer finds that their calls differ.
    if (stripe_ == 0 && (has_root(work_.collective) || work_.bytes == 0)) block_.record(work_);
    if (proposal_ != 0) on_one_lane([&] { store_word(&block_.memory.agreed, 1); });
  }

  [[nodiscard]] TUTTI_INLINE LaneMask unconnected(const Move& move) {
    return lanes_where(ends_of(move.step), [&](int end) {
      is_other_call_[end] = false;
      return !connect(links_[end], block_.tables.directory[table_index(end)]);
    });
  }

  // The ends that are not ready for the move.
  [[nodiscard]] TUTTI_INLINE LaneMask missing(const Move& move) {
    const LaneMask unready = lanes_where(ends_of(move.step), [&](int end) {
      if (is_sending(end)) return !has_cached_credit(links_[end]);
      SlotHeader header;
      if (!has_slot(links_[end], header)) return true;
      is_other_call_[end] = header.hash != block_.state.hash;
      if (may_multicast() && header.address != 0 && (copies_.roles >> end & 1) != 0 && !is_other_call_[end])
        block_.queue.claim().sources[0] = plain(copies_.own + header.address - 1);
      if (proposal_ != 0 && !is_other_call_[end] && header.label != proposal_)
        store_word(&block_.memory.agreed, 0);
      return is_other_call_[end];
    });
    if (unready != 0) return unready;
    return lacking_packets(block_.queue.packet_runs(), as_packets_ & move.step.receives, [&](int end) {
      return PacketRun{packets_of(links_[end]), links_[end].step, bytes_on(end, move)};
    });
  }

  [[nodiscard]] TUTTI_INLINE LaneMask undeparted() {
    return lanes_where(ends_ >> kLinkRoles << kLinkRoles, [&](int end) {
      is_other_call_[end] = false;
      return links_[end].end.slot_count != 0 && !has_departed(links_[end]);
    });
  }

  [[nodiscard]] TUTTI_INLINE std::uint64_t wait_of(int end) const {
    return wait_for(is_sending(end)       ? WaitKind::credit
                    : is_other_call_[end] ? WaitKind::mismatch
                                          : WaitKind::data,
                    table_index(end));
  }

  // The sources are the rank's input, its earlier partial result and what it receives. The destinations are
  // what it multicasts, its output and what it sends.
  TUTTI_INLINE void prepare(const Move& move) {
    const LaneMask receiving = move.step.receives;
    const LaneMask sending = sending_ends(move.step);
    const int inputs = move.has(Step::reads_input) ? 1 : 0;
    const int own_sources = inputs + (move.has(Step::reads_partials) ? 1 : 0);
    const LaneMask by_link = sending & ~multicast_ends(move);
    const int multicasts = by_link != sending ? 1 : 0;
    const int outputs = move.has(Step::writes_output) ? 1 : 0;
    const std::byte* input = work_.input + move.range.input;
    std::byte* output =
        work_.output + (move.has(Step::partial) ? as_partials(move.range.output) : move.range.output);
    // In place, an earlier task may still be reading what this one replaces.
    if (outputs > 0) {
      each_bit(
          lanes_where(first_lanes(CopyRing::kDepth), [&](int place) { return inputs_[place] == output; }),
          [&](int place) { block_.queue.await(place); });
    }
    each_lane(lane_bit(block_.queue.next_place()),
              [&](int place) { inputs_[place] = inputs > 0 ? input : nullptr; });

    CopyTask& task = block_.queue.claim();
    on_one_lane([&] {
      if (inputs > 0) task.sources[0] = plain(input, is_long_);
      if (own_sources > inputs)
        task.sources[inputs] = plain(schedule_.partials + as_partials(move.range.output));
      if (multicasts > 0) task.destinations[0] = multicast(copies_.all + multicast_offset());
      if (outputs > 0) task.destinations[multicasts] = plain(output, is_long_ && !move.has(Step::partial));
      task.scalars[0] = scalar_of(work_);
      task.bytes[0] = move.range.bytes;
    });
    each_lane(receiving | sending, [&](int end) {
      const LinkState& link = links_[end];
      const std::uint32_t bytes = bytes_on(end, move);
      if (is_sending(end)) {
        if (multicasts == 0 || (by_link >> end & 1) != 0)
          task.destinations[multicasts + outputs + lanes_before(by_link, end)] = operand_of(link, bytes);
        task.signals[end] = Signal::of(header_of(link), header_for(end, move, 0), link.step);
      } else {
        task.sources[own_sources + lanes_before(receiving, end)] = operand_of(link, bytes);
        task.signals[end] = Signal::of(link.end.credit, credit_for(link.step + 1));
      }
    });
    as_packets_ =
        lanes_where(receiving | sending, [&](int end) { return fits_ll(links_[end], bytes_on(end, move)); });
    to_wipe_ = lanes_where(receiving, [&](int end) { return needs_wipe(links_[end]); });
    block_.queue.describe({.args = {.sources = own_sources + bit_count(receiving),
                                    .destinations = multicasts + outputs + bit_count(by_link),
                                    .has_packets = as_packets_ != 0,
                                    .reduces = move.has(Step::reduces),
                                    .type = work_.type,
                                    .op = work_.op,
                                    .inputs = inputs,
                                    .is_partial = move.has(Step::partial),
                                    .is_wide = schedule_.wide,
                                    .ranks = static_cast<std::uint32_t>(block_.ranks)},
                           .longest = move.range.bytes,
                           .signals = (receiving & ~to_wipe_) | sending,
                           .fences = (sending & ~as_packets_) != 0,
                           .is_aliased = multicasts > 0});
  }

  TUTTI_INLINE void submit(const Move& move) {
    if (proposal_ != 0) [[unlikely]] {
      warp_sync();
      each_lane(sending_ends(move.step), [&](int end) {
        const std::uint32_t vote = load_word(&block_.memory.agreed) != 0 ? proposal_ : 0;
        block_.queue.claim().signals[end].data = bit_cast<HeaderData>(header_for(end, move, vote));
      });
    }
    block_.queue.submit();
    block_.note_news();
    block_.state.epoch += multicast_ends(move) != 0 ? 1 : 0;
    if (to_wipe_ != 0) [[unlikely]] {
      block_.queue.drain();
      each_lane(to_wipe_, [&](int end) { free_slot(links_[end]); });
    }
    each_lane(ends_of(move.step), [&](int end) {
      ++links_[end].step;
      links_[end].cached_credit -= is_sending(end) ? 1 : 0;
    });
  }

  Block& block_;
  const Work& work_;
  int stripe_;
  const MulticastSlots& copies_ = block_.tables.multicast;
  const Schedule& schedule_ = schedule_of(work_);
  const int route_ = route_of(schedule_, block_.channel);
  const Step* steps_ = schedule_.stored != nullptr ? schedule_.stored : steps_of(schedule_, route_);
  const bool is_long_ = work_.share_bytes > schedule_.slice_bytes* std::uint64_t{schedule_.slices};
  // A proposal to fuse travels with the data of channel 0, and turns to 0 at the first rank that has another.
  // Each rank's result depends on all ranks, so all come to the same verdict.
  const std::uint32_t proposal_ = block_.channel == 0 ? block_.part.proposal : 0;
  const LaneMask ends_ = schedule_.ends;
  // Of the prepared move: the ends that use the LL protocol, and those whose flags are due to be cleared.
  LaneMask as_packets_ = 0;
  LaneMask to_wipe_ = 0;
  PerLane<LinkState> links_;
  PerLane<bool> is_other_call_;
  PerLane<const std::byte*> inputs_;  // that the latest task in each place of the queue reads
};

}  // namespace tutti::kernels
