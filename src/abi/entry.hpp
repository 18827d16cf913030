// All that a GPU back end's host code knows of the kernels, so that changing one never recompiles the other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/program.hpp"

namespace tutti::kernels {

// A narrow block has few threads with many registers each, since a fast path repeats its bookkeeping in every
// thread. A wide block keeps as many bytes in flight as one multiprocessor can use.
inline constexpr int kNarrowBlockThreads = 256;
inline constexpr int kWideBlockThreads = 512;

constexpr int block_threads(const Preamble& preamble) {
  return preamble.is_wide ? kWideBlockThreads : kNarrowBlockThreads;
}

// In the order of Kernel.
inline constexpr const char* kKernelNames[] = {"tutti_latency_kernel", "tutti_direct_kernel",
                                               "tutti_general_kernel"};

// A kernel's only argument.
struct alignas(8) GpuProgram {
  std::byte bytes[kGpuProgramBytes];
};

// Words that a release writes 1 to, after the data and before the flag, for peers that buffer incoming
// writes.
struct FlushRegisters {
  std::size_t count;
  std::uint32_t* at[kMaxPeers];
};

}  // namespace tutti::kernels
