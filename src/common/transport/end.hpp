// One end of a link that is connected on first use. Only the proxy touches it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "abi/wire.hpp"
#include "base/immovable.hpp"
#include "bootstrap/mesh.hpp"

namespace tutti::transport {

// A link's memory starts with its credit, which has some cache lines to itself.
inline constexpr std::size_t kCreditBytes = 512;

class End : Immovable {
 public:
  virtual ~End() = default;

  // Returns what the other end's `connect` needs. The sender sends this first, and the receiver once it is
  // connected.
  virtual bootstrap::Message introduce() = 0;
  virtual void connect(bootstrap::Message introduction) = 0;

  // The rest is for a connected end.
  [[nodiscard]] virtual kernels::LinkEnd for_kernels() const = 0;
  // What follows "via" in the log.
  [[nodiscard]] virtual std::string route() const = 0;
  // Whether the link moves only while the proxy polls this end.
  [[nodiscard]] virtual bool is_proxied() const = 0;
  // Returns whether anything moved.
  virtual bool poll() = 0;
  // The rank has failed. Once this returns, nothing of the link touches the application's buffers again.
  virtual void revoke() noexcept {}

  // While the proxy is paused. After `suspend` the end no longer touches device memory, and it may drop the
  // contents of its slots if the job's links are `drained`.
  virtual void suspend(bool /*drained*/) {}
  virtual void resume() {}
};

}  // namespace tutti::transport
