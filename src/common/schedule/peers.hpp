// The ranks that one channel of a rank has links from and to. All algorithms share them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "abi/state.hpp"
#include "base/error.hpp"
#include "schedule/steps.hpp"

namespace tutti::schedule {

// Calls visit(role) for each bit.
template <class Visit>
void each_role(unsigned roles, Visit visit) {
  for (; roles != 0; roles &= roles - 1) visit(std::countr_zero(roles));
}

// A link's position among these is its role in a kernel, which sums what it receives in that order. The two
// ends of a link need not have the same role.
class Peers {
 public:
  [[nodiscard]] const Ranks& of(bool sending) const { return sending ? to_ : from_; }

  void add(int rank, bool sending) {
    Ranks& ranks = sending ? to_ : from_;
    if (std::ranges::find(ranks, rank) != ranks.end()) return;
    if (ranks.size() == kernels::kLinkRoles)
      fail(Status::internal_error, "a channel needs more than {} links each way", kernels::kLinkRoles);
    ranks.push_back(rank);
  }
  void add_both_ways(int rank) {
    add(rank, false);
    add(rank, true);
  }

  // A bit for the role of each of the ranks.
  [[nodiscard]] std::uint16_t roles_of(const Ranks& ranks, bool sending) const {
    unsigned roles = 0;
    for (const int rank : ranks) {
      const auto found = std::ranges::find(of(sending), rank);
      if (found == of(sending).end())
        fail(Status::internal_error, "a step lacks its link with rank {}", rank);
      roles |= 1U << (found - of(sending).begin());
    }
    return static_cast<std::uint16_t>(roles);
  }

 private:
  Ranks from_;
  Ranks to_;
};

}  // namespace tutti::schedule
