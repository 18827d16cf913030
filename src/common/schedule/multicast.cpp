#include "schedule/multicast.hpp"

#include <algorithm>

#include "abi/shares.hpp"

namespace tutti::schedule {
namespace {

using kernels::Multicast;

// A reduce has one receiver.
bool may_multicast(const CommLayout& layout, Collective collective) {
  return collective != Collective::reduce && layout.algorithm.allows(collective, AlgorithmChoice::nvls);
}

}  // namespace

Multicast wanted_multicast(const Planner& planner, NvlsChoice choice) {
  const CommLayout& layout = planner.layout();
  const Model& model = planner.model();
  const auto serves = [&](AlgorithmChoice algorithm, auto... collectives) {
    return ((may_multicast(layout, collectives) && model.allows(collectives, algorithm)) || ...);
  };
  const auto has_results = [&](AlgorithmChoice algorithm) {
    return serves(algorithm, Collective::all_reduce, Collective::all_gather, Collective::broadcast);
  };
  if (choice == NvlsChoice::never || layout.smallest_host() < kFewestMulticastRanks) return Multicast::none;
  if (choice == NvlsChoice::with_sums && !layout.reproducible &&
      serves(AlgorithmChoice::direct, Collective::all_reduce, Collective::reduce_scatter))
    return Multicast::sums;
  // A slice is announced on each receiver's link, so the rank needs links to all of its host.
  const auto& hierarchy = model.hierarchy();
  const bool spreads_in_one_hop = has_results(AlgorithmChoice::hierarchical) && hierarchy &&
                                  hierarchy->inside(hierarchy->widest()).depth() == 1;
  return has_results(AlgorithmChoice::direct) || spreads_in_one_hop ? Multicast::results : Multicast::none;
}

MulticastLayout multicast_layout(const CommLayout& layout, int rank, Multicast use) {
  if (layout.direct) {
    const std::size_t queues = std::size_t{use == Multicast::sums ? 2U : 1U} * layout.channels * layout.ranks;
    return {.bytes = queues * layout.slot_count * layout.slot_bytes};
  }
  const Member member(layout, rank);
  const int ranks = layout.size_of_host(member.host);
  const std::uint32_t rank_bytes = layout.channels * kStepSlots * layout.step_slot_bytes;
  // Hierarchical::name_peers gives the first roles to the links inside the host.
  return {{.first = member.place * rank_bytes,
           .slot_bytes = layout.step_slot_bytes,
           .slot_count = kStepSlots,
           .roles = (1U << (ranks - 1)) - 1},
          std::size_t{rank_bytes} * ranks};
}

Multicast multicast_of(const CommLayout& layout, const Shape& shape, const Plan& plan) {
  const ChoiceSet selected = shape.limits.algorithms;
  const auto algorithm = layout.direct ? kernels::Algorithm::two_shot_simple : kernels::Algorithm::steps;
  if (layout.multicast == Multicast::none || plan.algorithm != algorithm ||
      !may_multicast(layout, shape.collective) ||
      (selected != 0 && (selected & Hint(AlgorithmChoice::nvls).sets().front()) == 0))
    return Multicast::none;
  if (layout.multicast == Multicast::sums && reduces(shape.collective) &&
      kernels::has_switch_sum(layout.ranks, shape.type, shape.op))
    return Multicast::sums;
  return shape.collective == Collective::reduce_scatter ? Multicast::none : Multicast::results;
}

}  // namespace tutti::schedule
