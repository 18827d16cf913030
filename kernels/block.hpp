// A block serves one channel of one rank, and waits only for the peers' blocks on that channel. This is what
// its control warp knows, and how it waits.
//
// An algorithm may stop at any wait and be called again in a later launch. Only what it has left in the
// RankState and the LinkStates survives that, so a wait's test also rebuilds what the code after it needs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/program.hpp"
#include "kernels/primitives/copy_queue.hpp"
#include "kernels/tally.hpp"
#include "kernels/timing.hpp"

namespace tutti::kernels {

enum class Outcome : std::uint8_t { done, yielded, failed };

// How often a wait polls before it looks at the abort word, which is a trip to the host.
inline constexpr int kPatientPolls = TUTTI_ON_GPU ? 1024 : 6;

// The words through which the blocks of a task list tell each other how far they have come.
struct TaskWords {
  std::uint64_t* words;
  std::uint64_t run;  // counts the launches of the list, from 1

  [[nodiscard]] TUTTI_INLINE std::uint64_t stamped(std::uint64_t value) const { return run << 63 | value; }
  // Pairs with the release_fence before the word's store, where there is one.
  [[nodiscard]] TUTTI_INLINE std::uint64_t look_up(std::uint32_t word) const {
    const std::uint64_t value = acquire_word(words + word) ^ run << 63;
    return value >> 63 == 0 ? value : 0;
  }
};

TUTTI_INLINE std::uint64_t wait_for(WaitKind kind, std::uint32_t whom) {
  return static_cast<std::uint64_t>(kind) << 32 | whom;
}

struct Block {
  CopyQueue& queue;
  const Part& part;
  const Pass pass;
  int channel;
  const TaskWords* task_words;
  const int& rank = part.rank;
  const int& ranks = part.ranks;
  RankState& memory = *part.state;
  const Tables& tables = memory.tables;
  ChannelState state = memory.channels[channel];
  const Tally tally = memory.sequences[channel].tally;  // before the launch

  // An item that is under way must first withdraw its offers, so it fails only at its next wait.
  [[nodiscard]] TUTTI_INLINE bool refuses_item() const {
    return (state.status & ChannelState::failed) != 0 && state.phase == 0;
  }

  // The block has written to its peers.
  TUTTI_INLINE void note_news() { state.status |= ChannelState::has_news; }

  TUTTI_INLINE void submit(const CopyShape& shape) {
    queue.submit(shape);
    note_news();
  }

  // Waits until `ready()` holds. If that takes long, report() tells the host what is missing. Unless the
  // outcome is `done`, all submitted tasks have ended.
  template <class Ready, class Report>
  TUTTI_INLINE Outcome await(Stall stall, Ready ready, Report report) {
    const int patience = pass.may_yield || (TUTTI_ON_GPU && pass.is_task) ? 16 : kPatientPolls;
    bool is_drained = queue.is_inline();
    for (bool is_new = (state.status & ChannelState::stalled) == 0;; is_new = false) {
      TUTTI_NO_UNROLL
      for (int polls = 1; polls <= patience; ++polls) {
        if (ready()) [[likely]]
          return move_on();
        if (polls % kPollsPerNote == 0)
          on_one_lane([&] { note_waiting(memory.stopwatch, channel, is_new && polls == kPollsPerNote); });
        relax();
      }
      // The block's own tasks may be what the peers wait for, so it polls again after they have ended.
      if (!is_drained) {
        is_drained = queue.is_drained();
        continue;
      }
      const Outcome outcome = pause(stall, report);
      if (outcome != Outcome::done) return outcome;
    }
  }

  // The same for a collective. wait_of(lane) says what one of the lanes that missing() has returned waits
  // for.
  template <class Missing, class WaitOf>
  TUTTI_INLINE Outcome await_lanes(const Work& work, Missing missing, WaitOf wait_of) {
    LaneMask lanes = 0;
    return await(
        Stall::collective, [&] { return (lanes = missing()) == 0; },
        [&] {
          record(work);
          each_lane(first_lanes(kMaxPeers), [&](int lane) {
            store_word(&report().waits[lane], (lanes >> lane & 1) != 0 ? wait_of(lane) : 0);
          });
        });
  }

  // Tells the host which call this is.
  TUTTI_INLINE void record(const Work& work) const {
    on_one_lane([&] { record_call(memory, channel, work, state.calls, state.hash); });
  }

  // Wakes the peers whose streams may wait for what this block has sent. The queue must be drained.
  TUTTI_INLINE void ring_doorbells() {
    const bool has_news = (state.status & ChannelState::has_news) != 0;
    state.status &= ~ChannelState::has_news;
    if (!part.has_doorbells || !has_news) return;
    warp_sync();
    release_fence();  // a peer that wakes must find the news
    TUTTI_NO_UNROLL
    for (int peer = lane_index(); peer < ranks; peer += kWarpThreads) {
      if (peer != rank) store_word(&tables.doorbells[peer].word, 1);
    }
  }

  [[nodiscard]] TUTTI_INLINE ChannelReport& report() const { return report_of(memory, channel); }

