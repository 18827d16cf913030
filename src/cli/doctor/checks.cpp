#include "cli/doctor/checks.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "bootstrap/net/obstacle.hpp"
#include "gpu/loader.hpp"
#include "schedule/multicast.hpp"

namespace tutti::cli::doctor {
namespace {

constexpr std::uint64_t kFewestDescriptors = 64;
constexpr std::uint64_t kAmpleDescriptors = 1024;
constexpr std::uint64_t kDescriptorsPerRank = 8;

// A link that has lost half its lanes gets a warning, and one that is down to a quarter is a problem.
constexpr double kSlowShare = 0.55;
constexpr double kCrawlingShare = 0.3;
constexpr std::size_t kMostNamedLinks = 12;

// The findings of one check.
class Check {
 public:
  Check(std::vector<Finding>& findings, const char* name) : findings_(findings), name_(name) {}

  void add(Verdict verdict, std::string text, std::string remedy = "") {
    findings_.push_back({verdict, name_, std::move(text), std::move(remedy)});
    has_spoken_ = true;
  }
  void otherwise(Verdict verdict, std::string text) {
    if (!has_spoken_) add(verdict, std::move(text));
  }

 private:
  std::vector<Finding>& findings_;
  const char* name_;
  bool has_spoken_ = false;
};

void check_settings(Check check, const Facts& facts) {
  for (const std::string& problem : facts.settings_report.problems)
    check.add(Verdict::warning, problem, "Correct it, or unset it.");
  for (const std::string& problem : facts.folder_failures)
    check.add(Verdict::warning, problem, "Name another folder.");
  if (!facts.tune_failure.empty()) {
    check.add(Verdict::warning,
              fmt::format("TUTTI_TUNE_FILE={} is ignored: {}", facts.settings.tune_file, facts.tune_failure),
              "Write a new one with `tutti tune`, or unset it.");
  }
  check.otherwise(Verdict::ok, "every value can be used");
}

void check_functions(Check check, const Facts& facts) {
  std::vector<std::string> paths;
  for (const api::OtherLibrary& other : facts.other_libraries) {
    paths.push_back(other.path);
    if (other.lacking.empty()) continue;
    check.add(Verdict::warning, other.describe_lack(),
              "A program that was built for it may be newer than Tutti. Upgrade Tutti. Until then, `tutti "
              "run` lets it start, and refuses those calls.");
  }
  if (paths.empty()) check.add(Verdict::skipped, "this environment has no NCCL or RCCL to compare with");
  check.otherwise(Verdict::ok, "Tutti has every function of " + text::join(paths, ", "));
}

void check_backend(Check check, const Facts& facts) {
  constexpr const char* kRemedy =
      "Install that back end and a driver that suits it, and see that CUDA_VISIBLE_DEVICES or "
      "HIP_VISIBLE_DEVICES leaves a GPU. TUTTI_BACKEND=cpu chooses CPU ranks.";
  if (!facts.backend_failure.empty()) check.add(Verdict::problem, facts.backend_failure, kRemedy);
  const bool fell_back =
      facts.settings.backend == BackendChoice::automatic && facts.vendor == gpu::Vendor::cpu;
  for (const BackendFacts& backend : facts.backends) {
    if (fell_back && backend.has_driver && !backend.failure.empty())
      check.add(Verdict::problem,
                "this host has a GPU driver, but jobs would run on its CPUs, since " + backend.failure,
                kRemedy);
  }
  check.otherwise(Verdict::ok, fmt::format("ranks run on {}", gpu::name_of(facts.vendor)));
}

void check_topology(Check check, const Facts& facts) {
  if (!facts.topology_failure.empty())
    check.add(Verdict::problem, facts.topology_failure,
              "Write the file with `lstopo --of xml`, or unset TUTTI_TOPO_FILE.");
  if (!facts.ignored_topology.empty())
    check.add(Verdict::warning, facts.ignored_topology,
              "Take the file for this kind of host from the cloud's image, or unset NCCL_TOPO_FILE.");
  check.otherwise(Verdict::ok, facts.topology_file.empty() ? "from the host" : "from " + facts.topology_file);
}

void check_network(Check check, const Facts& facts) {
  if (!facts.interface_failure.empty())
    check.add(Verdict::problem, facts.interface_failure,
              "Set NCCL_SOCKET_IFNAME to an interface that is up, or unset it.");
  if (!facts.rdma_failure.empty()) {
    check.add(Verdict::warning, "jobs would use TCP: " + facts.rdma_failure,
              "Look at `ibstat` and NCCL_IB_HCA. NCCL_IB_DISABLE=1 chooses TCP.");
  }
  if (!facts.plugin_failure.empty()) {
    check.add(
        Verdict::warning, "jobs would do without a plug-in: " + facts.plugin_failure,
        "Look at NCCL_NET_PLUGIN, NCCL_NET and LD_LIBRARY_PATH. NCCL_DEBUG=INFO shows the plug-in's own "
        "lines, and NCCL_NET_PLUGIN=none leaves it out.");
  }
  if (!facts.plugin.empty())
    check.otherwise(Verdict::ok, fmt::format("the plug-in {} between hosts", facts.plugin));
  check.otherwise(Verdict::ok, facts.locking_failure ? "RDMA between hosts" : "TCP between hosts");
}

void check_memlock(Check check, const Facts& facts) {
  constexpr const char* kRemedy =
      "Use `ulimit -l unlimited`, `docker run --ulimit memlock=-1` or systemd's LimitMEMLOCK=infinity.";
  const std::string limit =
      facts.memlock_bytes ? fmt::format("the limit is {} KiB", *facts.memlock_bytes >> 10) : "no limit";
  if (!facts.locking_failure) return check.add(Verdict::ok, limit + ", and no RDMA port needs locked memory");
  if (!facts.locking_failure->empty()) return check.add(Verdict::problem, *facts.locking_failure, kRemedy);
  if (facts.memlock_bytes) check.add(Verdict::warning, limit + ", which a large job may reach", kRemedy);
  check.otherwise(Verdict::ok, limit);
}

void check_descriptors(Check check, const Facts& facts, int ranks) {
  const std::uint64_t wanted = std::max(kAmpleDescriptors, kDescriptorsPerRank * ranks);
  if (facts.descriptors.value_or(wanted) < wanted) {
    check.add(
        *facts.descriptors < kFewestDescriptors ? Verdict::problem : Verdict::warning,
        fmt::format("the limit is {}, and each peer of each communicator takes some", *facts.descriptors),
        fmt::format("Use `ulimit -n {0}`, `docker run --ulimit nofile={0}` or systemd's LimitNOFILE={0}.",
                    wanted));
  }
  check.otherwise(Verdict::ok,
                  facts.descriptors ? fmt::format("the limit is {}", *facts.descriptors) : "no limit");
}

void check_peer_access(Check check, const Facts& facts) {
  std::array<std::vector<std::string>, 2> refused;  // over PCIe, and over a fabric
  int tried = 0;
  for (const PairFacts& pair : facts.pairs) {
    tried += pair.peer_access ? 1 : 0;
    if (pair.peer_access == false)
      refused.at(pair.path.kind < topology::PathKind::pci_switch ? 1 : 0)
          .push_back(fmt::format("{}-{}", pair.first, pair.second));
  }
  if (!refused[0].empty()) {
    check.add(
        Verdict::warning,
        fmt::format("the driver refuses it for GPUs {}, which use host memory", text::join(refused[0], ", ")),
        "Turn off PCI access control services, boot with iommu=pt, and enable large BARs. Many desktop GPUs "
        "have none.");
  }
  if (!refused[1].empty()) {
    check.add(Verdict::problem,
              fmt::format("the driver refuses it for GPUs {}, though NVLink or xGMI joins them",
                          text::join(refused[1], ", ")),
              "See that the links are up, that the fabric manager runs, and that MIG is off.");
  }
  if (tried == 0) check.add(Verdict::skipped, "no two GPUs would use it");
  check.otherwise(Verdict::ok, fmt::format("the driver allows it for all {} pairs that were tried", tried));
}

void check_fine_grain(Check check, const Facts& facts) {
  if (facts.gpus.empty()) return check.add(Verdict::skipped, "no GPU is in use");
  if (!facts.settings.fine_grain) return check.add(Verdict::skipped, "TUTTI_FINE_GRAIN=0");
  for (const GpuFacts& gpu : facts.gpus) {
    if (gpu.info.fine_grain) continue;
    check.add(Verdict::warning,
              fmt::format("GPU {} has none, so its peers write to host memory", gpu.info.ordinal),
              "Set HSA_FORCE_FINE_GRAIN_PCIE=1, and enable large BARs in the firmware.");
  }
  check.otherwise(Verdict::ok, "every GPU has memory that stays coherent while a kernel runs");
}

// A GPU sends an all-reduce's bytes 2 (n - 1) / n times, or with sums in the switch (n + 1) / n times.
void check_multicast(Check check, const Facts& facts) {
  const Settings& settings = facts.settings;
  const auto gpus =
      std::ranges::count_if(facts.gpus, [](const GpuFacts& gpu) { return gpu.info.multicasts; });
  if (gpus < schedule::kFewestMulticastRanks)
    return check.add(Verdict::skipped, "no NVSwitch here offers it");
  if (settings.nvls == NvlsChoice::never) return check.add(Verdict::skipped, "NCCL_NVLS_ENABLE=0");
  if (!settings.algorithm.allows(Collective::all_reduce, AlgorithmChoice::nvls))
    return check.add(Verdict::skipped, "NCCL_ALGO leaves out NVLS");
  if (settings.reproducible)
    return check.add(Verdict::ok, "the switch moves data, and TUTTI_REPRODUCIBLE=1 keeps sums out of it");
  if (settings.nvls == NvlsChoice::with_sums)
    return check.add(Verdict::ok,
                     "the switch moves data and sums it, so a sum's bits may differ between runs");
  check.add(
      Verdict::ok,
      fmt::format("the switch moves data. With NCCL_NVLS_ENABLE=1 it would also sum, which by the bytes on "
                  "NVLink makes a large all-reduce on {} GPUs up to {:.2f} times as fast, but its bits may "
                  "then differ between runs",
                  gpus, 2.0 * static_cast<double>(gpus - 1) / static_cast<double>(gpus + 1)));
}

void check_gpu_direct(Check check, const Facts& facts) {
  bool tried = false;
  for (const GpuFacts& gpu : facts.gpus) {
    tried = tried || gpu.gpu_direct_failure;
    if (gpu.gpu_direct_failure.value_or("").empty()) continue;
    check.add(Verdict::warning,
              fmt::format("the data of GPU {} goes through host memory: {}", gpu.info.ordinal,
                          *gpu.gpu_direct_failure),
              "Use a kernel and drivers with dma-buf, or load the vendor's peer-memory module, such as "
              "nvidia-peermem.");
  }
  if (!tried) check.add(Verdict::skipped, "no GPU is within NCCL_NET_GDR_LEVEL of an RDMA port");
  check.otherwise(Verdict::ok, "the nearest RDMA port can use GPU memory");
}

const char* remedy_for(const LinkTrial& link) {
  if (const char* remedy = remedy_for_connection(link.failure, /*peer_is_alive=*/true)) return remedy;
  if (link.kind.path == transport::Path::network)
    return "Look at both hosts' ports, cables, routes and firewalls, and at NCCL_SOCKET_IFNAME and "
           "NCCL_IB_HCA.";
  return "Look at the width of the GPUs' links, at PCI access control services and at the IOMMU. "
         "NCCL_P2P_DISABLE=1 avoids peer access.";
}

}  // namespace

const char* remedy_for_connection(std::string_view failure, bool peer_is_alive) {
  constexpr const char* kFirewall =
      "A firewall is in the way. Open a range of TCP ports between all hosts, and set TUTTI_PORT_RANGE to "
      "it.";
  constexpr const char* kWrongInterface =
      "The ranks use a wrong interface. Set NCCL_SOCKET_IFNAME on all hosts to one that joins them.";
  using enum bootstrap::Obstacle;
  switch (bootstrap::obstacle_named_in(failure).value_or(unknown)) {
    case dropped:
    case rejected:
    case one_way:
      return kFirewall;
    case no_route:
      return kWrongInterface;
    case no_host:
      return peer_is_alive
                 ? kWrongInterface
                 : "The peer's host is down, unless NCCL_SOCKET_IFNAME names a link that it is not on.";
    case no_listener:
      return peer_is_alive ? nullptr : "The peer is dead, or was never started. Look at that rank's output.";
    case no_reply:
      return "The peer is stopped or hangs. Look at that process.";
    default:
      return nullptr;
  }
}

const char* name_of(Verdict verdict) {
  constexpr std::array kVerdicts{"skipped", "ok", "warning", "problem"};
  return kVerdicts.at(static_cast<std::size_t>(verdict));
}

std::string name_of(const LinkTrial::Kind& kind) {
  constexpr std::array kWays{"self", "peer access", "shared memory", "network"};
  const char* way = kWays.at(static_cast<std::size_t>(kind.path));
  return kind.between_gpus.bandwidth == 0 ? way : fmt::format("{}, {}", way, name_of(kind.between_gpus.kind));
}

std::vector<Finding> check_host(const Facts& facts, int ranks) {
  std::vector<Finding> findings;
  check_settings({findings, "settings"}, facts);
  check_functions({findings, "functions"}, facts);
  check_backend({findings, "back end"}, facts);
  check_topology({findings, "topology"}, facts);
  check_network({findings, "network"}, facts);
  check_memlock({findings, "memlock"}, facts);
  check_descriptors({findings, "descriptors"}, facts, ranks);
  check_peer_access({findings, "peer access"}, facts);
  check_fine_grain({findings, "fine-grain memory"}, facts);
  check_multicast({findings, "multicast"}, facts);
  check_gpu_direct({findings, "GPUDirect"}, facts);
  return findings;
}

std::vector<std::vector<const LinkTrial*>> by_kind(const std::vector<LinkTrial>& links) {
  std::vector<std::vector<const LinkTrial*>> kinds;
  for (const LinkTrial& link : links) {
    if (!link.failure.empty()) continue;
    const auto known =
        std::ranges::find(kinds, link.kind, [](const auto& alike) { return alike.front()->kind; });
    (known != kinds.end() ? *known : kinds.emplace_back()).push_back(&link);
  }
  for (auto& alike : kinds) std::ranges::stable_sort(alike, {}, &LinkTrial::bytes_per_second);
  return kinds;
}

std::vector<Laggard> find_laggards(const std::vector<LinkTrial>& links) {
  std::vector<Laggard> laggards;
  for (const auto& alike : by_kind(links)) {
    // CPU ranks of one host have no link between them: the scheduler sets their speed.
    const LinkTrial::Kind& kind = alike.front()->kind;
    if (kind.path != transport::Path::network && kind.between_gpus.bandwidth == 0) continue;
    // Not the median: one bad host of three slows most of the links.
    const double fast = alike[alike.size() * 4 / 5]->bytes_per_second;
    for (const LinkTrial* link : alike) {
      if (link->bytes_per_second < kSlowShare * fast)
        laggards.push_back({link, link->bytes_per_second / fast});
    }
  }
  std::ranges::stable_sort(laggards, {}, &Laggard::share);
  return laggards;
}

std::vector<Finding> check_links(const std::vector<LinkTrial>& links, const std::vector<std::string>& names) {
  std::vector<Finding> findings;
  Check check(findings, "links");
  std::size_t faults = 0;
  std::vector<std::size_t> faults_of(names.size());
  const auto name = [&](const LinkTrial& link, Verdict verdict, const std::string& what) {
    ++faults_of.at(link.from);
    ++faults_of.at(link.to);
    if (++faults <= kMostNamedLinks)
      check.add(verdict, fmt::format("{} to {} {}", names[link.from], names[link.to], what),
                remedy_for(link));
  };
  for (const LinkTrial& link : links) {
    if (!link.failure.empty()) name(link, Verdict::problem, "is broken: " + link.failure);
  }
  for (const auto& [link, share] : find_laggards(links)) {
    name(*link, share < kCrawlingShare ? Verdict::problem : Verdict::warning,
         fmt::format("is slow: {:.3g} GB/s by {}, where others reach {:.3g}", link->bytes_per_second / 1e9,
                     name_of(link->kind), link->bytes_per_second / share / 1e9));
  }
  if (faults > kMostNamedLinks) {
    const auto worst = std::ranges::max_element(faults_of);
    check.add(Verdict::warning,
              fmt::format("{} links are broken or slow in all, and {} is an end of {} of them", faults,
                          names[worst - faults_of.begin()], *worst),
              "Start with that rank. --json lists every link.");
  }
  check.otherwise(Verdict::ok,
                  fmt::format("all {} carry data intact, and none lags behind its like", links.size()));
  return findings;
}

}  // namespace tutti::cli::doctor
