// The fast path for transfers that take one slot on each of their links, at most one to and one from each
// peer. A block sends all it has, waits until all has come, and returns the credit. Each queue has a thread
// that looks after its link, and teams move the data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/p2p.hpp"
#include "kernels/fast_paths/packets.hpp"
#include "kernels/fast_paths/threads.hpp"

namespace tutti::kernels {

// A block's share of one transfer.
struct P2pShare {
  enum Role : std::uint8_t { none, receives, sends, copies };

  LinkState link;
  std::byte* to;
  const std::byte* from;
  int bytes;
  std::uint32_t label;
  std::uint32_t hash;
  std::uint32_t link_index;
  Role role;
  bool as_ll;
};

class P2pFast {
 public:
  TUTTI_INLINE P2pFast(const Threads& threads, P2pShare* shares, const P2pFastProgram& program, int channel)
      : threads_(threads), shares_(shares), program_(program), channel_(channel) {}

  [[nodiscard]] TUTTI_INLINE bool run() const {
    bool usual = true;
    each_queue([&](int q) { usual &= prepare(q); });
    if (!threads_.all(usual)) return false;
    const Sorts sorts = sort();

    each_job(sorts.leaving, [&](Team team, const P2pShare& share) {
      share.as_ll ? send_packets<kDepth>(team, share.to, share.from, share.bytes, share.link.step)
                  : copy_short(team, share.to, share.from, share.bytes);
    });
    threads_.sync();
    each_queue([&](int q) {
      P2pShare& share = shares_[q];
      if (share.role != P2pShare::sends) return;
      if (!share.as_ll) release_fence();  // pairs with has_slot
      post(header_of(share.link), header_for(share), share.link.step);
      program_.links[share.link_index].step = ++share.link.step;
      share.link.cached_credit -= share.link.cached_credit > 0 ? 1 : 0;
    });

    const bool arrived = try_wait(threads_, [&] {
      bool all = true;
      each_queue([&](int q) { all &= poll(shares_[q]); });
      // A processor that reads a cache line takes it from the peer that is still filling it.
      if (!TUTTI_ON_GPU && !all) return false;
      each_job(sorts.coming & sorts.packets, [&](Team team, const P2pShare& share) {
        all &= receive_packets<kDepth>(team, share.to, share.from, share.bytes, share.link.step);
      });
      return all;
    });
    if (!arrived) return hand_over();

    if (const std::uint32_t slots = sorts.coming & ~sorts.packets; slots != 0) {
      each_job(slots, [&](Team team, const P2pShare& share) {
        copy_short(team, share.to, share.from, share.bytes);
      });
      threads_.sync();
    }
    each_queue([&](int q) {
      const P2pShare& share = shares_[q];
      if (share.role == P2pShare::sends)
        program_.links[share.link_index].cached_credit = share.link.cached_credit;
      if (share.role != P2pShare::receives) return;
      store_word(share.link.end.credit, credit_for(share.link.step + 1));
      program_.links[share.link_index].step = share.link.step + 1;
    });
    return true;
  }

 private:
  static constexpr int kDepth = TUTTI_ON_GPU ? 8 : 1;

  // A bit per queue.
  struct Sorts {
    std::uint32_t leaving = 0;
    std::uint32_t coming = 0;
    std::uint32_t packets = 0;
  };

  template <class Job>
  TUTTI_INLINE void each_queue(Job job) const {
    one_each(threads_, program_.part.queues, job);
  }

  template <class Job>
  TUTTI_INLINE void each_job(std::uint32_t queues, Job job) const {
    in_teams(threads_, queues, [&](Team team, int q) { job(team, shares_[q]); });
  }

