// Which rings, trees and algorithms a job gets.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "common/schedule/layouts.hpp"
#include "schedule/multicast.hpp"
#include "schedule/planner.hpp"
#include "schedule/transfer.hpp"
#include "schedule/tree.hpp"

namespace tutti::schedule {
namespace {

Shape all_reduce_of(std::uint64_t bytes, DataType type = DataType::float32) {
  return {.type = type, .bytes = bytes};
}

TEST(Rings, LeaveEachHostOnceKeepTheirRailAndLoadAllRailsAlike) {
  for (const std::vector<int>& sizes :
       std::vector<std::vector<int>>{{8, 8}, {8, 8, 8}, {2, 2, 2, 2}, {4, 4, 4, 4, 4}, {4, 7, 5}}) {
    const CommLayout layout = layout_of(sizes, AlgorithmChoice::ring, 8);
    ASSERT_TRUE(rings_keep_rails(layout));
    std::vector exits(sizes.size(), std::vector<int>(layout.smallest_host()));
    for (const Order& order : ring_orders(layout)) {
      for (int at = 0; at < layout.ranks; ++at) {
        const Member from(layout, order[at]), to(layout, order[(at + 1) % layout.ranks]);
        if (from.host == to.host) continue;
        EXPECT_EQ(from.place, to.place);
        ++exits[from.host].at(from.place);
      }
    }
    EXPECT_EQ(exits, std::vector(sizes.size(), std::vector(layout.smallest_host(), 1)));
  }
}

TEST(Bfloat16Sums, StayNarrowAtEverySizeWhereOneHopCrossesAHost) {
  for (const auto& [hosts, each] :
       {std::pair(2, 1), {2, 8}, {4, 2}, {4, 4}, {8, 2}, {16, 1}, {3, 8}, {16, 8}, {64, 8}}) {
    for (const auto& [over_sockets, is_tuned] :
         {std::pair(false, false), {false, true}, {true, false}, {true, true}}) {
      CommLayout layout = cluster_of(hosts, each);
      layout.speeds.over_sockets = over_sockets;
      // A tune file has measured float32.
      if (is_tuned) layout.tuning[Collective::all_reduce] = {{Choice::ring}};
      const Model model(layout);
      for (const Collective collective : {Collective::all_reduce, Collective::reduce_scatter}) {
        for (std::uint64_t bytes = 32 << 10; bytes <= 1 << 30; bytes *= 2) {
          const Shape shape = {collective, DataType::bfloat16, Operator::sum, 0, bytes};
          EXPECT_EQ(model.cost(shape, model.choose(shape)).growth(shape), 1)
              << name_of(collective) << " of " << bytes << " on " << hosts << " x " << each;
        }
      }
    }
  }
}

// The errors of roundings are independent, and grow with the variance of what is rounded.
TEST(Bfloat16Sums, HaveTheErrorThatTheManualGives) {
  const auto error_of = [](int hosts, int each) {
    const Model model(cluster_of(hosts, each));
    const Shape shape = all_reduce_of(1 << 30, DataType::bfloat16);
    const Cost& cost = model.cost(shape, model.choose(shape));
    if (cost.growth(shape) > 1) return 1.0;
    return std::sqrt(1 + model.hierarchy()->across(cost.form).total_depth() / static_cast<double>(hosts));
  };
  for (int each = 1; each <= 16; ++each) {
    for (int hosts = 2; hosts <= 16; ++hosts)
      EXPECT_LE(error_of(hosts, each), hosts * each <= 64 ? 1.5 : 1.53) << hosts << " x " << each;
  }
  EXPECT_LE(error_of(14, 8), 1.5);
  EXPECT_LE(error_of(64, 8), 2);
}

TEST(Multicast, GivesLargeAllGathersOneHopInsideAHostAndChangesNoSum) {
  Planner planner(cluster_of(2, 8), 3);
  const auto radix_inside = [&](Collective collective) {
    return planner.model()
        .cost({.collective = collective, .bytes = 1 << 30}, AlgorithmChoice::hierarchical)
        .form.inside;
  };
  const int for_sums = radix_inside(Collective::all_reduce);
  EXPECT_LT(radix_inside(Collective::all_gather), 8);
  ASSERT_EQ(wanted_multicast(planner, NvlsChoice::with_sums), kernels::Multicast::results);
  planner.set_multicast(kernels::Multicast::results);
  EXPECT_EQ(radix_inside(Collective::all_gather), 8);
  EXPECT_EQ(radix_inside(Collective::all_reduce), for_sums);
  EXPECT_EQ(wanted_multicast(Planner(cluster_of(128, 8), 0), NvlsChoice::with_sums),
            kernels::Multicast::none);
}

TEST(Multicast, FindsTheLinksInsideAHostAtTheSameRolesOnEveryChannel) {
  for (const std::vector<int>& sizes : std::vector<std::vector<int>>{{8, 8}, {4, 4, 4, 4}, {3, 5}}) {
    const CommLayout layout = layout_of(sizes, {}, 8);
    for (int rank = 0; rank < layout.ranks; ++rank) {
      const Planner planner(layout, rank);
      ASSERT_EQ(wanted_multicast(planner, NvlsChoice::without_sums), kernels::Multicast::results);
      const std::uint32_t roles = multicast_layout(layout, rank, kernels::Multicast::results).slots.roles;
      const std::vector<int> peers = planner.peers();
      for (std::size_t link = 0; link < peers.size(); ++link) {
        const bool is_inside =
            peers[link] >= 0 && Member(layout, peers[link]).host == Member(layout, rank).host;
        EXPECT_EQ(is_inside, (roles >> link % kernels::kLinkRoles & 1) != 0) << rank << ", link " << link;
      }
    }
  }
}

TEST(Transfers, OfOneLaunchUseAllChannels) {
  CommLayout layout = cluster_of(16, 8);
  layout.channels = 16;
  for (int first = 0; first < layout.ranks; first += layout.channels) {
    std::set<int> channels;
    for (int peer = first; peer < first + layout.channels; ++peer)
      channels.insert(first_channel_of(layout, 0, peer));
    EXPECT_EQ(std::ssize(channels), layout.channels);
  }
}

TEST(Trees, AreShallowAndLoadNoLeaderInBoth) {
  for (int hosts = 3; hosts <= 70; ++hosts) {
    const CommLayout layout = layout_of(std::vector(hosts, 1), AlgorithmChoice::tree, 2);
    int deepest = 0;
    for (int rank = 0; rank < hosts; ++rank) {
      const std::vector<Rail> rails = {Rail(layout, 0, Member(layout, rank))};
      int edges = 0;
      for (const int tree : {0, 1}) {
        const Branch branch = Tree(rails, tree).branch_from_centre();
        edges += static_cast<int>(branch.parent.size() + branch.children.size());
        deepest = std::max(deepest, branch.depth);
      }
      EXPECT_LE(edges, 4) << "rank " << rank << " of " << hosts;
    }
    EXPECT_EQ(deepest, tree_radius(hosts));
    EXPECT_LE(1 << deepest, hosts);
  }
}

// Of 8 H100s with a NIC of 400 Gb/s each.
CommLayout dgx_of(int hosts, Hint<AlgorithmChoice> algorithm = {}) {
  CommLayout layout = layout_of(std::vector(hosts, 8), algorithm, 24);
  layout.step_slot_bytes = 52 << 10;
  layout.speeds = {369'000, 45'000, 360'000};
  return layout;
}

TEST(Model, TakesFewHopsForSmallCallsAndAPipelineForLargeOnes) {
  const Model cluster(dgx_of(16));
  const auto form_for = [&](const Shape& shape) {
    EXPECT_EQ(cluster.choose(shape), AlgorithmChoice::hierarchical) << shape.bytes;
    return cluster.cost(shape, AlgorithmChoice::hierarchical).form;
  };
  EXPECT_EQ(form_for(all_reduce_of(1 << 10)).owners, 0);
  EXPECT_GT(form_for(all_reduce_of(32 << 20)).owners, 1);
  EXPECT_TRUE(form_for(all_reduce_of(8ULL << 30)).is_pipelined);
  // Hosts with no NVLink keep to rings.
  const Form on_pcie =
      Model(cluster_of(16, 8)).cost(all_reduce_of(8ULL << 30), AlgorithmChoice::hierarchical).form;
  EXPECT_EQ(std::pair(on_pcie.inside, on_pcie.across), std::pair(Fan::kRing, Fan::kRing));
  EXPECT_NE(form_for({.collective = Collective::all_gather, .bytes = 1 << 10}).across, Fan::kRing);
  EXPECT_EQ(Model(dgx_of(256)).choose(all_reduce_of(1 << 10)), AlgorithmChoice::tree);
  EXPECT_EQ(Model(dgx_of(256)).choose(all_reduce_of(32ULL << 30)), AlgorithmChoice::ring);
  EXPECT_EQ(Model(cluster_of(16384, 8)).choose(all_reduce_of(1 << 30)), AlgorithmChoice::tree);
  for (const int ranks : {2, 3, 8}) {
    const Model host(cluster_of(1, ranks));
    EXPECT_EQ(host.choose(all_reduce_of(1 << 10, DataType::float16)), AlgorithmChoice::tree) << ranks;
    EXPECT_EQ(host.choose(all_reduce_of(64 << 20)), AlgorithmChoice::ring) << ranks;
  }
}

// The bus bandwidths are NCCL's, in GB/s: for one host from NVIDIA/nccl-tests#212, and for several from
// Hugging Face's Smol Training Playbook and from coreweave/nccl-tests.
TEST(Model, ComesWithinAnEighthOfPublishedFigures) {
  const auto expect_near = [](int hosts, Collective collective, double published) {
    const Model model(dgx_of(hosts, AlgorithmChoice::ring));
    const double ranks = 8.0 * hosts;
    const bool is_whole = collective == Collective::all_reduce;
    const Shape shape = {.collective = collective,
                         .type = DataType::float32,
                         .bytes = (16ULL << 30) / (is_whole ? 1 : 8 * hosts)};
    const double moved = static_cast<double>(shape.bytes) * (is_whole ? 2 * (ranks - 1) / ranks : ranks - 1);
    EXPECT_NEAR(moved / static_cast<double>(model.nanoseconds(shape)), published, published / 8)
        << hosts << " hosts, " << name_of(collective);
  };
  expect_near(1, Collective::all_reduce, 370);
  expect_near(4, Collective::all_reduce, 335);
  expect_near(12, Collective::all_reduce, 387);
  expect_near(2, Collective::all_to_all, 81);
  expect_near(16, Collective::all_to_all, 45);
}

TEST(Model, PredictsLongerTimesForMoreBytes) {
  const Model model(cluster_of(16384, 8));
  for (int collective = 0; collective <= static_cast<int>(Collective::receive); ++collective) {
    std::uint64_t last = 0;
    for (std::uint64_t bytes = 1 << 10; bytes <= 1ULL << 40; bytes *= 4) {
      const std::uint64_t time =
          model.nanoseconds({.collective = static_cast<Collective>(collective), .bytes = bytes});
      EXPECT_GT(time, std::exchange(last, time)) << collective << ' ' << bytes;
    }
  }
}

TEST(Model, ObeysAHintOnlyWhereTheCollectiveHasTheAlgorithm) {
  CommLayout layout = cluster_of(4, 8, AlgorithmChoice::tree);
  const Shape gather = {.collective = Collective::all_gather, .bytes = 4};
  EXPECT_EQ(Model(layout).choose(all_reduce_of(8ULL << 30)), AlgorithmChoice::tree);
  EXPECT_EQ(Model(layout).choose(gather), AlgorithmChoice::hierarchical);
  layout.has_one_tree = true;
  EXPECT_EQ(Model(layout).choose(gather), AlgorithmChoice::ring);
  layout.reproducible = true;
  EXPECT_EQ(Model(layout).choose(all_reduce_of(4)), AlgorithmChoice::ring);

  layout = cluster_of(1, 8, AlgorithmChoice::hierarchical);
  layout.direct = true;
  EXPECT_EQ(Model(layout).choose(all_reduce_of(4)), AlgorithmChoice::direct);
}

TEST(Planner, ReservesOnlyLinksThatCanJoinRanksOfAHost) {
  const auto count = [](const CommLayout& layout) { return Planner(layout, 0).links_within_hosts(); };
  CommLayout direct = cluster_of(1, 8);
  direct.direct = true;
  EXPECT_EQ(count(direct), 0);
  EXPECT_EQ(count(cluster_of(8, 1)), 0);
  EXPECT_EQ(count(cluster_of(1, 2)), 1);
  EXPECT_EQ(count(cluster_of(1, 8, AlgorithmChoice::ring)), 1);
  EXPECT_EQ(count(cluster_of(2, 8)), 7);
  EXPECT_EQ(count(cluster_of(256, 8)), 3);
}

TEST(Planner, KeepsTheSlotsOfEveryRankWithinTheirBudgets) {
  for (const int each : {1, 2, 8}) {
    for (const int hosts : {2, 3, 5, 7, 9, 16, 25, 40, 128}) {
      CommLayout layout = layout_of(std::vector(hosts, each), {}, each == 8 ? 24 : 8);
      layout.step_slot_bytes = 1 << 20;
      for (int rank = 0; rank < layout.ranks; rank += 1 + layout.ranks / 12) {
        const Planner planner(layout, rank);
        const std::vector<int> peers = planner.peers();
        const std::uint64_t slot = planner.layout().step_slot_bytes;
        const auto remote =
            std::ranges::count_if(peers, [&](int peer) { return peer >= 0 && peer / each != rank / each; });
        EXPECT_LE(remote * planner.network_slots() * slot, 2 * kNetworkStepBytes)
            << hosts << " hosts of " << each;
        EXPECT_LE(slot * kStepSlots * layout.channels * planner.links_within_hosts(), kHostStepBytes);
        EXPECT_GE(slot, 32 << 10);
      }
    }
  }
}

TEST(Planner, StoresEveryLongRouteBeforeTheFirstCall) {
  Planner planner(dgx_of(64), 77);
  const std::vector<kernels::Step> stored = planner.stored_steps();
  int long_routes = 0;
  for (const Collective collective : kPlannedCollectives) {
    for (const Cost& cost : planner.model().costs(collective, AlgorithmChoice::hierarchical)) {
      const Routes& routes =
          *planner.plan_steps({.collective = collective, .bytes = 4}, AlgorithmChoice::hierarchical, cost)
               .routes;
      EXPECT_LE(routes.in_program().size_bytes(), kernels::kGpuProgramBytes / 5);
      if (!routes.first_stored) continue;
      ++long_routes;
      ASSERT_LE(*routes.first_stored + routes.steps.size(), stored.size());
      EXPECT_TRUE(std::ranges::equal(
          std::as_bytes(std::span(routes.steps)),
          std::as_bytes(std::span(stored).subspan(*routes.first_stored, routes.steps.size()))));
    }
  }
  EXPECT_GE(long_routes, 12);
  EXPECT_LE(std::span(stored).size_bytes(), 256 << 10);
}

TEST(Planner, KeepsFewAndSmallRoutesWhateverTheRoots) {
  for (const AlgorithmChoice algorithm : {AlgorithmChoice::ring, AlgorithmChoice::tree}) {
    CommLayout layout = cluster_of(64, 8, algorithm);
    layout.channels = kernels::kMaxChannels;
    Planner planner(layout, 31 * 8);
    std::set<const Routes*> routes;
    for (const Collective collective : kPlannedCollectives) {
      for (int root = 0; root < (has_root(collective) ? layout.ranks : 1); ++root)
        routes.insert(planner.plan({.collective = collective, .root = root, .bytes = 4}).routes);
    }
    EXPECT_LE(routes.size(), 32);
    for (const Routes* known : routes)
      EXPECT_LE(known->in_program().size_bytes(), kernels::kGpuProgramBytes / 5);
  }
}

}  // namespace
}  // namespace tutti::schedule
