// The copies of staged puts between a GPU and the host. The kernel that holds the command's stream makes
// them, so they need no call of the vendor's runtime and no other hardware queue, and none is made after a
// failure.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "abi/program.hpp"
#include "base/immovable.hpp"
#include "memory/pinned_pool.hpp"
#include "transport/one_sided/messages.hpp"

namespace tutti::comm {

// One thread at a time asks for chores, and only while none is under way.
class Chores : Immovable {
 public:
  explicit Chores(memory::PinnedPool& pool)
      : chore_(pool.allocate(sizeof(kernels::Chore), "one-sided calls")),
        slot_(pool.allocate(transport::kMostMessageData, "staged puts")) {}

  [[nodiscard]] kernels::Chore* for_kernel() const {
    return reinterpret_cast<kernels::Chore*>(chore_.device());
  }
  // Pairs with the fence in run_chores.
  [[nodiscard]] bool is_under_way() const { return __atomic_load_n(&chore().bytes, __ATOMIC_ACQUIRE) != 0; }

  // Fetches the start of some device memory, and returns where that will be when the chore has ended.
  [[nodiscard]] std::span<const std::byte> fetch(std::span<const std::byte> from) const {
    const std::size_t bytes = std::min(from.size(), slot_.size());
    ask(slot_address(), reinterpret_cast<std::uintptr_t>(from.data()), bytes);
    return {slot_.host(), bytes};
  }

  // The data is that of at most one message.
  void land(std::uintptr_t to, std::span<const std::byte> data) const {
    std::memcpy(slot_.host(), data.data(), data.size());
    ask(to, slot_address(), data.size());
  }

 private:
  [[nodiscard]] kernels::Chore& chore() const { return *reinterpret_cast<kernels::Chore*>(chore_.host()); }
  [[nodiscard]] std::uintptr_t slot_address() const {
    return reinterpret_cast<std::uintptr_t>(slot_.device());
  }

  void ask(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) const {
    chore().to = to;
    chore().from = from;
    __atomic_store_n(&chore().bytes, bytes, __ATOMIC_RELEASE);  // pairs with the acquire in run_chores
  }

  const memory::PinnedBuffer chore_;
  const memory::PinnedBuffer slot_;
};

}  // namespace tutti::comm
