// What a rank's kernels keep between launches, and what they share with their own host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/stopwatch.hpp"
#include "abi/types.hpp"
#include "abi/wire.hpp"

namespace tutti::kernels {

enum class WaitKind : std::uint8_t {
  none,
  rank,      // for a peer's part of a direct collective
  data,      // on a link
  credit,    // on a link
  mismatch,  // the link's next slot belongs to another call
};

// What a transfer waits for on one link.
struct WaitRecord {
  std::uint64_t what;       // the channel << 40 | WaitKind << 32 | the stamp of the channel's stall
  std::uint64_t label;      // of this rank's transfer
  std::uint64_t announced;  // the label that the peer sent
};

// Sums up a communicator's collectives, however they were grouped, captured or replayed. In a correct job,
// two ranks' tallies of the same number of calls have the same hash.
struct alignas(8) Tally {
  std::uint32_t calls;
  std::uint32_t hash;

  friend constexpr Tally operator+(Tally a, Tally b) { return {a.calls + b.calls, a.hash + b.hash}; }
  friend constexpr Tally operator-(Tally a, Tally b) { return {a.calls - b.calls, a.hash - b.hash}; }
};

inline constexpr std::uint32_t kCallHistory = 16;

// What the host learns of a collective.
struct CallRecord {
  std::uint32_t hash;
  Collective collective;
  DataType type;
  Operator op;
  std::uint8_t unused;
  std::uint64_t bytes;
  std::int32_t root;
  std::uint32_t padding;
};

// A block writes here when it has waited for long, so the fast path never crosses to the host.
struct alignas(64) ChannelReport {
  // One word for collectives and one for transfers. It is 0 while the block runs. Else it is 1 << 32 | a
  // stamp that changes whenever the block has moved.
  std::uint64_t stalls[2];
  Tally tallies[2];     // before and after the launch that stalled last
  std::uint64_t calls;  // the number of the latest call in `history`
  // The sum of TaskListProgram::weight over the tasks that the block has begun and not finished.
  std::uint64_t tasks;
  // A CallRecord of each call that stalled, and of each that may end before its peers begin, by its number.
  Header history[kCallHistory];
  // What a collective waits for: WaitKind << 32 | the peer's rank, or for the other kinds the link's index.
  std::uint64_t waits[kMaxPeers];
};

enum class Stall : std::uint8_t { collective, transfers };

// A link that the host may connect while a kernel already waits for it.
struct alignas(64) LinkEntry {
  LinkEnd end;
  std::uint64_t connected;  // released after `end`
};

// In pinned host memory, followed by a ChannelReport per channel.
struct alignas(64) Control {
  std::uint64_t abort;
  // A copy between slots that the host cannot start, for any block that waits. The block clears the bytes.
  std::uint64_t copy_bytes;
  std::uint64_t copy_to;
  std::uint64_t copy_from;
  WaitRecord* transfer_waits;  // by link
  // The last receive whose send had another type, as OtherType::word, or 0.
  std::uint64_t other_type;
  // The tallies after the latest collectives that can end before the peers begin, indexed by their number.
  alignas(64) Tally checkpoints[kCallHistory];
  Tally last_checkpoint;

  [[nodiscard]] constexpr static std::size_t bytes(int channels) {
    return sizeof(Control) + static_cast<std::size_t>(channels) * sizeof(ChannelReport);
  }
};

// The rest is in device memory, and only this rank's kernels touch it. The order of the fields matters to
// clang, which passes a run of 10 bytes that a fast path only copies through an AMD GPU's scratch memory.

struct alignas(64) LinkState {
  LinkEnd end;  // copied from the LinkEntry at first use
  std::uint32_t step;
  std::uint16_t transfer;  // where a queue of transfers goes on after a yield, with `offset`
  // A lower bound on the free slots. The sender reads the credit word again when it reaches 0.
  std::uint16_t cached_credit;
  std::uint64_t offset;
};
static_assert(sizeof(LinkState) == 64);

struct alignas(32) ChannelState {
  std::uint32_t calls;
  std::uint32_t hash;    // that the current call puts on the wire
  std::uint32_t moves;   // counts waits that ended
  std::uint32_t epoch;   // counts direct calls, or between hosts the slices that it has multicast
  std::uint16_t item;    // after a yield: the call of the program to go on with,
  std::uint8_t phase;    // how far it had come (0: not begun),
  std::uint8_t status;   // bits of Status
  std::uint64_t cursor;  // and its algorithm's own position

