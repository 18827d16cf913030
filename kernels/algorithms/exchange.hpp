// The simple protocol among all ranks of a domain. Each rank owns a part of the data, and has two queues of
// slots:
//   its inputs    every peer pushes slices of the owner's part there, and the owner consumes them
//   its results   the owner publishes slices there, and every peer gathers them
// A rank tells all peers its four counts after each task, which says both "data is here" and "slots are
// free". The counts go on from call to call, so a rank may start a call while a peer still finishes the one
// before.
//
// With multicast, every rank has a copy of each owner's results, and one store fills all. If the switch also
// sums, each rank pushes its inputs to slots of its own, and one load of the owner's adds up all those.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/direct.hpp"

namespace tutti::kernels {

class Exchange {
 public:
  TUTTI_INLINE Exchange(Domain& domain, const Work& work)
      : domain_(domain), block_(domain.block), work_(work) {}

  // Sends the call's header. With PreMulSum each rank has its own factor, which the owners need.
  TUTTI_INLINE void announce(Offer offer) const {
    each_lane(domain_.peers, [&](int peer) {
      if (work_.op == Operator::premul_sum)
        post(domain_.mailbox(peer).scalars[domain_.side()][domain_.rank],
             ShotHeader{block_.state.hash, 0, scalar_of(work_), 0}, block_.state.epoch);
      post(header_for(peer), offer_to(peer, offer), block_.state.epoch);
    });
    block_.note_news();
  }

  [[nodiscard]] TUTTI_INLINE OfferHeader offer_to(int peer, Offer offer) const {
    const auto address = [&](const void* buffer, Reach reach, bool is_by_multicast) -> std::uint64_t {
      if (offer == Offer::none) return 0;
      return offer == Offer::multicast && is_by_multicast ? block_.multicast_place(buffer, reach)
                                                          : block_.address_for(peer, buffer, reach);
    };
    return {block_.state.hash, offer, address(work_.input, work_.input_reach, switch_sums()),
            address(work_.output, work_.output_reach, multicasts_results())};
  }

  // On the peer's lane. It rewrites only the header's first packet, so the peer never sees a mix of two.
  TUTTI_INLINE void take_back_offer(int peer, Offer replacement) const {
    const auto words = bit_cast<HeaderData>(OfferHeader{block_.state.hash, replacement, 0, 0});
    store_words(reinterpret_cast<WordPair*>(&header_for(peer)),
                to_packet(words.words[0], block_.state.epoch));
  }

  [[nodiscard]] TUTTI_INLINE bool multicasts() const {
    return kHasMulticast && work_.multicast != Multicast::none;
  }
  [[nodiscard]] TUTTI_INLINE bool multicasts_results() const {
    return multicasts() && work_.collective != Collective::reduce_scatter;
  }
  [[nodiscard]] TUTTI_INLINE bool switch_sums() const {
    return kHasMulticast && work_.multicast == Multicast::sums;
  }
  // A broadcast's root then publishes for all owners, in place of pushing to them.
  [[nodiscard]] TUTTI_INLINE bool root_publishes() const {
    return multicasts() && work_.collective == Collective::broadcast;
  }

  // Reads the peers' counts, and their headers until all have come, or `again`.
  TUTTI_INLINE void poll(bool again = false) {
    const Mailbox& mailbox = domain_.own_mailbox();
    // It pairs with the fence before each signal, and also drops stale cache lines of offered buffers.
    const auto read_counts = [&](int peer) {
      counts_[peer] =
          bit_cast<Counts>(acquire_words(reinterpret_cast<const WordPair*>(&mailbox.counts[peer])));
    };
    if (silent == 0 && !again) return each_lane(partners(), read_counts);
    if (switch_sums()) each_lane(lane_bit(domain_.rank), read_counts);
    silent = lanes_where(domain_.peers, [&](int peer) {
      const LoadedHeader header = load_header<false>(mailbox.headers[domain_.side()][peer]);
      read_counts(peer);
      if (!domain_.accept(header, headers[peer])) return true;
      if (work_.op != Operator::premul_sum) [[likely]]
        return false;
      ShotHeader factor;
      const bool has_factor =
          domain_.accept(load_header<false>(mailbox.scalars[domain_.side()][peer]), factor);
      scalars_[peer] = factor.scalar;
      return !has_factor;
    });
  }

