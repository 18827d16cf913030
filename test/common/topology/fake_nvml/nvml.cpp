// Stands in for the NVIDIA driver's management library. GPUs 1 and 2 (by PCI bus) have a bridge of four
// NVLinks, one of them down. GPUs 3 and 4 have 18 NVLink 5 links each to switches that have no PCI address.
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kNotFound = 6;
constexpr int kNotSupported = 3;

struct Gpu {
  unsigned links;
  unsigned version;
  unsigned peer_bus;  // 0 for a switch
};

constexpr Gpu kGpus[] = {{4, 5, 2}, {4, 5, 1}, {18, 7, 0}, {18, 7, 0}};

const Gpu& gpu_of(void* handle) { return *static_cast<const Gpu*>(handle); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int fake_nvml_users = 0;

int nvmlInit_v2() {
  ++fake_nvml_users;
  return 0;
}

int nvmlShutdown() {
  --fake_nvml_users;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) {
  const unsigned long bus = std::strtoul(std::strchr(id, ':') + 1, nullptr, 16);
  if (fake_nvml_users == 0 || bus < 1 || bus > 4) return kNotFound;
  *handle = const_cast<Gpu*>(&kGpus[bus - 1]);
  return 0;
}

int nvmlDeviceGetNvLinkState(void* handle, unsigned link, unsigned* active) {
  *active = gpu_of(handle).peer_bus != 0 && link == 1 ? 0 : 1;
  return link < gpu_of(handle).links ? 0 : kNotSupported;
}

int nvmlDeviceGetNvLinkVersion(void* handle, unsigned /*link*/, unsigned* version) {
  *version = gpu_of(handle).version;
  return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void* handle, unsigned /*link*/, unsigned* type) {
  *type = gpu_of(handle).peer_bus != 0 ? 0 : 2;
  return 0;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void* handle, unsigned /*link*/, void* info) {
  constexpr int kBusOffset = 20;
  std::memset(info, 0, 68);
  std::memcpy(static_cast<char*>(info) + kBusOffset, &gpu_of(handle).peer_bus, sizeof(unsigned));
  return gpu_of(handle).peer_bus != 0 ? 0 : kNotSupported;
}
}
// NOLINTEND(readability-identifier-naming)
