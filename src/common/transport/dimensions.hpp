// How many links join two ranks, and how large they are. Both ends work it out alike.
#pragma once

#include <cstddef>
#include <cstdint>

#include "transport/link.hpp"

namespace tutti::transport {

// These figures are the same on every rank.
struct Dimensions {
  int channels = 1;
  std::size_t direct_bytes = 0;     // at the start of each arena, for the direct algorithms
  int host_links = 0;               // the most links for steps that a channel has each way within its host
  LinkShape step;                   // of those
  std::uint32_t network_slots = 0;  // of the links for steps on a network
  LinkShape transfer;               // of the other links, where they lie in arenas
  std::uint32_t network_ll_bytes = 0;
};

// The links on one path.
struct PathLayout {
  LinkShape step;
  LinkShape transfer;
  int stripes = 1;  // for transfers, to each peer
  // As many as a rank can afford with all its peers at once.
  int cheap_stripes = stripes;

  // The most that a transfer may take.
  [[nodiscard]] int stripes_for(std::uint64_t bytes) const;

  [[nodiscard]] const LinkShape& of(const LinkId& link) const {
    return link.use == LinkUse::transfers ? transfer : step;
  }
};

// `peers` is the most that a rank can have on the path.
PathLayout shared_memory_layout(const Dimensions& dimensions, int peers, bool copy_engines);
PathLayout network_layout(const Dimensions& dimensions, int peers);

}  // namespace tutti::transport
