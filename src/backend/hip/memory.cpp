// HIP's kinds of memory.
#include "backend/shared/memory.hpp"

#include <fcntl.h>

#include "backend/shared/vendor.hpp"
#include "backend/shared/virtual_memory.hpp"

namespace tutti::vendor {
namespace {

// Before ROCm 7.2 virtual memory is always cached.
constexpr int kUncachedPagesVersion = 70'200'000;

bool has_uncached(int ordinal) { return !architecture_of(ordinal).starts_with("gfx12"); }

}  // namespace

bool has_fine_grain_pages(int ordinal) {
  int version = 0;
  int has_pages = 0;
  if (hipRuntimeGetVersion(&version) != hipSuccess ||
      hipDeviceGetAttribute(&has_pages, hipDeviceAttributeVirtualMemoryManagementSupported, ordinal) !=
          hipSuccess)
    clear_last_error();
  return HIP_VERSION >= kUncachedPagesVersion && version >= kUncachedPagesVersion && has_pages != 0 &&
         has_uncached(ordinal);
}

PagesProperties properties_on(int ordinal) {
  PagesProperties properties{};
#if HIP_VERSION >= 70200000
  properties.type = hipMemAllocationTypeUncached;
#endif
  properties.requestedHandleType = kDescriptorHandle;
  properties.location = {hipMemLocationTypeDevice, ordinal};
  return properties;
}

std::unique_ptr<gpu::Memory> allocate_fine_grain(int ordinal, std::size_t bytes) {
  if (has_fine_grain_pages(ordinal)) return allocate_virtual(ordinal, bytes);
  void* address = nullptr;
  check(hipExtMallocWithFlags(&address, bytes,
                              has_uncached(ordinal) ? hipDeviceMallocUncached : hipDeviceMallocFinegrained),
        fmt::format("allocate {} bytes of fine-grain memory", bytes).c_str());
  return adopt_device(ordinal, address, bytes);
}

Descriptor export_dma_buf(int /*ordinal*/, [[maybe_unused]] void* address,
                          [[maybe_unused]] std::size_t bytes) {
#if HIP_VERSION_MAJOR >= 7
  int number = -1;
  if (hipMemGetHandleForAddressRange(&number, address, bytes, hipMemRangeHandleTypeDmaBufFd, 0) ==
      hipSuccess) {
    fcntl(number, F_SETFD, FD_CLOEXEC);
    return Descriptor(number);
  }
  clear_last_error();
#endif
  return {};
}

// An application's memory is coarse-grained: a peer's accesses to it are not coherent within a kernel.
gpu::PointerKind classify(int ordinal, const void* address) {
  hipPointerAttribute_t attributes{};
  if (hipPointerGetAttributes(&attributes, address) != hipSuccess) clear_last_error();
  const bool is_elsewhere = attributes.type == hipMemoryTypeDevice && attributes.device != ordinal;
  return attributes.devicePointer != nullptr && !is_elsewhere ? gpu::PointerKind::local
                                                              : gpu::PointerKind::unreachable;
}

// For the same reason it is never shared.
std::unique_ptr<gpu::Memory> find_allocation(int /*ordinal*/, const void* /*address*/) { return nullptr; }
bool is_exportable(int /*ordinal*/, const void* /*address*/) { return false; }
bool is_on_host(const void* /*address*/) { return false; }
Pages retain_pages(const void* /*address*/) {
  fail(Status::invalid_usage, "an application's memory cannot be shared on AMD GPUs");
}

std::unique_ptr<gpu::Multicast> open_multicast(int /*ordinal*/, std::size_t /*bytes*/, int /*devices*/,
                                               const gpu::MemoryHandle* /*handle*/) {
  fail(Status::invalid_usage, "AMD's GPUs have no multicast");
}

}  // namespace tutti::vendor
