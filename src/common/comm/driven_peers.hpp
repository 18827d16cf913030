// Tells whether one thread drives several ranks of a communicator, whose calls may need each other in any
// order.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "comm/communicator.hpp"

namespace tutti::comm {

// Whether they are different ranks of one communicator.
inline bool are_peers(const Communicator& one, const Communicator& other) {
  return &one != &other && one.mesh().key() == other.mesh().key();
}

template <class AnyRequest>
bool drives_peers(std::span<const AnyRequest> group) {
  std::vector<const Communicator*> seen;
  for (const AnyRequest& request : group) {
    const Communicator* own = request.communicator;
    if (own == group.front().communicator || std::ranges::count(seen, own) != 0) continue;
    const auto is_peer = [own](const Communicator* other) { return are_peers(*own, *other); };
    if (is_peer(group.front().communicator) || std::ranges::any_of(seen, is_peer)) return true;
    seen.push_back(own);
  }
  return false;
}

}  // namespace tutti::comm
