// What a scenario works with. All workers of a job run the same scenario and draw the same numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/random.hpp"
#include "support/team.hpp"
#include "support/trial.hpp"

namespace tutti::test {

struct Plan {
  bool in_rank_order = true;  // reductions fold ranks 0 to n - 1 and round once
  bool has_shots = true;      // small collectives travel as LL packets, straight to all peers
  bool switch_sums = false;   // so a sum may differ between runs
  double effort = 1;          // the share of its calls that a scenario makes
  std::uint64_t seed = 0;
};

class Suite {
 public:
  // The largest buffer of an ordinary call.
  static constexpr std::size_t kLargeBytes = Team::kArenaBytes / (kSanitized ? 32 : 16);

  Suite(Team& its_team, const Plan& its_plan, std::string scenario);

  [[nodiscard]] int size() const { return team.size(); }
  // `full`, scaled by the effort.
  [[nodiscard]] int scaled(int full, int least = 1) const;
  // Whether to make a call of a sweep. Each configuration draws another sample.
  bool samples();

  // A random call whose buffers hold about `bytes` for each rank. A scenario then sets the fields that it is
  // about.
  Call draw(Kind kind, std::size_t bytes);
  Call draw_transfer(int sender, int receiver, std::size_t bytes);
  // Of any kind, with sizes spread evenly over the powers of two.
  std::vector<Call> draw_many(int count, std::size_t most_bytes);
  std::size_t draw_bytes(std::size_t most);

  // Gives each call the hardest inputs whose result is defined.
  Batch batch(std::vector<Call> calls);
  // Makes the calls one after another, and waits only when the buffers run out.
  void run(const std::vector<Call>& calls);
  void run_in_one_group(const std::vector<Call>& calls);

  Team& team;
  const Plan plan;
  Random random;

 private:
  std::string scenario_;
};

struct Scenario {
  const char* name;
  void (*body)(Suite&);
};

#define TUTTI_SCENARIO(body) \
  Scenario { #body, body }

std::span<const Scenario> result_scenarios();
std::span<const Scenario> ordering_scenarios();
std::span<const Scenario> group_scenarios();
std::span<const Scenario> shot_scenarios();

// Lets the other ranks get ahead of those that this worker drives.
void delay_if(bool late);

// A stable seed.
std::uint64_t hash_of(std::span<const std::byte> bytes);

}  // namespace tutti::test
