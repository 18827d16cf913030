#include "backend/cuda/multicast.hpp"

#include "abi/wire.hpp"
#include "backend/shared/vendor.hpp"
#include "backend/shared/virtual_memory.hpp"

#if CUDA_VERSION >= 12010

// An older driver leaves them null, and the module still loads.
#pragma weak cuMulticastGetGranularity
#pragma weak cuMulticastCreate
#pragma weak cuMulticastAddDevice
#pragma weak cuMulticastBindAddr
#pragma weak cuMulticastUnbind

namespace tutti::vendor {
namespace {

class Multicast final : public gpu::Multicast {
 public:
  Multicast(int ordinal, std::size_t bytes, int devices, const gpu::MemoryHandle* handle)
      : ordinal_(ordinal) {
    CUmulticastObjectProp properties = {static_cast<unsigned>(devices), bytes, kDescriptorHandle, 0};
    // The recommended granularity can be hundreds of MiB.
    check(cuMulticastGetGranularity(&page_bytes_, &properties, CU_MULTICAST_GRANULARITY_MINIMUM),
          "find the page size for multicast");
    properties.size = bytes_ = kernels::round_up(bytes, page_bytes_);
    if (handle != nullptr) {
      object_ = import_pages(*handle);
    } else {
      check(cuMulticastCreate(&object_, &properties), "make a multicast object");
    }
  }

  ~Multicast() override {
    release_on(ordinal_, [this] {
      if (is_mapped_) cuMemUnmap(address_, bytes_);
      if (address_ != 0) cuMemAddressFree(address_, bytes_);
      return cuMemRelease(object_);
    });
  }

  [[nodiscard]] std::size_t size() const override { return bytes_; }
  [[nodiscard]] std::size_t page_bytes() const override { return page_bytes_; }

  [[nodiscard]] gpu::MemoryHandle share() const override {
    const Unrestricted unrestricted(ordinal_);
    return export_pages(object_, bytes_);
  }

  void join() override {
    const Unrestricted unrestricted(ordinal_);
    check(cuMulticastAddDevice(object_, ordinal_), "add the GPU to a multicast object");
  }

  std::byte* map() override {
    const Unrestricted unrestricted(ordinal_);
    check(cuMemAddressReserve(&address_, bytes_, page_bytes_, 0, 0), "reserve addresses");
    check(cuMemMap(address_, bytes_, 0, object_, 0), "map a multicast object");
    is_mapped_ = true;
    give_access(as_bytes(address_), bytes_, ordinal_);
    return as_bytes(address_);
  }

  void bind(std::size_t offset, const gpu::Memory& memory) override {
    const Unrestricted unrestricted(ordinal_);
    check(cuMulticastBindAddr(object_, offset, device_address(memory.data()), memory.footprint(), 0),
          "bind memory to a multicast object");
  }

  void unbind(std::size_t offset, std::size_t bytes) noexcept override {
    release_on(ordinal_, [&] { return cuMulticastUnbind(object_, ordinal_, offset, bytes); });
  }

 private:
  int ordinal_;
  std::size_t bytes_ = 0;
  std::size_t page_bytes_ = 0;
  Pages object_ = 0;
  CUdeviceptr address_ = 0;
  bool is_mapped_ = false;
};

}  // namespace

bool has_multicast(int ordinal) {
  return cuMulticastCreate != nullptr && attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, ordinal) != 0;
}

std::unique_ptr<gpu::Multicast> open_multicast(int ordinal, std::size_t bytes, int devices,
                                               const gpu::MemoryHandle* handle) {
  return std::make_unique<Multicast>(ordinal, bytes, devices, handle);
}

}  // namespace tutti::vendor

#else

namespace tutti::vendor {

bool has_multicast(int /*ordinal*/) { return false; }

std::unique_ptr<gpu::Multicast> open_multicast(int /*ordinal*/, std::size_t /*bytes*/, int /*devices*/,
                                               const gpu::MemoryHandle* /*handle*/) {
  fail(Status::invalid_usage, "multicast needs a build with CUDA 12.1 or later");
}

}  // namespace tutti::vendor

#endif
