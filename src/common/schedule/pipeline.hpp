// A software pipeline for the rounds of a hierarchical collective, on equal hosts whose ranks all have links
// to each other.
//
// A rank's turns on its rail are spread over a round, and each comes well after the turns that feed it, if
// need be in a later round. So no link idles while data is on its way. All that one link carries is taken
// equally long after it was sent, which makes both ends agree on the order.
#pragma once

#include <cstdint>
#include <vector>

#include "abi/types.hpp"
#include "schedule/fan.hpp"

namespace tutti::schedule {

// What a rank does for a chunk.
enum class Phase : std::uint8_t {
  sums,
  owns,  // it ends the sum, starts to spread the result, or both
  spreads,
};

class Pipeline {
 public:
  // A step's place in its route.
  struct Position {
    int turn;
    int lag;
  };

  Pipeline(const Fan& across, Collective collective);

  // Of the step on the rail for the chunk of a host so far away. The other ranks of the host take theirs
  // `off_rail`.
  [[nodiscard]] Position position(Phase phase, int hosts_away, bool off_rail) const;
  [[nodiscard]] int longest_lag() const;

 private:
  [[nodiscard]] int time_of(Phase phase, int hosts_away) const;
  [[nodiscard]] int most_in_flight(const std::vector<Phase>& phases) const;

  Fan across_;
  int slack_;  // that each hop between hosts gets, where a round lasts as long as there are hosts
  int turns_ = 0;
  // The turns since the start of round 0, by the distance: negative ones sum, and positive ones spread.
  std::vector<int> starts_;
};

}  // namespace tutti::schedule
