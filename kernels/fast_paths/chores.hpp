// Runs a ChoreProgram. The host's side is in comm/one_sided.
#pragma once

#include <cstdint>

#include "abi/program.hpp"
#include "kernels/fast_paths/threads.hpp"
#include "kernels/primitives/copy.hpp"

namespace tutti::kernels {

// Returns false once the command has ended. The host ends it after a failure too.
TUTTI_INLINE bool await_chore(const ChoreProgram& program) {
  while (load_word(&program.chore->bytes) == 0) {
    if (load_word(program.word) == 0) return false;
#if TUTTI_ON_GPU
    relax();
#else
    yield_to_block();
#endif
  }
  return true;
}

// The acquire and the fence pair with the release and the acquire in the host's Chores.
TUTTI_INLINE void run_chores(const Threads& threads, const ChoreProgram& program) {
  Chore& chore = *program.chore;
  if (threads.index() == 0) {
    release_fence();  // the command may signal what the stream has written so far
    store_word(program.word, program.command);
  }
  while (threads.all(threads.index() != 0 || await_chore(program))) {
    const std::uint64_t bytes = acquire_word(&chore.bytes);
    copy_short(whole(threads), as_pointer(load_word(&chore.to)), as_pointer(load_word(&chore.from)), bytes);
    threads.sync();
    if (threads.index() == 0) {
      release_fence();
      store_word(&chore.bytes, 0);
    }
  }
}

}  // namespace tutti::kernels
