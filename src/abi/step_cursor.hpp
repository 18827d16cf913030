// Walks over a schedule: round by round, step by step, chunk by chunk and slice by slice. The kernels and the
// verifier both use it.
#pragma once

#include <cstdint>

#include "abi/shares.hpp"

namespace tutti::kernels {

constexpr int route_of(const Schedule& schedule, int channel) {
  return schedule.routes == 1 ? 0 : channel % schedule.routes;
}

constexpr std::uint32_t chunk_of(const Schedule& schedule, int route, const Step& step,
                                 std::uint32_t repeat) {
  const std::uint32_t position = step.chunk - repeat + (step.chunk >= repeat ? 0 : schedule.chunks);
  return schedule.orders == nullptr ? position : schedule.orders[route * schedule.chunks + position];
}

inline constexpr std::uint32_t kMostSteps = 1 << 12;  // of a route

// It fits ChannelState::cursor.
struct StepCursor {
  std::uint32_t round;
  std::uint32_t repeat;
  std::uint32_t step;
  std::uint32_t slice;

  constexpr explicit StepCursor(std::uint64_t packed)
      : round(packed >> 35),
        repeat(packed >> 15 & 0xFFFFF),
        step(packed >> 3 & (kMostSteps - 1)),
        slice(packed & 7) {}
  [[nodiscard]] constexpr std::uint64_t packed() const {
    return std::uint64_t{round} << 35 | std::uint64_t{repeat} << 15 | (step << 3 | slice);
  }

  // Stays at, or goes on to, the first slice for which wants(step, its offset in a share) holds. If that does
  // not hold for a slice, it must not hold for the later ones of its share. Returns false at the end.
  template <class Wants>
  constexpr bool seek(const Schedule& schedule, const Step* steps, Wants wants) {
    for (; round < schedule.rounds; ++round, step = 0) {
      for (; step < schedule.steps; ++step, repeat = 0) {
        const Step current = steps[step];
        for (; current.lag <= round && repeat < current.repeat; ++repeat, slice = 0) {
          const std::uint64_t index = std::uint64_t{round - current.lag} * schedule.slices + slice;
          if (slice < schedule.slices && wants(current, index * schedule.slice_bytes)) return true;
        }
      }
    }
    return false;
  }
};

}  // namespace tutti::kernels
