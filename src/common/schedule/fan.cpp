#include "schedule/fan.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tutti::schedule {

// The weight of the distance's lowest digit that is not 0. Its subtree holds that many members.
int Fan::reach_of(int distance) const {
  int reach = 1;
  while (reach < size_ && distance % (reach * radix_) == 0) reach *= radix_;
  return reach;
}

int Fan::parent(int distance) const {
  return distance - (radix_ == kRing ? 1 : distance % (reach_of(distance) * radix_));
}

std::vector<int> Fan::children(int distance) const {
  if (radix_ == kRing) return distance + 1 < size_ ? std::vector{distance + 1} : std::vector<int>();
  std::vector<int> all;
  for (int weight = 1, reach = reach_of(distance); weight < reach; weight *= radix_) {
    for (int digit = 1; digit < radix_ && distance + digit * weight < size_; ++digit)
      all.push_back(distance + digit * weight);
  }
  return all;
}

int Fan::depth_of(int distance) const {
  if (radix_ == kRing) return distance;
  int depth = 0;
  for (; distance > 0; distance = parent(distance)) ++depth;
  return depth;
}

int Fan::depth() const {
  int deepest = 0;
  for (int distance = 0; distance < size_; ++distance) deepest = std::max(deepest, depth_of(distance));
  return deepest;
}

int Fan::total_depth() const {
  int total = 0;
  for (int distance = 0; distance < size_; ++distance) total += depth_of(distance);
  return total;
}

std::vector<int> Fan::by_distance() const {
  std::vector<int> order(size_);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Each subtree of a wave's size is taken breadth first.
std::vector<int> Fan::in_waves() const {
  std::vector<int> order = by_distance();
  if (radix_ == kRing) return order;
  int wave = radix_;
  while (wave <= kMostInFlight) wave *= radix_;
  std::ranges::stable_sort(order, {},
                           [&](int distance) { return std::pair(distance / wave, depth_of(distance)); });
  return order;
}

int Fan::hops(const std::vector<int>& order) const {
  std::vector<int> taken_after(size_);
  int hops = 0;
  for (const int distance : order) {
    if (distance > 0) hops = std::max(hops, taken_after[parent(distance)] + 1);
    taken_after[distance] = hops;
  }
  return hops;
}

}  // namespace tutti::schedule
