// What ranks write into each other's memory. The bytes are the same on every back end, and little-endian.
// A change to any layout or protocol in this folder needs a new bootstrap::kWireVersion.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/types.hpp"

namespace tutti::kernels {

inline constexpr int kMaxChannels = 64;
// The most ranks that the direct algorithms join, and the most peers that a block waits for at once.
inline constexpr int kMaxPeers = 32;

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T divide_up(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T value, T unit) {
  return divide_up(value, unit) * unit;
}

// Flags.
//
// A flagged word holds 4 bytes of data and, above them, the flag of a sequence number. Since aligned 8 bytes
// arrive whole, a reader that sees the flag has the data, with no fence. Zeroed memory shows no flag.

constexpr std::uint32_t flag_of(std::uint32_t sequence) { return sequence | 1U << 31; }

constexpr std::uint64_t flagged(std::uint32_t data, std::uint32_t sequence) {
  return std::uint64_t{flag_of(sequence)} << 32 | data;
}

constexpr bool has_flag(std::uint64_t word, std::uint32_t sequence) {
  return word >> 32 == flag_of(sequence);
}

// Flags repeat after 2^31 sequence numbers, and a word may lie unwritten for that long. So twice in each
// period, the reader wipes each of the `buffers` that take turns.
constexpr bool is_wipe_due(std::uint32_t sequence, std::uint32_t buffers) {
  return sequence % (1U << 30) < buffers;
}

// An LL packet is two flagged words: 8 bytes of data in 16.
inline constexpr std::uint32_t kPacketData = 8;
inline constexpr std::uint32_t kPacketBytes = 16;

// Three packets that announce a call or a slot. Each use writes all of them. The first word of their data is
// a hash.
struct alignas(64) Header {
  std::uint64_t words[6];
  // On a link with zero copy, the address from which the proxy sends the step, which it then clears. It is 0
  // if the data is in the slot.
  std::uint64_t source;
};
static_assert(sizeof(Header) == 64);

// What the header of a link's slot says.
struct SlotHeader {
  // Of the communicator's collectives up to this one. It is 0 for a send, which has no place among them.
  std::uint32_t hash;
  std::uint32_t bytes;  // in the slot, or kOffered
  std::uint64_t label;  // of a transfer; in a collective, the proposal to fuse
  // With kOffered. Otherwise it is 0, or an offset plus 1. Inside a host the data is then not in the slot,
  // but there among the receiver's MulticastSlots. Over a network the offset is in the buffer of a
  // ReceiveOffer, and the receiver's proxy clears it unless the data has gone there.
  std::uint64_t address;
};

// A transfer's label holds its size, the call that it belongs to, and its type. Both ends of a send and
// receive name the call Collective::send.
constexpr std::uint64_t label_of(std::uint64_t bytes, Collective collective, DataType type) {
  return bytes << 8 | static_cast<std::uint64_t>(collective) << 4 | static_cast<std::uint64_t>(type);
}
constexpr std::uint64_t bytes_in(std::uint64_t label) { return label >> 8; }
constexpr Collective collective_in(std::uint64_t label) { return static_cast<Collective>(label >> 4 & 15); }
constexpr DataType type_in(std::uint64_t label) { return static_cast<DataType>(label & 15); }

// A receive may name another type than its send. In a collective the hash covers the type.
constexpr bool labels_match(std::uint64_t a, std::uint64_t b) { return (a ^ b) >> 4 == 0; }

// The direct algorithms.
//
// Each rank's arena has an area for each channel: a Mailbox, the slots of the simple protocol, and on CPU
// ranks two outboxes. Headers, inboxes and outboxes come in two sides, used in turn, since a rank is never
// more than one exchange ahead of a peer.

// What the header of a shot says.
struct ShotHeader {
  std::uint32_t hash;
  std::uint32_t proposal;  // to fuse the calls that follow, or 0
  std::uint64_t scalar;    // of Operator::premul_sum
  std::uint64_t unused;
};

enum class Offer : std::uint32_t {
  none,
  buffers,    // the peer may read and write the rank's input and output
  withdrawn,  // the rank has failed, and its buffers may be gone
  multicast,  // the same as `buffers`, through the multicast group to which they are bound
};

// What the header of Algorithm::two_shot_simple says. The addresses are those that the reader uses. For a
// buffer that the call reaches by multicast, they are places in the group.
struct OfferHeader {
  std::uint32_t hash;
  Offer offer;
  std::uint64_t input;
  std::uint64_t output;
};

// How many slices a rank has taken through each stage of the simple protocol. The counts wrap around.
struct alignas(16) Counts {
  std::uint32_t pushed;
  std::uint32_t published;
  std::uint32_t consumed;
  std::uint32_t gathered;
};

// The data that one side of an inbox, and of an outbox, can hold.
inline constexpr std::uint32_t kInboxData = 16 << 10;
inline constexpr std::uint32_t kOutboxBytes = 64 << 10;

struct Mailbox {
  struct alignas(64) PeerCounts {
    Counts counts;
  };

