// Which GPU may touch which addresses of this process.
//
// A GPU's memory is mapped into the process at the address that its kernels use. So the host could touch it
// too, which the simulation does not check.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "simulator/core/machine.hpp"

namespace tutti::simulator {

struct Pages;

struct Region {
  enum Kind : std::uint8_t {
    plain,     // from cuMemAlloc or hipMalloc
    imported,  // another process's plain memory
    mapped,    // virtual memory
    pinned,
    registered,
  };

  std::uintptr_t base = 0;
  std::size_t bytes = 0;
  Kind kind = plain;
  int owner = 0;   // the GPU that holds it, or whose context has pinned it
  Gpus users = 0;  // that were granted it; for plain memory, peer access adds more
  // Whether another GPU's kernels see what the owner's running kernels write, and the reverse.
  bool is_coherent = true;
  std::uint64_t number = 0;  // is never used again
  std::uint64_t offset = 0;  // of plain memory, in the heap of its process
  std::shared_ptr<Pages> pages;

  [[nodiscard]] bool is_on_host() const { return kind >= pinned; }
  [[nodiscard]] bool is_multicast() const;
  [[nodiscard]] std::uintptr_t end() const { return base + bytes; }
};

inline std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
inline std::byte* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Gives the region its number. Returns false if it overlaps another.
bool add_region(Region region);
// Refuses an address at which no region of that kind starts.
Region remove_region(std::uintptr_t base, Region::Kind kind, Code otherwise = Code::invalid_value);
std::optional<Region> region_at(std::uintptr_t address);
void set_user(std::uintptr_t base, int gpu, bool is_allowed);

void enable_peer_access(int gpu, int peer);
// With ordinary loads, stores and copies.
bool may_use(int gpu, const Region& region);

// Checks the accesses of one launch. It remembers the last few regions, until one is withdrawn.
class Translator {
 public:
  struct Range {
    std::uintptr_t begin = 0;
    std::size_t bytes = 0;
    bool loses_writes = false;

    [[nodiscard]] bool holds(std::uintptr_t address, std::size_t count) const {
      return address - begin < bytes && count <= bytes - (address - begin);
    }
  };

  // The launch may also use its own memory, such as its arguments.
  Translator(int gpu, std::array<Range, 3> own) : gpu_(gpu), own_(own) {}

  // Null if the GPU would fault.
  const Range* find(std::uintptr_t address, std::size_t bytes) {
    if (withdrawals_seen_ == withdrawals.load(std::memory_order_relaxed)) {
      if (last_->holds(address, bytes)) return last_;
      for (const Range& range : known_) {
        if (range.holds(address, bytes)) return last_ = &range;
      }
    }
    return look_up(address, bytes);
  }

  // Why `find` has failed.
  [[nodiscard]] std::string explain(std::uintptr_t address, std::size_t bytes) const;

  static inline std::atomic<std::uint64_t> withdrawals = 0;

 private:
  const Range* look_up(std::uintptr_t address, std::size_t bytes);

  int gpu_;
  std::array<Range, 3> own_;
  std::array<Range, 16> known_{};
  const Range* last_ = known_.data();
  std::size_t misses_ = 0;
  std::uint64_t withdrawals_seen_ = 0;
};

}  // namespace tutti::simulator
