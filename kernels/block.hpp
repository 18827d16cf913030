// A block serves one channel of one rank, and waits only for the peers' blocks on that channel.
//
// An algorithm may stop at any wait and be called again later. Only the ChannelState and the LinkStates
// survive that: scratch memory does not, so a wait's test also rebuilds what the code after it needs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/flags.hpp"
#include "kernels/program.hpp"
#include "kernels/reduce.hpp"
#include "kernels/team.hpp"

namespace tutti::kernels {

enum class Outcome : std::uint8_t {
  done,
  yielded,
  failed,
  combine,  // the algorithm wants its operands combined, and then to be called again
};

// Folds the block's operands or, with no operator to apply, copies the first source.
struct Combination {
  Fold fold;
  std::uint64_t bytes;
  bool reduces;
};

// What the thread that polls a queue of transfers asks of a team.
struct Job {
  enum class Kind : std::uint8_t { finished, waiting, announce, copy, send_lines, receive_lines };

  std::byte* to;
  const std::byte* from;
  std::uint64_t bytes;
  Kind kind;
  bool offered;
  bool incomplete;
};

// A block's part in one transfer, for the shortcut.
struct Errand {
  enum Role : std::uint8_t { none, receives, sends, copies };

  LinkState link;
  std::byte* to;
  const std::byte* from;
  int bytes;
  std::uint32_t whole_bytes;
  std::uint32_t tag;
  std::uint32_t link_index;
  Role role;
  bool as_lines;
};

// A share of a call on its way between this rank and another, or itself.
struct alignas(16) Leg {
  std::uint64_t address;
  std::int32_t bytes;
  std::int32_t travelling;  // the same, or 0 for the rank itself
};

struct Legs {
  Leg out[kShortShotRanks];  // by distance, from the input
  Leg in[kShortShotRanks];   // by rank, to the output
};

// Which block this is.
struct Seat {
  int rank;
  int ranks;
  int channel;
  Pass pass;
};

// The parts of the ChannelState that only the leader uses. The other threads have no registers to spare.
struct Counts {
  std::uint32_t calls;
  std::uint32_t moves;
};

struct Scratch {
  Seat seat;
  Counts counts;
  Tables tables;
  Operands operands;
  Notice notices[kMaxPeers];
  LinkState links[kMaxPeers];
  Job jobs[kMaxPeers];
  Legs legs[2];  // of the first and the second of split shots
  union {
    alignas(64) std::byte staging[kInboxData];
    Errand errands[kMaxPeers];
  };
};

struct Block {
  Threads threads;
  Scratch& scratch;
  const int& rank = scratch.seat.rank;
  const int& ranks = scratch.seat.ranks;
  const int& channel = scratch.seat.channel;
  const Pass& pass = scratch.seat.pass;
  ChannelState state;  // each thread keeps its own copy in step

  TUTTI_INLINE Block(Threads own_threads, Scratch& own_scratch, ChannelState first)
      : threads(own_threads), scratch(own_scratch), state(first) {}

  [[nodiscard]] TUTTI_INLINE bool has_failed() const { return (state.status & ChannelState::failed) != 0; }
  // The block has written to its peers.
  TUTTI_INLINE void note_news() { state.status |= ChannelState::has_news; }

  [[nodiscard]] TUTTI_INLINE bool is_leader() const { return threads.index() == 0; }

  // The rank `distance` places after this one. Ranks that start from themselves spread their traffic.
  [[nodiscard]] TUTTI_INLINE int peer_at(int distance) const {
    return rank + distance < ranks ? rank + distance : rank + distance - ranks;
  }

  // Waits until `ready()` has held on every thread, and ends with a barrier. `wait_of(i)` gives, for the
  // host, the i-th of kMaxPeers things that may be missing.
  template <class Ready, class WaitOf>
  TUTTI_INLINE Outcome await(const Work& work, Ready ready, WaitOf wait_of) {
    for (;;) {
      // Starting afresh bounds the age of what a thread has seen.
      bool mine = false;
      TUTTI_NO_UNROLL
      for (int polls = patience(); polls > 0; --polls) {
        mine = mine || ready();
        if (threads.all(mine)) return move_on();
        relax();
      }
      if (!pass.quiet) record(work);
      const Outcome outcome = pause(Stall::collective, wait_of);
      if (outcome != Outcome::done) return outcome;
    }
  }

