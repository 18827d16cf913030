// How data spreads from one member of a circle to all others: a k-nomial tree over the distances from that
// origin. Whichever member it is, the tree takes the same few links of each.
//
// A radix of at least the size is a direct exchange, 2 is a binomial tree, and kRing stands for a ring.
#pragma once

#include <vector>

namespace tutti::schedule {

class Fan {
 public:
  static constexpr int kRing = 1;
  // The most chunks that wait on one link, where every member is an origin and takes them `in_waves`.
  static constexpr int kMostInFlight = 6;

  Fan(int size, int radix) : size_(size), radix_(radix) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int parent(int distance) const;
  [[nodiscard]] std::vector<int> children(int distance) const;
  // How far each of a member's links reaches.
  [[nodiscard]] std::vector<int> strides() const { return children(0); }
  // The hops from the origin to one member, and to the farthest.
  [[nodiscard]] int depth_of(int distance) const;
  [[nodiscard]] int depth() const;
  // The sum of the hops to all members.
  [[nodiscard]] int total_depth() const;

  // Orders of the distances. If all members take the chunks in one of them, each link's two ends agree.
  // In the first, one chunk at most waits on a link. The second takes fewer hops.
  [[nodiscard]] std::vector<int> by_distance() const;
  [[nodiscard]] std::vector<int> in_waves() const;
  // The hops until a member has all chunks, if it takes them in this order.
  [[nodiscard]] int hops(const std::vector<int>& order) const;

 private:
  [[nodiscard]] int reach_of(int distance) const;

  int size_;
  int radix_;
};

}  // namespace tutti::schedule
