// What a network adds to its ends if it can use the application's buffers in place of the slots. abi/wire.hpp
// has the kernels' side of that.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/wire.hpp"

namespace tutti::transport {

enum class BufferAccess : std::uint8_t { none, host_memory, registered };

// Between two proxies, this bit of SlotHeader::address asks for an acknowledgement at once.
inline constexpr std::uint64_t kWantsAcknowledgement = std::uint64_t{1} << 63;

// A kernel's ReceiveOffer. It is empty if none stands.
struct BufferOffer {
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  std::uint32_t hash = 0;
  std::uint32_t first_step = 0;
  std::uint32_t steps = 0;
  std::uint32_t key = 0;  // for a network that needs one

  // Where the step belongs in the buffer, or null if it must take its slot. The header may say anything.
  [[nodiscard]] std::byte* place_of(std::uint32_t step, const kernels::SlotHeader& header) const {
    const std::uint64_t offset = (header.address & ~kWantsAcknowledgement) - 1;
    const bool is_meant = step - first_step < steps && header.hash == hash;
    if (!is_meant || offset >= bytes || header.bytes > bytes - offset) return nullptr;
    return reinterpret_cast<std::byte*>(address + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  friend bool operator==(const BufferOffer&, const BufferOffer&) = default;
};

static_assert(sizeof(BufferOffer) == 32);

class ZeroCopyEnd {
 public:
  // As NetEnd::send, but the data is at `source`, which stays as it is until NetEvents::acknowledged.
  virtual void send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* source) = 0;

  // At the receiver: replaces the last offer. The network may put any step into its slot all the same.
  virtual void offer(const BufferOffer& offer) = 0;

  // Once it returns, no source is read and no offered buffer is written. The links with this peer may never
  // move again, but what has departed still arrives.
  virtual void revoke() noexcept = 0;

 protected:
  ~ZeroCopyEnd() = default;
};

}  // namespace tutti::transport
