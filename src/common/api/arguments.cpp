#include "api/arguments.hpp"

#include <limits>

#include "gpu/loader.hpp"

namespace tutti::api {

void check_buffer(gpu::Device& device, const void* address, std::size_t bytes, const char* name) {
  if (bytes == 0) return;
  if (address == nullptr) fail(Status::invalid_argument, "{} is null", name);
  if (bytes > std::numeric_limits<std::uintptr_t>::max() - reinterpret_cast<std::uintptr_t>(address)) {
    fail(Status::invalid_argument, "{} bytes at {} {} overflow the address space", bytes, name, address);
  }
  if (device.classify(address) != gpu::PointerKind::unreachable) return;
  const gpu::DeviceInfo& info = device.info();
  if (info.vendor == gpu::Vendor::cpu) {
    fail(Status::invalid_argument, "{} {} is not host memory, and this is a CPU rank", name, address);
  }
  fail(Status::invalid_argument, "{} {} is not memory that {} device {} can reach", name, address,
       gpu::name_of(info.vendor), info.ordinal);
}

}  // namespace tutti::api
