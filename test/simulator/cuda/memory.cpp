// The driver's memory.
#include "simulator/core/memory.hpp"

#include <cstring>
#include <span>

#include "simulator/core/work.hpp"
#include "simulator/cuda/context.hpp"
#include "simulator/cuda/multicast.hpp"

using namespace tutti::simulator;

namespace {

PagesHandle pages_of(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<PagesHandle>(pointer_to(handle));
}

// A call that needs a current context, whichever.
template <class Body>
CUresult in_context(Body body) {
  return driver_call([&] { body(current_device().gpu()); });
}

template <class Value>
void put(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Memory that the driver does not know has zeros.
void describe(void* to, CUpointer_attribute which, CUdeviceptr address) {
  const std::optional<Region> region = region_at(address);
  const bool is_virtual = region && region->kind == Region::mapped;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return put<std::uintptr_t>(to, region && region->is_on_host() ? address : 0);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put<unsigned>(to, !region                ? 0
                               : region->is_on_host() ? CU_MEMORYTYPE_HOST
                                                      : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put<int>(to, region ? ordinal_of(region->owner) : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put<bool>(to, region && region->kind == Region::plain);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put<unsigned long long>(to, region ? region->number : 0);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return put<unsigned long long>(to, !region      ? 0
                                         : is_virtual ? number_of(*region->pages)
                                                      : region->number);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put<std::uint64_t>(to, is_virtual && region->pages->facts.is_shareable
                                        ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                        : CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put<std::uintptr_t>(to, 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put<CUdeviceptr>(to, region && may_use(current_device().gpu(), *region) ? address : 0);
    default:
      throw Refusal{Code::invalid_value};
  }
}

}  // namespace

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = kGpuBytes;
  return in_context([&](int gpu) { *free = free_bytes(gpu); });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return in_context([&](int gpu) { *address = address_of(allocate_plain(gpu, bytes, true)); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&](int) { free_plain(pointer_to(address)); });
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return in_context([&](int gpu) { *address = allocate_pinned(gpu, bytes); });
}

CUresult cuMemFreeHost(void* address) {
  return in_context([&](int) { free_pinned(address); });
}

CUresult cuMemHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  return in_context([&](int gpu) { register_host(gpu, address, bytes); });
}

CUresult cuMemHostUnregister(void* address) {
  return in_context([&](int) { unregister_host(address); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* address, unsigned /*flags*/) {
  return in_context([&](int) {
    const std::optional<Region> region = region_at(address_of(address));
    require(region && region->is_on_host(), Code::invalid_value);
    *mapped = address_of(address);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* bytes, CUdeviceptr address) {
  return in_context([&](int) {
    const std::optional<Region> region = region_at(address);
    require(region.has_value(), Code::not_found);
    *base = region->base;
    *bytes = region->bytes;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  return driver_call([&] {
    require(region_at(address).has_value(), Code::invalid_value);
    describe(value, which, address);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values,
                                CUdeviceptr address) {
  return driver_call([&] {
    for (unsigned i = 0; i < count; ++i) describe(values[i], which[i], address);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  *handle = {};
  return in_context([&](int) { put(handle, export_plain(pointer_to(address))); });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return in_context([&](int gpu) {
    IpcHandle exported{};
    std::memcpy(&exported, &handle, sizeof exported);
    require(exported.owner == gpu || (flags & CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != 0, Code::invalid_value);
    *address = address_of(import_plain(gpu, exported));
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return in_context([&](int) { close_plain(pointer_to(address)); });
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return driver_call([&] { *bytes = kGranularity; });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return driver_call([&] {
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            Code::invalid_value);
    const bool is_shareable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle = address_of(create_pages({bytes, gpu_at(properties->location.id), true, is_shareable}));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return driver_call([&] { release_pages(pages_of(handle)); });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return driver_call([&] { *handle = address_of(retain_pages(address)); });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  return driver_call([&] { put(descriptor, export_pages(pages_of(handle))); });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType /*type*/) {
  return driver_call([&] { *handle = address_of(import_pages(static_cast<int>(address_of(descriptor)))); });
}

CUresult cuMemGetHandleForAddressRange(void* descriptor, CUdeviceptr address, std::size_t bytes,
                                       CUmemRangeHandleType /*type*/, unsigned long long /*flags*/) {
  return in_context([&](int) { put(descriptor, export_dma_buf(pointer_to(address), bytes)); });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return driver_call([&] { *address = address_of(reserve_addresses(bytes)); });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  return driver_call([&] { free_addresses(pointer_to(address), bytes); });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return driver_call([&] {
    require(offset == 0, Code::not_supported);
    if (handle != 0) await_team(**pages_of(handle));
    map_pages(pointer_to(address), bytes, pages_of(handle));
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  return driver_call([&] { unmap_pages(pointer_to(address), bytes); });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* accesses,
                        std::size_t count) {
  return driver_call([&] {
    for (const CUmemAccessDesc& access : std::span(accesses, count)) {
      grant(pointer_to(address), bytes, gpu_at(access.location.id),
            access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    }
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return driver_call([&] { copy(pointer_to(to), pointer_to(from), bytes, current_stream(stream)); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  return driver_call([&] { fill(pointer_to(to), value, bytes, current_stream(stream)); });
}
