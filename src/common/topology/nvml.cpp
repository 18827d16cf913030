#include <dlfcn.h>

#include <array>

#include "topology/fabric.hpp"

namespace tutti::topology {
namespace {

// nvmlPciInfo_t.
struct PciInfo {
  std::array<char, 16> short_id;
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned model;
  unsigned subsystem;
  std::array<char, 32> id;
};
static_assert(sizeof(PciInfo) == 68);

constexpr unsigned kMostLinks = 36;
constexpr unsigned kRemoteIsSwitch = 2;
constexpr unsigned kHiddenBus = 0xff;  // what a guest is told of a switch that the host keeps

// The library stays loaded, since the application may be using it too. It counts its users' starts.
class Nvml {
 public:
  explicit Nvml(const char* name)
      : library_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)), started_(call("nvmlInit_v2")) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (started_) call("nvmlShutdown");
  }

  void add_links(PciAddress gpu, std::vector<FabricLink>& links) const {
    void* handle = nullptr;
    if (!started_ || !call("nvmlDeviceGetHandleByPciBusId_v2", gpu.text().c_str(), &handle)) return;
    for (unsigned link = 0; link < kMostLinks; ++link) {
      unsigned active = 0;
      if (call("nvmlDeviceGetNvLinkState", handle, link, &active) && active != 0)
        add_link(gpu, handle, link, links);
    }
  }

 private:
  // Fails too if an old driver lacks the function.
  template <class... Args>
  bool call(const char* name, Args... args) const {
    void* function = library_ != nullptr ? ::dlsym(library_, name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  }

  void add_link(PciAddress gpu, void* handle, unsigned link, std::vector<FabricLink>& links) const {
    unsigned type = 0;
    PciInfo remote{};
    const bool typed = call("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link, &type);
    const bool located = call("nvmlDeviceGetNvLinkRemotePciInfo_v2", handle, link, &remote);
    if (typed ? type == kRemoteIsSwitch : located && remote.bus == kHiddenBus) {
      add_lanes(links, Fabric::nvswitch, gpu, {}, bandwidth_of(handle, link));
    } else if (located) {
      const PciAddress to{remote.domain, static_cast<std::uint8_t>(remote.bus),
                          static_cast<std::uint8_t>(remote.device)};
      add_lanes(links, Fabric::nvlink, gpu, to, bandwidth_of(handle, link));
    }
  }

  // NVML counts minor versions too: 7 is NVLink 5.
  Bandwidth bandwidth_of(void* handle, unsigned link) const {
    unsigned version = 0;
    call("nvmlDeviceGetNvLinkVersion", handle, link, &version);
    if (version == 1) return 20'000;
    return version < 7 ? 25'000 : 50'000;
  }

  void* library_;
  bool started_;
};

}  // namespace

std::vector<FabricLink> nvml_links(std::span<const PciAddress> gpus, const char* library) {
  const Nvml nvml(library);
  std::vector<FabricLink> links;
  for (const PciAddress gpu : gpus) nvml.add_links(gpu, links);
  return links;
}

}  // namespace tutti::topology
