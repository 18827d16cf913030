#include "schedule/ring.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tutti::schedule {
namespace {

constexpr Chunks kWhole;

int position_of(const Order& order, int rank) {
  return static_cast<int>(std::ranges::find(order, rank) - order.begin());
}

// After n - 1 hops, only this rank's input is missing from its own chunk.
void reduce_around(const Ring& ring, Steps& steps) {
  steps.begin_reduction(ring.chunks(-1), ring.link());
  steps.receive_reduce_send(ring.link(), ring.chunks(-2, ring.size() - 2), ring.link());
}

// Follows the step that sends this rank's own chunk.
void gather_around(const Ring& ring, Steps& steps) {
  steps.receive_keep_send(ring.link(), ring.chunks(-1, ring.size() - 2), ring.link());
  steps.receive(ring.link(), ring.chunks(1));
}

bool is_last(const Ring& ring) { return ring.position() == ring.size() - 1; }

// The part of a chain's fold that falls to any rank but the last.
void fold_along(const Ring& ring, Chunks chunks, Steps& steps) {
  ring.position() == 0 ? steps.begin_reduction(chunks, ring.link())
                       : steps.receive_reduce_send(ring.link(), chunks, ring.link());
}

}  // namespace

Ring::Ring(Order order, int rank, Role role)
    : order_(std::move(order)), role_(role), position_(position_of(order_, rank)) {}

int Ring::distance_from(int rank) const { return wrap(position_ - position_of(order_, rank)); }

Order ring_order(const Job& job, int route) {
  Order order;
  order.reserve(job.ranks);
  for (const std::vector<Order>& host : job.hosts)
    order.insert(order.end(), host[route].begin(), host[route].end());
  return order;
}

Order rank_order(const Job& job) {
  Order order(job.ranks);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

void ring_all_reduce(const Ring& ring, Steps& steps) {
  reduce_around(ring, steps);
  steps.receive_reduce_keep_send(ring.link(), ring.chunks(0), ring.link());
  gather_around(ring, steps);
}

void ring_reduce_scatter(const Ring& ring, Steps& steps) {
  reduce_around(ring, steps);
  steps.receive_reduce(ring.link(), ring.chunks(0));
}

void ring_all_gather(const Ring& ring, Steps& steps) {
  steps.keep_send(ring.chunks(0), ring.link());
  gather_around(ring, steps);
}

void ring_broadcast(const Ring& ring, int root, Steps& steps) {
  const int distance = ring.distance_from(root);
  if (distance == 0) return steps.keep_send(kWhole, ring.link());
  steps.receive_keep_send(ring.link(), kWhole, distance < ring.size() - 1 ? ring.link() : 0);
}

void ring_reduce(const Ring& ring, int root, Steps& steps) {
  const int distance = ring.distance_from(root);
  if (distance == 0) return steps.receive_reduce(ring.link(), kWhole);
  distance == 1 ? steps.begin_reduction(kWhole, ring.link())
                : steps.receive_reduce_send(ring.link(), kWhole, ring.link());
}

// A result comes back a whole lap after its input left.
void chain_all_reduce(const Ring& ring, Steps& steps) {
  if (is_last(ring)) return steps.receive_reduce_keep_send(ring.link(), kWhole, ring.link());
  fold_along(ring, kWhole, steps);
  steps.lag_by(ring.size());
  steps.receive_keep_send(ring.link(), kWhole, ring.position() < ring.size() - 2 ? ring.link() : 0);
}

void chain_reduce_scatter(const Ring& ring, Steps& steps) {
  const int last = ring.size() - 1;
  if (is_last(ring)) {
    steps.receive_reduce(ring.link(), {last});
    return steps.receive_reduce_deliver(ring.link(), {last - 1, last}, ring.link());
  }
  fold_along(ring, {last, ring.size()}, steps);
  steps.forward(ring.link(), {last - 1, last - 1 - ring.position()}, ring.link());
  steps.receive(ring.link(), ring.chunks(0));
}

void chain_reduce(const Ring& ring, int root, Steps& steps) {
  const int goal = position_of(ring.order(), root);
  if (is_last(ring)) {
    return goal == ring.position() ? steps.receive_reduce(ring.link(), kWhole)
                                   : steps.receive_reduce_deliver(ring.link(), kWhole, ring.link());
  }
  fold_along(ring, kWhole, steps);
  if (goal == ring.size() - 1 || goal < ring.position()) return;
  steps.lag_by(ring.size());
  goal == ring.position() ? steps.receive(ring.link(), kWhole)
                          : steps.forward(ring.link(), kWhole, ring.link());
}

}  // namespace tutti::schedule
