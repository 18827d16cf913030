// A stream gets one of the device's hardware queues when a launch finds it without. Threads that do so at the
// same moment can get the same queue, whatever the number of queues. If they are ranks of one communicator,
// one's second kernel then waits in front of the other's first, for good. So such launches take turns.
#pragma once

#include <algorithm>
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
    const bool is_same = std::exchange(last_stream_, stream) == stream;
    if (is_same && start_ < keeps_queue_until_) return;
    keeps_queue_until_ = start_;
    // Pairs with the release in the destructor.
    while (taken.exchange(true, std::memory_order_acquire)) {
      if (Clock::now() - start_ > kPatience) return;
      std::this_thread::yield();
    }
    held_ = &taken;
    start_ = Clock::now();
  }

  ~Turn() {
    if (held_ != nullptr) held_->store(false, std::memory_order_release);
    const Clock::time_point now = Clock::now();
    const bool has_blocked = held_ != nullptr && now - start_ > kPatience / 2;
    keeps_queue_until_ = std::max(keeps_queue_until_, now + (has_blocked ? kStaysFull : kKeepsItsQueue));
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Launches in quick succession need no turn, and would feel it.
  static constexpr std::chrono::microseconds kKeepsItsQueue{50};
  // A launch into a full stream blocks, perhaps until the kernel of a thread that awaits its turn has run. So
  // that thread gives up, and the full stream then takes no turn for a while.
  static constexpr std::chrono::milliseconds kPatience{10};
  static constexpr std::chrono::microseconds kStaysFull = std::chrono::seconds(2);

  static inline thread_local const void* last_stream_ = nullptr;
  static inline thread_local Clock::time_point keeps_queue_until_;
  Clock::time_point start_ = Clock::now();
  std::atomic<bool>* held_ = nullptr;
};

}  // namespace tutti::vendor
