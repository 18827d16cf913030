// The kernel's entry point for nvcc and hipcc.
#include "kernels/entry.hpp"
#include "kernels/kernel.hpp"
#include "kernels/shortcuts.hpp"

namespace tutti::kernels {

TUTTI_KERNEL void tutti_kernel(TUTTI_BY_VALUE GpuProgram program) {
  __shared__ Scratch scratch;
  // One round of loads fetches it all, where reading the argument piece by piece would miss a cache each
  // time.
  __shared__ GpuProgram nearby;
  const Threads threads;
  int index = static_cast<int>(blockIdx.x);
  if (try_shortcut(threads, program.bytes, index)) return;

  const auto& preamble = *reinterpret_cast<const Preamble*>(program.bytes);
  const std::byte* from = generic(program.bytes);
  const int first = threads.index();
  const int second = first + threads.count();
  static_assert(sizeof nearby <= 2 * 8 * kBlockThreads);
  const std::uint64_t words[2] = {first < preamble.words ? load_aligned_word(from, first) : 0,
                                  second < preamble.words ? load_aligned_word(from, second) : 0};
  run_block(threads, scratch, program.bytes, index, preamble.pass, [&] {
    if (first < preamble.words) store_aligned_word(nearby.bytes, first, words[0]);
    if (second < preamble.words) store_aligned_word(nearby.bytes, second, words[1]);
    return nearby.bytes;
  });
}

GpuEntry gpu_entry() { return {reinterpret_cast<const void*>(&tutti_kernel), kBlockThreads}; }

}  // namespace tutti::kernels
