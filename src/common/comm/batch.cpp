#include "comm/batch.hpp"

#include <algorithm>

#include "comm/shortcuts.hpp"

#include "comm/windows.hpp"
#include "schedule/transfer.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;

std::byte* bytes_at(const void* buffer, std::uint64_t offset = 0) {
  return const_cast<std::byte*>(static_cast<const std::byte*>(buffer)) + offset;
}

std::uint32_t hash_of(const schedule::Shape& shape) {
  const std::uint32_t kind = static_cast<std::uint32_t>(shape.collective) |
                             static_cast<std::uint32_t>(shape.type) << 8 |
                             static_cast<std::uint32_t>(shape.op) << 16;
  using kernels::mix;
  return mix(mix(mix(mix(0, kind), shape.root), static_cast<std::uint32_t>(shape.bytes)), shape.bytes >> 32);
}

kernels::Reach reach_of(const Resources& rank, const void* buffer, std::uint64_t bytes, bool same_process,
                        bool same_device) {
  if (same_process && (same_device || rank.device.classify(buffer) == gpu::PointerKind::shared))
    return kernels::kSameAddress;
  return rank.windows ? rank.windows->reach(buffer, bytes) : kernels::kUnreachable;
}

}  // namespace

void Batch::reset(const std::shared_ptr<Resources>& resources) {
  owner_ = &resources;
  streams_.clear();
  works_.clear();
  transfers_.clear();
  counts_.clear();
  own_sends_.clear();
  own_receives_.clear();
  may_offer_ = false;
}

void Batch::add(const Call& call) {
  const std::uint64_t bytes = call.count * size_of(call.type);
  if (bytes == 0 && !is_transfer(call.collective)) return;
  if (std::ranges::find(streams_, call.stream) == streams_.end()) streams_.push_back(call.stream);
  if (call.collective <= Collective::broadcast) return add_collective(call, bytes);

  counts_.resize(resources().job().ranks);
  const bool sends = call.collective == Collective::send;
  if (!is_transfer(call.collective)) {
    add_exchanges(call, bytes);
  } else if (call.root == resources().rank) {
    (sends ? own_sends_ : own_receives_).push_back(call);
  } else {
    add_transfer(sends ? Direction::send : Direction::receive, call.root, sends ? call.input : call.output,
                 bytes, 0);
  }
}

void Batch::finish() {
  pair_own_transfers();
  // No two have the same stage and direction.
  std::ranges::sort(transfers_, {}, [](const PlannedTransfer& planned) {
    return std::pair(planned.stage, planned.direction);
  });
  if (works_.size() >= kSideBySide) {
    bundler_.bundle(works_, resources().job());
    spread_collectives();
  }

  for (const PlannedWork& planned : works_) {
    if (planned.plan.routes != nullptr) resources().open_links(planned.plan, planned.work.first_channel);
  }
  for (const PlannedTransfer& planned : transfers_) {
    if (resources().links->path(planned.peer) <= transport::Path::peer_access) continue;
    for (int lane = 0; lane < planned.transfer.lanes; ++lane) {
      resources().links->open(
          {planned.peer, planned.direction == Direction::send, transport::LinkId::kTransfers, lane});
    }
  }
  resources().links->pin_ahead();
}

void Batch::add_collective(const Call& call, std::uint64_t bytes) {
  Resources& rank = resources();
  const schedule::Shape shape = {call.collective, call.type,
                                 reduces(call.collective) ? call.reduction.op : Operator::sum,
                                 has_root(call.collective) ? call.root : 0, bytes};
  schedule::Plan plan = call.is_local ? rank.planner.plan_local(shape) : rank.planner.plan(shape);
  const Extent extent = extent_of(call.collective, shape.root == rank.rank, rank.job().ranks);
  const void* scalar_address = shape.op == Operator::premul_sum ? call.reduction.scalar_address : nullptr;
  kernels::Work work = {
      .input = bytes_at(call.input),
      .output = bytes_at(call.output),
      .bytes = bytes,
      .share_bytes = plan.share_bytes,
      .scalar = scalar_address != nullptr ? reinterpret_cast<std::uintptr_t>(scalar_address)
                                          : call.reduction.scalar,
      .signature = hash_of(shape),
      .root = shape.root,
      .collective = shape.collective,
      .type = shape.type,
      .op = shape.op,
      .algorithm = plan.algorithm,
      .channels = static_cast<std::uint8_t>(plan.channels),
      .scalar_is_address = scalar_address != nullptr,
      .may_offer = plan.algorithm == kernels::Algorithm::two_shot && rank.job().zero_copy,
      .size = sizeof(kernels::Work),
  };
  if (work.may_offer) {
    may_offer_ = true;
    work.input_reach = reach_for_all(call.input, extent.input * bytes);
    work.output_reach = reach_for_all(call.output, extent.output * bytes);
  }
  if (plan.routes != nullptr) {
    work.size += sizeof(kernels::Schedule) + plan.routes->steps.size() * sizeof(kernels::Step);
    if (plan.routes->follows_orders) plan.schedule.orders = rank.ring_orders;
  }
  works_.push_back({work, plan, extent.input * bytes, extent.output * bytes});
}

