#include "topology/fabric.hpp"

#include <algorithm>

namespace tutti::topology {

void add_lanes(std::vector<FabricLink>& links, Fabric fabric, PciAddress from, PciAddress to,
               std::uint64_t bandwidth) {
  if (bandwidth == 0) return;
  const auto found = std::ranges::find_if(links, [&](const FabricLink& link) {
    return link.fabric == fabric && link.from == from && link.to == to;
  });
  FabricLink& link = found != links.end() ? *found : links.emplace_back(FabricLink{fabric, from, to, 0});
  link.bandwidth += static_cast<Bandwidth>(std::min<std::uint64_t>(bandwidth, UINT32_MAX - link.bandwidth));
}

Bandwidth nvswitch_bandwidth(std::uint16_t model) {
  switch (model) {
    case 0x1ac2:
      return 150'000;  // V100
    case 0x1af1:
      return 300'000;  // A100
    case 0x22a3:
      return 450'000;  // H100 and H200
    default:
      return 0;
  }
}

std::vector<FabricLink> nvswitch_links(const Machine& machine) {
  std::vector<FabricLink> links;
  const auto found = std::ranges::find(machine.devices, Role::nvswitch, &PciDevice::role);
  if (found == machine.devices.end()) return links;
  for (const PciDevice& device : machine.devices) {
    if (device.role != Role::gpu || device.vendor != kNvidiaVendor || device.has_display) continue;
    add_lanes(links, Fabric::nvswitch, device.address, {}, nvswitch_bandwidth(found->model));
  }
  return links;
}

}  // namespace tutti::topology