  [[nodiscard]] TUTTI_INLINE static bool is_window(Reach reach) {
    return kHasWindows && reach >= kFirstWindow && (TUTTI_ON_GPU || reach != kOwnProcess);
  }

  // A graph may name a window that has been closed since.
  [[nodiscard]] TUTTI_INLINE bool can_offer(Reach reach) const {
    return !is_window(reach) ? reach != kUnreachable
                             : load_word(&tables.windows[reach - kFirstWindow][own_window_word(rank)]) == 0;
  }

  // The address at which `peer` sees one of this rank's buffers.
  [[nodiscard]] TUTTI_INLINE std::uint64_t address_for(int peer, const void* buffer, Reach reach) const {
    if (!TUTTI_ON_GPU && reach == kOwnProcess) return address_of(buffer) | kInOtherProcess;
    return address_of(buffer) +
           (is_window(reach) ? load_word(&tables.windows[reach - kFirstWindow][peer]) : 0);
  }

  // Whether such a window is also bound to a multicast group, and the buffer can be used by that address.
  [[nodiscard]] TUTTI_INLINE bool can_multicast(const void* buffer, Reach reach) const {
    return is_window(reach) && can_offer(reach) && low_bits(buffer) % sizeof(WordPair) == 0 &&
           acquire_word(&tables.windows[reach - kFirstWindow][kMulticastAddressWord]) != 0;
  }
  // It is the same on all ranks whose buffers have one multicast address.
  [[nodiscard]] TUTTI_INLINE std::uint64_t multicast_place(const void* buffer, Reach reach) const {
    return address_for(kMulticastPlaceWord, buffer, reach);
  }
  [[nodiscard]] TUTTI_INLINE std::byte* multicast_address(const void* buffer, Reach reach) const {
    return as_pointer(address_for(kMulticastAddressWord, buffer, reach));
  }

  // If a span's source is in the process of `peer`, this does its copy at once, and empties the span. It
  // returns false if that copy fails.
  [[nodiscard]] TUTTI_INLINE bool read_if_in_process([[maybe_unused]] int peer,
                                                     [[maybe_unused]] CopyTask& task,
                                                     [[maybe_unused]] int span) const {
#if !TUTTI_ON_GPU
    const std::uint64_t from = address_of(task.sources[span].address);
    if ((from & kInOtherProcess) != 0 && task.bytes[span] > 0) {
      if (!memory.process_reader->read(peer, task.destinations[span].address, from & ~kInOtherProcess,
                                       task.bytes[span]))
        return false;
      task.bytes[span] = 0;
    }
#endif
    return true;
  }

  // The rest is the slow path of a wait.

  TUTTI_INLINE Outcome move_on() {
    ++state.moves;
    if ((state.status & ChannelState::stalled) != 0) [[unlikely]] {
      state.status &= ~ChannelState::stalled;
      on_one_lane([&] { store_words(reinterpret_cast<WordPair*>(report().stalls), {}); });
    }
    return Outcome::done;
  }

  // `done` means to go on waiting.
  template <class Report>
  TUTTI_INLINE Outcome pause(Stall stall, Report report_waits) {
    ring_doorbells();
    if (!pass.quiet) {
      report_waits();
      warp_sync();
      state.status |= ChannelState::stalled;
      on_one_lane([&] {
        store_tally(&report().tallies[0], tally);
        store_tally(&report().tallies[1], tally + part.step);
        release_fence();  // pairs with the watchdog's acquire of the stall word
        store_word(&report().stalls[static_cast<int>(stall)], std::uint64_t{1} << 32 | state.moves);
      });
    }
    // One trip to the host reads both words.
    static_assert(offsetof(Control, abort) == 0 && offsetof(Control, copy_bytes) == 8);
    const LaneMask calls =
        lanes_where(3, [&](int lane) { return load_word(&tables.control->abort + lane) != 0; });
    if ((calls & 1) != 0) return Outcome::failed;
    if (calls != 0) copy_for_host();
    return TUTTI_ON_GPU && !pass.may_yield && !pass.is_task ? Outcome::done : Outcome::yielded;
  }

  // The acquire and the signal pair with those of the host's Copier. One block at a time makes the copy.
  TUTTI_INLINE void copy_for_host() {
    Control& control = *tables.control;
    if (one_lane_finds([&] { return fetch_add(&memory.claims, 1) == 0; })) {
      release_fence();  // pairs with the one before an earlier claim's end
      if (one_lane_finds([&] { return acquire_word(&control.copy_bytes) != 0; })) {
        CopyTask& task = queue.claim();
        on_one_lane([&] {
          task.sources[0] = plain(as_pointer(load_word(&control.copy_from)));
          task.destinations[0] = plain(as_pointer(load_word(&control.copy_to)));
          task.bytes[0] = load_word(&control.copy_bytes);
          task.signals[0] = Signal::of(&control.copy_bytes, 0);
        });
        warp_sync();
        queue.submit({.longest = task.bytes[0], .signals = 1, .fences = true});
        queue.drain();
      }
      release_fence();
    }
    on_one_lane([&] { fetch_add(&memory.claims, ~0U); });
  }
};

}  // namespace tutti::kernels
