#include "schedule/planner.hpp"

#include <algorithm>
#include <utility>

#include "kernels/shares.hpp"

namespace tutti::schedule {
namespace {

using kernels::divide_up;
using kernels::round_up;

// One shot sends each byte to every peer, and twice over with its flags. It wins while a rank sends less than
// this; on a CPU, while the message is smaller than this.
constexpr std::uint64_t kOneShotTraffic = 256 << 10;
constexpr std::uint64_t kCpuOneShotBytes = 256;

// The traffic that makes another channel worth its block.
constexpr std::uint64_t kOneShotPerChannel = 4 << 10;
constexpr std::uint64_t kTwoShotPerChannel = 16 << 10;
constexpr std::uint64_t kNetworkPerChannel = 128 << 10;

constexpr std::uint64_t kSmallestSlice = 32 << 10;

// Shares start at a pack, and long ones at a cache line.
std::uint64_t share_for(std::uint64_t chunk_bytes, int channels) {
  const std::uint64_t share = divide_up<std::uint64_t>(chunk_bytes, channels);
  return round_up<std::uint64_t>(share, share > kernels::kInboxData ? 512 : 16);
}

std::uint64_t chunk_bytes(const Shape& shape, int chunks) {
  return kernels::has_chunk_per_rank(shape.collective) ? shape.bytes
                                                       : divide_up<std::uint64_t>(shape.bytes, chunks);
}

Steps alone(const Shape& shape) {
  Steps steps;
  shape.op == Operator::premul_sum ? steps.receive_reduce(0, {}) : steps.keep_send({}, 0);
  return steps;
}

Steps along(const Ring& ring, const Shape& shape, bool as_chain) {
  Steps steps;
  switch (shape.collective) {
    case Collective::all_reduce:
      (as_chain ? chain_all_reduce : ring_all_reduce)(ring, steps);
      break;
    case Collective::reduce_scatter:
      (as_chain ? chain_reduce_scatter : ring_reduce_scatter)(ring, steps);
      break;
    case Collective::reduce:
      (as_chain ? chain_reduce : ring_reduce)(ring, shape.root, steps);
      break;
    case Collective::broadcast:
      ring_broadcast(ring, shape.root, steps);
      break;
    default:
      ring_all_gather(ring, steps);
  }
  return steps;
}

Routes pack(const std::vector<Steps>& per_route) {
  Routes routes{.count = static_cast<int>(per_route.size())};
  std::size_t longest = 0;
  for (const Steps& steps : per_route) longest = std::max(longest, steps.list().size());
  for (const Steps& steps : per_route) {
    std::uint64_t moves = 0;
    for (const kernels::Step& step : steps.list()) {
      routes.steps.push_back(step);
      routes.longest_lag = std::max(routes.longest_lag, step.lag);
      moves += step.repeat;
    }
    routes.steps.resize(round_up(routes.steps.size(), longest));
    routes.moves_per_round = std::max(routes.moves_per_round, moves);
  }
  return routes;
}

}  // namespace

Planner::Planner(Job job, int rank) : job_(std::move(job)), rank_(rank) {
  for (int route = 0; route < job_.routes(); ++route)
    rings_.emplace_back(ring_order(job_, route), rank_, Role::ring);
  if (job_.reproducible) chain_.emplace(rank_order(job_), rank_, Role::chain);
}

Plan Planner::plan(const Shape& shape) {
  if (!is_direct(shape.collective)) return stepwise(shape, routes_for(shape));
  if (const std::optional<Plan> plan = one_shot(shape)) return *plan;
  return two_shot(shape);
}

Roles Planner::roles() const {
  Roles roles = 0;
  for (const Collective collective : {Collective::all_reduce, Collective::reduce, Collective::reduce_scatter,
                                      Collective::all_gather, Collective::broadcast}) {
    if (job_.ranks > 1 && !is_direct(collective))
      roles |= bit_of(chain_ && reduces(collective) ? Role::chain : Role::ring);
  }
  return roles;
}

int Planner::peer(int channel, Role role, bool sending) const {
  const Ring& ring = role == Role::chain ? chain_.value() : rings_[channel % rings_.size()];
  return sending ? ring.next() : ring.previous();
}

std::vector<std::int32_t> Planner::ring_orders() const {
  std::vector<std::int32_t> orders;
  for (const Ring& ring : rings_) orders.insert(orders.end(), ring.order().begin(), ring.order().end());
  if (std::ranges::is_sorted(orders)) orders.clear();
  return orders;
}

bool Planner::is_direct(Collective collective) const {
  return job_.direct && job_.ranks > 1 && job_.algorithm.allows(collective, AlgorithmChoice::direct);
}

int Planner::channels_for(std::uint64_t bytes, std::uint64_t per_channel) const {
  return static_cast<int>(
      std::clamp<std::uint64_t>(divide_up(bytes, per_channel), job_.min_channels, job_.channels));
}

std::optional<Plan> Planner::one_shot(const Shape& shape) const {
  const ProtocolChoice protocol = job_.protocol.forced(shape.collective);
  const std::uint64_t own_limit = job_.on_cpus ? kCpuOneShotBytes : kOneShotTraffic / (job_.ranks - 1);
  const std::uint64_t limit = job_.one_shot_bytes >= 0 ? job_.one_shot_bytes : own_limit;
  if (protocol == ProtocolChoice::simple || (protocol == ProtocolChoice::automatic && shape.bytes > limit))
    return std::nullopt;

  const std::uint64_t senders = shape.collective == Collective::broadcast ? 1 : job_.ranks;
  const std::uint64_t room = kernels::kInboxData / senders / 16 * 16;
  if (shape.bytes > room * job_.channels) return std::nullopt;
  const int channels = channels_for(shape.bytes, std::min(room, kOneShotPerChannel / job_.ranks));
  return Plan{kernels::Algorithm::one_shot, channels, share_for(shape.bytes, channels)};
}

Plan Planner::two_shot(const Shape& shape) const {
  const std::uint64_t chunk = chunk_bytes(shape, kernels::owner_count(shape.collective, job_.ranks));
  const int channels = channels_for(chunk, kTwoShotPerChannel / job_.ranks);
  const std::uint64_t share = share_for(chunk, channels);
  return {kernels::Algorithm::two_shot, channels, share,
          divide_up<std::uint64_t>(share, job_.slot_bytes) + 1};
}

Plan Planner::stepwise(const Shape& shape, const Routes& routes) const {
  // Within a host, partial results keep their precision. Between hosts that would cost too much bandwidth.
  const bool wide = job_.ranks > 1 && reduces(shape.collective) && is_narrow(shape.type) &&
                    (job_.reproducible || job_.hosts.size() == 1);
  const std::uint64_t growth = wide ? sizeof(float) / size_of(shape.type) : 1;
  const std::uint64_t chunk = chunk_bytes(shape, routes.chunks);
  const int channels =
      channels_for(chunk, (job_.hosts.size() > 1 ? kNetworkPerChannel : kernels::kMaxLinkLineData) / growth);
  const std::uint64_t share = share_for(chunk, channels);

  std::uint64_t slice = job_.step_slot_bytes / growth;
  // With one chunk, only slices keep all the hops busy at once.
  if (routes.chunks == 1)
    slice = std::min(slice, std::max(kSmallestSlice, round_up<std::uint64_t>(share / job_.ranks, 512)));
  if (job_.protocol.forced(shape.collective) == ProtocolChoice::low_latency)
    slice = std::min(slice, kernels::kMaxLinkLineData / growth);
  if (job_.ranks == 1) slice = 1U << 30;
  const std::uint64_t rounds = divide_up(share, slice * kSlicesPerStep);

  const kernels::Schedule schedule = {
      .chunks = static_cast<std::uint32_t>(routes.chunks),
      .slice_bytes = static_cast<std::uint32_t>(slice),
      .rounds = static_cast<std::uint32_t>(rounds + routes.longest_lag),
      .slices = kSlicesPerStep,
      .routes = static_cast<std::uint8_t>(routes.count),
      .steps = static_cast<std::uint8_t>(routes.steps.size() / routes.count),
      .wide = wide,
  };
  return {kernels::Algorithm::steps, channels, share, rounds * routes.moves_per_round, &routes, schedule};
}

const Routes& Planner::routes_for(const Shape& shape) {
  // A lone rank has no use for the root, and its steps depend on the operator instead.
  const int variant = job_.ranks > 1 ? shape.root : static_cast<int>(shape.op);
  Routes& routes = routes_[{shape.collective, variant}];
  if (!routes.steps.empty()) return routes;

  const bool as_chain = chain_ && reduces(shape.collective);
  std::vector<Steps> per_route;
  if (job_.ranks == 1) {
    per_route.push_back(alone(shape));
  } else if (as_chain) {
    per_route.push_back(along(*chain_, shape, true));
  } else {
    for (const Ring& ring : rings_) per_route.push_back(along(ring, shape, false));
  }
  routes = pack(per_route);
  const bool per_rank = kernels::has_chunk_per_rank(shape.collective);
  routes.chunks = per_rank || (shape.collective == Collective::all_reduce && !as_chain) ? job_.ranks : 1;
  routes.follows_orders = per_rank && !as_chain;
  return routes;
}

}  // namespace tutti::schedule
