// Joins a machine's shape to the routes of its links.
#include "transport/net/verbs/routes.hpp"

#include <gmock/gmock.h>

#include "common/topology/machines.hpp"
#include "transport/net/verbs/choice.hpp"

namespace tutti::transport::verbs {
namespace {

std::vector<RailUse> rail_uses_of(const topology::Host& host) {
  std::vector<topology::Nic> nics;
  for (const std::string& id : host.nics) nics.push_back({id});
  const std::vector<std::vector<int>> nearest = topology::nearest_nics(host.machine, host.gpus, nics);
  std::vector<RailUse> uses;
  for (std::size_t gpu = 0; gpu < nearest.size(); ++gpu)
    uses.push_back(
        {set_of(nearest[gpu]), set_of(share_of_rails(nearest, gpu)), static_cast<int>(nics.size()), 2});
  return uses;
}

// Each GPU sends as much to its like on another host, over one link or over those of all its channels.
TEST(VerbsRoutes, GiveEveryNicTheSameLoadAndKeepToTheirRails) {
  for (const char* shape :
       {"(GN)(GN)(GN)(GN)|(GN)(GN)(GN)(GN)", "(GGNN)(GGNN)|(GGNN)(GGNN)", "(GGN)(GGN)|(GGN)(GGN)",
        "(GNN)(GNN)|(GNN)(GNN)", "GGGGGGGGNNNNNNNN", "GGGGGGGGNN", "GGNNN", "GGGGGGNNNN"}) {
    const topology::Host host({shape});
    for (const int channels : {1, 3, 16}) {
      std::vector<double> loads(host.nics.size());
      unsigned turn = 0;
      for (const RailUse& use : rail_uses_of(host)) {
        for (int channel = 0; channel < channels; ++channel) {
          const std::vector<Route> routes = home_routes(use, use, turn + channel * host.gpus.size());
          for (const Route route : routes) {
            EXPECT_FALSE(route.crosses()) << shape;
            loads[route.from] += 1.0 / static_cast<double>(routes.size());
          }
        }
        ++turn;
      }
      EXPECT_THAT(loads, testing::Each(testing::DoubleNear(loads.front(), 1e-9)))
          << shape << ", " << channels;
    }
  }
}

TEST(VerbsRoutes, CrossRailsToTheReceiversNicUnlessThatIsForbidden) {
  std::vector<RailUse> uses = rail_uses_of(topology::Host({"(GN)(GN)|(GN)(GN)"}));
  EXPECT_EQ(home_routes(uses[0], uses[3], 0), std::vector({Route{0, 3}}));
  EXPECT_EQ(detours(uses[0], uses[3], 0).front(), (Route{0, 0}));
  uses[3].cross_nic = 0;
  EXPECT_EQ(home_routes(uses[0], uses[3], 0), std::vector({Route{0, 0}}));
}

TEST(VerbsRoutes, OfACpuRanksTransfersTakeTheRailOfTheGpuThatReceives) {
  const RailUse cpu{.nearest = 0b1111, .share = 0b0011, .rails = 4, .cross_nic = 2};
  const RailUse gpu{.nearest = 0b1000, .share = 0b1000, .rails = 4, .cross_nic = 2};
  EXPECT_EQ(&origin_of(LinkUse::transfers, cpu, gpu), &gpu);
  EXPECT_EQ(&origin_of(LinkUse::steps, cpu, gpu), &cpu) << "the planner chooses the rails of collectives";
  EXPECT_EQ(&origin_of(LinkUse::transfers, gpu, cpu), &gpu) << "it follows the sender";
  const RailUse lone = {.nearest = 1, .share = 1, .rails = 1};
  EXPECT_EQ(&origin_of(LinkUse::transfers, cpu, lone), &cpu) << "three NICs would idle";
}

TEST(VerbsRoutes, SpreadALostRailOverAllTheOthers) {
  const RailUse use = rail_uses_of(topology::Host({"(GN)(GN)(GN)(GN)|(GN)(GN)(GN)(GN)"}))[2];
  std::vector<int> loads(8);
  for (unsigned channel = 0; channel < 16; ++channel) {
    const std::vector<Route> routes = detours(use, use, channel);
    ASSERT_EQ(routes.size(), 63);
    for (const Route route : std::span(routes).first(3)) loads[route.from] += route.crosses() ? 100 : 1;
  }
  loads.erase(loads.begin() + 2);
  EXPECT_THAT(loads, testing::Each(testing::AllOf(testing::Ge(6), testing::Le(8))));
}

}  // namespace
}  // namespace tutti::transport::verbs
