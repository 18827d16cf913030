#include "memory/process.hpp"

#include <pthread.h>

namespace tutti::memory {
namespace {

// Written only in a new child, which has one thread.
unsigned generation = 0;

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++generation; });
}

}  // namespace

unsigned fork_generation() noexcept { return generation; }

}  // namespace tutti::memory
