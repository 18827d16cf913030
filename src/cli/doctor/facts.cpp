#include "cli/doctor/facts.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/text.hpp"
#include "bootstrap/identity.hpp"
#include "bootstrap/net/interfaces.hpp"
#include "cli/doctor/failure.hpp"
#include "cli/newer/search.hpp"
#include "gpu/loader.hpp"
#include "memory/pages.hpp"
#include "schedule/planner.hpp"
#include "schedule/tune_file.hpp"
#include "topology/discovery.hpp"
#include "transport/net/plugin/loader.hpp"
#include "transport/net/verbs/ports.hpp"
#include "transport/net/verbs/slabs.hpp"
#include "transport/net/verbs/words.hpp"

namespace tutti::cli::doctor {
namespace {

namespace verbs = transport::verbs;

// About what one communicator locks, and more than the usual default limits.
constexpr std::size_t kLockedBytes = 2 * schedule::kNetworkStepBytes;
constexpr std::size_t kGpuDirectBytes = 2 << 20;

class Surveyor {
 public:
  Surveyor(const Settings& settings, std::optional<int> local_rank)
      : local_rank_(local_rank), facts_{.settings = settings, .settings_report = report_settings()} {}

  Facts run() {
    facts_.host = bootstrap::identify(settings_, 0).member.host_name;
    if (!settings_.tune_file.empty())
      facts_.tune_failure = failure_of([&] { schedule::read_tune_file(settings_.tune_file); });
    check_folder("TUTTI_TRACE", settings_.trace);
    if (settings_.records_failures()) check_folder("TUTTI_FAILURE_FOLDER", settings_.failure_folder);
    // The doctor's own calls would pass for the user's last job.
    facts_.settings.trace.clear();
    for (const char* family : {"nccl", "rccl"})
      std::ranges::move(find_other_libraries(family, ""), std::back_inserter(facts_.other_libraries));
    find_backends();
    find_plugin();
    facts_.topology_file = topology::topology_file(settings_).path;
    facts_.topology_failure = failure_of([&] {
      facts_.machine = topology::discover(settings_, pci_ids_);
      facts_.ignored_topology = topology::why_file_is_ignored(settings_);
    });
    find_pairs();
    facts_.rdma_failure = failure_of([&] { find_rails(); });
    facts_.interface_failure = failure_of([&] { find_interfaces(); });
    if (!rails_.empty()) try_rails();

    facts_.memlock_bytes = verbs::memlock_limit();
    if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      facts_.descriptors = limit.rlim_cur;
    return facts_;
  }

 private:
  [[nodiscard]] bool may_try(int ordinal) const {
    return !local_rank_ || *local_rank_ % backend_->device_count() == ordinal;
  }

  // A job makes the folder, so the nearest one that exists must take new files.
  void check_folder(const char* setting, const std::string& folder) {
    if (folder.empty()) return;
    std::filesystem::path path = std::filesystem::absolute(folder);
    while (::access((path / ".").c_str(), W_OK) != 0) {
      if (errno != ENOENT || path == path.parent_path()) {
        const std::string cause = std::generic_category().message(errno);
        facts_.folder_failures.push_back(fmt::format("{}={} cannot be written: {}", setting, folder, cause));
        return;
      }
      path = path.parent_path();
    }
  }

  void find_backends() {
    for (const auto& [vendor, driver] : {std::pair{gpu::Vendor::cuda, "/dev/nvidiactl"},
                                         {gpu::Vendor::hip, "/dev/kfd"},
                                         {gpu::Vendor::cpu, ""}}) {
      BackendFacts& backend = facts_.backends.emplace_back(
          BackendFacts{.vendor = vendor, .has_driver = ::access(driver, F_OK) == 0});
      backend.failure =
          failure_of([&] { backend.devices = gpu::load_backend(backend.vendor).device_count(); });
    }
    facts_.backend_failure = failure_of([&] {
      backend_ = &gpu::choose_backend(gpu::vendor_of(settings_.backend));
      if (backend_->vendor() == gpu::Vendor::cpu) return;
      std::vector<GpuFacts> gpus(backend_->device_count());
      for (int ordinal = 0; GpuFacts & gpu : gpus) gpu.info = backend_->device(ordinal++).info();
      facts_.gpus = std::move(gpus);
      facts_.vendor = backend_->vendor();
    });
    for (const GpuFacts& gpu : facts_.gpus) pci_ids_.push_back(gpu.info.pci_id);
  }

