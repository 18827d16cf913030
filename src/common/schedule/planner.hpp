// Turns a call into what one rank's kernel does. Planning is pure, so all ranks choose alike.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/program.hpp"
#include "schedule/job.hpp"
#include "schedule/ring.hpp"

namespace tutti::schedule {

// Of a collective that is not made of transfers.
struct Shape {
  Collective collective = Collective::all_reduce;
  DataType type = DataType::uint8;
  Operator op = Operator::sum;
  int root = 0;
  std::uint64_t bytes = 0;  // of the call's count; not 0
};

// A rank's steps on every route, each padded to the same length.
struct Routes {
  std::vector<kernels::Step> steps;
  int count = 1;
  int chunks = 1;
  std::uint32_t longest_lag = 0;
  std::uint64_t moves_per_round = 0;
  bool follows_orders = false;  // positions stand for the ranks in Planner::ring_orders
};

struct Plan {
  kernels::Algorithm algorithm = kernels::Algorithm::one_shot;
  int channels = 1;
  std::uint64_t share_bytes = 0;
  std::uint64_t waits = 1;  // about how many a block makes
  // For Algorithm::steps. The schedule lacks its orders.
  const Routes* routes = nullptr;
  kernels::Schedule schedule{};
};

// One thread at a time may use it.
class Planner {
 public:
  Planner(Job job, int rank);

  [[nodiscard]] const Job& job() const { return job_; }
  // The plan's routes last as long as the planner.
  Plan plan(const Shape& shape);

  // The roles that any plan can use, and the peer at the other end of each.
  [[nodiscard]] Roles roles() const;
  [[nodiscard]] int peer(int channel, Role role, bool sending) const;
  // Each route's ring, one after the other. Empty if there is just the ring in rank order.
  [[nodiscard]] std::vector<std::int32_t> ring_orders() const;

 private:
  [[nodiscard]] bool is_direct(Collective collective) const;
  [[nodiscard]] int channels_for(std::uint64_t bytes, std::uint64_t per_channel) const;
  [[nodiscard]] std::optional<Plan> one_shot(const Shape& shape) const;
  [[nodiscard]] Plan two_shot(const Shape& shape) const;
  [[nodiscard]] Plan stepwise(const Shape& shape, const Routes& routes) const;
  const Routes& routes_for(const Shape& shape);

  Job job_;
  int rank_;
  std::vector<Ring> rings_;
  std::optional<Ring> chain_;
  std::map<std::pair<Collective, int>, Routes> routes_;  // by root
};

}  // namespace tutti::schedule
