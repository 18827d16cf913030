// Sends that gather by rail inside the host, which NCCL calls PXN.
//
// A relay is a neighbour whose GPU lies beside a NIC that is far from the sender's. The sender puts the
// link's slots in that GPU's memory, its kernel fills them over NVLink or xGMI, and its own proxy drives the
// NIC. The neighbour takes no part, so it may be busy, or have finished and left.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "transport/net/nics.hpp"
#include "transport/net/verbs/gpu_slots.hpp"

namespace tutti::transport::verbs {

// The sets have a bit for each rail.
struct Relay {
  std::size_t place = 0;    // among the host's ranks
  std::uint64_t rails = 0;  // those of its nearest that may read its memory
  std::uint64_t share = 0;
};

// Those that the machine and the settings allow, given topology::nearest_nics. It is pure.
std::vector<Relay> find_relays(const Surroundings& near, std::span<const topology::Nic> nics,
                               std::span<const std::vector<int>> nearest, const Settings& settings);

// One that serves all the `rails`, or null. Links whose `turn` differs spread over those that are as good.
const Relay* choose_relay(std::span<const Relay> relays, std::uint64_t rails, unsigned turn);

// A rank's slots on its neighbours' GPUs. They grow with the demand, up to an equal part of TUTTI_GDR_BYTES
// on each, so that no rank takes more than that in all, and none holds more for the others.
class Relays : Immovable {
 public:
  struct Room {
    GpuSlots* slots;
    int rank;  // the relay's
  };

  Relays(const Context& context, const std::deque<Nic>& nics);

  // Takes those of the `relays` that are among the `trusted` ranks, and on whose GPUs the device can
  // allocate.
  void adopt(std::span<const Relay> relays, std::span<const int> trusted);
  [[nodiscard]] std::uint64_t rails() const;

  // As GpuSlots::reserve, for a link on those rails.
  std::optional<Room> reserve(std::uint64_t rails, unsigned turn, std::size_t bytes,
                              const std::function<void()>& on_settled);

  // Any thread may ask.
  [[nodiscard]] std::vector<GpuSlots*> all_slots() const;

 private:
  struct Holding {
    GpuSlots* newest = nullptr;
    std::size_t bytes = 0;
  };

  gpu::Device& device_;
  const Settings& settings_;
  const PeerTable& peer_table_;
  const std::deque<Nic>& nics_;
  int rank_;
  std::vector<int> ranks_;         // by place
  std::vector<Holding> holdings_;  // by place
  std::size_t most_bytes_;         // of a holding
  std::vector<Relay> relays_;
  mutable std::mutex mutex_;  // guards the list of slots
  std::vector<std::unique_ptr<GpuSlots>> slots_;
};

}  // namespace tutti::transport::verbs
