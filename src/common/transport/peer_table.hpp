// Who the ranks are, and the way from this one to each.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "bootstrap/mesh.hpp"
#include "gpu/device.hpp"

namespace tutti::transport {

// What a rank tells the others of its device.
struct PeerInfo {
  gpu::Uuid uuid{};
  std::array<char, 16> pci_id{};
  std::int32_t ordinal = 0;
  std::int32_t multiprocessors = 1;
  gpu::Vendor vendor = gpu::Vendor::cpu;
  std::uint8_t polls_own_memory = 0;  // else peers may write only to host memory
  std::uint8_t stream_waits = 0;
  std::uint8_t aliases_memory = 0;
  std::uint8_t multicasts = 0;
  std::array<std::uint8_t, 3> unused{};

  [[nodiscard]] std::string_view pci() const;
};
static_assert(sizeof(PeerInfo) == 48);

enum class Path : std::uint8_t { self, peer_access, shared_memory, network };
inline constexpr std::size_t kPaths = 4;

class PeerTable {
 public:
  PeerTable(const bootstrap::Mesh& mesh, std::vector<PeerInfo> infos);

  [[nodiscard]] int size() const { return static_cast<int>(infos_.size()); }
  [[nodiscard]] const PeerInfo& info(int rank) const { return infos_[rank]; }
  [[nodiscard]] bool same_host(int a, int b) const { return mesh_->member(a).host == mesh_->member(b).host; }
  [[nodiscard]] bool same_process(int a, int b) const {
    return mesh_->member(a).process == mesh_->member(b).process;
  }
  // CPU ranks of one host share their device.
  [[nodiscard]] bool same_device(int a, int b) const {
    return same_host(a, b) && info(a).vendor == info(b).vendor && info(a).uuid == info(b).uuid;
  }
  [[nodiscard]] bool is_one_process() const { return is_one_process_; }
  [[nodiscard]] bool is_one_device() const { return is_one_device_; }
  // Each host's ranks, in the order of their first ranks.
  [[nodiscard]] std::vector<std::vector<int>> hosts() const;
  // The ranks on a rank's host, itself included.
  [[nodiscard]] std::vector<int> neighbours(int rank) const;

 private:
  const bootstrap::Mesh* mesh_;
  std::vector<PeerInfo> infos_;
  bool is_one_process_ = true;
  bool is_one_device_ = true;
};

PeerInfo describe_device(const gpu::Device& device, const Settings& settings);

}  // namespace tutti::transport
