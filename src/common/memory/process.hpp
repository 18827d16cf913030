// State that belongs to one process, and that a forked child must neither use nor tear down.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>

namespace tutti::memory {

// Differs between a process and each of its forked descendants.
unsigned fork_generation() noexcept;

// This process's T, which is never destroyed. A forked child gets a new one, since its parent's may be
// locked by a thread that the child lacks.
template <class T>
T& process_wide() {
  struct Holder {
    unsigned generation;
    Holder* inherited;  // stays reachable, so leak checkers keep quiet
    T value;
  };
  static std::atomic<Holder*> current{nullptr};

  Holder* seen = current.load(std::memory_order_acquire);  // pairs with the exchange below
  if (seen != nullptr && seen->generation == fork_generation()) return seen->value;
  std::unique_ptr<Holder> made(new Holder{fork_generation(), seen, {}});
  if (current.compare_exchange_strong(seen, made.get(), std::memory_order_acq_rel)) seen = made.release();
  return seen->value;
}

// Has `Stop` run at exit, ahead of all that was set up before this call, since exit handlers run newest
// first. Each `occasion`, below 32, counts once. A forked child inherits both the handlers and the record of
// them.
template <void (*Stop)()>
void stop_at_exit(unsigned occasion) {
  static std::atomic<unsigned> registered{0};
  const unsigned bit = 1U << occasion;
  if ((registered.fetch_or(bit) & bit) == 0 && std::atexit(Stop) != 0) registered &= ~bit;
}

}  // namespace tutti::memory
