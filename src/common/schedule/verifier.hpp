// Proves that the ranks' plans for a call compute it and cannot deadlock.
//
// It runs the steps as kernels/algorithms/steps.hpp does, on symbols instead of data. A block waits only for
// its own links, in an order that nothing else affects, so if one interleaving ends then all do, with the
// same results. A proved call leaves its links empty, so any sequence of proved calls is sound too.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "schedule/planner.hpp"

namespace tutti::schedule {

inline constexpr int kMostVerifiedRanks = 256;

// All that a rank's kernel is given for a call, but the buffers.
struct RankPlan {
  RankPlan(const Planner& planner, const Plan& own_plan);

  Plan plan;
  std::vector<kernels::Step> steps;  // in place of the plan's routes
  std::vector<std::int32_t> orders;  // empty if positions are chunks
  std::vector<int> peers;            // by kernels::schedule_link; -1 where there is no link
  int links_within_hosts;
  bool is_stored = false;  // its steps are in device memory
};

// Throws an Error that names the first fault. The proof holds in place and out of place:
// - each result holds every input exactly once, and in rank order if the job is reproducible;
// - all ranks get the same bits, and no rank touches a buffer that the collective does not give it;
// - on its way to a result, a sum is rounded to a narrow type once, or if that is bfloat16 as often as the
// manual says;
// - the ends of each link agree on their peers and on each slot's size and meaning.
// The direct algorithms have no steps. For them it proves that the ranks agree and the shares cover the data.
void verify(const CommLayout& layout, const Shape& shape, std::span<const RankPlan> ranks,
            std::uint32_t slots = kStepSlots);

}  // namespace tutti::schedule