  // These return the peers that hold up the next slice of a stage, as of the last poll.
  [[nodiscard]] TUTTI_INLINE LaneMask blocking_push() const {
    return root_publishes() ? blocking_publish() : behind(&Counts::consumed, own.pushed + 1 - slots_);
  }
  [[nodiscard]] TUTTI_INLINE LaneMask blocking_consume() const {
    return behind(&Counts::pushed, own.consumed + 1);
  }
  [[nodiscard]] TUTTI_INLINE LaneMask blocking_publish() const {
    // A peer that has not begun the call may have gone, and its memory with it, so nothing is multicast yet.
    return (multicasts() ? silent : 0) | behind(&Counts::gathered, own.published + 1 - slots_);
  }
  [[nodiscard]] TUTTI_INLINE LaneMask blocking_gather() const {
    return behind(&Counts::published, own.gathered + 1);
  }

  [[nodiscard]] TUTTI_INLINE LaneMask behind(std::uint32_t Counts::*count, std::uint32_t wanted) const {
    return lanes_where(
        partners(), [&](int peer) { return static_cast<std::int32_t>(counts_[peer].*count - wanted) < 0; });
  }

  // Pushes a slice to each owner. range_of(owner) gives it. A broadcast's root fills its own output on the
  // way.
  template <class RangeOf>
  TUTTI_INLINE void push(std::uint32_t longest, bool is_streamed, bool fills_output, RangeOf range_of) {
    const int destinations = fills_output ? 2 : 1;
    CopyTask& task = block_.queue.claim();
    each_lane(partners(), [&](int owner) {
      const int span = switch_sums() ? owner : domain_.span_of(owner);
      const Range range = range_of(owner);
      task.sources[span] = plain(work_.input + range.input, is_streamed);
      task.destinations[span * destinations] =
          root_publishes() ? multicast(copies_.all + result_offset(owner, own.published))
          : switch_sums()  ? plain(copies_.own + input_offset(owner, own.pushed))
                           : slot(domain_.mailbox(owner), domain_.rank, own.pushed);
      if (fills_output)
        task.destinations[span * destinations + 1] = plain(work_.output + range.output, is_streamed);
      task.bytes[span] = range.bytes;
    });
    own.published += root_publishes() ? 1 : 0;
    own.pushed += root_publishes() ? 0 : 1;
    submit(task, {.args = {.destinations = destinations},
                  .longest = longest,
                  .spans = switch_sums() ? domain_.size : spans(),
                  .fences = true,
                  .is_aliased = root_publishes() || switch_sums()});
  }

  // Makes the next slice of the contributors' inputs the first sources of a task, in the order of their
  // ranks.
  TUTTI_INLINE void add_inputs(CopyTask& task, LaneMask contributors, Operand own_input) const {
    if (switch_sums()) {
      return on_one_lane(
          [&] { task.sources[0] = multicast(copies_.all + input_offset(domain_.rank, own.consumed)); });
    }
    each_lane(contributors, [&](int rank) {
      task.sources[lanes_before(contributors, rank)] =
          rank == domain_.rank ? own_input : slot(domain_.own_mailbox(), rank, own.consumed);
    });
    add_scalars(task);
  }

  TUTTI_INLINE void add_scalars(CopyTask& task) const {
    if (work_.op == Operator::premul_sum)
      each_lane(domain_.all, [&](int rank) {
        task.scalars[rank] = rank == domain_.rank ? scalar_of(work_) : scalars_[rank];
      });
  }

  [[nodiscard]] TUTTI_INLINE Operand next_result() const {
    return multicasts() ? multicast(copies_.all + result_offset(domain_.rank, own.published))
                        : slot(domain_.own_mailbox(), domain_.rank, own.published);
  }