// All-to-all, gather and scatter are transfers between pairs of ranks.
void Batch::add_exchanges(const Call& call, std::uint64_t bytes) {
  const int rank = resources().rank;
  const bool to_all = call.collective == Collective::all_to_all;
  const std::uint32_t tag = tag_of(call.collective, call.type, to_all ? 0 : call.root);
  const auto moves = [&](int from, int to) {
    return to_all || (call.collective == Collective::gather ? to : from) == call.root;
  };
  const auto input_for = [&](int peer) {
    return bytes_at(call.input, call.collective == Collective::gather ? 0 : peer * bytes);
  };
  const auto output_for = [&](int peer) {
    return bytes_at(call.output, call.collective == Collective::scatter ? 0 : peer * bytes);
  };
  const bool in_place = to_all && call.input == call.output;

  for (int peer = 0; peer < resources().job().ranks; ++peer) {
    if (peer == rank) {
      if (moves(rank, rank)) add_local(output_for(rank), input_for(rank), bytes);
      continue;
    }
    // In place, a pair's send and receive must share a launch, and so a stage.
    Counts& counts = counts_[peer];
    if (to_all) counts.sent = counts.received = std::max(counts.sent, counts.received);
    if (moves(rank, peer)) {
      kernels::Transfer& send = add_transfer(Direction::send, peer, input_for(peer), bytes, tag).transfer;
      if (in_place) send.reach = kernels::kUnreachable;
    }
    if (moves(peer, rank))
      add_transfer(Direction::receive, peer, output_for(peer), bytes, tag).transfer.replaces = in_place;
  }
}

PlannedTransfer& Batch::add_transfer(Direction direction, int peer, const void* data, std::uint64_t bytes,
                                     std::uint32_t tag) {
  const schedule::Job& job = resources().job();
  const transport::Links& links = *resources().links;
  const bool has_lines = !job.on_cpus && links.shape({peer}).line_data > 0;
  const schedule::Spread spread =
      schedule::spread_of(bytes, links.lanes(peer), has_lines || direction == Direction::local);
  const bool lines_only = job.protocol.forced(Collective::send) == ProtocolChoice::low_latency;
  const bool offers =
      direction == Direction::send && !is_errand(links.shape({peer}), std::min(spread.share_bytes, bytes));
  may_offer_ = may_offer_ || offers;
  const kernels::Transfer transfer = {
      .data = bytes_at(data),
      .bytes = bytes,
      .share_bytes = spread.share_bytes,
      .tag = tag,
      .reach = offers ? reach_for(peer, data, bytes) : kernels::kUnreachable,
      .lanes = static_cast<std::uint8_t>(spread.lanes),
      .lines_only = lines_only,
  };
  const std::uint64_t nth = direction == Direction::send ? counts_[peer].sent++ : counts_[peer].received++;
  return transfers_.emplace_back(
      PlannedTransfer{transfer, direction, nth == 0, peer,
                      nth * job.ranks + schedule::turn_of(resources().rank, peer, job.ranks)});
}

void Batch::add_local(void* to, const void* from, std::uint64_t bytes) {
  if (to != from && bytes > 0)
    add_transfer(Direction::local, resources().rank, to, bytes, 0).transfer.source = bytes_at(from);
}

void Batch::pair_own_transfers() {
  if (own_sends_.size() != own_receives_.size()) {
    fail(Status::invalid_usage,
         "rank {} has {} sends to itself and {} receives from itself in one group: each needs the other",
         resources().rank, own_sends_.size(), own_receives_.size());
  }
  for (std::size_t i = 0; i < own_sends_.size(); ++i) {
    const std::uint64_t sent = own_sends_[i].count * size_of(own_sends_[i].type);
    const std::uint64_t received = own_receives_[i].count * size_of(own_receives_[i].type);
    if (sent != received)
      fail(Status::invalid_usage, "rank {} sends {} bytes to itself, but receives {}", resources().rank, sent,
           received);
    add_local(own_receives_[i].output, own_sends_[i].input, sent);
  }
}

void Batch::spread_collectives() {
  int next = 0;
  std::uint32_t moved = 0;
  for (PlannedWork& planned : works_) {
    planned.work.first_channel = static_cast<std::uint8_t>(next);
    if (next != 0 || moved != 0) {
      planned.plan = schedule::narrowed(planned.plan, planned.work.bytes, resources().job());
      planned.work.channels = static_cast<std::uint8_t>(planned.plan.channels);
      planned.work.share_bytes = planned.plan.share_bytes;
      // A rank that groups otherwise must not take this call for an earlier one of the same shape.
      planned.work.signature = kernels::mix(planned.work.signature, ++moved);
    }
    next = (next + planned.plan.channels) % resources().job().channels;
  }
}

kernels::Reach Batch::reach_for_all(const void* buffer, std::uint64_t bytes) const {
  const Resources& rank = resources();
  if (bytes == 0) return kernels::kSameAddress;
  return reach_of(rank, buffer, bytes, rank.roster.is_one_process(), rank.roster.is_one_device());
}

kernels::Reach Batch::reach_for(int peer, const void* buffer, std::uint64_t bytes) const {
  const Resources& rank = resources();
  if (!rank.job().zero_copy || rank.links->path(peer) != transport::Path::peer_access)
    return kernels::kUnreachable;
  return reach_of(rank, buffer, bytes, rank.roster.same_process(rank.rank, peer),
                  rank.roster.same_device(rank.rank, peer));
}

}  // namespace tutti::comm
