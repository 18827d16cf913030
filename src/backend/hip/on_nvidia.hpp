// HIP 5 on CUDA 13, so that this back end's calls can be tested without an AMD GPU. HIP's NVIDIA platform is
// a header of thin wrappers: this one gives it the names that CUDA has since dropped, and adds what it lacks.
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <string>

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's and HIP's
struct FormerDeviceProp : cudaDeviceProp {
  int clockRate, memoryClockRate, computeMode, cooperativeMultiDeviceLaunch, kernelExecTimeoutEnabled;
};
template <class, int, cudaTextureReadMode>
struct texture;
template <class... Arguments>
cudaError_t dropped_call(const Arguments&... /*arguments*/) {
  return cudaErrorNotSupported;
}

#define cudaDeviceProp FormerDeviceProp
#define cudaDevAttrCooperativeMultiDeviceLaunch cudaDevAttrCooperativeLaunch
#define cudaBindTexture dropped_call
#define cudaBindTexture2D dropped_call
#define cudaBindTextureToArray dropped_call
#define cudaUnbindTexture dropped_call
#define cudaGetTextureAlignmentOffset dropped_call
#define cudaLaunchCooperativeKernelMultiDevice dropped_call
#define cudaMemAdvise dropped_call
#define cudaMemPrefetchAsync dropped_call
#define cudaGraphAddDependencies dropped_call
#define cudaGraphRemoveDependencies dropped_call
#define cudaGraphExecUpdate dropped_call
#define cudaGraphGetEdges dropped_call
#define cudaGraphNodeGetDependencies dropped_call
#define cudaGraphNodeGetDependentNodes dropped_call
#define cuCtxCreate_v4(context, flags, device) cuCtxCreate_v4(context, nullptr, flags, device)
#define cudaStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count) \
  cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, nullptr, count)
#define cudaStreamUpdateCaptureDependencies(stream, nodes, count, flags) \
  cudaStreamUpdateCaptureDependencies(stream, nodes, nullptr, count, flags)

// The header shows its graph functions only to nvcc, although they are host code.
#define __CUDACC__
#include <hip/hip_runtime_api.h>
#undef __CUDACC__

inline constexpr unsigned hipDeviceMallocFinegrained = 0;
inline hipError_t hipExtMallocWithFlags(void** address, std::size_t bytes, unsigned /*flags*/) {
  return hipMalloc(address, bytes);
}
inline hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return hipCUDAErrorTohipError(cudaThreadExchangeStreamCaptureMode(mode));
}
// NOLINTEND(readability-identifier-naming)

namespace tutti::vendor {

inline std::string architecture_of(int /*ordinal*/) { return ""; }
inline bool shares_xgmi(int /*ordinal*/, int /*peer*/) { return false; }
inline std::uint32_t* flush_register_of(int /*ordinal*/) { return nullptr; }

}  // namespace tutti::vendor
