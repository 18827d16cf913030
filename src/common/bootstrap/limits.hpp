// The wire's version, and the bounds on what a rank may send.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tutti::bootstrap {

// Covers every byte that ranks exchange, in all layers. Ranks of different versions refuse each other.
inline constexpr std::uint32_t kWireVersion = 6;

inline constexpr int kMaxRanks = 1 << 20;
inline constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 28;  // also the sum of an all-gather
inline constexpr std::size_t kMaxMessageDescriptors = 250;
inline constexpr std::size_t kMaxGreetingBytes = 496;
inline constexpr std::size_t kMaxHostNameBytes = 255;
inline constexpr std::size_t kMaxAddresses = 40;
inline constexpr std::size_t kMaxAddressListBytes = 184;  // in a contact

}  // namespace tutti::bootstrap
