#include "cli/bench/cell.hpp"

#include <algorithm>

namespace tutti::cli {
namespace {

std::vector<Segment> one_from_each(const Cell& cell, std::size_t input) {
  std::vector<Segment> segments;
  segments.reserve(cell.ranks);
  for (int peer = 0; peer < cell.ranks; ++peer) {
    segments.push_back({.output = peer * cell.count, .source = peer, .input = input});
  }
  return segments;
}

}  // namespace

std::size_t Cell::bytes() const { return std::max(input_count(), output_count()) * size_of(type); }

double Cell::bus_factor() const {
  const double remote_share = static_cast<double>(ranks - 1) / ranks;
  if (work == Work::all_reduce) return 2 * remote_share;
  return traits().wide_input || traits().wide_output ? remote_share : 1;
}

std::vector<Segment> Cell::result_of(int rank) const {
  const std::size_t own = rank * count;
  const int previous = (rank + ranks - 1) % ranks;
  switch (work) {
    case Work::reduce:
      if (rank != root) return {};
      [[fallthrough]];
    case Work::all_reduce:
      return {Segment{}};
    case Work::reduce_scatter:
      return {Segment{.input = own}};
    case Work::gather:
      if (rank != root) return {};
      [[fallthrough]];
    case Work::all_gather:
      return one_from_each(*this, 0);
    case Work::all_to_all:
      return one_from_each(*this, own);
    case Work::broadcast:
      return {Segment{.source = root}};
    case Work::scatter:
      return {Segment{.source = root, .input = own}};
    case Work::ping_pong:
      if (rank == root) return {Segment{.source = root}};
      [[fallthrough]];
    case Work::put:
    case Work::send:
      if (previous != root) return {};
      [[fallthrough]];
    case Work::sendrecv:
      return {Segment{.source = previous}};
  }
  return {};
}

}  // namespace tutti::cli
