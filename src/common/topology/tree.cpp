#include "topology/tree.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.hpp"
#include "topology/paths.hpp"

namespace tutti::topology {
namespace {

struct Branch {
  std::string label;
  std::vector<Branch> children;

  Branch& child(const std::string& wanted) {
    const auto found = std::ranges::find(children, wanted, &Branch::label);
    return found != children.end() ? *found : children.emplace_back(Branch{wanted, {}});
  }

  void draw(std::string& text, std::size_t depth) const {
    text.append(2 * depth, ' ').append(label).push_back('\n');
    for (const Branch& branch : children) branch.draw(text, depth + 1);
  }
};

std::string speed(Bandwidth bandwidth) { return fmt::format("{:.0f} GB/s", bandwidth / 1000.0); }

// Such as "0-3,8".
std::string ranges_of(const std::vector<int>& cpus) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] - 1 == cpus[last]) ++last;
    ranges.push_back(first == last ? std::to_string(cpus[first])
                                   : fmt::format("{}-{}", cpus[first], cpus[last]));
  }
  return text::join(ranges, ",");
}

Branch& socket_branch(Branch& root, int socket) {
  return socket == kUnknown ? root : root.child(fmt::format("Socket {}", socket));
}

Branch& node_branch(Branch& root, const NumaNode& node) {
  const std::string cpus = node.cpus.empty() ? "no CPUs" : "CPUs " + ranges_of(node.cpus);
  return socket_branch(root, node.socket).child(fmt::format("NUMA node {}, {}", node.index, cpus));
}

Branch& parent_of(Branch& root, const Machine& machine, const PciDevice& device) {
  const auto node = std::ranges::find(machine.numa_nodes, device.numa_node, &NumaNode::index);
  Branch* parent =
      node != machine.numa_nodes.end() ? &node_branch(root, *node) : &socket_branch(root, device.socket);
  // Below the root port, bridges come in pairs: a switch's upstream port, then one of its downstream ports.
  for (std::size_t at = 1; at < device.bridges.size(); at += 2) {
    parent = &parent->child("PCI switch " + device.bridges[at].address.text());
  }
  return *parent;
}

std::string label_of(const PciDevice& device) {
  constexpr std::array kRoles{"GPU", "NIC", "NVSwitch"};
  std::string label =
      fmt::format("{} {}", kRoles.at(static_cast<std::size_t>(device.role)), device.address.text());
  if (device.vendor != 0) label += fmt::format(" [{:04x}:{:04x}]", device.vendor, device.model);
  for (const std::string& name : device.names) label += ' ' + text::printable(name);
  return device.link != 0 ? label + ", PCIe " + speed(device.link) : label;
}

void add_links(Branch& branch, const Machine& machine, const PciDevice& gpu) {
  std::map<std::pair<PathKind, Bandwidth>, std::vector<std::string>> peers;
  for (const PciDevice& peer : machine.devices) {
    const Path path = path_between(machine, gpu.address.text(), peer.address.text());
    if (path.kind == PathKind::same_device || path.kind > PathKind::xgmi) continue;
    peers[{path.kind, path.bandwidth}].push_back(peer.address.text());
  }
  for (const auto& [path, ids] : peers) {
    constexpr std::size_t kMostListed = 3;
    const std::string whom =
        ids.size() <= kMostListed ? text::join(ids, ", ") : fmt::format("{} GPUs", ids.size());
    branch.child(fmt::format("{} {} to {}", name_of(path.first), speed(path.second), whom));
  }
}

}  // namespace

std::string draw_tree(const Machine& machine) {
  Branch root{"Machine", {}};
  for (const NumaNode& node : machine.numa_nodes) node_branch(root, node);
  for (const PciDevice& device : machine.devices) {
    Branch& branch = parent_of(root, machine, device).child(label_of(device));
    if (device.role == Role::gpu) add_links(branch, machine, device);
  }
  std::string text;
  root.draw(text, 0);
  return text;
}

}  // namespace tutti::topology
