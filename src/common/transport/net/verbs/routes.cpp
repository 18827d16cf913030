#include "transport/net/verbs/routes.hpp"

#include <algorithm>
#include <bit>
#include <tuple>

#include "transport/net/verbs/choice.hpp"

namespace tutti::transport::verbs {
namespace {

// Each route costs a link its own queue pairs.
constexpr std::size_t kMostHomeRoutes = 4;

Route route(int from, int to) { return {static_cast<std::uint8_t>(from), static_cast<std::uint8_t>(to)}; }

}  // namespace

std::uint64_t set_of(std::span<const int> rails) {
  std::uint64_t set = 0;
  for (const int rail : rails) set |= std::uint64_t{1} << rail;
  return set;
}

std::vector<int> rails_in(std::uint64_t set) {
  std::vector<int> rails;
  for (; set != 0; set &= set - 1) rails.push_back(std::countr_zero(set));
  return rails;
}

// Between hosts with unlike numbers of NICs, the smaller would leave some of the larger's idle.
const RailUse& origin_of(LinkUse use, const RailUse& sender, const RailUse& receiver) {
  const bool takes_receivers = use == LinkUse::transfers && sender.rails == receiver.rails &&
                               (sender.share & ~receiver.nearest) != 0 &&
                               (receiver.share & ~(sender.nearest | sender.relayed)) == 0;
  return takes_receivers ? receiver : sender;
}

unsigned turn_of(int rank, const LinkId& link) {
  return link.stripe + (link.use == LinkUse::transfers ? rank + link.peer : 0);
}

std::vector<Route> home_routes(const RailUse& sender, const RailUse& receiver, unsigned turn) {
  const std::vector<int> own = rails_in(sender.share);
  const std::vector<int> theirs = rails_in(receiver.share);
  const std::size_t count = std::min(own.size(), kMostHomeRoutes);
  const std::size_t first = own.size() > count ? turn * count : turn;
  std::vector<Route> routes;
  for (std::size_t place = first; place < first + count; ++place) {
    const int from = own[place % own.size()];
    const bool follows = follows_sender(from, receiver.rails, rails_in(receiver.nearest), receiver.cross_nic);
    routes.push_back(route(from, follows ? from : theirs[place % theirs.size()]));
  }
  return routes;
}

std::vector<Route> detours(const RailUse& sender, const RailUse& receiver, unsigned turn) {
  const std::vector<Route> homes = home_routes(sender, receiver, turn);
  std::vector<Route> routes;
  for (int from = 0; from < sender.rails; ++from) {
    for (int to = 0; to < receiver.rails; ++to) {
      if (std::ranges::count(homes, route(from, to)) == 0) routes.push_back(route(from, to));
    }
  }
  // Links start at different rails, so that all share the load of a lost one.
  const auto rails = static_cast<unsigned>(sender.rails);
  const unsigned first = (homes.front().from + 1 + turn * 3) % rails;
  std::ranges::stable_sort(routes, {}, [&](const Route& each) {
    const auto is_home = [&](const Route& home) { return home.from == each.from; };
    return std::tuple(each.crosses(), std::ranges::none_of(homes, is_home),
                      (sender.nearest >> each.from & 1) == 0, (each.from + rails - first) % rails);
  });
  return routes;
}

}  // namespace tutti::transport::verbs
