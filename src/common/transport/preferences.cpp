#include "transport/preferences.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "abi/wire.hpp"
#include "topology/discovery.hpp"

namespace tutti::transport {
namespace {

bool has_a_choice(const PeerTable& peer_table, const std::vector<int>& host) {
  return host.size() <= kernels::kMaxPeers && std::ranges::any_of(host, [&](int rank) {
           return peer_table.info(rank).pci() != peer_table.info(host.front()).pci();
         });
}

Path path_of(topology::Route route) {
  if (route == topology::Route::peer_access) return Path::peer_access;
  return route == topology::Route::shared_memory ? Path::shared_memory : Path::network;
}

// A Path for each pair of the host's ranks.
bootstrap::Bytes survey(const Context& context, const std::vector<int>& host,
                        std::span<const topology::Nic> nics) {
  std::vector<std::string> gpus;
  for (const int rank : host) gpus.emplace_back(context.peer_table.info(rank).pci());
  const topology::Machine machine = topology::discover_gpus(context.settings, gpus);
  bootstrap::Bytes paths;
  for (const std::string& from : gpus) {
    for (const std::string& to : gpus) {
      const Path path = from == to
                            ? Path::peer_access
                            : path_of(preferred_route(machine, from, to, nics, context.settings.p2p_level));
      paths.push_back(static_cast<std::byte>(path));
    }
  }
  return paths;
}

}  // namespace

topology::Machine own_surroundings(const gpu::Device& device, const Settings& settings) {
  return topology::discover_gpus(settings, std::span(&device.info().pci_id, 1));
}

memory::PinnedPool& pool_near(gpu::Device& device, const Settings& settings) {
  memory::PinnedPool& pool = memory::PinnedPool::of(device, settings);
  if (!pool.numa_node())
    pool.set_numa_node(numa_node_of(own_surroundings(device, settings), device.info().pci_id));
  return pool;
}

int cores_of_rank(const Context& context) {
  const bootstrap::Mesh& mesh = context.mesh;
  int on_machine = 0;
  for (int rank = 0; rank < mesh.size(); ++rank)
    on_machine += mesh.member(rank).machine == mesh.member(mesh.rank()).machine ? 1 : 0;
  const auto on_host = static_cast<int>(context.peer_table.neighbours(mesh.rank()).size());
  cpu_set_t allowed;
  // The call fails on a machine with more cores than the set holds.
  const int cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  return std::min(cores / on_host, static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN)) / on_machine);
}

std::vector<Path> preferred_paths(const Context& context, std::span<const topology::Nic> gpu_direct_nics) {
  const PeerTable& peer_table = context.peer_table;
  const int rank = context.mesh.rank();
  std::vector<Path> paths(peer_table.size(), Path::peer_access);
  if (std::ranges::none_of(peer_table.hosts(),
                           [&](const auto& host) { return has_a_choice(peer_table, host); }))
    return paths;

  const std::vector<int> host = peer_table.neighbours(rank);
  const bool surveys = host.front() == rank && has_a_choice(peer_table, host);
  const bootstrap::Bytes pairs = context.mesh.all_gather(surveys ? survey(context, host, gpu_direct_nics)
                                                                 : bootstrap::Bytes())[host.front()];
  if (pairs.size() != host.size() * host.size()) return paths;
  const std::size_t own = std::ranges::lower_bound(host, rank) - host.begin();
  for (std::size_t other = 0; other < host.size(); ++other)
    paths[host[other]] = static_cast<Path>(pairs[std::min(own, other) * host.size() + std::max(own, other)]);
  return paths;
}

}  // namespace tutti::transport
