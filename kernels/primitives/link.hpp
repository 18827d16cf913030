// The two ends of a link, as abi/wire.hpp lays it out. One thread at a time uses an end.
//
// A slice that fits the link's packets travels with the LL protocol, and a larger one with the simple
// protocol: in a slot, followed by a fence. Either way a header announces it, and the receiver returns
// credit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/state.hpp"
#include "kernels/primitives/operands.hpp"

namespace tutti::kernels {

// Returns whether the host has connected the link yet.
TUTTI_INLINE bool connect(LinkState& link, const LinkEntry& entry) {
  if (link.end.slot_count != 0) return true;
  if (acquire_word(&entry.connected) == 0) return false;  // pairs with the release in Links::connect
  link.end = entry.end;
  link.step = link.end.first_step;
  return true;
}

TUTTI_INLINE std::size_t slot_index(const LinkState& link) { return link.step & (link.end.slot_count - 1); }
TUTTI_INLINE Header& header_of(const LinkState& link) { return link.end.headers[slot_index(link)]; }
TUTTI_INLINE std::byte* slot_of(const LinkState& link) {
  return link.end.slots + slot_index(link) * link.end.slot_bytes;
}
TUTTI_INLINE std::size_t packet_bytes(const LinkState& link) {
  return std::size_t{link.end.ll_bytes} * (kPacketBytes / kPacketData);
}
TUTTI_INLINE std::byte* packets_of(const LinkState& link) {
  return link.end.packets + slot_index(link) * packet_bytes(link);
}
TUTTI_INLINE bool fits_ll(const LinkState& link, std::uint64_t bytes) { return bytes <= link.end.ll_bytes; }

// Where the link's next slice lies, if it has this size.
TUTTI_INLINE Operand operand_of(const LinkState& link, std::uint64_t bytes) {
  return fits_ll(link, bytes) ? packets(packets_of(link), link.step) : plain(slot_of(link));
}

// The slots that the receiver has yet to empty. Only stores follow, so a GPU needs no acquire.
// It is -1 if the receiver has taken a slot that a fast path sent before it gave up.
TUTTI_INLINE int slots_in_use(const LinkState& link, std::uint64_t credit) {
  return static_cast<int>(link.step -
                          (credit == 0 ? link.end.first_step : static_cast<std::uint32_t>(credit)));
}

TUTTI_INLINE int slots_in_use(const LinkState& link) {
  return slots_in_use(link, load_word(link.end.credit));
}

TUTTI_INLINE bool has_credit(const LinkState& link) {
  return slots_in_use(link) < static_cast<int>(link.end.slot_count);
}

// The same, but it reads the credit word only when the slots that it knew of are used up.
TUTTI_INLINE bool has_cached_credit(LinkState& link) {
  if (link.cached_credit == 0) link.cached_credit = link.end.slot_count - slots_in_use(link);
  return link.cached_credit > 0;
}

// Whether all that the sender has announced will arrive even if its process exits now. That includes some
// steps that it has yet to count.
TUTTI_INLINE bool has_departed(const LinkState& link, std::uint32_t uncounted = 0) {
  return !link.end.has(LinkEnd::proxied) ||
         load_word(link.end.credit + kDepartedWord) == credit_for(link.step + uncounted);
}

// Whether a header may come before its packets. A proxy writes it last.
TUTTI_INLINE bool may_pass_packets(const LinkState& link) { return !link.end.has(LinkEnd::proxied); }

TUTTI_INLINE bool has_slot(const LinkState& link, SlotHeader& header) {
  return read<true>(header_of(link), header, link.step);
}

TUTTI_INLINE bool needs_wipe(const LinkState& link) { return is_wipe_due(link.step, link.end.slot_count); }

// Returns credit for the next slot, once all reads of it have ended.
TUTTI_INLINE void free_slot(const LinkState& link) {
  if (needs_wipe(link)) wipe({0, 1}, packets_of(link), packet_bytes(link));
  store_word(link.end.credit, credit_for(link.step + 1));
}

// The rest is for zero copy on a network.

TUTTI_INLINE bool can_skip_slot(const LinkState& link, std::uint64_t bytes) {
  return link.end.has(LinkEnd::zero_copy) && !fits_ll(link, bytes);
}

// The sender has credit. The fence before the step's header covers this too.
TUTTI_INLINE void send_from(const LinkState& link, const std::byte* buffer) {
  store_word(&header_of(link).source, address_of(buffer));
}

// The SlotHeader::address of a step that belongs at this offset of the receiver's buffer.
TUTTI_INLINE std::uint64_t place_in_buffer(const LinkState& link, std::uint64_t offset) {
  return link.end.has(LinkEnd::proxied) ? offset + 1 : 0;
}

TUTTI_INLINE bool is_in_buffer(const LinkState& link, const SlotHeader& header) {
  return link.end.has(LinkEnd::zero_copy) && header.address != 0;
}

TUTTI_INLINE Header& offer_header(const LinkEnd& end) {
  return *reinterpret_cast<Header*>(end.credit + kReceiveOfferWord);
}

// The fence ends what earlier calls of the launch have written to the buffer, and the last withdrawal.
TUTTI_INLINE void offer_buffer(const LinkState& link, const ReceiveOffer& offer) {
  release_fence();
  post(offer_header(link.end), offer, link.step);
}

// Ends a call's use of zero copy. After a failure it waits for the proxy, which needs no peer for that. So
// an offer that is withdrawn has no step under way.
TUTTI_INLINE void take_back_buffers(const LinkState& link, bool has_failed) {
  if (!link.end.has(LinkEnd::zero_copy)) return;
  while (has_failed && acquire_word(link.end.credit + kRevokedWord) == 0) relax();
  TUTTI_NO_UNROLL
  for (int i = 0; i < 3; ++i) store_words(reinterpret_cast<WordPair*>(offer_header(link.end).words) + i, {});
}

}  // namespace tutti::kernels
