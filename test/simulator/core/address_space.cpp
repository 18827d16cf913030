#include "simulator/core/address_space.hpp"

#include <fmt/core.h>

#include <map>
#include <mutex>

#include "simulator/core/memory.hpp"

namespace tutti::simulator {
namespace {

struct AddressSpace {
  std::mutex mutex;
  std::map<std::uintptr_t, Region> by_end;
  std::uint64_t numbers = 0;
  std::array<std::atomic<Gpus>, kGpus> peers{};  // whose plain memory each GPU may use
};

AddressSpace& space() {
  static auto& only_one = *new AddressSpace;
  return only_one;
}

bool is_peers(int gpu, const Region& region) { return !region.is_on_host() && region.owner != gpu; }

}  // namespace

bool Region::is_multicast() const { return pages && pages->facts.team != 0; }

bool add_region(Region region) {
  const std::lock_guard lock(space().mutex);
  const auto next = space().by_end.upper_bound(region.base);
  if (next != space().by_end.end() && next->second.base < region.end()) return false;
  region.number = ++space().numbers;
  space().by_end.emplace(region.end(), region);
  return true;
}

Region remove_region(std::uintptr_t base, Region::Kind kind, Code otherwise) {
  const std::lock_guard lock(space().mutex);
  const auto found = space().by_end.upper_bound(base);
  require(found != space().by_end.end() && found->second.base == base && found->second.kind == kind,
          otherwise);
  ++Translator::withdrawals;
  return std::move(space().by_end.extract(found).mapped());
}

std::optional<Region> region_at(std::uintptr_t address) {
  const std::lock_guard lock(space().mutex);
  const auto found = space().by_end.upper_bound(address);
  if (found == space().by_end.end() || found->second.base > address) return std::nullopt;
  return found->second;
}

void set_user(std::uintptr_t base, int gpu, bool is_allowed) {
  const std::lock_guard lock(space().mutex);
  Gpus& users = space().by_end.upper_bound(base)->second.users;
  users = is_allowed ? users | only(gpu) : users & ~only(gpu);
  ++Translator::withdrawals;
}

void enable_peer_access(int gpu, int peer) {
  require(can_access_peer(gpu, peer), Code::peer_access_unsupported);
  require((space().peers[gpu].fetch_or(only(peer)) & only(peer)) == 0, Code::peer_access_already_enabled);
}

bool may_use(int gpu, const Region& region) {
  if (region.is_multicast()) return false;
  return (region.users & only(gpu)) != 0 ||
         (region.kind == Region::plain && (space().peers[gpu] & only(region.owner)) != 0);
}

const Translator::Range* Translator::look_up(std::uintptr_t address, std::size_t bytes) {
  if (const std::uint64_t now = withdrawals; now != withdrawals_seen_) {
    known_ = {};
    withdrawals_seen_ = now;
  }
  Range& range = known_[misses_++ % known_.size()];
  last_ = &range;
  for (const Range& own : own_) {
    if (own.holds(address, bytes)) return &(range = own);
  }
  // An access may run on into the next mapping.
  Range found = {.begin = address};
  while (!found.holds(address, bytes)) {
    const std::optional<Region> region = region_at(found.begin + found.bytes);
    if (!region || !may_use(gpu_, *region) || (is_peers(gpu_, *region) && !region->is_coherent))
      return nullptr;
    if (found.bytes == 0) found.begin = region->base;
    found.bytes = region->end() - found.begin;
    found.loses_writes = is_peers(gpu_, *region) && has_fault("lost-peer-writes");
  }
  return &(range = found);
}

std::string Translator::explain(std::uintptr_t address, std::size_t bytes) const {
  const std::optional<Region> region = region_at(address);
  const std::string where =
      !region                   ? "which is not mapped for any GPU"
      : region->is_multicast()  ? "which is a multicast address"
      : !may_use(gpu_, *region) ? fmt::format("in memory of GPU {} that it was not granted", region->owner)
      : address + bytes > region->end() ? "past the end of an allocation"
                                        : fmt::format("in cached memory of GPU {}", region->owner);
  return fmt::format("a kernel on GPU {} touches {} bytes at {:#x}, {}", gpu_, bytes, address, where);
}

}  // namespace tutti::simulator
