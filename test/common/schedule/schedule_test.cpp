#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <string>

#include "base/error.hpp"
#include "common/schedule/layouts.hpp"
#include "schedule/verifier.hpp"
#include "support/random.hpp"

namespace tutti::schedule {
namespace {

using kernels::Step;

constexpr int kSmallJob = 16;

void shuffle(Order& order, test::Random& random) {
  for (std::size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[random.below(i)]);
}

// Hosts of up to `largest` ranks, which are dealt at random and take other orders on each route.
CommLayout ragged_layout(int ranks, int largest, test::Random& random) {
  std::vector<int> sizes;
  for (int left = ranks; left > 0; left -= sizes.back())
    sizes.push_back(largest == ranks ? ranks : std::min<int>(left, 1 + random.below(largest)));
  CommLayout layout = layout_of(sizes, {},
                                1 + static_cast<int>(random.below(ranks <= 8               ? 20
                                                                  : ranks <= 2 * kSmallJob ? 4
                                                                                           : 2)));
  layout.min_channels = layout.channels;
  Order names(ranks);
  std::iota(names.begin(), names.end(), 0);
  shuffle(names, random);
  const std::size_t routes = 1 + random.below(std::min(layout.channels, 3));
  for (std::vector<Order>& host : layout.hosts) {
    for (int& rank : host.front()) rank = names[rank];
    host.resize(routes, Order(host.front()));
    for (Order& order : host) shuffle(order, random);
  }
  return layout;
}

class Ranks {
 public:
  explicit Ranks(const CommLayout& layout) {
    planners_.reserve(layout.ranks);
    for (int rank = 0; rank < layout.ranks; ++rank) planners_.emplace_back(layout, rank);
  }

  [[nodiscard]] const CommLayout& layout() const { return planners_.front().layout(); }

  std::vector<RankPlan> plan(const Shape& shape) {
    std::vector<RankPlan> plans;
    for (Planner& planner : planners_) {
      const std::vector<Cost>& forms = planner.model().costs(shape.collective, AlgorithmChoice::hierarchical);
      plans.emplace_back(planner,
                         form ? planner.plan_steps(shape, AlgorithmChoice::hierarchical, forms.at(*form))
                              : planner.plan(shape));
    }
    return plans;
  }

