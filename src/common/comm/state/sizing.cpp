#include "comm/state/sizing.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <string>

#include "base/log.hpp"
#include "bootstrap/plain.hpp"
#include "comm/state/agreement.hpp"
#include "topology/discovery.hpp"
#include "topology/rings.hpp"

namespace tutti::comm {
namespace {

using transport::PeerTable;

// Enough blocks to fill NVLink, and few enough to leave most of a GPU to the application.
constexpr int kGpuChannels = 32;
// PCIe is full much sooner. Hosts with NVLink or xGMI have a NIC for each GPU, and a block that forwards
// moves less than half of what one of 400 Gb/s carries.
constexpr int kSlowLinkChannels = 8;
constexpr int kRailChannels = 24;
constexpr int kMostRoutes = 8;

// A handshake takes as long as a block needs to copy 200 KiB, so each channel wants slots for several times
// that. But they must fit a rank's memory, and those of all ranks on a GPU should stay in its cache.
constexpr std::int64_t kMostChannelBytes = 2 << 20;
constexpr std::int64_t kLeastChannelBytes = 256 << 10;
constexpr std::int64_t kRankSlotBytes = 10 << 20;
constexpr std::int64_t kCachedSlotBytes = 24 << 20;
constexpr std::int64_t kCpuChannelBytes = 1 << 20;
constexpr std::int64_t kSmallestSlot = 4 << 10;
constexpr std::int64_t kLargestSlot = 4 << 20;
// A network's packets lie in host memory. For more than this, their small accesses cost more than a fence.
constexpr std::uint32_t kNetworkLLBytes = 1 << 10;

bool is_cpu(const PeerTable& peer_table, int rank) {
  return peer_table.info(rank).vendor == gpu::Vendor::cpu;
}

bool may_be_direct(const PeerTable& peer_table, const Settings& settings) {
  if (settings.p2p_disable || peer_table.size() > kernels::kMaxPeers) return false;
  for (int rank = 0; rank < peer_table.size(); ++rank) {
    const transport::PeerInfo& peer_info = peer_table.info(rank);
    if (!peer_table.same_host(0, rank) || peer_info.vendor != peer_table.info(0).vendor ||
        peer_info.polls_own_memory == 0)
      return false;
  }
  return true;
}

int ranks_on_gpu(const PeerTable& peer_table, const std::vector<int>& host, int rank) {
  return static_cast<int>(
      std::ranges::count_if(host, [&](int other) { return peer_table.same_device(rank, other); }));
}

// Blocks spin on each other, so all that share a GPU must fit on it at once. By default they fit twice.
int choose_channels(const PeerTable& peer_table, const std::vector<std::vector<int>>& hosts,
                    const schedule::CommLayout& layout, const Settings& settings) {
  const int indirect = hosts.size() > 1 && layout.has_fast_hosts() ? kRailChannels : kSlowLinkChannels;
  int wanted = kernels::kMaxChannels;
  int most = settings.max_channels > 0 ? static_cast<int>(settings.max_channels) : kernels::kMaxChannels;
  for (const std::vector<int>& host : hosts) {
    for (const int rank : host) {
      if (is_cpu(peer_table, rank)) {
        wanted = std::min(wanted, std::max(static_cast<int>(settings.cpu_channels), 1));
        continue;
      }
      const int sharing = ranks_on_gpu(peer_table, host, rank);
      const int room = peer_table.info(rank).multiprocessors / sharing;
      wanted = std::min({wanted, room >= 16 ? room / 4 * 4 : room,
                         !layout.direct ? indirect
                         : sharing == 1 ? kGpuChannels
                                        : wanted});
      most = std::min(most, 2 * room);
    }
  }
  return std::clamp(std::max(wanted, static_cast<int>(settings.min_channels)), 1,
                    std::clamp(most, 1, kernels::kMaxChannels));
}

// The bandwidth among the host's GPUs, and then positions among its ranks, one route after the other. Only
// the host's first rank works them out, since containers can show ranks different machines.
bootstrap::Bytes survey_host(const PeerTable& peer_table, const std::vector<int>& host, int channels,
                             const Settings& settings) {
  std::vector<std::string> gpus;
  for (const int rank : host) gpus.emplace_back(peer_table.info(rank).pci());
  if (host.size() > kernels::kMaxPeers || std::set(gpus.begin(), gpus.end()).size() < 2)
    return bootstrap::to_bytes(topology::Bandwidth{0});
  const topology::Paths paths = topology::paths_between(topology::discover_gpus(settings, gpus), gpus);
  const auto orders = topology::ring_orders(paths, std::min(channels, kMostRoutes));
  bootstrap::Bytes survey = bootstrap::to_bytes(topology::usable_bandwidth(paths));
  for (std::size_t route = 0; route < orders.size() && (route == 0 || orders[route] != orders[0]); ++route) {
    for (const int position : orders[route]) survey.push_back(static_cast<std::byte>(position));
  }
  return survey;
}

// The lesser, of those that are known.
std::uint32_t slower(std::uint32_t a, std::uint32_t b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

std::vector<schedule::Order> routes_from(std::span<const std::byte> positions, const std::vector<int>& host) {
  std::vector<schedule::Order> routes;
  for (std::size_t at = 0; at + host.size() <= positions.size() && routes.size() < kMostRoutes;
       at += host.size()) {
    schedule::Order& order = routes.emplace_back();
    for (std::size_t i = 0; i < host.size(); ++i)
      order.push_back(host[std::to_integer<std::size_t>(positions[at + i]) % host.size()]);
    if (!std::ranges::is_permutation(order, host))
      fail(Status::remote_error, "rank {} sent a ring order that does not list each rank of its host once",
           host.front());
  }
  if (routes.empty()) routes.push_back(host);
  return routes;
}

// Collective. Sets the layout's hosts, and the speed inside them.
void choose_routes(bootstrap::Mesh& mesh, const PeerTable& peer_table,
                   const std::vector<std::vector<int>>& hosts, schedule::CommLayout& layout,
                   const Settings& settings) {
  const std::vector<int> own = peer_table.neighbours(mesh.rank());
  const auto all =
      mesh.all_gather(own.front() == mesh.rank() ? survey_host(peer_table, own, layout.channels, settings)
                                                 : bootstrap::Bytes());
  std::size_t most = 1;
  for (const std::vector<int>& host : hosts) {
    const std::span<const std::byte> survey = all[host.front()];
    const std::size_t head = std::min(survey.size(), sizeof(topology::Bandwidth));
    layout.speeds.inside = slower(
        layout.speeds.inside, bootstrap::from_bytes<topology::Bandwidth>(survey.first(head), host.front()));
    most = std::max(most, layout.hosts.emplace_back(routes_from(survey.subspan(head), host)).size());
  }
  for (std::vector<schedule::Order>& host : layout.hosts) {
    host.reserve(most);
    for (std::size_t i = 0; host.size() < most; ++i) host.push_back(host[i]);
  }
}

// The first rank of each host speaks for it.
void log_routes(const schedule::CommLayout& layout, int rank) {
  for (std::size_t host = 0; host < layout.hosts.size(); ++host) {
    const std::vector<schedule::Order>& routes = layout.hosts[host];
    if (std::ranges::min(routes.front()) != rank) continue;
    for (std::size_t index = 0; index < routes.size(); ++index) {
      log::info(log::Subsystem::graph, "Ring {:02} on host {} of {} : {}", index, host, layout.hosts.size(),
                fmt::join(routes[index], " "));
    }
  }
}

// The most ranks that share one GPU, and whether all GPUs have room for twice their wide blocks.
std::pair<int, bool> gpu_load(const PeerTable& peer_table, const std::vector<std::vector<int>>& hosts,
                              int channels) {
  std::pair load = {1, true};
  for (const std::vector<int>& host : hosts) {
    for (const int rank : host) {
      if (is_cpu(peer_table, rank)) continue;
      const int sharing = ranks_on_gpu(peer_table, host, rank);
      load = {std::max(load.first, sharing),
              load.second && 2 * sharing * channels <= peer_table.info(rank).multiprocessors};
    }
  }
  return load;
}

std::uint32_t slot_of(std::int64_t bytes) {
  return static_cast<std::uint32_t>(std::clamp(bytes, kSmallestSlot, kLargestSlot) / kSmallestSlot *
                                    kSmallestSlot);
}

// NCCL_BUFFSIZE is all of a channel's slots, for each algorithm.
void size_slots(schedule::CommLayout& layout, int sharing, const Settings& settings) {
  const std::int64_t affordable = std::min(kRankSlotBytes, kCachedSlotBytes / sharing) / layout.channels;
  const std::int64_t bytes = settings.buffer_bytes > 0 ? settings.buffer_bytes
                             : layout.on_cpus          ? kCpuChannelBytes
                                              : std::clamp(affordable, kLeastChannelBytes, kMostChannelBytes);
  layout.step_slot_bytes = slot_of(bytes / schedule::kStepSlots);
  // Each slice costs a signal, so few bytes make few slots. A CPU does one thing at a time, and needs only
  // two.
  layout.slot_count = layout.on_cpus || bytes < 4 * kLeastChannelBytes ? 2 : 4;
  layout.slot_bytes =
      slot_of(bytes / (layout.on_cpus ? 4 : layout.slot_count) / std::min(layout.ranks, kernels::kMaxPeers));
}

transport::LinkShape arena_transfer_link(const schedule::CommLayout& layout, std::uint32_t ll_bytes) {
  const std::int64_t bytes =
      std::int64_t{layout.step_slot_bytes} * schedule::kStepSlots / std::max(layout.largest_host() - 1, 1);
  // Each look at the credit costs a CPU two trips between caches, and more slots make it rarer.
  const std::uint32_t slots = layout.on_cpus || bytes >= 96 << 10 ? 4 : 2;
  const bool has_ll = !layout.on_cpus || !layout.direct ||
                      layout.protocol.forced(Collective::send) == ProtocolChoice::low_latency;
  return {slots, slot_of(bytes / slots), has_ll ? ll_bytes : 0};
}

}  // namespace

schedule::CommLayout choose_layout(bootstrap::Mesh& mesh, const PeerTable& peer_table,
                                   const Settings& settings) {
  const std::vector<std::vector<int>> hosts = peer_table.hosts();
  schedule::CommLayout layout{.ranks = peer_table.size(),
                              .direct = may_be_direct(peer_table, settings),
                              .on_cpus = is_cpu(peer_table, 0) && settings.cpu_channels == 0,
                              .one_process = peer_table.is_one_process(),
                              .zero_copy = settings.zero_copy,
                              .reproducible = settings.reproducible,
                              .algorithm = settings.algorithm,
                              .protocol = settings.protocol,
                              .one_shot_bytes = settings.one_shot_bytes,
                              .tuning = agree_on_tuning(mesh, peer_table, settings)};
  layout.channels = choose_channels(peer_table, hosts, layout, settings);
  choose_routes(mesh, peer_table, hosts, layout, settings);
  // Fast hosts turn out to want more.
  layout.channels = choose_channels(peer_table, hosts, layout, settings);
  layout.min_channels = std::clamp(static_cast<int>(settings.min_channels), 1, layout.channels);
  // This is NCCL's recipe for sums that do not depend on the batch.
  layout.has_one_tree = settings.algorithm.without(AlgorithmChoice::nvls).forced(Collective::all_reduce) ==
                            AlgorithmChoice::tree &&
                        settings.max_channels > 0 && settings.min_channels >= settings.max_channels;
  log_routes(layout, mesh.rank());

  const auto [sharing, has_room] = gpu_load(peer_table, hosts, layout.channels);
  layout.has_wide_blocks = has_room;
  size_slots(layout, sharing, settings);
  return layout;
}

schedule::LinkSpeeds agree_on_speeds(bootstrap::Mesh& mesh, schedule::LinkSpeeds speeds,
                                     const transport::NetSpeed& own) {
  for (const transport::NetSpeed& speed : bootstrap::all_gather(mesh, own)) {
    speeds.rail = slower(speeds.rail, speed.rank);
    speeds.host = slower(speeds.host, speed.host);
    speeds.over_sockets = speeds.over_sockets || speed.over_sockets != 0;
  }
  return speeds;
}

transport::Dimensions size_links(const schedule::Planner& planner, const Settings& settings) {
  const schedule::CommLayout& layout = planner.layout();
  const std::uint32_t ll_bytes = settings.protocol == ProtocolChoice::simple ? 0 : kernels::kMaxLinkLLBytes;
  return {
      .channels = layout.channels,
      .direct_bytes = std::size_t{layout.area_bytes()} * layout.channels,
      .host_links = planner.links_within_hosts(),
      .step = {schedule::kStepSlots, layout.step_slot_bytes, ll_bytes},
      .network_slots = planner.network_slots(),
      .transfer = arena_transfer_link(layout, ll_bytes),
      // A CPU needs no fence for a slot.
      .network_ll_bytes = !layout.on_cpus || settings.protocol == ProtocolChoice::low_latency
                              ? std::min(ll_bytes, kNetworkLLBytes)
                              : 0,
  };
}

}  // namespace tutti::comm
