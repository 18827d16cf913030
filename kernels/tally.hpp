// Keeps the tally of a communicator's collectives. It lives in device memory, since a graph's replay makes no
// call to the library.
#pragma once

#include <cstdint>

#include "abi/other_type.hpp"
#include "abi/program.hpp"
#include "kernels/primitives/ll.hpp"

namespace tutti::kernels {

TUTTI_INLINE void store_tally(Tally* to, Tally tally) {
  store_word(reinterpret_cast<std::uint64_t*>(to), bit_cast<std::uint64_t>(tally));
}

TUTTI_INLINE ChannelReport& report_of(const RankState& state, int channel) {
  return reinterpret_cast<ChannelReport*>(state.tables.control + 1)[channel];
}

// Whether the ranks' agreement has chosen the other form of the part's calls.
TUTTI_INLINE bool is_skipped(const Part& part) {
  return part.condition != Condition::always &&
         (part.condition == Condition::if_agreed) != (part.state->agreed != 0);
}

// The block of the part's first channel calls it for every other, since some may have no block of their own.
TUTTI_INLINE void advance_idle_tally(Tally before, const Part& part, int other) {
  if ((part.idle_channels >> other & 1) != 0) part.state->sequences[other].tally = before + part.step;
}

// For one thread, once all have read the tally.
TUTTI_INLINE void advance_own_tally(Tally before, const Part& part, int channel) {
  part.state->sequences[channel].tally = before + part.step;
  if (part.checkpoint.calls != 0 && channel == part.first_channel) [[unlikely]] {
    const Tally checkpoint = before + part.checkpoint;
    Control& control = *part.state->tables.control;
    store_tally(&control.checkpoints[checkpoint.calls % kCallHistory], checkpoint);
    store_tally(&control.last_checkpoint, checkpoint);
  }
}

// For one thread. It tells the host which call a channel is in.
TUTTI_INLINE void record_call(const RankState& state, int channel, const Work& work, std::uint32_t number,
                              std::uint32_t hash) {
  ChannelReport& report = report_of(state, channel);
  post(report.history[number % kCallHistory],
       CallRecord{hash, work.collective, work.type, work.op, 0, work.bytes, work.root, 0}, number);
  store_word(&report.calls, number);
}

// Tells the host of a receive whose send named another type.
TUTTI_INLINE void check_types(const RankState& state, std::uint32_t link, std::uint64_t sent,
                              std::uint64_t own) {
  if (sent == own) return;
  const OtherType other{link, type_in(sent), type_in(own)};
  if (other.deserves_warning()) store_word(&state.tables.control->other_type, other.word());
}

}  // namespace tutti::kernels
