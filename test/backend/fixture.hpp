#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "support/backends.hpp"
#include "support/random.hpp"

namespace tutti::test {

using Bytes = std::vector<std::uint8_t>;

inline Bytes noise(std::size_t size, std::uint64_t seed) {
  Random random{seed};
  Bytes bytes(size);
  std::generate(bytes.begin(), bytes.end(), [&] { return static_cast<std::uint8_t>(random.next()); });
  return bytes;
}

class DeviceTest : public BackendTest {
 protected:
  static gpu::Backend& backend() { return gpu::load_backend(GetParam()); }
  static gpu::Device& device() { return backend().device(0); }

  static std::unique_ptr<gpu::Memory> holding(const Bytes& bytes,
                                              gpu::MemoryKind kind = gpu::MemoryKind::device) {
    auto memory = device().allocate(bytes.size(), kind);
    write(memory->data(), bytes);
    return memory;
  }

  static void write(std::byte* to, const Bytes& bytes) { device().copy_now(to, bytes.data(), bytes.size()); }

  static Bytes read(const std::byte* from, std::size_t size) {
    Bytes bytes(size, 0xee);
    device().copy_now(bytes.data(), from, size);
    return bytes;
  }
};

}  // namespace tutti::test
