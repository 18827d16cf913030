// CUDA's devices, contexts and launches.
#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cstring>

#include "backend/shared/vendor.hpp"
#include "kernels/entry.hpp"

namespace tutti::vendor {
namespace {

// The context that the runtime uses for the device. Null if it cannot be had, and then the call that needs
// it reports why.
CUcontext primary_context(int ordinal) {
  static std::array<std::atomic<CUcontext>, 256> contexts{};
  std::atomic<CUcontext>& known = contexts.at(ordinal);
  CUcontext context = known.load();
  if (context == nullptr && cuDevicePrimaryCtxRetain(&context, ordinal) == CUDA_SUCCESS) known.store(context);
  return context;
}

}  // namespace

gpu::DeviceInfo describe(int ordinal) {
  gpu::DeviceInfo info{.vendor = kVendor, .ordinal = ordinal};
  std::array<char, 256> text{};
  check(cuDeviceGetName(text.data(), text.size(), ordinal), "name a device");
  info.name = text.data();
  check(cuDeviceGetPCIBusId(text.data(), text.size(), ordinal), "find a device's PCI address");
  info.pci_id = text.data();
  std::ranges::transform(info.pci_id, info.pci_id.begin(), [](unsigned char c) { return std::tolower(c); });
  CUuuid uuid;
  check(cuDeviceGetUuid_v2(&uuid, ordinal), "identify a device");
  std::memcpy(info.uuid.data(), uuid.bytes, info.uuid.size());
  info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal);
  info.max_program_bytes = kernels::kGpuProgramBytes;
  info.fine_grain_frees_at_once = true;
  return info;
}

// Setting the runtime's device back would create a context on device 0 for a thread that had none.
Current::Current(int ordinal) {
  CUcontext wanted = primary_context(ordinal);
  CUcontext current = nullptr;
  if (cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == wanted) return;
  if (cuCtxPushCurrent(wanted) == CUDA_SUCCESS) previous_ = 0;
}

Current::~Current() {
  CUcontext popped = nullptr;
  if (previous_ >= 0) cuCtxPopCurrent(&popped);
}

unsigned long long number_of(Stream stream) {
  unsigned long long number = 0;
  return cuStreamGetId(stream, &number) == CUDA_SUCCESS ? number + 1 : 0;
}

void write_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(cuStreamWriteValue32(stream, device_address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
        "make a stream write a value");
}

void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(cuStreamWaitValue32(stream, device_address(word), value, CU_STREAM_WAIT_VALUE_EQ),
        "make a stream wait for a value");
}

void call_host(Stream stream, void (*function)(void*), void* argument) {
  check(cudaLaunchHostFunc(stream, function, argument), "enqueue a host function");
}

bool may_write_to(int /*ordinal*/, std::string_view /*pci_id*/) { return true; }

void* load_kernel(int /*ordinal*/) {
  const void* entry = kernels::gpu_entry().function;
  // Asking for the attributes loads the code, which a first launch would do while peers spin.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, entry), "load the kernel (was it built for this GPU?)");
  cudaFunction_t function = nullptr;
  check(cudaGetFuncBySymbol(&function, entry), "find the kernel");
  return function;
}

// Only the used part of the argument travels, which makes a short program launch sooner.
void launch(void* kernel, const kernels::Launch& launch, Stream stream) {
  static const int threads = kernels::gpu_entry().threads;
  std::size_t bytes = launch.bytes;
  std::array<void*, 5> argument = {CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<std::byte*>(launch.program),
                                   CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  check(cuLaunchKernel(static_cast<CUfunction>(kernel), launch.blocks, 1, 1, threads, 1, 1, 0, stream,
                       nullptr, argument.data()),
        "launch the kernel");
}

}  // namespace tutti::vendor
