// A receive whose send named another type, as Control::other_type holds it.
#pragma once

#include <cstdint>

#include "abi/types.hpp"

namespace tutti::kernels {

struct OtherType {
  std::uint32_t link;
  DataType sent;
  DataType own;

  // Bytes may stand for anything.
  [[nodiscard]] constexpr bool deserves_warning() const {
    return sent != own && sent > DataType::uint8 && own > DataType::uint8;
  }

  // It is never 0.
  [[nodiscard]] constexpr std::uint64_t word() const {
    return std::uint64_t{1} << 63 | std::uint64_t{link} << 16 | static_cast<std::uint64_t>(sent) << 8 |
           static_cast<std::uint64_t>(own);
  }

  static constexpr OtherType in(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word >> 16), static_cast<DataType>(word >> 8 & 0xFF),
            static_cast<DataType>(word & 0xFF)};
  }
};

}  // namespace tutti::kernels