  [[nodiscard]] TUTTI_INLINE int patience() const { return pass.may_yield ? 16 : kPatientPolls; }

  TUTTI_INLINE Outcome move_on() {
    if (is_leader()) ++scratch.counts.moves;
    if ((state.status & ChannelState::stalled) != 0) {
      state.status &= ~ChannelState::stalled;
      if (is_leader()) store_word(&report().stall, 0);
    }
    return Outcome::done;
  }

  // The slow path of a wait. `done` means to go on waiting.
  template <class WaitOf>
  TUTTI_INLINE Outcome pause(Stall stall, WaitOf wait_of) {
    ring_peers();
    if (!pass.quiet) {
      one_each(threads, kMaxPeers, [&](int i) {
        const WaitRecord wait = wait_of(i);
        auto* lines = reinterpret_cast<WordPair*>(&report().waits[i]);
        store_words(lines, {wait.what, wait.bytes});
        store_words(lines + 1, {wait.hashes, wait.claimed});
      });
      threads.sync();
      state.status |= ChannelState::stalled;
      if (is_leader()) {
        release_fence();  // pairs with the watchdog's acquire of the stall word
        store_word(&report().stall, static_cast<std::uint64_t>(stall) << 32 | scratch.counts.moves);
      }
    }
    if (threads.any(is_leader() && load_word(&scratch.tables.control->abort) != 0)) return Outcome::failed;
    return TUTTI_ON_GPU && !pass.may_yield ? Outcome::done : Outcome::yielded;
  }

  // Tells the host which call this is.
  TUTTI_INLINE void record(const Work& work) const {
    if (!is_leader()) return;
    const std::uint32_t kind = static_cast<std::uint32_t>(work.collective) |
                               static_cast<std::uint32_t>(work.type) << 8 |
                               static_cast<std::uint32_t>(work.op) << 16 |
                               std::uint32_t{work.pieces != 0 ? kBundled : work.first_channel} << 24;
    const std::uint32_t calls = scratch.counts.calls;
    post(report().history[calls % kCallHistory],
         {state.hash, kind, work.bytes, static_cast<std::uint32_t>(work.root)}, calls);
    store_word(&report().calls, calls);
  }

  // Wakes the peers whose streams may wait for what this block has sent.
  TUTTI_INLINE void ring_peers() {
    const bool has_news = (state.status & ChannelState::has_news) != 0;
    state.status &= ~ChannelState::has_news;
    if (scratch.tables.bells == nullptr || !has_news) return;
    threads.sync();
    one_each(threads, ranks - 1, [&](int i) {
      release_fence();  // a peer that wakes must find the news
      store_word(&scratch.tables.bells[peer_at(i + 1)].word, 1);
    });
  }

  // Polls `finished()` on every thread until it holds on all or the time is up, whatever the abort word says.
  template <class Finished>
  TUTTI_INLINE bool linger(std::uint64_t milliseconds, Finished finished) const {
    const std::uint64_t deadline = nanoseconds() + milliseconds * 1'000'000;
    while (!threads.all(finished())) {
      if (threads.any(nanoseconds() > deadline)) return false;
      relax();
    }
    return true;
  }

  [[nodiscard]] TUTTI_INLINE ChannelReport& report() const {
    return reinterpret_cast<ChannelReport*>(scratch.tables.control + 1)[channel];
  }

  // The address at which `peer` sees one of this rank's buffers.
  [[nodiscard]] TUTTI_INLINE std::uint64_t address_for(int peer, const void* buffer, Reach reach) const {
    const auto address = reinterpret_cast<std::uintptr_t>(buffer);
    return reach < kFirstWindow ? address
                                : address + load_word(&scratch.tables.windows[reach - kFirstWindow][peer]);
  }
};

TUTTI_INLINE WaitRecord wait_for(WaitKind kind, std::uint32_t whom) {
  return {static_cast<std::uint64_t>(kind) << 32 | whom, 0, 0, 0};
}

}  // namespace tutti::kernels
