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
  enum class Aloud : bool { no, yes };

  Health(gpu::Device& device, const Settings& settings, int channels);

  // Pairs with the release in `fail`.
  [[nodiscard]] bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  [[nodiscard]] std::optional<Error> failure() const;
  // Makes every kernel give up at its next wait. Returns whether this failure is the first.
  bool fail(const Error& why, Aloud aloud);

  // Leaves an error for the watchdog, which may know of a deeper cause. The first one stays.
  void suspect(const Error& why);
  [[nodiscard]] std::optional<Error> suspicion() const;

  // The device address.
  [[nodiscard]] kernels::Control* control() const {
    return reinterpret_cast<kernels::Control*>(memory_.device());
  }
  // Kernels write it meanwhile, so read it word by word.
  [[nodiscard]] kernels::ChannelReport& report(int channel) const {
    return reinterpret_cast<kernels::ChannelReport*>(memory_.host() + sizeof(kernels::Control))[channel];
  }

 private:
  memory::PinnedBuffer memory_;
  mutable std::mutex mutex_;
  std::optional<Error> suspicion_;
  std::optional<Error> failure_;  // never changes once `failed_` is set
  std::atomic<bool> failed_ = false;
};

}  // namespace tutti::comm
