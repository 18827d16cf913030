// A rank's first failure, and the memory through which its host and its kernels tell each other of trouble.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/error.hpp"
#include "base/immovable.hpp"
#include "base/settings.hpp"
#include "kernels/state.hpp"
#include "memory/pinned_pool.hpp"

namespace tutti::comm {

// Thread-safe.
class Health : Immovable {
 public:
  Health(gpu::Device& device, const Settings& settings, int channels);

  [[nodiscard]] bool has_failed() const {
    return failed_.load(std::memory_order_acquire);
  }  // pairs with fail
  [[nodiscard]] std::optional<Error> failure() const;
  // Makes every kernel give up at its next wait. Returns whether this failure is the first.
  bool fail(const Error& why);

  // The device address.
  [[nodiscard]] kernels::Control* control() const {
    return reinterpret_cast<kernels::Control*>(memory_.device());
  }
  // Kernels write it meanwhile, so read it word by word.
  [[nodiscard]] const kernels::ChannelReport& report(int channel) const {
    return reinterpret_cast<const kernels::ChannelReport*>(memory_.host() +
                                                           sizeof(kernels::Control))[channel];
  }

 private:
  memory::PinnedBuffer memory_;
  std::mutex mutex_;
  std::optional<Error> failure_;  // never changes once `failed_` is set
  std::atomic<bool> failed_ = false;
};

}  // namespace tutti::comm