  Header headers[2][kMaxPeers];
  Header scalars[2][kMaxPeers];  // ShotHeaders, beside OfferHeaders
  PeerCounts counts[kMaxPeers];
  alignas(64) std::byte inbox[2][kInboxData / kPacketData * kPacketBytes];
};
static_assert(sizeof(Mailbox) == 74 << 10);

// A stream waits on its rank's doorbell, which lies in host memory that all ranks share.
struct alignas(64) Doorbell {
  std::uint64_t word;
};

// Links.
//
// A link is a queue of slots from one block to one block. Step s uses slot s % slots. The sender waits for
// credit, fills the slot and writes its header, flagged with s. The receiver empties the slot and sets the
// credit word to credit_for(s + 1). A slice that fits the slot's packets goes there instead, with no fence.

inline constexpr std::uint32_t kMaxLinkLLBytes = 4 << 10;

// As SlotHeader::bytes: the slot is empty, and the receiver reads the whole share from the header's address.
inline constexpr std::uint32_t kOffered = ~0U;

// Zero means that no credit has come yet.
constexpr std::uint64_t credit_for(std::uint32_t next_step) { return std::uint64_t{1} << 32 | next_step; }

// The word after the sender's credit. Where a proxy takes the slots away, it holds credit_for the first step
// that has yet to leave the process, and a call lasts until its steps have.
inline constexpr int kDepartedWord = 1;

// Zero copy on a network.
//
// A sender may leave a step in the application's buffer, and name that as the header's source. Such a step
// departs only once the receiver's host has it. A receiver may offer its buffer, and steps that come while
// the offer stands go straight there. Each end decides alone, and nothing waits for the other's decision.

// It is in a Header that is flagged with the first step to which it applies.
struct ReceiveOffer {
  std::uint32_t hash;
  std::uint32_t steps;  // the most that it takes
  std::uint64_t address;
  std::uint64_t bytes;
};

inline constexpr std::uint32_t kWholeCall = 1U << 30;

// Further words after the credit, at either end. Once the rank has failed, the proxy sets the first when the
// network can no longer touch the application's buffers.
inline constexpr int kRevokedWord = 2;
inline constexpr int kReceiveOfferWord = 8;

// One end of a link, in its rank's address space. Both ends have the same slots. They have the same packets
// too, except on a network, where the proxy unpacks what its rank sends and packs what it receives.
struct alignas(16) LinkEnd {
  enum Trait : std::uint16_t { proxied = 1, zero_copy = 2 };

  Header* headers;  // one per slot; the receiver polls them
  std::byte* packets;
  std::byte* slots;
  std::uint64_t* credit;     // the sender polls it
  std::uint32_t slot_count;  // a power of two
  std::uint32_t slot_bytes;  // a multiple of 64
  std::uint16_t ll_bytes;    // per slot, a multiple of 64
  std::uint16_t traits;
  std::uint32_t first_step;

  [[nodiscard]] constexpr bool has(Trait trait) const { return (traits & trait) != 0; }
};
static_assert(sizeof(LinkEnd) == 48);

}  // namespace tutti::kernels
