// The keys with which a rank's NICs use the buffers that the application has registered.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "gpu/device.hpp"
#include "transport/net/verbs/nic.hpp"

namespace tutti::transport::verbs {

// Thread-safe.
class UserRegions : Immovable {
 public:
  // By rail. Every NIC has one, since a link may take a detour in the middle of a call.
  using Keys = std::vector<Owned<ibv_mr>>;

  // The NICs outlive this and all keys.
  UserRegions(gpu::Device& device, const std::deque<Nic>& nics) : device_(device), nics_(nics) {}

  // `find` has the bytes for as long as the result lives. It throws if a NIC refuses them.
  std::shared_ptr<void> add(std::span<const std::byte> bytes);
  // Null if no region holds all the bytes.
  [[nodiscard]] std::shared_ptr<const Keys> find(std::uint64_t address, std::uint64_t bytes) const;

 private:
  struct Entry {
    std::uint64_t address;
    std::uint64_t bytes;
    std::shared_ptr<const Keys> keys;
  };

  gpu::Device& device_;
  const std::deque<Nic>& nics_;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;  // the newest last
};

}  // namespace tutti::transport::verbs
