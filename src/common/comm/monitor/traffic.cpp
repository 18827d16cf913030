#include "comm/monitor/traffic.hpp"

#include "abi/shares.hpp"

namespace tutti::comm {
namespace {

std::uint64_t& on(Traffic& traffic, transport::Path path) { return traffic[static_cast<std::size_t>(path)]; }

// What leaves the rank's memory, whether it pushes or its peers pull.
std::uint64_t direct_bytes(const kernels::Work& work, int rank, std::uint64_t ranks) {
  const bool is_root = work.root == rank;
  const bool in_one_hop = kernels::is_one_hop(work.algorithm) || ranks <= 2;
  if (work.collective == Collective::reduce) return is_root ? 0 : work.bytes;
  if (work.collective == Collective::broadcast) {
    if (in_one_hop) return is_root ? (ranks - 1) * work.bytes : 0;
    return is_root ? work.bytes : work.bytes - work.bytes / (ranks - 1);
  }
  const bool is_whole = in_one_hop || kernels::has_chunk_per_rank(work.collective);
  return is_whole ? (ranks - 1) * work.bytes : 2 * (work.bytes - work.bytes / ranks);
}

void add_steps(Traffic& traffic, const Resources& rank, const PlannedWork& planned) {
  const schedule::Plan& plan = planned.plan;
  const kernels::Work& work = planned.work;
  const double chunks = kernels::has_chunk_per_rank(work.collective) ? 1 : plan.schedule.chunks;
  const double share = static_cast<double>(work.bytes) / chunks / plan.channels;
  const std::size_t widening = plan.schedule.wide ? sizeof(float) / size_of(work.type) : 1;
  for (int stripe = 0; stripe < plan.channels; ++stripe) {
    const int channel = (work.first_channel + stripe) % rank.layout().channels;
    const schedule::LinkLoad& load = plan.routes->load_of(channel);
    schedule::each_role(load.ends >> kernels::kLinkRoles, [&](int role) {
      on(traffic, rank.links->path(rank.planner.peer(channel, role, true))) += static_cast<std::uint64_t>(
          share * static_cast<double>(load.results[role] + load.partials[role] * widening));
    });
  }
}

}  // namespace

Traffic traffic_of(const Batch& batch) {
  Traffic traffic{};
  const Resources& rank = batch.resources();
  for (const PlannedWork& planned : batch.works()) {
    if (planned.plan.routes != nullptr) {
      add_steps(traffic, rank, planned);
    } else {
      on(traffic, transport::Path::peer_access) += direct_bytes(planned.work, rank.rank, rank.layout().ranks);
    }
  }
  for (const PlannedTransfer& planned : batch.transfers()) {
    if (planned.direction == kernels::Direction::send)
      on(traffic, rank.links->path(planned.peer)) += planned.transfer.bytes();
  }
  return traffic;
}

}  // namespace tutti::comm
