#include "backend/shared/memory.hpp"

#include <cstring>

#include "backend/shared/vendor.hpp"

namespace tutti::vendor {
namespace {

using IpcHandle = GPU(IpcMemHandle_t);
static_assert(sizeof(IpcHandle) <= sizeof(gpu::MemoryHandle::opaque));

class RuntimeMemory final : public gpu::Memory {
 public:
  using Release = GPU(Error_t) (*)(void*);

  // `release` takes `key`.
  RuntimeMemory(int ordinal, void* address, std::size_t bytes, Release release, void* key)
      : ordinal_(ordinal), address_(address), bytes_(bytes), release_(release), key_(key) {}

  ~RuntimeMemory() override {
    const Unrestricted unrestricted(ordinal_);
    if (release_(key_) != GPU(Success)) static_cast<void>(GPU(GetLastError)());
  }

  [[nodiscard]] std::byte* data() const override { return static_cast<std::byte*>(address_); }
  [[nodiscard]] std::size_t size() const override { return bytes_; }

  [[nodiscard]] gpu::MemoryHandle share() const override {
    const Unrestricted unrestricted(ordinal_);
    return export_legacy(address_, bytes_);
  }

  // Device::enable_peer has done it, for all such memory.
  void grant(int /*ordinal*/) override {}

 private:
  int ordinal_;
  void* address_;
  std::size_t bytes_;
  Release release_;
  void* key_;
};

}  // namespace

std::unique_ptr<gpu::Memory> adopt_device(int ordinal, void* address, std::size_t bytes) {
  return std::make_unique<RuntimeMemory>(ordinal, address, bytes, GPU(Free), address);
}

std::unique_ptr<gpu::Memory> allocate_device(int ordinal, std::size_t bytes) {
  void* address = nullptr;
  check(GPU(Malloc)(&address, bytes), fmt::format("allocate {} bytes on the GPU", bytes).c_str());
  return adopt_device(ordinal, address, bytes);
}

std::unique_ptr<gpu::Memory> allocate_pinned(int ordinal, std::size_t bytes) {
  void* address = nullptr;
  check(host_allocate(&address, bytes), fmt::format("allocate {} bytes of pinned memory", bytes).c_str());
  return std::make_unique<RuntimeMemory>(ordinal, address, bytes, host_free, address);
}

gpu::MemoryHandle export_legacy(void* address, std::size_t bytes) {
  IpcHandle ipc;
  check(GPU(IpcGetMemHandle)(&ipc, address), "share device memory");
  gpu::MemoryHandle handle{.bytes = bytes};
  std::memcpy(handle.opaque.data(), &ipc, sizeof ipc);
  return handle;
}

std::unique_ptr<gpu::Memory> import_legacy(int ordinal, const gpu::MemoryHandle& handle) {
  IpcHandle ipc;
  std::memcpy(&ipc, handle.opaque.data(), sizeof ipc);
  void* address = nullptr;
  check(GPU(IpcOpenMemHandle)(&address, ipc, GPU(IpcMemLazyEnablePeerAccess)), "map a peer's memory");
  return std::make_unique<RuntimeMemory>(ordinal, address, handle.bytes, GPU(IpcCloseMemHandle), address);
}

std::unique_ptr<gpu::Memory> map_host(int ordinal, void* address, std::size_t bytes) {
  check(GPU(HostRegister)(address, bytes, GPU(HostRegisterPortable) | GPU(HostRegisterMapped)),
        "pin host memory");
  void* mapped = nullptr;
  const auto result = GPU(HostGetDevicePointer)(&mapped, address, 0);
  auto memory = std::make_unique<RuntimeMemory>(ordinal, mapped, bytes, GPU(HostUnregister), address);
  check(result, "map host memory into the GPU");
  return memory;
}

}  // namespace tutti::vendor
