// HIP's spelling of what the shared sources call.
#pragma once

#ifdef __HIP_PLATFORM_NVIDIA__
#include "backend/hip/on_nvidia.hpp"
#else
#include "backend/hip/on_amd.hpp"
#endif

#include <cstddef>

#include "gpu/device.hpp"

#define GPU(name) hip##name

namespace tutti::vendor {

inline constexpr gpu::Vendor kVendor = gpu::Vendor::hip;

// Host memory is coherent with a running kernel only if asked.
inline hipError_t host_allocate(void** address, std::size_t bytes) {
  return hipHostMalloc(address, bytes, hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent);
}
inline hipError_t host_free(void* address) { return hipHostFree(address); }
inline void exchange_capture_mode(hipStreamCaptureMode& mode) {
  static_cast<void>(hipThreadExchangeStreamCaptureMode(&mode));
}

}  // namespace tutti::vendor
