// Joins the topology, the planner and the choice of NICs on described machines.
#include <gmock/gmock.h>

#include <algorithm>

#include "common/topology/machines.hpp"
#include "schedule/planner.hpp"
#include "topology/rings.hpp"
#include "transport/net/nics.hpp"
#include "transport/net/verbs/relays.hpp"
#include "transport/net/verbs/routes.hpp"

namespace tutti::transport::verbs {
namespace {

using topology::Host;

constexpr int kChannels = 24;

struct Cluster {
  Cluster(const Host& host, int hosts, const Settings& settings = {})
      : gpus(static_cast<int>(host.gpus.size())) {
    for (const std::string& nic : host.nics) nics.push_back({nic, 50'000});
    const auto nearest = topology::nearest_nics(host.machine, host.gpus, nics);
    for (std::size_t place = 0; place < nearest.size(); ++place) {
      uses.push_back(
          {set_of(nearest[place]), set_of(share_of_rails(nearest, place)), static_cast<int>(nics.size()), 2});
      relays.push_back(find_relays({host.machine, host.gpus, place}, nics, nearest, settings));
      for (const Relay& relay : relays.back()) uses.back().relayed |= relay.rails;
    }

    const topology::Paths paths = topology::paths_between(host.machine, host.gpus);
    std::vector<schedule::Order> routes = topology::ring_orders(paths, 8);
    routes.erase(std::find(routes.begin() + 1, routes.end(), routes.front()), routes.end());
    const NetSpeed speed = speed_of(nics, nearest, 0);
    layout = {.ranks = hosts * gpus,
              .channels = kChannels,
              .speeds = {topology::usable_bandwidth(paths), speed.rank, speed.host},
              .step_slot_bytes = 52 << 10};
    for (int first = 0; first < layout.ranks; first += gpus) {
      for (schedule::Order& order : layout.hosts.emplace_back(routes)) {
        for (int& rank : order) rank += first;
      }
    }
  }

  // What each NIC of a host sends, in shares of a chunk.
  [[nodiscard]] std::vector<double> load(int host, const schedule::Shape& shape) const {
    std::vector<double> sent(nics.size());
    for (int rank = host * gpus; rank < (host + 1) * gpus; ++rank) {
      schedule::Planner planner(layout, rank);
      const schedule::Plan plan = planner.plan(shape);
      EXPECT_EQ(plan.channels, kChannels);
      for (int channel = 0; channel < plan.channels; ++channel) {
        for (const kernels::Step& step : plan.routes->of_channel(channel)) {
          schedule::each_role(step.sends, [&](int role) {
            const int peer = planner.peer(channel, role, true);
            if (peer / gpus == host) return;
            const std::vector<Route> routes = home_routes(uses[rank % gpus], uses[peer % gpus], channel);
            for (const Route route : routes) {
              EXPECT_FALSE(route.crosses()) << "rank " << rank << " to " << peer;
              sent[route.from] += step.repeat / static_cast<double>(routes.size());
            }
          });
        }
      }
    }
    return sent;
  }

  struct AllToAll {
    std::vector<double> sent;  // by NIC, in links
    std::vector<int> held;     // the links whose slots each GPU holds
    int crossing = 0;
    int relayed = 0;
  };

  // Over so many links from each rank of the first host to each of the second.
  [[nodiscard]] AllToAll all_to_all(int stripes) const {
    AllToAll all{std::vector<double>(nics.size()), std::vector<int>(gpus)};
    for (int link = 0; link < gpus * gpus * stripes; ++link) {
      const int from = link % gpus;
      const int to = link / gpus % gpus;
      const unsigned turn = turn_of(from, {gpus + to, true, LinkUse::transfers, link / gpus / gpus});
      const std::vector<Route> routes =
          home_routes(origin_of(LinkUse::transfers, uses[from], uses[to]), uses[to], turn);
      std::uint64_t rails = 0;
      for (const Route route : routes) {
        EXPECT_NE(uses[to].nearest >> route.to & 1, 0) << "a far NIC receives";
        all.sent[route.from] += 1 / static_cast<double>(routes.size());
        rails |= std::uint64_t{1} << route.from;
      }
      all.crossing += std::ranges::any_of(routes, &Route::crosses);
      const Relay* relay =
          (rails & ~uses[from].nearest) != 0 ? choose_relay(relays[from], rails, turn) : nullptr;
      const std::size_t holder = relay != nullptr ? relay->place : from;
      EXPECT_EQ(rails & ~uses[holder].nearest, 0) << "a far NIC sends";
      all.relayed += relay != nullptr;
      ++all.held[holder];
    }
    return all;
  }

  int gpus;
  std::vector<topology::Nic> nics;
  std::vector<RailUse> uses;               // by place
  std::vector<std::vector<Relay>> relays;  // by place
  schedule::CommLayout layout;
};

void expect_all_nics_to_send_on_their_rails(const Host& host) {
  for (const int hosts : {2, 3, 16, 65}) {
    for (const AlgorithmChoice algorithm : {AlgorithmChoice::automatic, AlgorithmChoice::ring}) {
      Cluster cluster(host, hosts);
      cluster.layout.algorithm = algorithm;
      for (const Collective collective :
           {Collective::all_reduce, Collective::all_gather, Collective::reduce_scatter}) {
        const std::uint64_t bytes =
            (64ULL << 30) / (collective == Collective::all_reduce ? 1 : cluster.layout.ranks);
        for (const int nth : {0, hosts - 2, hosts - 1}) {
          SCOPED_TRACE(fmt::format("{} on host {} of {}", name_of(collective), nth, hosts));
          const auto [least, most] = std::ranges::minmax(
              cluster.load(nth, {collective, DataType::float32, Operator::sum, 0, bytes}));
          EXPECT_GT(least, 0);
          EXPECT_EQ(least, most);
        }
      }
    }
  }
}

// `relayed` counts the pairs of GPUs that need a relay.
void expect_transfers_to_keep_their_rails(const Host& host, int relayed) {
  for (const int stripes : {1, 4}) {
    const Cluster::AllToAll all = Cluster(host, 2).all_to_all(stripes);
    const auto links = static_cast<int>(host.gpus.size()) * stripes;
    EXPECT_EQ(std::tuple(all.crossing, all.relayed), std::tuple(0, relayed * stripes));
    EXPECT_THAT(all.sent,
                testing::Each(testing::DoubleEq(1.0 * links * host.gpus.size() / host.nics.size())));
    EXPECT_THAT(all.held, testing::Each(links));
  }
}

TEST(Wiring, OfADgxH100) {
  const Host host = topology::nvswitch_host();
  expect_all_nics_to_send_on_their_rails(host);
  expect_transfers_to_keep_their_rails(host, 56);
  const schedule::LinkSpeeds speeds = Cluster(host, 2).layout.speeds;
  EXPECT_EQ(std::tuple(speeds.inside, speeds.rail, speeds.host), std::tuple(369'000, 45'000, 360'000));
}

TEST(Wiring, OfAnMi300x) {
  const Host host = topology::xgmi_host();
  expect_all_nics_to_send_on_their_rails(host);
  expect_transfers_to_keep_their_rails(host, 56);
  EXPECT_EQ(Cluster(host, 2).layout.speeds.inside, 7 * 48'000);
}

TEST(Wiring, OfTwoGpusToANic) {
  expect_all_nics_to_send_on_their_rails(Host({.shape = "(GGN)(GGN)|(GGN)(GGN)"}));
  expect_transfers_to_keep_their_rails(Host({.shape = "(GGN)(GGN)(WW)|(GGN)(GGN)"}), 48);
}

TEST(Wiring, OfTwoNicsToAGpu) {
  expect_all_nics_to_send_on_their_rails(Host({.shape = "(GNN)(GNN)|(GNN)(GNN)"}));
  expect_transfers_to_keep_their_rails(Host({.shape = "(GNN)(GNN)(WW)|(GNN)(GNN)"}), 12);
}

TEST(Wiring, OfTwoGpusAndTwoNicsToASwitch) {
  expect_all_nics_to_send_on_their_rails(Host({.shape = "(GGNN)(GGNN)|(GGNN)(GGNN)"}));
  expect_transfers_to_keep_their_rails(Host({.shape = "(GGNN)(GGNN)(WW)|(GGNN)(GGNN)"}), 48);
}

TEST(Wiring, OfAFlatVirtualMachine) {
  expect_all_nics_to_send_on_their_rails(topology::virtual_host());
  expect_transfers_to_keep_their_rails(topology::virtual_host(), 0);
}

TEST(Wiring, HasNoRelaysOverPcieOrAgainstTheSettings) {
  const auto expect_crossing = [](const Host& host, const Settings& settings) {
    const Cluster::AllToAll all = Cluster(host, 2, settings).all_to_all(1);
    EXPECT_EQ(std::tuple(all.crossing, all.relayed), std::tuple(56, 0));
    EXPECT_THAT(all.sent, testing::Each(8));
  };
  expect_crossing(Host({.shape = "(GN)(GN)(GN)(GN)|(GN)(GN)(GN)(GN)"}), {});
  const Host host = topology::nvswitch_host();
  expect_crossing(host, {.pxn_disable = true});
  expect_crossing(host, {.p2p_pxn_level = 0});
  expect_crossing(host, {.net_gdr_read = 0});
  expect_crossing(host, {.net_gdr_level = GpuDirectLevel::never});
}

}  // namespace
}  // namespace tutti::transport::verbs
