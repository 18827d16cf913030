// Machines for the tests, written as hwloc XML from a line of text each.
#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "topology/discovery.hpp"

namespace tutti::topology {

// A temporary folder.
class Scratch {
 public:
  Scratch() { EXPECT_NE(::mkdtemp(root_.data()), nullptr); }
  ~Scratch() {
    for (; !made_.empty(); made_.pop_back()) std::remove(made_.back().c_str());
    ::rmdir(root_.c_str());
  }

  [[nodiscard]] const std::string& root() const { return root_; }

  // Makes the folders on the way, and returns the whole path.
  std::string write(const std::string& path, std::string_view text) {
    for (std::size_t slash = 0; (slash = path.find('/', slash + 1)) != std::string::npos;) {
      made_.push_back(root_ + path.substr(0, slash));
      ::mkdir(made_.back().c_str(), S_IRWXU);
    }
    std::remove(made_.emplace_back(root_ + path).c_str());  // truncating would wait for the disk
    std::ofstream(made_.back()) << text;
    return made_.back();
  }

 private:
  std::string root_ = testing::TempDir() + "tutti-XXXXXX";
  std::vector<std::string> made_;
};

struct Blueprint {
  // `|` parts sockets of two CPUs and one NUMA node each, and ( ) is a PCI switch. G is an NVIDIA GPU, A an
  // AMD GPU behind its own switch, N a NIC and W an NVSwitch.
  std::string_view shape;
  int link_speed = 32;  // GB/s
  const char* cpu_vendor = "GenuineIntel";
  bool root_ports = true;
  // If set, hwloc's matrix of that name over the GPUs and then the NVSwitches.
  const char* matrix = nullptr;
  std::function<int(int from, int to)> bandwidth;
};

class Host {
 public:
  std::vector<std::string> gpus;
  std::vector<std::string> nics;
  std::string xml;
  Machine machine;

  explicit Host(Blueprint blueprint) : blueprint_(std::move(blueprint)) {
    const auto sockets = 1 + std::ranges::count(blueprint_.shape, '|');
    xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n";
    open("Machine", sets((1 << 2 * sockets) - 1, (1 << sockets) - 1));
    for (int socket = 0; socket < sockets; ++socket) add_socket(socket);
    close();
    if (blueprint_.matrix != nullptr) add_matrix();
    xml += "</topology>\n";

    Scratch scratch;
    Settings settings;
    settings.topo_file = scratch.write("/host.xml", xml);
    machine = discover(settings, gpus);
  }

 private:
  static std::string sets(int cpus, int nodes) {
    return fmt::format(
        R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="{1:#x}" complete_nodeset="{1:#x}")", cpus,
        nodes);
  }

  void open(std::string_view type, const std::string& attributes) {
    xml += fmt::format("<object type=\"{}\" {} gp_index=\"{}\">\n", type, attributes, ++objects_);
  }
  void close(int levels = 1) {
    while (levels-- > 0) xml += "</object>\n";
  }

  void add_socket(int socket) {
    const std::string own = fmt::format("os_index=\"{}\" {}", socket, sets(3 << 2 * socket, 1 << socket));
    open("Package", own);
    xml += fmt::format("<info name=\"CPUVendor\" value=\"{}\"/>\n", blueprint_.cpu_vendor);
    open("NUMANode", own);
    close();
    for (const int cpu : {2 * socket, 2 * socket + 1}) {
      open("PU", fmt::format("os_index=\"{}\" {}", cpu, sets(1 << cpu, 1 << socket)));
      close();
    }
    open("Bridge", R"(bridge_type="0-1" bridge_pci="0000:[00-ff]")");
    add_slots(blueprint_.root_ports);
    close(2);
  }

  // Up to the end of the socket or the switch.
  void add_slots(bool with_ports) {
    while (!blueprint_.shape.empty()) {
      const char part = blueprint_.shape.front();
      blueprint_.shape.remove_prefix(1);
      if (part == '|' || part == ')') return;
      if (with_ports) open_bridge("1000:c030");
      add_part(part);
      if (with_ports) close();
    }
  }

