// What the origin of a put and its target tell each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/descriptor.hpp"
#include "bootstrap/plain.hpp"
#include "transport/one_sided/counters.hpp"

namespace tutti::transport {

// Counts a rank's calls of ncclCommWindowRegister from 0, so that one number names a window on every rank.
using WindowNumber = std::uint64_t;

// It bounds how long a put keeps the control plane's own messages waiting.
inline constexpr std::size_t kMostMessageData = 256 << 10;

struct OneSidedMessage {
  enum class Kind : std::uint32_t {
    // From the origin.
    open,      // asks about a window
    release,   // no put needs the window any more
    put,       // the data, if any, follows in the same message
    counters,  // the origin counts signals in shared memory from now on
    // From the target.
    opened,
    absent,     // the window has yet to be registered or mapped, so the origin asks again
    closed,     // the window is deregistered, and the target waits for `release`
    revoked,    // it has given that up
    delivered,  // answers each `put` and `counters`
  };
  static constexpr Signal kNoSignal = ~Signal{0};

  Kind kind = Kind::open;
  Signal signal = kNoSignal;  // in the last message of a put
  WindowNumber window = 0;
  std::uint64_t offset = 0;  // of a put
  // The rest is for `opened`. The serial is that of a region which all peers have mapped, or 0.
  std::uint64_t bytes = 0;
  std::uint64_t address = 0;
  std::uint64_t serial = 0;

  [[nodiscard]] bool is_from_origin() const { return kind < Kind::opened; }

  void send(bootstrap::Mesh& mesh, int peer, std::span<const std::byte> data = {},
            Descriptor descriptor = {}) const {
    bootstrap::Message message{bootstrap::to_bytes(*this)};
    message.bytes.insert(message.bytes.end(), data.begin(), data.end());
    if (descriptor) message.descriptors.push_back(std::move(descriptor));
    mesh.send(peer, bootstrap::Topic::one_sided, std::move(message));
  }
};
static_assert(sizeof(OneSidedMessage) == 48);

}  // namespace tutti::transport
