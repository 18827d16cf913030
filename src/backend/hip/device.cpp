// HIP's devices, memory and launches.
#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "backend/shared/memory.hpp"
#include "backend/shared/vendor.hpp"
#include "kernels/entry.hpp"

namespace tutti::vendor {
namespace {

#ifdef hipDeviceMallocUncached
constexpr unsigned kCoherent = hipDeviceMallocUncached;
#else
constexpr unsigned kCoherent = hipDeviceMallocFinegrained;
#endif

// Only a trial tells: a PCIe card offers it just with HSA_FORCE_FINE_GRAIN_PCIE=1.
bool has_fine_grain(int ordinal) {
  const Unrestricted unrestricted(ordinal);
  void* address = nullptr;
  if (hipExtMallocWithFlags(&address, 1, kCoherent) == hipSuccess && address != nullptr)
    return hipFree(address) == hipSuccess;
  static_cast<void>(hipGetLastError());
  return false;
}

}  // namespace

gpu::DeviceInfo describe(int ordinal) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, ordinal), "describe a device");
  gpu::DeviceInfo info{.vendor = kVendor, .ordinal = ordinal, .name = properties.name};
  std::array<char, 64> text{};
  check(hipDeviceGetPCIBusId(text.data(), text.size(), ordinal), "find a device's PCI address");
  info.pci_id = text.data();
  // Many cards report no UUID, and this one need only be unique on its host.
  std::copy_n(text.begin(), info.uuid.size(), info.uuid.begin());
  info.multiprocessors = properties.multiProcessorCount;
  info.max_program_bytes = kernels::kGpuProgramBytes;
  info.fine_grain = has_fine_grain(ordinal);
  // HIP promises stream waits only on its own signal memory, which processes cannot share.
  info.stream_waits = false;
  info.fnuz_fp8 = std::string_view(properties.gcnArchName).starts_with("gfx94");
  return info;
}

Current::Current(int ordinal) {
  int current = -1;
  if (hipGetDevice(&current) == hipSuccess && current != ordinal && hipSetDevice(ordinal) == hipSuccess)
    previous_ = current;
}

Current::~Current() {
  if (previous_ >= 0) static_cast<void>(hipSetDevice(previous_));
}

std::unique_ptr<gpu::Memory> allocate_fine_grain(int ordinal, std::size_t bytes) {
  void* address = nullptr;
  check(hipExtMallocWithFlags(&address, bytes, kCoherent),
        fmt::format("allocate {} bytes of fine-grain memory", bytes).c_str());
  return adopt_device(ordinal, address, bytes);
}

std::unique_ptr<gpu::Memory> import_descriptor(int /*ordinal*/, const gpu::MemoryHandle& /*handle*/) {
  fail(Status::invalid_usage, "the HIP back end shares memory through IPC handles, not descriptors");
}

// An application's memory is coarse-grained: a peer's writes to it are not coherent within a kernel.
gpu::PointerKind classify(int /*ordinal*/, const void* address) {
  hipPointerAttribute_t attributes{};
  if (hipPointerGetAttributes(&attributes, address) != hipSuccess) static_cast<void>(hipGetLastError());
  return attributes.devicePointer != nullptr ? gpu::PointerKind::local : gpu::PointerKind::unreachable;
}

void write_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(hipStreamWriteValue32(stream, word, value, 0), "make a stream write a value");
}

void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(hipStreamWaitValue32(stream, word, value, hipStreamWaitValueEq, ~0U),
        "make a stream wait for a value");
}

void* load_kernel() {
  const void* entry = kernels::gpu_entry().function;
  hipFuncAttributes attributes{};
  check(hipFuncGetAttributes(&attributes, entry), "load the kernel (was it built for this GPU?)");
  return const_cast<void*>(entry);
}

void launch(void* kernel, const kernels::Launch& launch, Stream stream) {
  kernels::GpuProgram program{};
  std::memcpy(program.bytes, launch.program, launch.bytes);
  void* argument = &program;
  check(
      hipLaunchKernel(kernel, dim3(launch.blocks), dim3(kernels::gpu_entry().threads), &argument, 0, stream),
      "launch the kernel");
}

}  // namespace tutti::vendor
