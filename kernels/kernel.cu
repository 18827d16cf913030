// The kernel's entry point for nvcc and hipcc.
#include "kernels/entry.hpp"
#include "kernels/kernel.hpp"

namespace tutti::kernels {

TUTTI_KERNEL void tutti_kernel(TUTTI_BY_VALUE GpuProgram program) {
  __shared__ Scratch scratch;
  const Pass pass = reinterpret_cast<const Preamble*>(program.bytes)->pass;
  run_block(Threads{}, scratch, program.bytes, static_cast<int>(blockIdx.x), pass);
}

GpuEntry gpu_entry() { return {reinterpret_cast<const void*>(&tutti_kernel), kBlockThreads}; }

}  // namespace tutti::kernels
