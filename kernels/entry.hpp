// All that a GPU back end's host code knows of the kernel, so that changing one never recompiles the other.
#pragma once

#include <cstddef>

#include "kernels/program.hpp"

namespace tutti::kernels {

// The kernel's only argument.
struct alignas(8) GpuProgram {
  std::byte bytes[kGpuProgramBytes];
};

struct GpuEntry {
  const void* function;
  int threads;
};

GpuEntry gpu_entry();

}  // namespace tutti::kernels
