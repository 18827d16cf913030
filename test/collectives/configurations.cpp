#include "collectives/configurations.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "gpu/loader.hpp"
#include "plugin/strict.hpp"
#include "support/backends.hpp"

namespace tutti::test {
namespace {

using enum Mode;
using enum Fold;
using gpu::Vendor;
using Rows = std::vector<Configuration>;
using Variable = std::pair<const char*, const char*>;

constexpr Variable kRing{"TUTTI_ALGO", "ring"};
constexpr Variable kTree{"TUTTI_ALGO", "tree"};
constexpr Variable kStaged{"TUTTI_ZERO_COPY", "0"};
constexpr Variable kReproducible{"TUTTI_REPRODUCIBLE", "1"};
constexpr Variable kLowLatency{"NCCL_PROTO", "LL"};
constexpr Variable kSimple{"NCCL_PROTO", "Simple"};
constexpr Variable kNoP2p{"NCCL_P2P_DISABLE", "1"};
constexpr Variable kNoShm{"NCCL_SHM_DISABLE", "1"};
constexpr Variable kCopying{"NCCL_SHM_USE_CUDA_MEMCPY", "1"};
constexpr Variable kTcp{"NCCL_NET", "Socket"};
constexpr Variable kSocketWorkers{"NCCL_SOCKET_NTHREADS", "3"};

Environment::value_type channels(int count) { return {"NCCL_MIN_NCHANNELS", std::to_string(count)}; }

// CPU ranks then take the plans, the fast paths and the channels of a GPU.
Environment::value_type as_gpu(int channels) { return {"TUTTI_CPU_CHANNELS", std::to_string(channels)}; }

Environment::value_type flags_start_below(int power) {
  return {"TUTTI_FIRST_FLAG", std::to_string((std::int64_t{1} << power) - 40)};
}

Configuration with_zero_copy(Buffers buffers, Configuration row) {
  row.buffers = buffers;
  row.environment["NCCL_DEBUG_SUBSYS"] = "INIT,REG";
  row.logged.insert(row.logged.end(),
                    {"sends to rank 0 with zero copy", "receives from rank 0 with zero copy"});
  return row;
}

// clang-format off
Rows with_peer_access() {
  return {
      {"1_thread", 1, threads},
      {"2_threads", 2, threads},
      {"3_threads", 3, threads},
      {"4_threads", 4, threads},
      {"5_threads", 5, threads},
      {"8_threads", 8, threads},
      {"2_processes", 2, processes},
      {"4_processes", 4, processes},
      {"3_ranks_on_one_thread", 3, one_thread},
      {"4_threads_staged", 4, threads, {kStaged}},
      {"2_processes_spinning", 2, processes, {{"TUTTI_WAIT", "spin"}}},
      {"3_processes_waiting_in_stream_ring", 3, processes, {{"TUTTI_WAIT", "stream"}, kRing}, in_any_order},
      {"3_threads_low_latency_2_channels", 3, threads, {kLowLatency, channels(2)}},
      {"2_threads_low_latency_3_channels_flags_pass_2_to_31", 2, threads, {kLowLatency, channels(3), flags_start_below(31)}},
      {"5_ranks_on_one_thread_low_latency_2_channels", 5, one_thread, {kLowLatency, channels(2)}},
      {"3_threads_simple_3_channels", 3, threads, {kSimple, channels(3)}},
      {"3_threads_1_channel_flags_pass_2_to_31", 3, threads, {{"NCCL_MAX_NCHANNELS", "1"}, flags_start_below(31)}},
      {"2_threads_staged_flags_pass_2_to_32", 2, threads, {kStaged, flags_start_below(32)}},
      {"5_threads_ring", 5, threads, {kRing}, in_any_order},
      {"2_threads_tree", 2, threads, {kTree}},
      {"6_threads_tree_2_channels", 6, threads, {kTree, channels(2)}, in_any_order},
      {"3_threads_ring_reproducible", 3, threads, {kRing, kReproducible}},
      {"3_threads_ring_low_latency_flags_pass_2_to_32", 3, threads, {kRing, kLowLatency, flags_start_below(32)}, in_any_order},
      {"2_threads_ring_simple_3_channels_flags_pass_2_to_31", 2, threads, {kRing, kSimple, channels(3), flags_start_below(31)}, in_any_order},
      {"2_processes_p2p_ring", 2, processes, {kRing}, in_any_order, {"0 -> 1 via P2P/IPC"}},
      {"3_threads_without_fine_grain", 3, threads, {{"TUTTI_FINE_GRAIN", "0"}}, in_any_order, {"0 -> 1 via"}},
  };
}

Rows over_host_memory_and_tcp() {
  return {
      {"4_processes_shm", 4, processes, {kNoP2p}, in_any_order, {"via SHM/direct/direct"}},
      {"3_ranks_on_one_thread_shm_3_channels", 3, one_thread, {kNoP2p, channels(3)}, in_any_order, {"Channel 02 : 2 -> 0 via SHM"}},
      {"3_threads_shm_flags_pass_2_to_31", 3, threads, {kNoP2p, flags_start_below(31)}, in_any_order, {"via SHM/direct/direct"}},
      {"3_processes_shm_copying_waiting_in_stream_flags_pass_2_to_32", 3, processes, {kNoP2p, kCopying, {"NCCL_SHM_MEMCPY_MODE", "3"}, {"TUTTI_WAIT", "stream"}, flags_start_below(32)}, in_any_order, {"via SHM/CE/CE", "waiting in the stream"}},
      {"2_threads_tcp_low_latency", 2, threads, {kTcp, kLowLatency}, in_any_order, {"0 -> 1 via NET/Socket"}, "ab"},
      {"2_threads_tcp_simple_flags_pass_2_to_31", 2, threads, {kTcp, kNoP2p, kNoShm, kSimple, flags_start_below(31)}, in_any_order, {"0 -> 1 via NET/Socket"}},
      {"3_processes_tcp_simple_3_channels_flags_pass_2_to_32", 3, processes, {kTcp, kNoP2p, kNoShm, kSimple, channels(3), flags_start_below(32)}, in_any_order, {"Channel 02 : 2 -> 0 via NET/Socket"}},
      {"2_processes_tcp_on_workers_flags_pass_2_to_32", 2, processes, {kTcp, kSocketWorkers, channels(2), flags_start_below(32)}, in_any_order, {"0 -> 1 via NET/Socket"}, "ab"},
      {"3_processes_tcp_encrypted_on_workers", 3, processes, {kTcp, kSocketWorkers, {"TUTTI_PSK", "thirty-two bytes that are no secret"}}, in_any_order, {"with encryption", "via NET/Socket"}, "aba"},
      {"5_threads_tcp_ragged_hosts", 5, threads, {kTcp}, in_any_order, {"via NET/Socket", "via P2P"}, "abaca"},
      {"6_threads_tcp_3_hosts_2_channels", 6, threads, {kTcp, channels(2)}, in_any_order, {"via NET/Socket", "via P2P"}, "abcabc"},
      {"4_ranks_on_one_thread_tcp_and_shm_reproducible", 4, one_thread, {kTcp, kNoP2p, kReproducible}, in_rank_order, {"via NET/Socket", "via SHM"}, "aabb"},
  };
}

// With the devices of scripts/soft-roce. A CPU rank counts as far from its NIC, so SYS has it flush as a GPU
// would.
Rows over_verbs() {
  if (std::getenv("SOFT_ROCE") == nullptr || std::getenv("SOFT_ROCE_RAILS") == nullptr) return {};
  const Variable ib{"NCCL_NET", "IB"};
  const auto using_only = [](const char* device) { return Environment{{"NCCL_IB_HCA", device}}; };
  return {
      {"2_threads_verbs_one_device", 2, threads, {ib, {"NCCL_IB_HCA", "=rxe0"}}, in_any_order, {"0 -> 1 via NET/IB/rxe0"}, "ab"},
      with_zero_copy(Buffers::registered, {"2_processes_verbs_striped_over_two_rails_gpu_direct", 2, processes, {ib, channels(2), {"NCCL_NET_GDR_LEVEL", "SYS"}, {"TUTTI_GDR_BYTES", "16M"}}, in_any_order, {"via NET/IB/host0_0:1+host0_1:1/GDRDMA", "via NET/IB/host1_0:1+host1_1:1/GDRDMA"}, "ab", Site::this_host, {using_only("host0"), using_only("host1")}}),
      {"4_processes_verbs_two_unconnected_rails", 4, processes, {ib}, in_any_order, {"via NET/IB/host0_0:1", "via NET/IB/host0_1:1"}, "aabb", Site::this_host, {using_only("host0"), using_only("host0"), using_only("host1"), using_only("host1")}},
      {"3_processes_verbs_across_the_switch", 3, processes, {{"NCCL_IB_QPS_PER_CONNECTION", "2"}}, in_any_order, {"via NET/IB/rxe0", "via NET/IB/rxe1"}, "aba", Site::this_host, {using_only("rxe0"), using_only("rxe1"), using_only("rxe0")}},
  };
}

// A GPU's sockets can use only pinned memory.
Rows over_tcp_with_zero_copy() {
  return {
      with_zero_copy(Buffers::pinned, {"5_threads_tcp_3_hosts_pinned_flags_pass_2_to_31", 5, threads, {kTcp, channels(2), {"NCCL_MAX_NCHANNELS", "2"}, flags_start_below(31)}, in_any_order, {}, "aabbc"}),
  };
}

Rows over_the_strict_plugin() {
  return {
      {"2_threads_plugin_v6_flags_pass_2_to_32", 2, threads, over_strict(6, "blocking", {flags_start_below(32)}), in_any_order, {"0 -> 1 via NET/Strict/0"}, "ab"},
      {"3_processes_plugin_v12_rendezvous_2_devices", 3, processes, over_strict(12, "rendezvous,devices=2", {channels(2)}), in_any_order, {"via NET/Strict/0", "via NET/Strict/1"}, "abc"},
      {"4_ranks_on_one_thread_plugin_v9_small_messages", 4, one_thread, over_strict(9, "limit=50000"), in_any_order, {"via NET/Strict", "via P2P"}, "aabb"},
  };
}

// The host copies the data, so the GPU must be a simulated one.
Rows over_the_strict_plugin_with_gpu_direct() {
  return {
      {"2_threads_plugin_v11_gpu_direct", 2, threads, over_strict(11, "rendezvous,gpu,dmabuf", {{"NCCL_NET_GDR_LEVEL", "SYS"}, {"NCCL_NET_GDR_READ", "1"}}), in_any_order, {"0 -> 1 via NET/Strict/0/GDRDMA"}, "ab"},
  };
}

// Other rows with three or more GPUs of an NVSwitch multicast too, but only their largest calls.
Rows with_multicast() {
  const Variable sums{"NCCL_NVLS_ENABLE", "1"};
  Rows rows = {
      {"3_processes_multicast", 3, processes, {kSimple, channels(2)}, in_rank_order, {"with multicast"}},
      {"4_processes_multicast_sums", 4, processes, {kSimple, sums}, in_any_order, {"sums in the switch"}},
      {"6_threads_multicast", 6, threads, {kSimple, {"NCCL_MAX_NCHANNELS", "3"}}, in_rank_order, {"with multicast"}},
      {"8_threads_multicast_sums", 8, threads, {kSimple, sums}, in_any_order, {"sums in the switch"}},
      {"5_ranks_on_one_thread_multicast_sums_flags_pass_2_to_32", 5, one_thread, {kSimple, sums, flags_start_below(32)}, in_any_order, {"sums in the switch"}},
      {"7_threads_multicast_ragged_hosts", 7, threads, {kTcp, {"NCCL_MAX_NCHANNELS", "2"}}, in_any_order, {"with multicast", "via NET/Socket"}, "aabbabb"},
      {"6_threads_multicast_2_hosts_small_slots", 6, threads, {kTcp, {"NCCL_MAX_NCHANNELS", "2"}, {"NCCL_BUFFSIZE", "64K"}}, in_any_order, {"with multicast", "via NET/Socket"}, "aaabbb"},
  };
  for (Configuration row : Rows(rows.begin(), rows.end() - 2)) {
    row.name += "_windows";
    row.logged.emplace_back("have a multicast address");
    row.environment["NCCL_DEBUG_SUBSYS"] = "INIT,REG";
    row.buffers = Buffers::windows;
    rows.push_back(row);
  }
  // Peers in one process would otherwise use plain buffers where they lie.
  for (Configuration& row : rows) {
    if (row.buffers == Buffers::plain) row.environment.insert(kStaged);
  }
  return rows;
}

// With the plug-in whose file SUITE_NET_PLUGIN names. Its hosts have eth0, and a bridge br-1 that leads nowhere.
Rows over_an_outside_plugin() {
  const char* file = std::getenv("SUITE_NET_PLUGIN");
  if (file == nullptr) return {};
  const Variable plugin{"NCCL_NET_PLUGIN", file};
  const Variable eth0{"NCCL_SOCKET_IFNAME", "eth0"};
  return {
      {"2_processes_outside_plugin", 2, processes, {plugin, eth0}, in_any_order, {"with slots in"}, "ab", Site::ipv4_hosts},
      {"3_processes_outside_plugin_2_channels", 3, processes, {plugin, eth0, channels(2)}, in_any_order, {"with slots in"}, "abc", Site::ipv4_hosts},
      {"5_processes_outside_plugin_ragged_hosts", 5, processes, {plugin, eth0}, in_any_order, {"with slots in", "via P2P"}, "abaca", Site::ipv4_hosts},
  };
}

Rows with_the_plans_of_a_gpu() {
  return {
      {"2_threads_as_gpu_64_channels", 2, threads, {as_gpu(64)}},
      {"3_processes_as_gpu_32_channels", 3, processes, {as_gpu(32)}},
      {"8_threads_as_gpu_16_channels", 8, threads, {as_gpu(16)}},
      {"3_ranks_on_one_thread_as_gpu_32_channels", 3, one_thread, {as_gpu(32)}},
      {"3_threads_as_gpu_8_channels_ring", 3, threads, {as_gpu(8), kRing}, in_any_order},
      {"4_threads_as_gpu_8_channels_tcp", 4, threads, {as_gpu(8), kTcp, flags_start_below(30)}, in_any_order, {"via NET/Socket", "via P2P"}, "aabb"},
  };
}

Rows in_containers() {
  return {
      {"8_processes_with_a_small_dev_shm", 8, processes, {kNoP2p}, in_any_order, {"via SHM"}, "", Site::one_container},
      {"8_processes_with_a_full_dev_shm", 8, processes, {}, in_rank_order, {"via P2P/IPC"}, "", Site::one_container_full},
      {"8_processes_with_a_dev_shm_each", 8, processes, {kNoP2p}, in_any_order, {"via SHM"}, "", Site::a_container_each},
  };
}
// clang-format on

// Every locality, copy mode and protocol.
Rows shared_memory_modes() {
  constexpr std::array kSides = {"direct/direct", "CE/direct", "direct/CE", "CE/CE"};
  Rows rows;
  for (const int locality : {1, 2}) {
    for (std::size_t mode = 0; mode < kSides.size(); ++mode) {
      for (const Variable& protocol : {kLowLatency, kSimple}) {
        rows.push_back(
            {fmt::format("2_threads_shm_locality_{}_copy_mode_{}_{}", locality, mode, protocol.second),
             2,
             threads,
             {kNoP2p,
              protocol,
              {"NCCL_SHM_LOCALITY", std::to_string(locality)},
              {"NCCL_SHM_USE_CUDA_MEMCPY", mode > 0 ? "1" : "0"},
              {"NCCL_SHM_MEMCPY_MODE", std::to_string(std::max<std::size_t>(mode, 1))}},
             in_any_order,
             {fmt::format("0 -> 1 via SHM/{}", kSides.at(mode))}});
      }
    }
  }
  return rows;
}

// Four hosts with one to three ranks, which find their addresses without a setting.
Rows across_namespaces() {
  Rows rows;
  for (const auto& [family, site] : {std::pair("ipv4", Site::ipv4_hosts), {"ipv6", Site::ipv6_hosts}}) {
    for (const char* algorithm : {"ring", "tree", "hierarchical"}) {
      rows.push_back({fmt::format("7_processes_in_4_namespaces_{}_{}", family, algorithm),
                      7,
                      processes,
                      {kTcp, {"TUTTI_ALGO", algorithm}, {"NCCL_SOCKET_IFNAME", ""}},
                      in_any_order,
                      {"via NET/Socket", "via P2P"},
                      "abcbdcc",
                      site});
    }
  }
  return rows;
}

// Reproducible rows must match the reference bit for bit, and in the others the ranks must match each other.
Rows mixed(const std::vector<Vendor>& vendors) {
  std::string fleet = "mixed";
  for (const Vendor vendor : vendors) fleet += fmt::format("_{}", gpu::name_of(vendor));
  const auto ranks = static_cast<int>(vendors.size());
  const std::string hosts = std::string("abc").substr(0, ranks);
  Rows rows = {
      {"shm", ranks, processes, {}, in_any_order, {"0 -> 1 via SHM"}},
      {"shm_reproducible", ranks, processes, {kReproducible}, in_rank_order, {"0 -> 1 via SHM"}},
      {"tcp", ranks, processes, {kTcp}, in_any_order, {"0 -> 1 via NET/Socket"}, hosts},
      {"tcp_reproducible",
       ranks,
       processes,
       {kTcp, kReproducible},
       in_rank_order,
       {"0 -> 1 via NET/Socket"},
       hosts},
  };
  for (Configuration& row : rows) {
    row.name = fmt::format("{}_over_{}", fleet, row.name);
    row.vendors = vendors;
    for (int rank = 0; rank < ranks; ++rank)
      row.logged.push_back(fmt::format("rank {} of {} on {}", rank, ranks, gpu::name_of(vendors[rank])));
  }
  return rows;
}

Rows on(Vendor vendor, Rows rows) {
  for (Configuration& row : rows) {
    row.name = fmt::format("{}_{}", gpu::name_of(vendor), row.name);
    row.vendors.assign(row.ranks, vendor);
    // HIP's ranks spin whatever is asked.
    if (vendor == Vendor::hip) std::erase(row.logged, "waiting in the stream");
  }
  return rows;
}

}  // namespace

Rows configurations() {
  Rows all;
  const auto add = [&](const Rows& rows) { all.insert(all.end(), rows.begin(), rows.end()); };
  for (const Vendor vendor : {Vendor::cpu, Vendor::cuda, Vendor::hip}) {
    for (const auto rows : {with_peer_access, over_host_memory_and_tcp, shared_memory_modes, over_verbs,
                            over_the_strict_plugin, over_an_outside_plugin})
      add(on(vendor, rows()));
    if (vendor != Vendor::hip) add(on(vendor, over_tcp_with_zero_copy()));
    if (is_simulated(vendor)) add(on(vendor, over_the_strict_plugin_with_gpu_direct()));
  }
  if (is_simulated(Vendor::cuda)) add(on(Vendor::cuda, with_multicast()));
  add(on(Vendor::cpu, with_the_plans_of_a_gpu()));
  add(on(Vendor::cpu, in_containers()));
  add(on(Vendor::cpu, across_namespaces()));
  add(mixed({Vendor::cuda, Vendor::hip, Vendor::cpu}));
  add(mixed({Vendor::cpu, Vendor::cuda}));
  add(mixed({Vendor::hip, Vendor::cpu}));
  return all;
}

}  // namespace tutti::test