  void add_part(char part) {
    if (part == '(') {
      open_bridge("1000:c030");
      add_slots(true);
      close();
    } else if (part == 'A') {
      open_bridge("1022:1500");
      open_bridge("1022:1501");
      add_gpu("1200 [1002:74a1]");
      close(2);
    } else if (part == 'G') {
      add_gpu("0302 [10de:2330]");
    } else if (part == 'N') {
      nics.push_back(open_pci("PCIDev", "0207 [15b3:1021]"));
      open("OSDev", fmt::format(R"(name="mlx5_{}" osdev_type="3")", nics.size() - 1));
      close(2);
    } else {
      open_pci("PCIDev", "0680 [10de:22a3]");
      switch_objects_.push_back(fmt::format("PCIDev:{} ", objects_));
      close();
    }
  }

  void add_gpu(std::string_view type) {
    gpus.push_back(open_pci("PCIDev", type));
    open("OSDev", fmt::format(R"(name="gpu{}" osdev_type="1")", gpus.size() - 1));
    gpu_objects_.push_back(fmt::format("OSDev:{} ", objects_));
    close(2);
  }

  void open_bridge(std::string_view model) {
    open_pci("Bridge", fmt::format("0604 [{}]", model), R"(bridge_type="1-1" bridge_pci="0000:[00-ff]")");
  }

  std::string open_pci(std::string_view object, std::string_view type, std::string_view more = "") {
    std::string id = fmt::format("0000:{:02x}:00.0", ++buses_);
    open(object, fmt::format(R"(pci_busid="{}" pci_type="{} [0000:0000] 00" pci_link_speed="{}" {})", id,
                             type, blueprint_.link_speed, more));
    return id;
  }

  void add_matrix() {
    std::vector<std::string> members = gpu_objects_;
    members.insert(members.end(), switch_objects_.begin(), switch_objects_.end());
    const int size = static_cast<int>(members.size());
    std::string indexes;
    std::string values;
    for (int from = 0; from < size; ++from) {
      indexes += members[from];
      for (int to = 0; to < size; ++to)
        values += fmt::format("{} ", from == to ? 1'000'000 : blueprint_.bandwidth(from, to));
    }
    xml += fmt::format(
        "<distances2hetero nbobjs=\"{}\" kind=\"25\" name=\"{}\">\n<indexes length=\"{}\">{}</indexes>\n"
        "<u64values length=\"{}\">{}</u64values>\n</distances2hetero>\n",
        size, blueprint_.matrix, indexes.size(), indexes, values.size(), values);
  }

  Blueprint blueprint_;
  std::vector<std::string> gpu_objects_;
  std::vector<std::string> switch_objects_;
  int objects_ = 0;
  int buses_ = 0;
};

// Like a DGX H100: each GPU shares a PCIe 5 switch with a NIC. hwloc without plug-ins has no matrix for it.
inline Host nvswitch_host() {
  return Host({.shape = "(GN)(GN)(GN)(GN)(WWWW)|(GN)(GN)(GN)(GN)", .link_speed = 63});
}

// Like an MI300X platform: a link of 64 GB/s between every two GPUs.
inline Host xgmi_host() {
  return Host({.shape = "(AN)(AN)(AN)(AN)|(AN)(AN)(AN)(AN)",
               .link_speed = 63,
               .cpu_vendor = "AuthenticAMD",
               .matrix = "XGMIBandwidth",
               .bandwidth = [](int, int) { return 64'000; }});
}

// Eight PCIe 4 cards. The second socket has two switches below a third.
inline Host pcie_host() { return Host({.shape = "(GGN)(GG)|((GG)(GGN))"}); }

// Like a cloud instance: every device sits on the root bus, and no link tells its speed.
inline Host virtual_host() { return Host({.shape = "NNGGGG", .link_speed = 0, .root_ports = false}); }

}  // namespace tutti::topology
