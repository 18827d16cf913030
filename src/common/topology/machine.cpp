#include "topology/machine.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "base/text.hpp"

namespace tutti::topology {

PciAddress PciAddress::parse(std::string_view id) {
  std::string_view rest = id;
  const auto field = [&](std::string_view ending, std::uint32_t most) {
    std::uint32_t value = 0;
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), value, 16);
    rest = {end, rest.end()};
    if (error != std::errc{} || value > most ||
        !(ending.empty() ? rest.empty() : text::consume(rest, ending))) {
      fail(Status::invalid_argument, "'{}' is not a PCI id such as 0000:3b:00.0", text::printable(id));
    }
    return value;
  };
  PciAddress address;
  if (id.find(':') != id.rfind(':')) address.domain = field(":", UINT32_MAX);
  address.bus = static_cast<std::uint8_t>(field(":", 0xff));
  address.device = static_cast<std::uint8_t>(field(".", 0x1f));
  address.function = static_cast<std::uint8_t>(field("", 7));
  return address;
}

std::string PciAddress::text() const {
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, device, function);
}

const PciDevice* Machine::find(std::string_view id) const {
  return id.empty() ? nullptr : find(PciAddress::parse(id));
}

const PciDevice* Machine::find(PciAddress address) const {
  const auto found = std::ranges::find(devices, address, &PciDevice::address);
  return found != devices.end() ? &*found : nullptr;
}

int numa_node_of(const Machine& machine, std::string_view id) {
  const PciDevice* device = machine.find(id);
  return device != nullptr ? device->numa_node : kUnknown;
}

std::string pci_id_of_nic(const Machine& machine, std::string_view name) {
  for (const PciDevice& device : machine.devices) {
    if (std::ranges::count(device.names, name) != 0) return device.address.text();
  }
  return {};
}

}  // namespace tutti::topology
