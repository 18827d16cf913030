#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <string>

#include "base/error.hpp"
#include "schedule/verifier.hpp"
#include "support/random.hpp"

namespace tutti::schedule {
namespace {

using kernels::Step;

constexpr Collective kCollectives[] = {Collective::all_reduce, Collective::reduce, Collective::reduce_scatter,
                                       Collective::all_gather, Collective::broadcast};
constexpr std::uint32_t kSlotBytes = 4096;

// Hosts of these sizes, with their ranks in order.
Job job_of(const std::vector<int>& sizes, Hint<AlgorithmChoice> algorithm = {}, int channels = 1) {
  Job job{.ranks = 0,
          .channels = channels,
          .algorithm = algorithm,
          .slot_bytes = kSlotBytes,
          .step_slot_bytes = kSlotBytes};
  for (const int size : sizes) {
    Order order(size);
    std::iota(order.begin(), order.end(), std::exchange(job.ranks, job.ranks + size));
    job.hosts.push_back({order});
  }
  return job;
}

void shuffle(Order& order, test::Random& random) {
  for (std::size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[random.below(i)]);
}

// Hosts of up to `largest` ranks, which are dealt at random and take other orders on each route.
Job ragged_job(int ranks, int largest, test::Random& random) {
  std::vector<int> sizes;
  for (int left = ranks; left > 0; left -= sizes.back())
    sizes.push_back(largest == ranks ? ranks : std::min<int>(left, 1 + random.below(largest)));
  Job job = job_of(sizes, {}, 1 + static_cast<int>(random.below(ranks <= 16 ? 20 : 4)));
  job.min_channels = job.channels;
  Order names(ranks);
  std::iota(names.begin(), names.end(), 0);
  shuffle(names, random);
  const std::size_t routes = 1 + random.below(std::min(job.channels, 3));
  for (std::vector<Order>& host : job.hosts) {
    for (int& rank : host.front()) rank = names[rank];
    host.resize(routes, Order(host.front()));
    for (Order& order : host) shuffle(order, random);
  }
  return job;
}

class Ranks {
 public:
  explicit Ranks(const Job& job) {
    planners_.reserve(job.ranks);
    for (int rank = 0; rank < job.ranks; ++rank) planners_.emplace_back(job, rank);
  }

  [[nodiscard]] const Job& job() const { return planners_.front().job(); }

  std::vector<RankPlan> plan(const Shape& shape) {
    std::vector<RankPlan> plans;
    for (Planner& planner : planners_) plans.emplace_back(planner, shape);
    return plans;
  }

  // The verifier's objection, or nothing.
  [[nodiscard]] std::string fault_in(const Shape& shape, const std::vector<RankPlan>& plans,
                                     std::uint32_t slots = kStepSlots) const {
    try {
      verify(job(), shape, plans, slots);
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  }

  void expect_proof(const Shape& shape) {
    EXPECT_EQ(fault_in(shape, plan(shape)), "")
        << name_of(shape.collective) << " of " << shape.bytes << " bytes of " << name_of(shape.type)
        << ", root " << shape.root << ", " << job().ranks << " ranks on " << job().hosts.size() << " hosts";
  }

 private:
  std::vector<Planner> planners_;
};

// Enough rounds to fill the longest pipeline and every link, with a ragged end.
std::uint64_t long_bytes(Ranks& ranks, Shape shape, test::Random& random) {
  shape.bytes = 1 << 30;
  const std::vector<RankPlan> plans = ranks.plan(shape);
  std::uint64_t rounds = 2;
  for (const RankPlan& rank : plans) {
    for (const Step& step : rank.steps) rounds = std::max<std::uint64_t>(rounds, step.lag + 3);
  }
  const Plan& plan = plans.front().plan;
  const bool per_rank =
      shape.collective == Collective::reduce_scatter || shape.collective == Collective::all_gather;
  const std::uint64_t chunks = per_rank ? 1 : std::max(plan.schedule.chunks, 1U);
  const std::uint64_t round =
      std::max(plan.schedule.slice_bytes, 512U) * std::uint64_t{kSlicesPerStep} * plan.channels * chunks;
  return (rounds * round + random.below(round)) / 4 * 4;
}

void prove_collectives(const Job& job, test::Random& random) {
  Ranks ranks(job);
  for (const Collective collective : kCollectives) {
    Shape shape = {collective, random.below(2) == 0 ? DataType::float32 : DataType::bfloat16,
                   reduces(collective) && random.below(2) == 0 ? Operator::premul_sum : Operator::sum};
    const int roots = has_root(collective) ? job.ranks : 1;
    const auto long_root = static_cast<int>(random.below(roots));
    for (shape.root = 0; shape.root < roots; ++shape.root) {
      shape.bytes = 4 + 4 * random.below(std::uint64_t{8} * job.ranks * job.channels);
      ranks.expect_proof(shape);
      if (shape.root != long_root && job.ranks > 8) continue;
      shape.bytes = long_bytes(ranks, shape, random);
      ranks.expect_proof(shape);
    }
  }
}

// On one host, on ragged hosts, and with a host for each rank.
void prove_up_to_64_ranks(const std::function<void(Job&)>& configure) {
  test::Random random{1};
  for (int ranks = 1; ranks <= kMostVerifiedRanks && !testing::Test::HasFailure(); ++ranks) {
    const int largest[] = {ranks, 4, 1, 12};
    for (int layout = 0; layout < 4; ++layout) {
      if (ranks > 16 && layout != (ranks + 1) % 4) continue;
      Job job = ragged_job(ranks, largest[layout], random);
      configure(job);
      prove_collectives(job, random);
    }
  }
}

TEST(Proof, HoldsForRings) {
  prove_up_to_64_ranks([](Job& job) { job.algorithm = AlgorithmChoice::ring; });
}

TEST(Proof, HoldsForChains) {
  prove_up_to_64_ranks([](Job& job) { job.reproducible = true; });
}

TEST(Proof, HoldsForTheSharesOfDirectAlgorithms) {
  test::Random random{2};
  for (int ranks = 1; ranks <= kernels::kMaxPeers; ++ranks) {
    Job job = ragged_job(ranks, ranks, random);
    job.direct = true;
    prove_collectives(job, random);
  }
}

// Sound plans, for a test to break.
class Planted {
 public:
  Planted(const Job& job, Collective collective, DataType type = DataType::float32)
      : ranks_(job), shape_{collective, type, Operator::sum, 0, 1 << 18}, plans_(ranks_.plan(shape_)) {
    EXPECT_EQ(ranks_.fault_in(shape_, plans_), "");
  }

