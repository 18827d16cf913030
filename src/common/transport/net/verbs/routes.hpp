// Which pairs of ports carry a link, in good times and after a failure. All functions are pure.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/link.hpp"

namespace tutti::transport::verbs {

inline constexpr int kMostRails = 64;

// What every rank knows of another's rails. The sets have a bit for each rail.
struct RailUse {
  std::uint64_t nearest = 0;
  std::uint64_t share = 0;  // those of the nearest that are this rank's to fill
  std::int32_t rails = 0;
  std::int32_t cross_nic = 0;  // its NCCL_CROSS_NIC
  std::uint64_t relayed = 0;   // those on which it can send from the memory of a neighbour's GPU
};
static_assert(sizeof(RailUse) == 32);

std::uint64_t set_of(std::span<const int> rails);
std::vector<int> rails_in(std::uint64_t set);

// Whose rails a link leaves the sender's host on. That rank takes the sender's place in the functions below.
// Transfers take the receiver's where they can, so that they need not cross. Collectives need none of this,
// since the planner keeps them to their rails.
const RailUse& origin_of(LinkUse use, const RailUse& sender, const RailUse& receiver);

// Both ends of a link get the same. Small transfers all take stripe 0, so the ranks spread them.
unsigned turn_of(int rank, const LinkId& link);

// From a rail of the sender's to one of the receiver's.
struct Route {
  std::uint8_t from = 0;
  std::uint8_t to = 0;

  [[nodiscard]] bool crosses() const { return from != to; }
  friend auto operator<=>(const Route&, const Route&) = default;  // NOLINT(modernize-use-nullptr)
};

// The routes over which a link spreads its steps while all is well. Links whose `turn` differs start on
// different ones.
std::vector<Route> home_routes(const RailUse& sender, const RailUse& receiver, unsigned turn);

// All other routes, the best first. Those that keep to one rail lead, since rails need not be connected.
std::vector<Route> detours(const RailUse& sender, const RailUse& receiver, unsigned turn);

}  // namespace tutti::transport::verbs
