// Sends and receives. Each lane of the control warp looks after one queue: the transfers with one peer in one
// direction. The block serves whichever queues are ready, so transfers cannot block each other in any order
// in which the peers post theirs.
//
// A sender whose buffer the receiver can reach offers that instead of filling slots. With zero copy on a
// network the slices still take their steps, but either end may use its buffer in the slot's place.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/zero_copy.hpp"
#include "kernels/primitives/link.hpp"

namespace tutti::kernels {

// The values of ChannelState::phase.
enum TransferPhase : std::uint8_t { kBeforeTransfers, kCopiedLocally };

// Without `Shows` it leaves out zero copy on a network.
template <bool Shows>
class Transfers {
 public:
  TUTTI_INLINE Transfers(Block& block, const std::byte* program) : block_(block), program_(program) {
    linked_ = lanes_where(first_lanes(block.part.queues), [&](int q) {
      queues_[q] = queue_at(q);
      return queues_[q].direction != Direction::local && stripe(queues_[q]) < queues_[q].stripes;
    });
    sending_ = lanes_where(linked_, [&](int q) { return queues_[q].direction == Direction::send; });
  }

  TUTTI_INLINE Outcome run() {
    each_lane(linked_, [&](int q) {
      LinkState& link = links_[q] = block_.tables.links[table_index(q)];
      const std::uint64_t offset = link.offset;
      const bool is_fresh = block_.state.phase == kBeforeTransfers;
      go_to(q, is_fresh ? 0 : link.transfer);
      if (!is_fresh) link.offset = offset;
      if (is_fresh) offer_to_network(q);
    });
    const Outcome outcome = serve_queues();
    block_.queue.drain();
    if (outcome == Outcome::failed) withdraw();
    each_lane(Shows && outcome != Outcome::yielded ? linked_ : 0, [&](int q) {
      if (queue_at(q).shows_buffers) take_back_buffers(links_[q], outcome == Outcome::failed);
    });
    each_lane(linked_, [&](int q) { block_.tables.links[table_index(q)] = links_[q]; });
    return outcome;
  }

  TUTTI_INLINE void poison() const {
    each_share(first_lanes(block_.part.queues),
               [&](const Queue& queue, const Transfer& transfer, const Range& range) {
                 if (queue.direction != Direction::send)
                   fill_with_ones(own_warp(), transfer.data + range.output, range.bytes);
               });
  }

 private:
  // A queue's next piece of work.
  struct Slice {
    Operand from;
    Operand to;
    std::uint64_t bytes;
    enum Way : std::uint8_t { in_slot, offered, skips_slot } way;

    [[nodiscard]] TUTTI_INLINE bool is_offer() const { return way == offered; }
    [[nodiscard]] TUTTI_INLINE bool has_slot() const { return !Shows || way != skips_slot; }
  };

  // As a link's offset: the sender has offered its share, and waits until the receiver has read it.
  static constexpr std::uint64_t kAwaitingRead = ~std::uint64_t{0};
  static constexpr std::uint64_t kLongLocalShare = 1 << 20;

  [[nodiscard]] TUTTI_INLINE const Queue& queue_at(int q) const {
    return reinterpret_cast<const Queue*>(program_ + block_.part.queue_offset)[q];
  }
  [[nodiscard]] TUTTI_INLINE const Transfer& transfer_at(const Queue& queue, std::uint32_t i) const {
    return reinterpret_cast<const Transfer*>(program_ + queue.transfer_offset)[i];
  }
  [[nodiscard]] TUTTI_INLINE int stripe(const Queue& queue) const {
    return stripe_of(block_.channel, queue.first_channel, block_.part.channels);
  }
  [[nodiscard]] TUTTI_INLINE Range share(const Queue& queue, const Transfer& transfer) const {
    return Range{0, 0, transfer.bytes()}.slice(stripe(queue) * transfer.share_bytes, transfer.share_bytes);
  }

  // Calls each(queue, transfer, share) on the whole warp, for this block's shares.
  template <class Each>
  TUTTI_INLINE void each_share(LaneMask queues, Each each) const {
    each_bit(queues, [&](int q) {
      const Queue queue = queue_at(q);
      TUTTI_NO_UNROLL
      for (std::uint32_t i = 0; i < queue.transfers; ++i) {
        const Range range = share(queue, transfer_at(queue, i));
        if (range.bytes > 0) each(queue, transfer_at(queue, i), range);
      }
    });
  }