  // Returns whether the fast path can serve the queue now.
  [[nodiscard]] TUTTI_INLINE bool prepare(int q) const {
    const auto* queues =
        reinterpret_cast<const Queue*>(generic(reinterpret_cast<const std::byte*>(&program_ + 1)));
    const Queue queue = queues[q];
    const Transfer transfer = reinterpret_cast<const Transfer*>(queues + program_.part.queues)[q];
    const Sequence sequence = program_.part.state->sequences[channel_];
    const bool is_healthy = (program_.part.state->channels[channel_].status | sequence.has_failed) == 0;
    const int stripe = stripe_of(channel_, queue.first_channel, program_.part.channels);
    const auto share_bytes = static_cast<std::uint32_t>(transfer.share_bytes);
    const std::uint32_t begin = stripe * share_bytes;

    P2pShare& share = shares_[q];
    share.role = P2pShare::none;
    share.as_ll = false;
    if (stripe >= transfer.stripes) return is_healthy;
    share.label = static_cast<std::uint32_t>(transfer.label);
    share.bytes = static_cast<int>(least(share_bytes, static_cast<std::uint32_t>(transfer.bytes()) - begin));
    share.hash = transfer_hash(transfer.label, transfer.signature, sequence.tally);
    share.to = transfer.data + begin;
    if (queue.direction == Direction::local) {
      share.role = P2pShare::copies;
      share.from = transfer.source + begin;
      return is_healthy;
    }
    share.link_index = queue.first_link + stripe;
    const LinkState link = program_.links[share.link_index];
    if (link.end.slot_count == 0 || needs_wipe(link)) return false;
    share.link = link;
    share.as_ll = fits_ll(link, share.bytes);
    std::byte* slot = share.as_ll ? packets_of(link) : slot_of(link);
    if (queue.direction == Direction::receive) {
      share.role = P2pShare::receives;
      share.from = slot;
      return is_healthy;
    }
    share.role = P2pShare::sends;
    share.from = share.to;
    share.to = slot;
    return (link.cached_credit > 0 || has_credit(link)) && is_healthy;
  }

  [[nodiscard]] TUTTI_INLINE Sorts sort() const {
    Sorts sorts;
    TUTTI_UNROLL_BY_4
    for (int q = 0; q < program_.part.queues; ++q) {
      const P2pShare& share = shares_[q];
      sorts.leaving |= share.role >= P2pShare::sends ? 1U << q : 0;
      sorts.coming |= share.role == P2pShare::receives ? 1U << q : 0;
      sorts.packets |= share.as_ll ? 1U << q : 0;
    }
    return sorts;
  }

  TUTTI_INLINE static SlotHeader header_for(const P2pShare& share) {
    return {share.hash, static_cast<std::uint32_t>(share.bytes), share.label, 0};
  }

  // Returns whether the share has all that it waits for. A send that has taken the last slot known to be
  // free looks at its credit in the same trip.
  TUTTI_INLINE bool poll(P2pShare& share) const {
    LinkState& link = share.link;
    const bool looks = share.role == P2pShare::sends && link.cached_credit == 0;
    const std::uint64_t credit = looks ? load_word(link.end.credit) : 0;
    // The process may exit as soon as the call has finished.
    bool arrived = share.role != P2pShare::sends || has_departed(link);
    if (share.role == P2pShare::receives) {
      const SlotHeader expected = header_for(share);
      SlotHeader header;
      prefetch(share.from);
      arrived = share.as_ll ? read<false>(header_of(link), header, link.step) : has_slot(link, header);
      arrived &= header.hash == expected.hash && header.bytes == expected.bytes &&
                 labels_match(header.label, expected.label);
      if (arrived) check_types(*program_.part.state, share.link_index, header.label, expected.label);
    }
    if (looks) link.cached_credit = link.end.slot_count - slots_in_use(link, credit);
    return arrived;
  }

  // Leaves the receives to Transfers.
  [[nodiscard]] TUTTI_INLINE bool hand_over() const {
    each_queue([&](int q) {
      const P2pShare& share = shares_[q];
      if (share.role != P2pShare::sends && share.role != P2pShare::receives) return;
      LinkState& link = program_.links[share.link_index];
      link.cached_credit = 0;
      link.transfer = share.role == P2pShare::sends ? 1 : 0;
      link.offset = 0;
    });
    if (threads_.index() == 0) program_.part.state->channels[channel_].phase = kCopiedLocally;
    return false;
  }

  const Threads& threads_;
  P2pShare* shares_;  // in shared memory, by queue
  const P2pFastProgram& program_;
  int channel_;
};

}  // namespace tutti::kernels