  // The verifier's objection, or nothing.
  [[nodiscard]] std::string fault_in(const Shape& shape, const std::vector<RankPlan>& plans,
                                     std::uint32_t slots = kStepSlots) const {
    try {
      verify(layout(), shape, plans, slots);
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  }

  void expect_proof(const Shape& shape) {
    EXPECT_EQ(fault_in(shape, plan(shape)), "")
        << name_of(shape.collective) << " of " << shape.bytes << " bytes of " << name_of(shape.type)
        << ", root " << shape.root << ", " << layout().ranks << " ranks on " << layout().hosts.size()
        << " hosts, form " << form.value_or(0);
  }

  std::optional<std::size_t> form;  // of a hierarchical collective, in place of the model's choice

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
  const std::uint64_t round = std::max(plan.schedule.slice_bytes, 512U) *
                              std::uint64_t{std::max<std::uint8_t>(plan.schedule.slices, 2)} * plan.channels *
                              chunks;
  return (rounds * round + random.below(round)) / 4 * 4;
}

// In a large job: both ends of the rank order, the first and last of the first and last host, and two others.
std::set<int> roots_of(const CommLayout& layout, Collective collective, test::Random& random) {
  std::set<int> roots = {0};
  if (!has_root(collective)) return roots;
  for (int root = 0; layout.ranks <= kSmallJob && root < layout.ranks; ++root) roots.insert(root);
  for (const Order& host : {layout.hosts.front().front(), layout.hosts.back().back()})
    roots.insert({host.front(), host.back(), layout.ranks - 1, random.below(layout.ranks)});
  return roots;
}

void prove_collective(Ranks& ranks, Collective collective, test::Random& random) {
  const CommLayout& layout = ranks.layout();
  Shape shape = {collective, random.one_in(2) ? DataType::float32 : DataType::bfloat16,
                 reduces(collective) && random.one_in(2) ? Operator::premul_sum : Operator::sum};
  const std::set<int> roots = roots_of(layout, collective, random);
  const int long_root = *std::next(roots.begin(), random.below(std::ssize(roots)));
  for (const int root : roots) {
    shape.root = root;
    shape.bytes = 4 + 4 * random.below(std::uint64_t{8} * layout.ranks * layout.channels);
    ranks.expect_proof(shape);
    if (root != long_root && layout.ranks > 8) continue;
    shape.bytes = long_bytes(ranks, shape, random);
    ranks.expect_proof(shape);
  }
}

void prove_collectives(const CommLayout& layout, test::Random& random) {
  Ranks ranks(layout);
  const Model model(layout);
  for (const Collective collective : kPlannedCollectives) {
    const AlgorithmChoice forced = layout.algorithm.forced(collective);
    // What it falls back to has a proof of its own.
    if (layout.ranks > 4 && forced != AlgorithmChoice::automatic && !model.allows(collective, forced))
      continue;
    prove_collective(ranks, collective, random);
  }
}

// Returns how many forms the job has.
int prove_every_form(const CommLayout& layout, test::Random& random) {
  Ranks ranks(layout);
  const Model model(layout);
  int forms = 0;
  for (const Collective collective : kPlannedCollectives) {
    for (std::size_t form = 0; form < model.costs(collective, AlgorithmChoice::hierarchical).size();
         ++form, ++forms) {
      ranks.form = form;
      prove_collective(ranks, collective, random);
      // Only such a sum is rounded on its way.
      const std::uint64_t bytes = (16 << 10) + 512 * layout.channels;
      if (reduces(collective)) ranks.expect_proof({collective, DataType::bfloat16, Operator::sum, 0, bytes});
    }
  }
  return forms;
}

// On one host, on ragged hosts, and with a host for each rank.
void prove_up_to_64_ranks(const std::function<void(CommLayout&)>& configure) {
  test::Random random{1};
  for (int ranks = 1; ranks <= 64 && !testing::Test::HasFailure(); ++ranks) {
    const int largest[] = {ranks, 4, 1, 12};
    for (int shape = 0; shape < 4; ++shape) {
      if (ranks > kSmallJob && shape != (ranks + 1) % 4) continue;
      CommLayout layout = ragged_layout(ranks, largest[shape], random);
      configure(layout);
      prove_collectives(layout, random);
    }
  }
}

TEST(Proof, HoldsForRings) {
  prove_up_to_64_ranks([](CommLayout& layout) { layout.algorithm = AlgorithmChoice::ring; });
}

TEST(Proof, HoldsForChains) {
  prove_up_to_64_ranks([](CommLayout& layout) { layout.reproducible = true; });
}

TEST(Proof, HoldsForTrees) {
  prove_up_to_64_ranks([](CommLayout& layout) { layout.algorithm = AlgorithmChoice::tree; });
}

TEST(Proof, HoldsForHierarchicalCollectives) {
  test::Random random{3};
  int forms = 0;
  for (int ranks = 2; ranks <= 32 && !HasFailure(); ++ranks) {
    for (const int largest : {3, ranks - 1}) {
      CommLayout layout = ragged_layout(ranks, largest, random);
      if (!random.one_in(3)) {
        for (std::vector<Order>& host : layout.hosts) host.resize(1);
      }
      forms += prove_every_form(layout, random);
    }
  }
  EXPECT_GT(forms, 500);
}

// Each hierarchy shares its links with rings, and with trees where they fit.
TEST(Proof, HoldsForClustersOfEqualHosts) {
  test::Random random{4};
  for (const auto& [hosts, each] : {std::pair(2, 1),
                                    {2, 4},
                                    {4, 2},
                                    {9, 1},
                                    {16, 1},
                                    {25, 1},
                                    {37, 1},
                                    {2, 8},
                                    {3, 8},
                                    {7, 4},
                                    {18, 2},
                                    {16, 8},
                                    {2, 72}}) {
    CommLayout layout = layout_of(std::vector(hosts, each), {}, hosts * each <= kSmallJob ? 3 : 1);
    layout.min_channels = layout.channels;
    EXPECT_GE(prove_every_form(layout, random), 8) << hosts << " hosts of " << each;
    if (layout.ranks > 64) continue;
    for (const AlgorithmChoice algorithm : {AlgorithmChoice::ring, AlgorithmChoice::tree}) {
      layout.tuning[Collective::all_reduce] = {
          {algorithm == AlgorithmChoice::ring ? Choice::ring : Choice::tree}};
      Ranks ranks(layout);
      EXPECT_EQ(Model(layout).choose({}), algorithm);
      prove_collective(ranks, Collective::all_reduce, random);
    }
  }
}

TEST(Proof, HoldsForAClusterThatHasLostARank) {
  test::Random random{5};
  std::vector<int> hosts(15, 8);
  hosts[3] = 7;
  const CommLayout layout = layout_of(hosts, {}, 1);
  EXPECT_TRUE(Model(layout).allows(Collective::reduce_scatter, AlgorithmChoice::hierarchical));
  EXPECT_GE(prove_every_form(layout, random), 8);
}

// It takes minutes: schedule_test --gtest_also_run_disabled_tests --gtest_filter='*EveryCluster*'
TEST(Proof, DISABLED_HoldsForEveryClusterOfEqualHosts) {
  test::Random random{5};
  for (const int each : {1, 2, 3, 4, 5, 6, 7, 8, 16}) {
    for (int hosts = 2; hosts * each <= kMostVerifiedRanks && !HasFailure(); ++hosts)
      prove_every_form(layout_of(std::vector(hosts, each)), random);
  }
}

TEST(Proof, HoldsForTheSharesOfDirectAlgorithms) {
  test::Random random{2};
  for (int ranks = 1; ranks <= kernels::kMaxPeers; ++ranks) {
    CommLayout layout = ragged_layout(ranks, ranks, random);
    layout.direct = true;
    prove_collectives(layout, random);
  }
}

// Sound plans, for a test to break.
class Planted {
 public:
  Planted(const CommLayout& layout, Collective collective, DataType type = DataType::float32)
      : ranks_(layout), shape_{collective, type, Operator::sum, 0, 1 << 18}, plans_(ranks_.plan(shape_)) {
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
  return {layout_of({4}, AlgorithmChoice::ring), collective, type};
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

  Planted unloaded = ring(Collective::broadcast);
  unloaded.plans()[1].plan.schedule.ends = 1;
  unloaded.expect("does not load");

  Planted unreserved = ring(Collective::broadcast);
  unreserved.plans()[1].links_within_hosts = 0;
  unreserved.expect("reserves no memory");
}

TEST(Verifier, FindsAReproducibleFoldOutOfRankOrder) {
  CommLayout layout = layout_of({4}, AlgorithmChoice::ring);
  const Shape shape = {Collective::all_reduce, DataType::float32, Operator::sum, 0, 4096};
  const std::vector<RankPlan> plans = Ranks(layout).plan(shape);
  layout.reproducible = true;
  EXPECT_NE(Ranks(layout).fault_in(shape, plans).find("rank order"), std::string::npos);
}

TEST(Verifier, FindsPartialSumsThatTravelNarrow) {
  Planted pair(layout_of({1, 1}, AlgorithmChoice::tree), Collective::all_reduce, DataType::float16);
  for (RankPlan& rank : pair.plans()) rank.plan.schedule.wide = false;
  pair.expect("travel in the wrong type");
}

TEST(Verifier, FindsASumThatIsRoundedTooOften) {
  Planted ring(layout_of({1, 1, 1, 1, 1}, AlgorithmChoice::ring), Collective::all_reduce, DataType::bfloat16);
  for (RankPlan& rank : ring.plans()) rank.plan.schedule.wide = false;
  ring.expect("rounds a sum 4 times");
}

TEST(Verifier, FindsALagThatTheLinksCannotHold) {
  Planted tree(layout_of({4}, AlgorithmChoice::tree), Collective::all_reduce);
  tree.step(0, 1).lag += 2;
  tree.plans()[0].plan.schedule.rounds += 2;
  tree.expect("deadlock");
}

}  // namespace
}  // namespace tutti::schedule
