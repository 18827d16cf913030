// CUDA's spelling of what the shared sources call.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>

#include "base/error.hpp"
#include "gpu/device.hpp"

#define GPU(name) cuda##name

namespace tutti::vendor {

inline constexpr gpu::Vendor kVendor = gpu::Vendor::cuda;

inline cudaError_t host_allocate(void** address, std::size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
}
inline cudaError_t host_free(void* address) { return cudaFreeHost(address); }
inline void exchange_capture_mode(cudaStreamCaptureMode& mode) {
  cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(&mode));
}

inline void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  cuGetErrorString(result, &text);
  fail(Status::device_error, "cannot {}: {}", what, text != nullptr ? text : "unknown error");
}

inline int attribute(CUdevice_attribute which, int ordinal) {
  int value = 0;
  return cuDeviceGetAttribute(&value, which, ordinal) == CUDA_SUCCESS ? value : 0;
}

inline CUdeviceptr device_address(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace tutti::vendor
