#include "schedule/hierarchy.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "abi/shares.hpp"
#include "abi/step_cursor.hpp"
#include "schedule/rail.hpp"

namespace tutti::schedule {
namespace {

// An all-reduce takes two steps for each rank.
constexpr int kMostRanks = kernels::kMostSteps / 2;
// A binomial tree over more hosts would need more than kMostLinksAcross.
constexpr std::size_t kMostHosts = 128;
// Up to this many hosts, a wide fan serves calls of all sizes better than a binary tree.
constexpr int kFewHosts = 16;
// With more hosts, a fan gets no more links than this, since each makes all slots smaller.
constexpr int kMostLinksAcross = 7;
static_assert(Fan::kMostInFlight < kStepSlots);
static_assert(kernels::StepCursor(~std::uint64_t{0}).slice >= kSlicesPerStep);

// A hop between hosts takes about as long as this many inside one.
constexpr int kHopsInsidePerHop = 4;

}  // namespace

Hierarchy::Hierarchy(const CommLayout& layout)
    : ranks_(layout.ranks),
      hosts_(static_cast<int>(layout.hosts.size())),
      rails_(layout.smallest_host()),
      largest_host_(layout.largest_host()),
      has_switch_(layout.routes() == 1),
      rings_keep_rails_(rings_keep_rails(layout)) {}

std::optional<Hierarchy> Hierarchy::of(const CommLayout& layout, bool must_leave_room_for_trees) {
  if (layout.hosts.size() == 1 || layout.hosts.size() > kMostHosts || layout.ranks > kMostRanks)
    return std::nullopt;
  std::optional<Hierarchy> best;
  // Sums that may stay narrow come first, and of those the most precise.
  const auto merit = [](const Hierarchy& some) {
    const Form& form = some.widest_;
    const bool rounds = some.may_round(form, Collective::all_reduce);
    const int hops = some.inside(form).depth() * some.hosts_ + some.across(form).total_depth();
    return std::tuple(rounds, rounds ? -hops : 0, -some.delay(), -some.links(false));
  };
  Hierarchy next(layout);
  const bool has_many_hosts = next.hosts_ > kFewHosts;
  // A fan of radix k has k - 1 links or more.
  for (int inside = Fan::kRing; inside <= std::min(next.largest_host_, kernels::kLinkRoles); ++inside) {
    for (int across = Fan::kRing; across <= std::min(next.hosts_, kernels::kLinkRoles + 1); ++across) {
      next.widest_ = {inside, across, next.hosts_};
      // Where GPUs have links of their own to each other, a fan that is not direct takes only one route.
      const bool needs_trees =
          must_leave_room_for_trees || has_many_hosts || (!next.has_switch_ && !next.is_direct_inside());
      if (next.links(needs_trees) > kernels::kLinkRoles ||
          (has_many_hosts && std::ssize(next.across(next.widest_).strides()) > kMostLinksAcross))
        continue;
      if (!best || merit(next) > merit(*best)) best = next;
    }
  }
  return best;
}

// Rings keep links evenly busy, and fold into few steps.
Form Hierarchy::narrowest() const { return {Fan::kRing, Fan::kRing, hosts_}; }

// The most that a channel has each way, with those of rings.
int Hierarchy::links(bool with_trees) const {
  const auto count = [](const Fan& fan) { return static_cast<int>(fan.strides().size()); };
  const int for_rings = is_direct_inside() && rings_keep_rails_ ? 0 : 1;
  // A tree's chain runs both ways, and on a switch one of those is the fan's shortest stride.
  const int for_chains = has_switch_ ? 1 : 2;
  const int for_trees =
      (is_direct_inside() ? 0 : for_chains) + std::min(3, hosts_ - 1 - count(across(widest_)));
  return count(inside(widest_)) + count(across(widest_)) + for_rings + (with_trees ? for_trees : 0);
}

// Of a small call with one chunk and of one with many, in hops inside a host.
int Hierarchy::delay() const {
  const Fan near = inside(widest_);
  const Fan far = across(widest_);
  return kHopsInsidePerHop * (far.depth() + far.hops(far.in_waves())) + near.depth() +
         near.hops(near.by_distance()) * kernels::divide_up(hosts_, batch(widest_));
}

std::vector<Form> Hierarchy::forms(Collective collective) const {
  const auto with_owners = [&](int owners) { return Form{widest_.inside, widest_.across, owners}; };
  if (has_root(collective)) return {with_owners(0), Form{}};
  std::vector<Form> all = {narrowest(), widest_};
  if (is_direct_inside() && largest_host_ > 2) all.push_back({widest_.inside, Fan::kRing, hosts_});
  if (is_direct_inside() && rails_ == largest_host_ && rails_ > 1 && widest_.across != Fan::kRing)
    all.push_back({widest_.inside, widest_.across, hosts_, true});
  if (collective == Collective::all_reduce) {
    // Fewer owners make fewer and longer messages, but load the links less evenly.
    for (int owners = 2; owners < hosts_; owners *= 2) all.push_back(with_owners(owners));
    all.push_back(with_owners(0));
  }
  return all;
}

int Hierarchy::chunks(const Form& form, Collective collective) const {
  return kernels::has_chunk_per_rank(collective) ? ranks_ : std::max(form.owners * rails_, 1);
}

int Hierarchy::batch(const Form& form) const {
  if (form.across == Fan::kRing) return 1;
  return std::cmp_less_equal(form.owners, kSlicesPerStep) ? hosts_ : static_cast<int>(kSlicesPerStep);
}

// As many as keep kSlicesPerStep on the fullest link. A pipeline fills the links with its lags instead.
int Hierarchy::slices(const Form& form) const {
  if (form.is_pipelined) return 1;
  const bool has_waves = form.across != Fan::kRing && across(form).depth() > 1;
  const int on_rails = has_waves ? Fan::kMostInFlight : 1;
  const int in_flight = std::min(std::max(largest_host_ > 1 ? batch(form) : 1, on_rails), form.owners);
  return std::max(static_cast<int>(kSlicesPerStep) / std::max(in_flight, 1), 1);
}

bool Hierarchy::may_round(const Form& form, Collective collective) const {
  // A chunk that does not take its owner's rail meets one more sum on the way there.
  if (has_root(collective) ? largest_host_ > 1
                           : collective != Collective::all_reduce && rails_ < largest_host_)
    return false;
  if (is_pair(form, collective)) return false;
  if (inside(form).depth() + across(form).depth() <= 2) return true;
  if (inside(form).depth() > 1 || form.across == Fan::kRing) return false;
  // Each hop between hosts adds the variance of one rounding. A few hosts must stay near 1.5 times its error.
  return hosts_ > kFewHosts || 3 * across(form).total_depth() <= 4 * hosts_;
}

}  // namespace tutti::schedule
