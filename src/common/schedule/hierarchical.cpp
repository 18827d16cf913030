#include "schedule/hierarchical.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "abi/shares.hpp"

namespace tutti::schedule {
namespace {

// A sum runs from the leaves of a tree to its root. That tree counts its distances backwards, so its data
// takes the same links as that of a tree which spreads.
constexpr int kSpreading = 1;
constexpr int kSumming = -1;

int wrap(int position, int size) { return (position % size + size) % size; }

}  // namespace

Order hierarchical_order(const CommLayout& layout) {
  Order order;
  for (const std::vector<Order>& host : layout.hosts)
    order.insert(order.end(), host.front().begin(), host.front().end());
  return order;
}

Hierarchical::Hierarchical(const CommLayout& layout, const Hierarchy& hierarchy, int rank)
    : layout_(layout), hierarchy_(hierarchy), own_(layout, rank) {}

int Hierarchical::rank_at(int host, int place) const {
  const Order& ranks = layout_.hosts[wrap(host, hierarchy_.hosts())].front();
  return ranks[wrap(place, static_cast<int>(ranks.size()))];
}

void Hierarchical::name_peers(Peers& peers) const {
  for (const int stride : Fan(layout_.size_of_host(own_.host), hierarchy_.widest().inside).strides()) {
    peers.add(rank_at(own_.host, own_.place - stride), false);
    peers.add(rank_at(own_.host, own_.place + stride), true);
  }
  if (own_.place >= hierarchy_.rails()) return;
  for (const int stride : hierarchy_.across(hierarchy_.widest()).strides()) {
    peers.add(rank_at(own_.host - stride, own_.place), false);
    peers.add(rank_at(own_.host + stride, own_.place), true);
  }
}

std::vector<Hierarchical::Origin> Hierarchical::origins(const Form& form, const Shape& shape,
                                                        int route) const {
  const int rails = hierarchy_.rails();
  if (has_root(shape.collective)) {
    const Member root(layout_, shape.root);
    return {{0, root.host, root.place, (root.place + route) % rails}};
  }
  if (form.owners == 0) return {{0, route % hierarchy_.hosts(), route % rails, route % rails}};
  std::vector<Origin> all;
  for (int host = 0; host < form.owners; ++host) {
    const int places = kernels::has_chunk_per_rank(shape.collective) ? layout_.size_of_host(host) : rails;
    for (int place = 0; place < places; ++place)
      all.push_back({static_cast<int>(all.size()), host, place, place % rails});
  }
  return all;
}

// In the order in which the chunks spread. Every rank takes a chunk at a later turn than its parent does, so
// none waits in a cycle, and Hierarchy::slices or the Pipeline keeps what waits on a link within its slots.
std::vector<Hierarchical::Visit> Hierarchical::visits(const Form& form, const std::vector<Origin>& origins,
                                                      int direction) const {
  const Fan across = hierarchy_.across(form);
  const Fan inside(layout_.size_of_host(own_.host), form.inside);
  const Order waves = across.in_waves();

  using Turn = std::array<int, 5>;
  std::vector<std::pair<Turn, Visit>> turns;
  for (const Origin& origin : origins) {
    const int hosts_away = wrap(direction * (own_.host - origin.host), across.size());
    const int entry = hosts_away == 0 ? origin.place : origin.rail;
    const int places_away = wrap(direction * (own_.place - entry), inside.size());
    const auto in_host = [&](int away) { return rank_at(own_.host, entry + direction * away); };
    const auto on_rail = [&](int away) { return rank_at(origin.host + direction * away, origin.rail); };

    Branch branch;
    if (places_away > 0 || hosts_away > 0)
      branch.join(places_away > 0 ? in_host(inside.parent(places_away)) : on_rail(across.parent(hosts_away)),
                  true);
    for (const int child : inside.children(places_away)) branch.join(in_host(child), false);
    if (own_.place == origin.rail) {
      for (const int child : across.children(hosts_away)) branch.join(on_rail(child), false);
    }

    // A host with more ranks than rails sends their chunks in several layers. Those of the later layers
    // must first cross that host to their rails.
    const int layer = origin.place / hierarchy_.rails();
    const int wave = position_of(waves, hosts_away);
    const int batch = layer > 0 && hosts_away == 0 ? -1 : wave / hierarchy_.batch(form);
    const Phase phase = branch.is_root() ? Phase::owns : direction == kSumming ? Phase::sums : Phase::spreads;
    turns.push_back({{layer, batch, places_away, wave, origin.chunk},
                     {{origin.chunk}, std::move(branch), phase, hosts_away, places_away > 0}});
  }
  std::ranges::sort(turns, {}, &std::pair<Turn, Visit>::first);
  std::vector<Visit> sorted;
  for (auto& [turn, visit] : turns) sorted.push_back(std::move(visit));
  return sorted;
}

Steps Hierarchical::steps(const Form& form, const Shape& shape, int route) const {
  Steps steps;
  const std::vector<Origin> all = origins(form, shape, route);
  if (hierarchy_.is_pair(form, shape.collective)) {
    add_pair(form, all.front().rail, steps);
    return steps;
  }
  const bool spreads = !reduces(shape.collective) || shape.collective == Collective::all_reduce;
  std::vector<Visit> route_visits =
      reduces(shape.collective) ? visits(form, all, kSumming) : std::vector<Visit>();
  std::ranges::reverse(route_visits);
  // An all-reduce's owner has its own chunk last as it sums and first as they spread, which makes one step.
  Ranks first_hop;
  for (Visit& visit : spreads ? visits(form, all, kSpreading) : std::vector<Visit>()) {
    if (visit.phase == Phase::owns && reduces(shape.collective)) {
      first_hop = std::move(visit.branch.children);
    } else {
      route_visits.push_back(std::move(visit));
    }
  }

  std::optional<Pipeline> pipeline;
  const auto position = [&](const Visit& visit) {
    return pipeline ? pipeline->position(visit.phase, visit.hosts_away, visit.is_off_rail)
                    : Pipeline::Position{};
  };
  if (form.is_pipelined) {
    pipeline.emplace(hierarchy_.across(form), shape.collective);
    // In each turn a rank first sends terms to the other rails, and last takes their results.
    std::ranges::stable_sort(route_visits, {}, [&](const Visit& visit) {
      return std::pair(position(visit).turn, visit.is_off_rail ? visit.phase : Phase::owns);
    });
  }
  for (const Visit& visit : route_visits) {
    const Branch& branch = visit.branch;
    steps.lag_by(position(visit).lag);
    if (visit.phase == Phase::sums) {
      steps.receive_reduce_send(branch.children, visit.chunk, branch.parent);
    } else if (visit.phase == Phase::spreads) {
      steps.receive_keep_send(branch.parent, visit.chunk, branch.children);
    } else if (reduces(shape.collective)) {
      steps.receive_reduce_keep_send(branch.children, visit.chunk, first_hop);
    } else {
      steps.keep_send(visit.chunk, branch.children);
    }
  }
  return steps;
}

// A host's sum goes to the other host, and is then made again, with the other's as its last term. Addition
// commutes, so both hosts get the same bits.
void Hierarchical::add_pair(const Form& form, int rail, Steps& steps) const {
  const std::vector<Origin> own_host = {{0, own_.host, rail, rail}};
  const Branch summing = visits(form, own_host, kSumming).front().branch;
  const Branch spreading = visits(form, own_host, kSpreading).front().branch;
  if (!summing.is_root()) {
    for (int time = 0; time < 2; ++time) steps.receive_reduce_send(summing.children, kWhole, summing.parent);
    return steps.receive_keep_send(spreading.parent, kWhole, spreading.children);
  }
  // The other host is the last child in both trees.
  const auto in_host = [](const Ranks& children) { return Ranks(children.begin(), children.end() - 1); };
  steps.receive_reduce_send(in_host(summing.children), kWhole, {summing.children.back()});
  steps.receive_reduce_keep_send(summing.children, kWhole, in_host(spreading.children));
}

}  // namespace tutti::schedule
