// CUDA's kinds of memory.
#include "backend/shared/memory.hpp"

#include <fcntl.h>

#include <array>

#include "backend/shared/vendor.hpp"
#include "backend/shared/virtual_memory.hpp"

namespace tutti::vendor {
namespace {

// Unlike an address, the numbers of a mapping and of its physical pages are never used again.
struct Identity {
  unsigned long long buffer = 0;
  unsigned long long pages = 0;

  bool operator==(const Identity&) const = default;
};

// Both numbers are 0 where nothing is mapped.
Identity identity_at(CUdeviceptr address) {
  Identity identity;
  std::array names = {CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID};
  std::array<void*, names.size()> values = {&identity.buffer, &identity.pages};
  const Result result = cuPointerGetAttributes(names.size(), names.data(), values.data(), address);
  return result == CUDA_SUCCESS ? identity : Identity{};
}

// A plain allocation of the application's, or one mapping of its virtual memory.
class Foreign final : public gpu::Memory {
 public:
  Foreign(int ordinal, CUdeviceptr address, std::size_t bytes, bool is_plain)
      : ordinal_(ordinal),
        address_(address),
        bytes_(bytes),
        is_plain_(is_plain),
        identity_(identity_at(address)) {}

  [[nodiscard]] std::byte* data() const override { return as_bytes(address_); }
  [[nodiscard]] std::size_t size() const override { return bytes_; }

  [[nodiscard]] bool is_live() const override {
    const ExitGate gate;
    return identity_ != Identity{} && identity_at(address_) == identity_;
  }

  [[nodiscard]] gpu::MemoryHandle share() const override {
    const Unrestricted unrestricted(ordinal_);
    if (is_plain_) return export_legacy(data(), bytes_);
    CUmemGenericAllocationHandle handle = retain_pages(data());
    const std::unique_ptr<CUmemGenericAllocationHandle, void (*)(CUmemGenericAllocationHandle*)> retained(
        &handle, [](CUmemGenericAllocationHandle* it) { cuMemRelease(*it); });
    return export_pages(handle, bytes_);
  }

  void grant(int ordinal) override {
    const Unrestricted unrestricted(ordinal_);
    if (!is_plain_) give_access(data(), bytes_, ordinal);
  }

 private:
  int ordinal_;
  CUdeviceptr address_;
  std::size_t bytes_;
  bool is_plain_;
  Identity identity_;
};

}  // namespace

PagesProperties properties_on(int ordinal) {
  PagesProperties properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptorHandle;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
  properties.allocFlags.gpuDirectRDMACapable =
      attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, ordinal);
  return properties;
}

Pages retain_pages(const void* address) {
  Pages pages = 0;
  check(cuMemRetainAllocationHandle(&pages, as_bytes(device_address(address))), "share device memory");
  return pages;
}

bool has_fine_grain_pages(int ordinal) {
  return attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal) != 0;
}

// On NVIDIA all device memory is coherent.
std::unique_ptr<gpu::Memory> allocate_fine_grain(int ordinal, std::size_t bytes) {
  return has_fine_grain_pages(ordinal) ? allocate_virtual(ordinal, bytes) : allocate_device(ordinal, bytes);
}

Descriptor export_dma_buf(int ordinal, void* address, std::size_t bytes) {
  int number = -1;
  if (attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, ordinal) == 0 ||
      cuMemGetHandleForAddressRange(&number, device_address(address), bytes,
                                    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) != CUDA_SUCCESS)
    return {};
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}

std::unique_ptr<gpu::Memory> find_allocation(int ordinal, const void* address) {
  unsigned type = 0;
  int owner = -1;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, names.size()> values = {&type, &owner};
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  if (cuPointerGetAttributes(names.size(), names.data(), values.data(), device_address(address)) !=
          CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_DEVICE || owner != ordinal ||
      cuMemGetAddressRange(&base, &bytes, device_address(address)) != CUDA_SUCCESS) {
    return nullptr;
  }
  return std::make_unique<Foreign>(ordinal, base, bytes,
                                   classify(ordinal, address) == gpu::PointerKind::shared);
}

// A stream-ordered pool may allow descriptors too, but only for the pool as a whole.
bool is_exportable(int ordinal, const void* address) {
  unsigned type = 0;
  int owner = -1;
  std::uint64_t handle_types = 0;
  CUmemoryPool pool = nullptr;
  unsigned plain = 0;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
  std::array<void*, names.size()> values = {&type, &owner, &plain, &handle_types, static_cast<void*>(&pool)};
  return cuPointerGetAttributes(names.size(), names.data(), values.data(), device_address(address)) ==
             CUDA_SUCCESS &&
         type == CU_MEMORYTYPE_DEVICE && owner == ordinal && plain == 0 &&
         (handle_types & kDescriptorHandle) != 0 && pool == nullptr;
}

bool is_on_host(const void* address) {
  unsigned type = 0;
  void* on_host = nullptr;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  std::array<void*, names.size()> values = {&type, static_cast<void*>(&on_host)};
  return cuPointerGetAttributes(names.size(), names.data(), values.data(), device_address(address)) ==
             CUDA_SUCCESS &&
         type == CU_MEMORYTYPE_HOST && on_host == address;
}

// The driver's lookup is quick, and a cache of ours could not tell when memory is freed.
gpu::PointerKind classify(int ordinal, const void* address) {
  unsigned type = 0;
  int owner = -1;
  unsigned plain = 0;
  CUdeviceptr seen_as = 0;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  std::array<void*, names.size()> values = {&type, &owner, &plain, &seen_as};
  if (cuPointerGetAttributes(names.size(), names.data(), values.data(), device_address(address)) !=
          CUDA_SUCCESS ||
      type == 0) {
    const bool shares_page_tables =
        attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, ordinal) != 0;
    return shares_page_tables ? gpu::PointerKind::local : gpu::PointerKind::unreachable;
  }
  // Peer access covers only plain allocations, not virtual memory or memory pools.
  if (type == CU_MEMORYTYPE_DEVICE && owner == ordinal)
    return plain != 0 ? gpu::PointerKind::shared : gpu::PointerKind::local;
  return seen_as == device_address(address) ? gpu::PointerKind::local : gpu::PointerKind::unreachable;
}

}  // namespace tutti::vendor
