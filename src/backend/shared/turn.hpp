// A stream gets one of the device's hardware queues when a launch finds it without. Threads that do so at the
// same moment can get the same queue, whatever the number of queues. If they are ranks of one communicator,
// one's second kernel then waits in front of the other's first, for good. So such launches take turns.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "base/immovable.hpp"

namespace tutti::vendor {

// It lasts for one launch.
class Turn : Immovable {
 public:
  // `taken` is the device's.
  Turn(std::atomic<bool>& taken, const void* stream) {
    const Clock::time_point now = Clock::now();
    if (std::exchange(last_stream_, stream) == stream && now - last_launch_ < kKeepsItsQueue) return;
    // Pairs with the release in the destructor.
    while (taken.exchange(true, std::memory_order_acquire)) {
      if (Clock::now() - now > kPatience) return;
      std::this_thread::yield();
    }
    held_ = &taken;
  }

  ~Turn() {
    if (held_ != nullptr) held_->store(false, std::memory_order_release);
    last_launch_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Launches in quick succession need no turn, and would feel it.
  static constexpr std::chrono::microseconds kKeepsItsQueue{50};
  // A launch into a full stream blocks, perhaps until this thread's kernel has run.
  static constexpr std::chrono::milliseconds kPatience{20};

  static inline thread_local const void* last_stream_ = nullptr;
  static inline thread_local Clock::time_point last_launch_;
  std::atomic<bool>* held_ = nullptr;
};

}  // namespace tutti::vendor
