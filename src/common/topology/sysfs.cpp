#include "topology/sysfs.hpp"

#include <charconv>
#include <cstdint>
#include <utility>

#include "topology/files.hpp"

namespace tutti::topology {
namespace {

std::uint8_t leading_number(const std::string& path) {
  const std::string text = read_file(path).value_or("");
  std::uint8_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

// The speed reads like "2.5 GT/s PCIe". Up to 5 GT/s a byte takes 10 transfers, and from 8 on 8.125.
void raise_to_full_speed(Bandwidth& link, const std::string& folder) {
  constexpr Bandwidth kMostLanes = 32;  // a device without a link reports 255
  const Bandwidth rate = leading_number(folder + "/max_link_speed");
  const Bandwidth lanes = leading_number(folder + "/max_link_width");
  if (rate == 0 || lanes == 0 || lanes > kMostLanes) return;
  const Bandwidth megatransfers = lanes * (rate == 2 ? 2500 : rate * 1000);
  link = rate < 8 ? megatransfers / 10 : megatransfers * 8 / 65;
}

}  // namespace

void complete_from_sysfs(Machine& machine, const std::string& sysfs) {
  const auto folder_of = [&](PciAddress address) { return sysfs + "/bus/pci/devices/" + address.text(); };
  for (PciDevice& device : machine.devices) {
    const std::string folder = folder_of(device.address);
    if (device.role == Role::gpu) {
      raise_to_full_speed(device.link, folder);
      if (!device.bridges.empty())
        raise_to_full_speed(device.bridges.back().link, folder_of(device.bridges.back().address));
    } else if (device.role == Role::nic) {
      device.names = list_folder(folder + "/infiniband");
      for (std::string& name : list_folder(folder + "/net")) device.names.push_back(std::move(name));
    }
  }
}

}  // namespace tutti::topology
