// Links as the host sees them.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

#include "abi/wire.hpp"
#include "base/wrapping.hpp"

namespace tutti::transport {

struct LinkShape {
  std::uint32_t slot_count = 0;
  std::uint32_t slot_bytes = 0;
  std::uint32_t ll_bytes = 0;

  // What the sender writes: the headers, then the lines, then the slots.
  [[nodiscard]] constexpr std::size_t buffer_bytes() const { return slots_offset() + slots_bytes(); }
  [[nodiscard]] constexpr std::size_t slots_bytes() const { return std::size_t{slot_count} * slot_bytes; }
  [[nodiscard]] constexpr std::size_t packets_offset() const {
    return kernels::round_up<std::size_t>(slot_count * sizeof(kernels::Header), 512);
  }
  [[nodiscard]] constexpr std::size_t slots_offset() const {
    return packets_offset() +
           std::size_t{slot_count} * ll_bytes * (kernels::kPacketBytes / kernels::kPacketData);
  }

  [[nodiscard]] kernels::LinkEnd end(std::byte* buffer, std::byte* credit, std::uint32_t first_step) const {
    return {reinterpret_cast<kernels::Header*>(buffer),
            buffer + packets_offset(),
            buffer + slots_offset(),
            reinterpret_cast<std::uint64_t*>(credit),
            slot_count,
            slot_bytes,
            static_cast<std::uint16_t>(ll_bytes),
            0,
            first_step};
  }
};

enum class LinkUse : std::int32_t { transfers, steps };

// One end of a link, on this rank.
struct LinkId {
  int peer = 0;
  bool sending = false;
  LinkUse use = LinkUse::transfers;
  int stripe = 0;  // for steps, the channel

  friend auto operator<=>(const LinkId&, const LinkId&) = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace tutti::transport