  TUTTI_INLINE Outcome serve_queues() {
    for (;;) {
      const bool is_fresh = block_.state.phase == kBeforeTransfers;
      const LaneMask offered = offering();
      LaneMask ready = 0;
      LaneMask as_packets = 0;
      bool has_ended = false;
      const Outcome outcome = block_.await(
          Stall::transfers,
          [&] {
            ready = lanes_where(linked_ & ~(TUTTI_ON_GPU ? 0 : unread_), [&](int q) { return poll(q); });
            as_packets =
                lanes_where(ready, [&](int q) { return (slices_[q].from.flag | slices_[q].to.flag) != 0; });
            ready &= ~lacking_packets(block_.queue.packet_runs(), as_packets & ~sending_, [&](int q) {
              return PacketRun{
                  slices_[q].from.address, links_[q].step,
                  may_pass_packets(links_[q]) ? static_cast<std::uint32_t>(slices_[q].bytes) : 0};
            });
            if (ready != 0 || is_fresh) return true;
            has_ended = lanes_where(linked_, [&](int q) { return !has_finished(q); }) == 0;
            // An offer that has been read is progress too, which the timeout must see.
            return has_ended || offering() != offered;
          },
          [&] { each_lane(linked_, [&](int q) { report(q); }); });
      if (outcome != Outcome::done || has_ended) return outcome;
      // Sends go first, since the peers wait for them, and the local copies then overlap with their journey.
      TUTTI_NO_UNROLL
      for (int turn = 0; turn < 4; ++turn) {
        if (turn == 2 && is_fresh) copy_locally();
        const LaneMask lanes =
            ready & (turn < 2 ? sending_ : ~sending_) & (turn % 2 == 0 ? as_packets : ~as_packets);
        if (lanes != 0) submit(lanes, /*has_packets=*/turn % 2 == 0);
      }
    }
  }

  [[nodiscard]] TUTTI_INLINE LaneMask offering() const {
    return lanes_where(sending_, [&](int q) { return links_[q].offset == kAwaitingRead; });
  }

  TUTTI_INLINE void copy_locally() {
    block_.state.phase = kCopiedLocally;
    const LaneMask local = lanes_where(first_lanes(block_.part.queues),
                                       [&](int q) { return queues_[q].direction == Direction::local; });
    each_share(local, [&](const Queue& /*queue*/, const Transfer& transfer, const Range& range) {
      CopyTask& task = block_.queue.claim();
      on_one_lane([&] {
        task.sources[0] = plain(transfer.source + range.input, range.bytes > kLongLocalShare);
        task.destinations[0] = plain(transfer.data + range.output, range.bytes > kLongLocalShare);
        task.bytes[0] = range.bytes;
      });
      block_.queue.submit({.longest = range.bytes});
    });
  }

  // Submits the slices of queues that all send or all receive.
  TUTTI_INLINE void submit(LaneMask lanes, bool has_packets) {
    const bool sends = (lanes & sending_) != 0;
    CopyTask& task = block_.queue.claim();
    each_lane(lanes, [&](int q) {
      const Slice& slice = slices_[q];
      const int span = lanes_before(lanes, q);
      task.sources[span] = slice.from;
      task.destinations[span] = slice.to;
      task.bytes[span] = slice.has_slot() ? slice.bytes : 0;
      if (sends && !slice.has_slot()) send_from(links_[q], slice.from.address);
      task.signals[q] = sends ? Signal::of(header_of(links_[q]), header_for(q), links_[q].step)
                              : Signal::of(links_[q].end.credit, credit_for(links_[q].step + 1));
    });
    warp_sync();
    if (!TUTTI_ON_GPU && !sends) {
      unread_ |= lanes_where(lanes, [&](int q) {
        return !block_.read_if_in_process(queues_[q].peer, task, lanes_before(lanes, q));
      });
      // The others are polled again, and these wait until the host fails the communicator.
      if ((lanes & unread_) != 0) return;
    }
    std::uint64_t longest = 0;
    TUTTI_UNROLL_BY_4
    for (int span = 0; span < bit_count(lanes); ++span)
      longest = task.bytes[span] > longest ? task.bytes[span] : longest;
    // The control warp itself returns the credit for these.
    const LaneMask checked =
        lanes_where(lanes & ~sending_, [&](int q) { return slices_[q].is_offer() || needs_wipe(links_[q]); });
    block_.submit({.args = {.has_packets = has_packets},
                   .longest = longest,
                   .signals = lanes & ~checked,
                   .spans = bit_count(lanes),
                   .fences = sends && !has_packets});
    if (checked != 0) {
      block_.queue.drain();
      // What was read from an offer that has since been withdrawn may be anything.
      lanes &= ~lanes_where(
          checked, [&](int q) { return !has_flag(load_word(header_of(links_[q]).words), links_[q].step); });
      each_lane(lanes & checked, [&](int q) { free_slot(links_[q]); });
    }
    mark_progress(lanes_where(lanes & sending_, [&](int q) { return transfers_[q]->marks != 0; }));
    each_lane(lanes, [&](int q) {
      LinkState& link = links_[q];
      ++link.step;
      link.cached_credit -= sends ? 1 : 0;
      link.offset = sends && slices_[q].is_offer() ? kAwaitingRead : link.offset + slices_[q].bytes;
      if (link.offset != share(queues_[q], *transfers_[q]).bytes) return;
      go_to(q, link.transfer + 1);
      offer_to_network(q);
    });
  }