  void find_plugin() {
    if (!facts_.backend_failure.empty()) return;
    gpu::Device& device = backend_->device(local_rank_.value_or(0) % backend_->device_count());
    const auto [plugin, loss] = transport::plugin::choose(device, settings_);
    facts_.plugin_failure = loss;
    if (plugin == nullptr) return;
    facts_.plugin = plugin->description();
    for (const transport::plugin::Device& nic : plugin->devices())
      facts_.nics.push_back(
          {nic.name, "plug-in", fmt::format("{:g} Gb/s", nic.nic.port * 8 / 1000.0), true, true});
    // It may have set variables as it started.
    const std::string meeting = settings_.comm_id;
    facts_.settings = Settings::read();
    facts_.settings.comm_id = meeting;
    facts_.settings_report = report_settings();
  }

  void find_pairs() {
    for (int first = 0; first < std::ssize(pci_ids_); ++first) {
      for (int second = first + 1; second < std::ssize(pci_ids_); ++second) {
        PairFacts pair{
            first, second, path_between(facts_.machine, pci_ids_[first], pci_ids_[second]),
            preferred_route(facts_.machine, pci_ids_[first], pci_ids_[second], {}, settings_.p2p_level)};
        if (settings_.p2p_disable) pair.route = topology::Route::shared_memory;
        if (pair.route == topology::Route::peer_access && may_try(first)) {
          pair.peer_access = false;
          failure_of([&] {
            pair.peer_access =
                backend_->device(first).enable_peer(second) && backend_->device(second).enable_peer(first);
          });
        }
        facts_.pairs.push_back(pair);
      }
    }
  }

  void find_rails() {
    std::vector<verbs::Port> ports = verbs::list_ports();
    for (verbs::Port& port : ports) {
      port.pci_id = topology::pci_id_of_nic(facts_.machine, port.device);
      facts_.nics.push_back({port.name(), port.ethernet ? "RoCE" : "InfiniBand",
                             fmt::format("{:g} Gb/s", port.bandwidth * 8 / 1000.0), port.active});
    }
    if (ports.empty() || !facts_.plugin.empty() || settings_.ib_disable ||
        text::upper(settings_.net) == "SOCKET")
      return;
    rails_ = verbs::choose_rails(ports, settings_);
    for (const verbs::Rail& rail : rails_)
      std::ranges::find(facts_.nics, rail.port.name(), &NicFacts::name)->chosen = true;
  }

  void find_interfaces() {
    const std::vector<bootstrap::Interface> all = bootstrap::list_interfaces();
    for (const bootstrap::Interface& interface : all)
      facts_.nics.push_back({interface.name, "TCP", interface.address.text(), interface.has_carrier});
    for (const bootstrap::Interface& chosen : choose_interfaces(all, settings_)) {
      for (NicFacts& nic : facts_.nics)
        nic.chosen = nic.chosen || (nic.name == chosen.name && nic.detail == chosen.address.text());
    }
  }

  // Only registering memory shows what the limits and the drivers allow.
  void try_rails() {
    facts_.locking_failure = failure_of([&] {
      const memory::Pages pages = memory::Pages::allocate(kLockedBytes);
      const verbs::Nic nic(rails_.front(), settings_);
      nic.register_memory({pages.data(), pages.size()}, {}, /*may_reorder=*/true);
    });
    if (pci_ids_.empty()) return;
    std::vector<topology::Nic> nics;
    for (const verbs::Rail& rail : rails_) nics.push_back({rail.port.pci_id, rail.port.bandwidth});
    const auto nearest = nearest_nics(facts_.machine, pci_ids_, nics);
    for (GpuFacts& gpu : facts_.gpus) try_gpu_direct(gpu, rails_[nearest[gpu.info.ordinal].front()]);
  }

  void try_gpu_direct(GpuFacts& gpu, const verbs::Rail& rail) {
    gpu.nic = rail.port.name();
    gpu.nic_distance = path_between(facts_.machine, gpu.info.pci_id, rail.port.pci_id).kind;
    if (!may_try(gpu.info.ordinal) || settings_.gdr_bytes == 0 ||
        !transport::wants_gpu_direct(gpu.nic_distance, false, settings_))
      return;
    gpu.gpu_direct_failure = failure_of([&] {
      const verbs::Nic nic(rail, settings_);
      verbs::Slab(backend_->device(gpu.info.ordinal).allocate(kGpuDirectBytes, gpu::MemoryKind::fine_grain),
                  settings_.dmabuf_enable, gpu.info.nic_may_reorder)
          .region(nic);
    });
  }

  std::optional<int> local_rank_;
  Facts facts_;
  const Settings& settings_ = facts_.settings;
  gpu::Backend* backend_ = nullptr;
  std::vector<std::string> pci_ids_;  // by ordinal
  std::vector<verbs::Rail> rails_;
};

}  // namespace

Facts survey(const Settings& settings, std::optional<int> local_rank) {
  return Surveyor(settings, local_rank).run();
}

}  // namespace tutti::cli::doctor
