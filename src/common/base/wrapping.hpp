// Counters that wrap around, such as the steps of a link and the calls of a communicator.
#pragma once

#include <cstdint>

namespace tutti {

// The two must be less than 2^31 apart.
constexpr bool precedes(std::uint32_t count, std::uint32_t other) {
  return static_cast<std::int32_t>(count - other) < 0;
}

}  // namespace tutti