  // Tells the receives that replace the buffers of these sends how far the sends have read.
  TUTTI_INLINE void mark_progress(LaneMask lanes) {
    if (lanes == 0) return;
    CopyTask& task = block_.queue.claim();
    each_lane(lanes, [&](int q) {
      task.signals[q] = Signal::of(block_.task_words->words + transfers_[q]->marks + 1 + stripe(queues_[q]),
                                   block_.task_words->stamped(links_[q].offset + slices_[q].bytes));
    });
    block_.queue.submit({.signals = lanes});
  }

  // The application may free its buffers once this rank has failed, so no receiver may start on them later.
  TUTTI_INLINE void withdraw() const {
    const LaneMask offered = offering();
    each_lane(offered, [&](int q) {
      store_word(links_[q].end.headers[(links_[q].step - 1) & (links_[q].end.slot_count - 1)].words, 0);
    });
    release_fence();
    const std::uint64_t deadline = nanoseconds() + kLingerNanoseconds / 4;
    while (lanes_where(offered,
                       [&](int q) { return slots_in_use(links_[q]) != 0 && nanoseconds() < deadline; }) != 0)
      relax();
  }

  // The rest runs on a queue's own lane.

  [[nodiscard]] TUTTI_INLINE std::uint32_t table_index(int q) const {
    return queues_[q].first_link + stripe(queues_[q]);
  }
  [[nodiscard]] TUTTI_INLINE bool is_sending(int q) const { return (sending_ >> q & 1) != 0; }
  [[nodiscard]] TUTTI_INLINE bool has_transfer(int q) const {
    return links_[q].transfer < queues_[q].transfers;
  }
  // The process may exit as soon as the call has finished.
  [[nodiscard]] TUTTI_INLINE bool has_finished(int q) const {
    return !has_transfer(q) && (!is_sending(q) || has_departed(links_[q]));
  }
  [[nodiscard]] TUTTI_INLINE std::uint32_t hash_of(int q) const {
    return transfer_hash(transfers_[q]->label, transfers_[q]->signature, block_.tally);
  }

  // Goes to the first transfer from `i` on that has a share for this block.
  TUTTI_INLINE void go_to(int q, std::uint32_t i) {
    const Queue& queue = queues_[q];
    while (i < queue.transfers && transfer_at(queue, i).stripes <= stripe(queue)) ++i;
    links_[q].transfer = i;
    links_[q].offset = 0;
    transfers_[q] = &transfer_at(queue, least<std::uint32_t>(i, queue.transfers - 1));
  }

  // At the start of a receive. A link's first one may come before its connection, and then takes slots.
  TUTTI_INLINE void offer_to_network(int q) const {
    const LinkState& link = links_[q];
    const Transfer& transfer = *transfers_[q];
    if (!Shows || !link.end.has(LinkEnd::zero_copy) || is_sending(q) || !has_transfer(q) ||
        !block_.can_offer(transfer.reach))
      return;
    const Range range = share(queues_[q], transfer);
    // Any steps beyond this limit take slots too.
    const auto reached = static_cast<std::uint32_t>(least<std::uint64_t>(range.bytes, 1U << 31));
    offer_buffer(link, {hash_of(q), divide_up(reached, link.end.slot_bytes),
                        address_of(transfer.data + range.output), range.bytes});
  }