  std::vector<RankPlan>& plans() { return plans_; }
  Step& step(int rank, int index) { return plans_.at(rank).steps.at(index); }

  void expect(const std::string& words, std::uint32_t slots = kStepSlots) const {
    const std::string fault = ranks_.fault_in(shape_, plans_, slots);
    EXPECT_NE(fault.find(words), std::string::npos) << "expected \"" << words << "\" in \"" << fault << '"';
  }

 private:
  Ranks ranks_;
  Shape shape_;
  std::vector<RankPlan> plans_;
};

Planted ring(Collective collective, DataType type = DataType::float32) {
  return {job_of({4}, AlgorithmChoice::ring), collective, type};
}

TEST(Verifier, FindsDeadlocks) {
  ring(Collective::all_reduce).expect("deadlock", kSlicesPerStep);

  Planted receives_first = ring(Collective::all_gather);
  for (RankPlan& rank : receives_first.plans()) std::swap(rank.steps[0], rank.steps[1]);
  receives_first.expect("deadlock");
}

TEST(Verifier, FindsInputsThatAreMissingOrCountedTwice) {
  Planted missing = ring(Collective::reduce);
  missing.step(2, 0).flags &= ~Step::reads_input;
  missing.expect("lacks the result");

  Planted twice = ring(Collective::reduce_scatter);
  for (RankPlan& rank : twice.plans()) {
    rank.steps.insert(rank.steps.begin() + 2, rank.steps[1]);
    rank.steps[2].chunk = rank.steps[3].chunk;
    rank.steps[3].chunk = rank.steps[0].chunk;
    rank.steps[2].repeat = 1;
    ++rank.plan.schedule.steps;
  }
  twice.expect("twice");

  Planted cut_short = ring(Collective::broadcast);
  for (RankPlan& rank : cut_short.plans()) --rank.plan.schedule.rounds;
  cut_short.expect("lacks the result");
}

TEST(Verifier, FindsEndsOfALinkThatDisagree) {
  Planted peer = ring(Collective::all_reduce);
  peer.plans()[0].peers[kernels::schedule_link(0, 0, true)] = 2;
  peer.expect("not the reverse");

  Planted order = ring(Collective::all_reduce);
  order.step(1, 0).chunk = 2;
  order.expect("out of order");

  Planted size = ring(Collective::reduce, DataType::float16);
  size.step(2, 0).flags &= ~Step::partial;
  size.expect("size");

  Planted unread = ring(Collective::broadcast);
  for (RankPlan& rank : unread.plans()) rank.plan.schedule.rounds = 2;
  unread.plans()[3].plan.schedule.rounds = 1;
  unread.expect("never received");
}

TEST(Verifier, FindsMemoryThatAPlanMayNotUse) {
  Planted in_place = ring(Collective::all_reduce);
  in_place.step(0, 0).flags |= Step::writes_output;
  in_place.plans()[0].steps.insert(in_place.plans()[0].steps.begin(), in_place.step(0, 0));
  ++in_place.plans()[0].plan.schedule.steps;
  in_place.step(0, 0).sends = 0;
  in_place.expect("in place");

  Planted no_output = ring(Collective::reduce);
  no_output.step(2, 0).flags |= Step::writes_output;
  no_output.expect("no output");

  Planted overfull = ring(Collective::broadcast);
  for (RankPlan& rank : overfull.plans()) rank.plan.schedule.slice_bytes *= 2;
  overfull.expect("overfills");

  Planted unreserved = ring(Collective::broadcast);
  unreserved.plans()[1].roles = 0;
  unreserved.expect("reserves no memory");
}

TEST(Verifier, FindsAReproducibleFoldOutOfRankOrder) {
  Job job = job_of({4}, AlgorithmChoice::ring);
  const Shape shape = {Collective::all_reduce, DataType::float32, Operator::sum, 0, 4096};
  const std::vector<RankPlan> plans = Ranks(job).plan(shape);
  job.reproducible = true;
  EXPECT_NE(Ranks(job).fault_in(shape, plans).find("rank order"), std::string::npos);
}

}  // namespace
}  // namespace tutti::schedule
