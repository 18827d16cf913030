#include "transport/peer_table.hpp"

#include <cstring>
#include <unordered_map>
#include <utility>

#include "memory/device_memory.hpp"

namespace tutti::transport {

std::string_view PeerInfo::pci() const { return {pci_id.data(), strnlen(pci_id.data(), pci_id.size())}; }

PeerTable::PeerTable(const bootstrap::Mesh& mesh, std::vector<PeerInfo> infos)
    : mesh_(&mesh), infos_(std::move(infos)) {
  for (int rank = 1; rank < size(); ++rank) {
    is_one_process_ = is_one_process_ && same_process(0, rank);
    is_one_device_ = is_one_device_ && same_device(0, rank);
  }
}

std::vector<std::vector<int>> PeerTable::hosts() const {
  std::vector<std::vector<int>> hosts;
  std::unordered_map<std::uint64_t, std::size_t> index_of;
  for (int rank = 0; rank < size(); ++rank) {
    const auto [entry, is_new] = index_of.try_emplace(mesh_->member(rank).host, hosts.size());
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(rank);
  }
  return hosts;
}

std::vector<int> PeerTable::neighbours(int rank) const {
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (same_host(rank, other)) ranks.push_back(other);
  }
  return ranks;
}

PeerInfo describe_device(const gpu::Device& device, const Settings& settings) {
  const gpu::DeviceInfo& info = device.info();
  PeerInfo peer_info{.uuid = info.uuid,
                     .ordinal = info.ordinal,
                     .multiprocessors = info.multiprocessors,
                     .vendor = info.vendor,
                     .polls_own_memory = memory::polled_kind(device, settings).has_value(),
                     .stream_waits = info.stream_waits,
                     .aliases_memory = info.aliases_memory,
                     .multicasts = info.multicasts};
  info.pci_id.copy(peer_info.pci_id.data(), peer_info.pci_id.size());
  return peer_info;
}

}  // namespace tutti::transport