  // Copies the next result of each owner to range_of(owner) in the output.
  template <class RangeOf>
  TUTTI_INLINE void gather(std::uint32_t longest, bool is_streamed, RangeOf range_of) {
    CopyTask& task = block_.queue.claim();
    each_lane(domain_.peers, [&](int peer) {
      const int span = domain_.span_of(peer);
      // The root owns nothing, so its lane fetches what it has published for this rank.
      const int owner = root_publishes() && peer == work_.root ? domain_.rank : peer;
      const Range range = range_of(owner);
      task.sources[span] = multicasts() ? plain(copies_.own + result_offset(owner, own.gathered))
                                        : slot(domain_.mailbox(peer), peer, own.gathered);
      task.destinations[span] = plain(work_.output + range.output, is_streamed);
      task.bytes[span] = range.bytes;
    });
    ++own.gathered;
    submit(task, {.longest = longest, .spans = spans()});
  }

  // Submits a task, after which the peers learn this rank's counts as they are now. So the caller
  // first counts what the task does. The rank tells itself too, in case a later call has the switch sum.
  TUTTI_INLINE void submit(CopyTask& task, CopyShape shape) const {
    shape.signals = kHasMulticast ? domain_.all : domain_.peers;
    each_lane(shape.signals, [&](int peer) {
      task.signals[peer] = Signal::of(
          reinterpret_cast<WordPair*>(&domain_.mailbox(peer).counts[domain_.rank]), bit_cast<WordPair>(own));
    });
    block_.submit(shape);
  }

  [[nodiscard]] TUTTI_INLINE int spans() const { return domain_.size - 1; }

  // The counts and the cursors outlast the launch.
  TUTTI_INLINE void save() const {
    on_one_lane([&] { block_.memory.exchanges[block_.channel] = {own, push_cursor, gather_cursor}; });
    warp_sync();
  }

 private:
  // The ranks whose counts matter. Where the switch sums, a rank's own input takes a slot like any other.
  [[nodiscard]] TUTTI_INLINE LaneMask partners() const { return switch_sums() ? domain_.all : domain_.peers; }

  [[nodiscard]] TUTTI_INLINE Header& header_for(int peer) const {
    return domain_.mailbox(peer).headers[domain_.side()][domain_.rank];
  }

  // Among the MulticastSlots, the results of all channels come first, and then their inputs.
  [[nodiscard]] TUTTI_INLINE std::size_t copy_offset(int queue, int owner, std::uint32_t count) const {
    return std::size_t{(queue * slots_ + (count & (slots_ - 1))) * domain_.size + owner} * slot_bytes;
  }
  [[nodiscard]] TUTTI_INLINE std::size_t result_offset(int owner, std::uint32_t count) const {
    return copy_offset(block_.channel, owner, count);
  }
  [[nodiscard]] TUTTI_INLINE std::size_t input_offset(int owner, std::uint32_t count) const {
    return copy_offset(block_.part.channels + block_.channel, owner, count);
  }

  // The slot in which an owner would push to itself holds its result.
  [[nodiscard]] TUTTI_INLINE Operand slot(Mailbox& owner, int writer, std::uint32_t count) const {
    const std::size_t index = (count & (slots_ - 1)) * domain_.size + writer;
    return plain(reinterpret_cast<std::byte*>(&owner + 1) + index * slot_bytes);
  }

  Domain& domain_;
  Block& block_;
  const Work& work_;
  const MulticastSlots& copies_ = block_.tables.multicast;
  const std::uint32_t slots_ = block_.tables.slot_count;
  PerLane<Counts> counts_;
  PerLane<std::uint64_t> scalars_;

 public:
  const std::uint32_t slot_bytes = block_.tables.slot_bytes;
  Counts own = block_.memory.exchanges[block_.channel].counts;
  // Where the algorithm's first and last stage are in the current call.
  std::uint64_t push_cursor =
      block_.state.phase == 0 ? 0 : block_.memory.exchanges[block_.channel].push_cursor;
  std::uint64_t gather_cursor =
      block_.state.phase == 0 ? 0 : block_.memory.exchanges[block_.channel].gather_cursor;
  LaneMask silent = domain_.peers;  // the peers whose headers have yet to come
  PerLane<OfferHeader> headers;
};

}  // namespace tutti::kernels
