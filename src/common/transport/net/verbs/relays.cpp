#include "transport/net/verbs/relays.hpp"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "base/fallback.hpp"
#include "transport/net/verbs/routes.hpp"

namespace tutti::transport::verbs {
namespace {

// Virtual memory comes in pages of this size.
constexpr std::size_t kRelayPageBytes = 2 << 20;

// Over PCIe a relay would only add a second trip through the switches.
bool is_fabric(topology::PathKind kind) {
  using topology::PathKind;
  return kind == PathKind::nvswitch || kind == PathKind::nvlink || kind == PathKind::xgmi;
}

std::size_t part_of_each_neighbour(std::size_t bytes, std::size_t host_ranks) {
  return bytes / std::max<std::size_t>(host_ranks - 1, 1) / kRelayPageBytes * kRelayPageBytes;
}

}  // namespace

std::vector<Relay> find_relays(const Surroundings& near, std::span<const topology::Nic> nics,
                               std::span<const std::vector<int>> nearest, const Settings& settings) {
  const std::string& own = near.gpus[near.place];
  if (settings.pxn_disable || settings.p2p_pxn_level == 0 || own.empty()) return {};
  std::vector<Relay> relays;
  for (std::size_t place = 0; place < near.gpus.size(); ++place) {
    const std::string& gpu = near.gpus[place];
    if (gpu.empty() || !is_fabric(topology::path_between(near.machine, own, gpu).kind)) continue;
    std::vector<int> rails = nearest[place];
    std::erase_if(rails, [&](int rail) {
      return !wants_gpu_direct(topology::path_between(near.machine, gpu, nics[rail].pci_id).kind, true,
                               settings);
    });
    if ((set_of(rails) & ~set_of(nearest[near.place])) != 0)
      relays.push_back({place, set_of(rails), set_of(share_of_rails(nearest, place))});
  }
  return relays;
}

// The GPUs whose share the rails are come first, so that each GPU's PCIe link feeds the NICs that it would
// feed without relays.
const Relay* choose_relay(std::span<const Relay> relays, std::uint64_t rails, unsigned turn) {
  std::vector<const Relay*> best;
  int most = 0;
  for (const Relay& relay : relays) {
    const int shared = std::popcount(relay.share & rails);
    if ((rails & ~relay.rails) != 0 || shared < most) continue;
    if (shared > std::exchange(most, shared)) best.clear();
    best.push_back(&relay);
  }
  return best.empty() ? nullptr : best[turn % best.size()];
}

Relays::Relays(const Context& context, const std::deque<Nic>& nics)
    : device_(context.device),
      settings_(context.settings),
      peer_table_(context.peer_table),
      nics_(nics),
      rank_(context.mesh.rank()),
      ranks_(peer_table_.neighbours(rank_)),
      holdings_(ranks_.size()),
      most_bytes_(part_of_each_neighbour(settings_.gdr_bytes, ranks_.size())) {}

void Relays::adopt(std::span<const Relay> relays, std::span<const int> trusted) {
  if (most_bytes_ == 0) return;
  for (const Relay& relay : relays) {
    const int rank = ranks_[relay.place];
    if (std::ranges::count(trusted, rank) == 0) continue;
    if (device_.can_allocate_on(peer_table_.info(rank).pci())) {
      relays_.push_back(relay);
    } else {
      log::info(log::Subsystem::net,
                "NET/IB: rank {} cannot relay sends through rank {}, whose GPU it does not see or cannot "
                "allocate on",
                rank_, rank);
    }
  }
}

std::uint64_t Relays::rails() const {
  std::uint64_t all = 0;
  for (const Relay& relay : relays_) all |= relay.rails;
  return all;
}

std::optional<Relays::Room> Relays::reserve(std::uint64_t rails, unsigned turn, std::size_t bytes,
                                            const std::function<void()>& on_settled) {
  const Relay* relay = choose_relay(relays_, rails, turn);
  if (relay == nullptr) return std::nullopt;
  const int rank = ranks_[relay->place];
  Holding& holding = holdings_[relay->place];
  if (holding.newest != nullptr) {
    if (holding.newest->has_failed()) return std::nullopt;
    if (holding.newest->reserve(bytes, on_settled)) return Room{holding.newest, rank};
  }

  // A holding doubles, since each allocation costs a thread and a registration.
  const std::size_t more = std::min(std::max(kernels::round_up(bytes, kRelayPageBytes), holding.bytes),
                                    most_bytes_ - holding.bytes);
  if (more < bytes) {
    log::fallback(
        "NET/IB: rank {} has used up its part of TUTTI_GDR_BYTES on the GPU of rank {}, which therefore "
        "relays no "
        "further sends to its rail",
        rank_, rank);
    return std::nullopt;
  }
  std::vector<const Nic*> nics;
  for (const int rail : rails_in(relay->rails)) nics.push_back(&nics_[rail]);
  const std::lock_guard lock(mutex_);
  slots_.push_back(std::make_unique<GpuSlots>(device_, settings_, std::move(nics),
                                              std::string(peer_table_.info(rank).pci()), more));
  holding = {slots_.back().get(), holding.bytes + more};
  holding.newest->reserve(bytes, on_settled);
  return Room{holding.newest, rank};
}

std::vector<GpuSlots*> Relays::all_slots() const {
  const std::lock_guard lock(mutex_);
  std::vector<GpuSlots*> all;
  for (const std::unique_ptr<GpuSlots>& slots : slots_) all.push_back(slots.get());
  return all;
}

}  // namespace tutti::transport::verbs
