// All that a rank's kernels depend on. The code that plans calls and the monitors read it, and ActiveRank
// joins it with those.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/immovable.hpp"
#include "base/settings.hpp"
#include "bootstrap/mesh.hpp"
#include "comm/monitor/host_waits.hpp"
#include "comm/monitor/recorder.hpp"
#include "comm/state/health.hpp"
#include "comm/state/launch_memory.hpp"
#include "comm/state/tuner_hints.hpp"
#include "gpu/device.hpp"
#include "schedule/planner.hpp"
#include "transport/links.hpp"

namespace tutti::transport {
class CrossMemory;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final
class Multicast;
class NetRegions;
class OneSided;
class Registry;
class SymmetricMemory;
class Staging;
class Windows;
}  // namespace tutti::transport

namespace tutti::comm {

// A rank's number as its operator knows it.
struct JobPlace {
  int rank;
  int ranks;
};

struct Resources : Immovable {
  // Connects the links that a plan's steps use, unless they already are.
  void open_links(const schedule::Plan& plan, int first_channel);

  // Waits for the replays of graphs that `order` knows nothing of, if there may be any.
  void await_unordered_replays() const;

  // Of `windows` or of `net_regions`, or null.
  [[nodiscard]] transport::Registry* registry() const;

  [[nodiscard]] const schedule::CommLayout& layout() const { return planner.layout(); }
  [[nodiscard]] schedule::Shape with_hints(const schedule::Shape& shape) const {
    schedule::Shape hinted = tuner.applied_to(shape);
    if (hinted.limits.algorithms != shape.limits.algorithms && planner.model().keeps_narrow(shape))
      hinted.limits.algorithms = shape.limits.algorithms;
    return hinted;
  }
  // With the tuner's hints.
  [[nodiscard]] schedule::Shape shape_of(const Signature& call, schedule::Limits limits = {}) const {
    return with_hints(
        {call.collective, call.type, call.op, call.root, call.count * size_of(call.type), limits});
  }
  // The launcher's, if the job has more processes than this communicator has ranks.
  [[nodiscard]] JobPlace place_in_job() const {
    const JobIds& ids = settings.job_ids;
    return ids.ranks > layout().ranks ? JobPlace{ids.rank, ids.ranks} : JobPlace{rank, layout().ranks};
  }
  // Device addresses.
  [[nodiscard]] kernels::RankState* state() const {
    return reinterpret_cast<kernels::RankState*>(state_memory->data());
  }

  std::unique_ptr<bootstrap::Mesh> mesh;
  gpu::Device& device;
  Settings settings;
  std::atomic<double> timeout{settings.timeout};  // the program may change it while the watchdog reads it
  const std::string name;
  const int rank;
  const transport::PeerTable peer_table;
  schedule::Planner planner;
  TunerHints tuner;
  Health health;
  const std::shared_ptr<transport::LinkMeter> link_meter = std::make_shared<transport::LinkMeter>();
  std::unique_ptr<transport::Links> links;
  std::unique_ptr<transport::Multicast> multicast;  // null unless the layout has that
  std::unique_ptr<gpu::Memory> state_memory;
  kernels::LinkState* link_states = nullptr;    // a device address
  const kernels::Step* stored_steps = nullptr;  // a device address
  const std::int32_t* orders = nullptr;         // a device address, if the planner has any
  gpu::Order* order = nullptr;
  Recorder recorder;
  HostWaits host_waits;
  LaunchMemory launch_memory{device, settings};
  std::unique_ptr<transport::Windows> windows;           // null unless calls can be zero copy
  std::unique_ptr<transport::NetRegions> net_regions;    // in their place, if NICs can use registered buffers
  std::unique_ptr<transport::CrossMemory> cross_memory;  // null unless CPU ranks may read each other
  std::unique_ptr<transport::OneSided> one_sided;
  std::unique_ptr<transport::SymmetricMemory> symmetric_memory;
  std::unique_ptr<transport::Staging> staging;  // null unless copy engines run the calls that only move data

 protected:
  // These three are the collective steps of init, in order.
  Resources(std::unique_ptr<bootstrap::Mesh> joined, gpu::Device& own_device, Settings own_settings,
            std::string own_name);
  void make_state(const kernels::Stopwatch& stopwatch);
  void connect_early();

  ~Resources();

 private:
  [[nodiscard]] transport::Context transport_context();
  void make_links();
  void try_multicast();
};

}  // namespace tutti::comm