  enum Status : std::uint8_t { stalled = 1, failed = 2, has_news = 4 };
};
static_assert(sizeof(ChannelState) == 32);

// A channel's side of the simple protocol among the ranks of a domain.
struct alignas(32) ExchangeState {
  Counts counts;
  // After a yield: the positions of the stages before and after the one that ChannelState::cursor holds.
  std::uint64_t push_cursor;
  std::uint64_t gather_cursor;
};

// What is the same for all channels. Each has a copy, so that no block changes what another still reads.
struct alignas(16) Sequence {
  Tally tally;  // of the launches that have ended
  // An earlier call's output may be poisoned, so later ones must not pass it on to the peers as data.
  // Another block may set it at any time, so the threads that read it must vote.
  std::uint64_t has_failed;
};

// The links that schedules use come first in the tables: for each channel, the receiving end of each role
// and then the sending ends, which makes an end for each lane of a warp. Links for transfers follow.
inline constexpr int kLinkRoles = kMaxPeers / 2;

constexpr int schedule_link(int channel, int role, bool sending) {
  return (channel * 2 + (sending ? 1 : 0)) * kLinkRoles + role;
}

// Says where peers see a buffer, or between hosts whether the network can use it. Values from kFirstWindow on
// select a row of Tables::windows.
using Reach = std::uint16_t;
inline constexpr Reach kUnreachable = 0;
inline constexpr Reach kSameAddress = 1;
inline constexpr Reach kFirstWindow = 2;
// For CPU ranks only: peers map nothing, and copy from the buffer with RankState::process_reader.
inline constexpr Reach kOwnProcess = 0xffff;
// Set in the address that such a rank offers.
inline constexpr std::uint64_t kInOtherProcess = std::uint64_t{1} << 63;

// Copies from the address space of another CPU rank.
class ProcessReader {
 public:
  // If it returns false, `to` may hold anything, and the communicator is about to fail.
  virtual bool read(int peer, std::byte* to, std::uint64_t from, std::uint64_t bytes) = 0;

 protected:
  ~ProcessReader() = default;
};

// A row of Tables::windows has words that are added to an address in a registered buffer. The first give each
// rank's address for it, and the rank's own is 0 while the window is open. The last two are 0 unless the
// buffer is bound to a multicast group. They give its place in the group, and its multicast address. A buffer
// that is registered with a network has only the rank's own word.
constexpr int own_window_word(int rank) { return rank & (kMaxPeers - 1); }
inline constexpr int kMulticastPlaceWord = kMaxPeers;
inline constexpr int kMulticastAddressWord = kMaxPeers + 1;
inline constexpr int kWindowWords = kMaxPeers + 2;

// Slots of which each rank of a host has a copy, all bound to one multicast group.
struct MulticastSlots {
  std::byte* all;  // their multicast address
  std::byte* own;  // this rank's copy
  // The rest is for schedules, in which each rank has a queue of slots for each channel.
  std::uint32_t first;  // the offset of this rank's queues
  std::uint32_t slot_bytes;
  std::uint32_t slot_count;  // a power of two, and no fewer than a link has
  std::uint32_t roles;       // a bit for each link with the rank's own host, the same in both directions
};

// Fixed at init.
struct alignas(16) Tables {
  Control* control;
  const LinkEntry* directory;
  LinkState* links;
  const std::uint64_t (*windows)[kWindowWords];
  // By rank, or null if no stream waits on one.
  Doorbell* doorbells;
  std::uint32_t slot_bytes;
  std::uint32_t slot_count;  // for each pair of ranks; a power of two
  std::uint32_t area_bytes;  // of one channel in an arena
  std::byte* arenas[kMaxPeers];
  MulticastSlots multicast;
};

// A range of the input and the matching range of the output.
struct Range {
  std::uint64_t input;
  std::uint64_t output;
  std::uint64_t bytes;

  // The part of at most `most` bytes that starts at `begin`. It is empty past the end. Written with a
  // condition, the subtraction could wrap, and clang 21 and 22 then drop the condition.
  [[nodiscard]] constexpr Range slice(std::uint64_t begin, std::uint64_t most) const {
    return {input + begin, output + begin, least(bytes - least(begin, bytes), most)};
  }
};

struct RankState {
  Tables tables;
  std::uint32_t exits;   // the blocks of this launch that have ended; in the high half, those that yielded
  std::uint32_t claims;  // the blocks that try to take the host's copy, or have it
  std::uint64_t agreed;  // whether all ranks made the last proposal to fuse
  ChannelState channels[kMaxChannels];
  Sequence sequences[kMaxChannels];
  ExchangeState exchanges[kMaxChannels];
  Stopwatch stopwatch;
  ProcessReader* process_reader;  // or null
};

}  // namespace tutti::kernels
