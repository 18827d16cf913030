// Runs a schedule: rings, chains and trees are all lists of steps over links. Each lane of the control warp
// looks after one end of a link, first the receiving end of each role and then the sending ends.
//
// A result for all peers of a host may be multicast. It then lies in the sender's queue of MulticastSlots,
// and each link carries only a header that says where. Credit on all those links shows that such a slot is
// free.
//
// With zero copy on a network, a step is sent from the buffer in which it lies anyway, and a result may
// arrive in the output. The host allows only buffers whose slices keep their contents until the peers have
// them.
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

// Without `Shows` it leaves out zero copy, whose tests would slow the other calls by a tenth.
template <bool Shows>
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
              prepare(move.anew());
              prepared_place = block_.queue.next_place();
            }
            const LaneMask ends = missing(move);
            if (ends != 0 || has_expected_place(move)) return ends;
            prepared_place = -1;
            return LaneMask{move.step.receives};
          },
          [&](int end) { return wait_of(end); });
      if (!has_move || outcome != Outcome::done) break;
      submit(move.anew());
    }
    block_.queue.drain();
    block_.state.cursor = at.packed();
    if (Shows && outcome != Outcome::yielded)
      each_lane(ends_, [&](int end) { take_back_buffers(links_[end], outcome == Outcome::failed); });
    // The other fields would take registers all along.
    each_lane(ends_, [&](int end) {
      LinkState& stored = block_.tables.links[table_index(end)];
      stored.end = links_[end].end;
      stored.step = links_[end].step;
      stored.cached_credit = links_[end].cached_credit;
    });
    return outcome;
  }

 private:
  // One step on one slice.
  struct Move {
    Step step;
    Range range;

    [[nodiscard]] TUTTI_INLINE bool has(Step::Flag flag) const { return (step.flags & flag) != 0; }
    // What follows from a copy is not worked out ahead of a wait, where it would take registers.
    [[nodiscard]] TUTTI_INLINE Move anew() const {
      Move copy = *this;
      if (!Shows) return copy;
      copy.step.flags = opaque(step.flags);
      copy.step.receives = opaque(step.receives);
      copy.step.sends = opaque(step.sends);
      return copy;
    }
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
    return {block_.state.hash, bytes_on(end, move), vote,
            is_multicast              ? multicast_offset() + 1
            : move.has(Step::partial) ? 0
                                      : place_in_buffer(links_[end], move.range.output)};
  }

  // The buffer from which a network can take what the move sends, if any. The host has made sure that a
  // partial result of the input alone has the input's bits.
  [[nodiscard]] TUTTI_INLINE const std::byte* source_of(const Move& move) const {
    if (!Shows) return nullptr;
    if ((shown_ & Step::reads_input) != 0 && move.step.receives == 0) return work_.input + move.range.input;
    return (shown_ & move.step.flags & Step::writes_output) != 0 ? work_.output + move.range.output : nullptr;
  }

  // A move is prepared for its data to arrive as the last result on its link did: in the slot or in the
  // output.
  [[nodiscard]] TUTTI_INLINE bool has_expected_place(const Move& move) {
    if (!Shows || move.has(Step::reduces)) return true;
    const LaneMask changed = lanes_where(move.step.receives, [&](int end) { return is_in_output_[end]; }) ^
                             (in_output_ & move.step.receives);
    in_output_ ^= changed;
    return changed == 0;
  }

  TUTTI_INLINE void begin() {
    block_.state.phase = kInSteps;
    // A rank that receives nothing may finish before a peer finds that their calls differ.
    if (stripe_ == 0 && (has_root(work_.collective) || work_.bytes == 0)) block_.record(work_);
    if (proposal_ != 0) on_one_lane([&] { store_word(&block_.memory.agreed, 1); });
    if (!Shows || (shown_ & Step::writes_output) == 0) return;
    const std::uint64_t bytes = work_.bytes * (work_.collective == Collective::all_gather ? block_.ranks : 1);
    each_lane(ends_ & first_lanes(kLinkRoles), [&](int end) {
      if (links_[end].end.has(LinkEnd::zero_copy))
        offer_buffer(links_[end], {block_.state.hash, kWholeCall, address_of(work_.output), bytes});
    });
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
      if (Shows) is_in_output_[end] = is_in_buffer(links_[end], header);
      if (may_multicast() && header.address != 0 && (copies_.roles >> end & 1) != 0 && !is_other_call_[end])
        block_.queue.claim().sources[0] = plain(copies_.own + header.address - 1);
      if (proposal_ != 0 && !is_other_call_[end] && header.label != proposal_)
        store_word(&block_.memory.agreed, 0);
      return is_other_call_[end];
    });
    if (unready != 0) return unready;
    return lacking_packets(block_.queue.packet_runs(), awaited_packets_, [&](int end) {
      return PacketRun{packets_of(links_[end]), links_[end].step, bytes_on(end, move)};
    });
  }

  [[nodiscard]] TUTTI_INLINE LaneMask undeparted() {
    return lanes_where(ends_ >> kLinkRoles << kLinkRoles, [&](int end) {
      is_other_call_[end] = false;
      return !has_departed(links_[end]);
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
    const LaneMask from_buffer = source_of(move) == nullptr ? 0 : lanes_where(sending, [&](int end) {
      return can_skip_slot(links_[end], move.range.bytes);
    });
    const LaneMask by_link = sending & ~multicast_ends(move) & ~from_buffer;
    const int multicasts = multicast_ends(move) != 0 ? 1 : 0;
    const std::byte* input = work_.input + move.range.input;
    std::byte* output =
        work_.output + (move.has(Step::partial) ? as_partials(move.range.output) : move.range.output);
    const bool is_there =
        Shows && !move.has(Step::reduces) && (inputs > 0 ? input == output : (in_output_ & receiving) != 0);
    const int outputs = move.has(Step::writes_output) && !is_there ? 1 : 0;
    const int destinations = multicasts + outputs + bit_count(by_link);
    const std::uint64_t moved = !Shows || destinations > 0 ? move.range.bytes : 0;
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
      task.bytes[0] = moved;
    });
    each_lane(receiving | sending, [&](int end) {
      const LinkState& link = links_[end];
      const std::uint32_t bytes = bytes_on(end, move);
      if (is_sending(end)) {
        if (by_link == sending || (by_link >> end & 1) != 0)
          task.destinations[multicasts + outputs + lanes_before(by_link, end)] = operand_of(link, bytes);
        task.signals[end] = Signal::of(header_of(link), header_for(end, move, 0), link.step);
      } else {
        task.sources[own_sources + lanes_before(receiving, end)] =
            is_there ? plain(output) : operand_of(link, bytes);
        task.signals[end] = Signal::of(link.end.credit, credit_for(link.step + 1));
      }
    });
    const LaneMask as_packets =
        lanes_where(receiving | sending, [&](int end) { return fits_ll(links_[end], bytes_on(end, move)); });
    awaited_packets_ =
        lanes_where(as_packets & receiving, [&](int end) { return may_pass_packets(links_[end]); });
    to_wipe_ = lanes_where(receiving, [&](int end) { return needs_wipe(links_[end]); });
    block_.queue.describe({.args = {.sources = own_sources + bit_count(receiving),
                                    .destinations = destinations,
                                    .has_packets = as_packets != 0,
                                    .reduces = move.has(Step::reduces),
                                    .type = work_.type,
                                    .op = work_.op,
                                    .inputs = inputs,
                                    .is_partial = move.has(Step::partial),
                                    .is_wide = schedule_.wide,
                                    .ranks = static_cast<std::uint32_t>(block_.ranks)},
                           .longest = moved,
                           .signals = (receiving & ~to_wipe_) | sending,
                           .fences = (sending & ~as_packets) != 0,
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
    if (const std::byte* source = source_of(move)) {
      each_lane(sending_ends(move.step), [&](int end) {
        if (can_skip_slot(links_[end], move.range.bytes)) send_from(links_[end], source);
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
  // The buffers that the network may use, as the flags of the steps that use them.
  const unsigned shown_ = !Shows ? 0
                                 : (block_.can_offer(work_.input_reach) ? Step::reads_input : 0) |
                                       (block_.can_offer(work_.output_reach) ? Step::writes_output : 0);
  // Of the prepared move: the ends whose packets may come after their header, and those whose flags are due
  // to be cleared.
  LaneMask awaited_packets_ = 0;
  LaneMask to_wipe_ = 0;
  // Whether an end's result is expected in the output, and whether it has come there.
  LaneMask in_output_ = 0;
  PerLane<bool> is_in_output_;
  PerLane<LinkState> links_;
  PerLane<bool> is_other_call_;
  PerLane<const std::byte*> inputs_;  // that the latest task in each place of the queue reads
};

}  // namespace tutti::kernels