  // Returns whether the queue has a slice to submit, and fills that in.
  TUTTI_INLINE bool poll(int q) {
    LinkState& link = links_[q];
    if (link.offset == kAwaitingRead) {
      if (slots_in_use(link) != 0) return false;
      go_to(q, link.transfer + 1);
    }
    if (!has_transfer(q) || !connect(link, block_.tables.directory[table_index(q)])) return false;
    const Transfer& transfer = *transfers_[q];
    const Range rest = share(queues_[q], transfer).slice(link.offset, transfer.share_bytes);
    const Operand buffer =
        plain(transfer.data + rest.input,
              transfer.share_bytes > std::uint64_t{link.end.slot_bytes} * link.end.slot_count);
    if (is_sending(q)) {
      if (!has_cached_credit(link)) return false;
      const std::uint64_t bytes = least<std::uint64_t>(
          rest.bytes, transfer.ll_only && link.end.ll_bytes > 0 ? link.end.ll_bytes : link.end.slot_bytes);
      const bool is_reached = !fits_ll(link, bytes) && block_.can_offer(transfer.reach);
      const bool offers = is_reached && !link.end.has(LinkEnd::proxied);
      slices_[q] = {buffer, operand_of(link, bytes), offers ? 0 : bytes,
                    offers                                           ? Slice::offered
                    : is_reached && link.end.has(LinkEnd::zero_copy) ? Slice::skips_slot
                                                                     : Slice::in_slot};
      return true;
    }
    SlotHeader header;
    if (!has_slot(link, header) || !matches(q, header)) return false;
    const bool is_offer = header.bytes == kOffered;
    slices_[q] =
        is_offer ? Slice{plain(as_pointer(header.address)), plain(buffer.address), rest.bytes, Slice::offered}
                 : Slice{operand_of(link, header.bytes), buffer, header.bytes,
                         is_in_buffer(link, header) ? Slice::skips_slot : Slice::in_slot};
    if (transfer.marks != 0 && !has_been_read(transfer.marks, rest.output, rest.output + slices_[q].bytes))
      return false;
    check_types(block_.memory, table_index(q), header.label, transfer.label);
    return true;
  }

  [[nodiscard]] TUTTI_INLINE SlotHeader header_for(int q) const {
    const Slice& slice = slices_[q];
    if (!slice.is_offer())
      return {hash_of(q), static_cast<std::uint32_t>(slice.bytes), transfers_[q]->label,
              place_in_buffer(links_[q], links_[q].offset)};
    return {hash_of(q), kOffered, transfers_[q]->label,
            block_.address_for(queues_[q].peer, slice.from.address, transfers_[q]->reach)};
  }

  [[nodiscard]] TUTTI_INLINE bool matches(int q, const SlotHeader& header) const {
    if (header.hash != hash_of(q) || !labels_match(header.label, transfers_[q]->label)) return false;
    if (header.bytes == kOffered) return queues_[q].takes_offers;
    return header.bytes <=
           share(queues_[q], *transfers_[q]).slice(links_[q].offset, links_[q].end.slot_bytes).bytes;
  }

  // Whether the send with these marks has read the bytes that a receive is about to replace. Its stripes may
  // differ from those of the receive, and other blocks may serve them.
  [[nodiscard]] TUTTI_INLINE bool has_been_read(std::uint32_t marks, std::uint64_t first,
                                                std::uint64_t end) const {
    const std::uint64_t share_bytes = load_word(block_.task_words->words + marks);
    TUTTI_NO_UNROLL
    for (std::uint64_t begin = 0; begin < end; begin += share_bytes) {
      ++marks;
      if (begin + share_bytes > first && block_.task_words->look_up(marks) < least(end - begin, share_bytes))
        return false;
    }
    return true;
  }

  // Tells the host what the queue waits for.
  TUTTI_INLINE void report(int q) const {
    SlotHeader header{};
    WaitKind kind = is_sending(q) ? WaitKind::credit : WaitKind::data;
    if (has_finished(q)) {
      kind = WaitKind::none;
    } else if (!is_sending(q) && links_[q].end.slot_count != 0 && has_slot(links_[q], header)) {
      // A slot of the right call waits for its packets, or for this rank's own send, which reports that
      // itself.
      kind = !matches(q, header) ? WaitKind::mismatch : transfers_[q]->marks != 0 ? WaitKind::none : kind;
    }
    WaitRecord& record = block_.tables.control->transfer_waits[table_index(q)];
    store_word(&record.label, transfers_[q]->label);
    store_word(&record.announced, header.label);
    store_word(&record.what,
               static_cast<std::uint64_t>(block_.channel) << 40 | wait_for(kind, block_.state.moves));
  }

  Block& block_;
  const std::byte* program_;
  LaneMask linked_;  // the queues for which this block has a link
  LaneMask sending_;
  LaneMask unread_ = 0;  // the queues whose peer's process could not be read
  PerLane<Queue> queues_;
  PerLane<LinkState> links_;
  PerLane<const Transfer*> transfers_;
  PerLane<Slice> slices_;
};

}  // namespace tutti::kernels
