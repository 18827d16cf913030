// One rank's steps in the collectives that schedule/hierarchy.hpp describes.
#pragma once

#include <vector>

#include "schedule/hierarchy.hpp"
#include "schedule/peers.hpp"
#include "schedule/pipeline.hpp"
#include "schedule/steps.hpp"

namespace tutti::schedule {

// The ranks whose chunks stand at each position of an all-gather or a reduce-scatter.
Order hierarchical_order(const CommLayout& layout);

class Hierarchical {
 public:
  // The first two must outlive it.
  Hierarchical(const CommLayout& layout, const Hierarchy& hierarchy, int rank);

  // Those inside the host come first, so a sum ends with what other hosts send.
  void name_peers(Peers& peers) const;
  // Only a form with one chunk depends on the route.
  [[nodiscard]] Steps steps(const Form& form, const Shape& shape, int route) const;

 private:
  // Where a chunk starts to spread, or ends as a sum.
  struct Origin {
    int chunk;
    int host;
    int place;
    int rail;
  };

  // This rank's part in the tree of one chunk.
  struct Visit {
    Chunks chunk;
    Branch branch;
    Phase phase;
    int hosts_away;
    bool is_off_rail;
  };

  [[nodiscard]] int rank_at(int host, int place) const;
  [[nodiscard]] std::vector<Origin> origins(const Form& form, const Shape& shape, int route) const;
  [[nodiscard]] std::vector<Visit> visits(const Form& form, const std::vector<Origin>& origins,
                                          int direction) const;
  void add_pair(const Form& form, int rail, Steps& steps) const;

  const CommLayout& layout_;
  const Hierarchy& hierarchy_;
  Member own_;
};

}  // namespace tutti::schedule
