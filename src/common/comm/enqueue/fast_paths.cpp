#include "comm/enqueue/fast_paths.hpp"

#include <algorithm>
#include <bit>

#include "abi/shares.hpp"
#include "schedule/transfer.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;
using kernels::P2pPair;

// With the transfers themselves, they fit any program.
constexpr std::size_t kMostShortTransfers = 24;
constexpr std::size_t kMostPairs = 32;

// Fast paths ring no doorbells.
bool may_take_fast_paths(const Resources& resources) { return resources.links->doorbells().all() == nullptr; }

bool is_steps_ll_sum(const kernels::Work& work) {
  return work.op == Operator::sum && (work.type == DataType::float32 || work.type == DataType::float16 ||
                                      work.type == DataType::bfloat16);
}

// Adds a stripe of a transfer to its channel's pair. Returns false if that has no room for it.
bool assign(const Resources& resources, const PlannedTransfer& planned, int stripe,
            std::vector<P2pPair>& pairs) {
  const kernels::Transfer& transfer = planned.transfer;
  const int channel =
      (schedule::first_channel_of(resources.layout(), resources.rank, planned.peer) + stripe) %
      resources.layout().channels;
  auto pair = std::ranges::find(pairs, channel, &P2pPair::channel);
  if (pair == pairs.end()) pair = pairs.insert(pair, P2pPair{.channel = static_cast<std::uint8_t>(channel)});

  const bool sending = planned.direction == Direction::send;
  const bool is_local = planned.direction == Direction::local;
  P2pPair::Half& half = sending ? pair->send : pair->receive;
  if (half.bytes != 0 || pair->is_local || (is_local && pair->send.bytes != 0)) return false;
  const std::uint64_t begin = stripe * transfer.share_bytes;
  half = {.data = transfer.data + begin,
          .link = is_local ? 0
                           : resources.links->index_of(
                                 {planned.peer, sending, transport::LinkUse::transfers, stripe}),
          .bytes = static_cast<std::uint32_t>(std::min(transfer.share_bytes, transfer.bytes() - begin)),
          .label = static_cast<std::uint32_t>(transfer.label),
          .signature = transfer.signature};
  pair->is_local = is_local;
  if (is_local) pair->send.data = const_cast<std::byte*>(transfer.source) + begin;
  return pairs.size() <= kMostPairs;
}

bool fits_ll(const Resources& resources, const PlannedTransfer& planned) {
  const kernels::Transfer& transfer = planned.transfer;
  const std::uint64_t share = std::min(transfer.share_bytes, transfer.bytes());
  const std::uint64_t room = planned.direction == Direction::local
                                 ? kernels::kMaxLinkLLBytes
                                 : resources.links->shape({planned.peer}).ll_bytes;
  return share > 0 && share <= room;
}

}  // namespace

kernels::FastPath direct_fast_path(const Resources& resources, std::span<const PlannedWork> works) {
  const schedule::CommLayout& layout = resources.layout();
  const auto is_short = [&](const PlannedWork& planned) {
    const kernels::Work& work = planned.work;
    return kernels::uses_ll(work.algorithm) &&
           kernels::has_fast_shots(layout.ranks, work.collective, work.type, work.op);
  };
  if (works.empty() || !std::ranges::all_of(works, is_short) || !may_take_fast_paths(resources))
    return kernels::FastPath::none;
  const kernels::Work& first = works.front().work;
  const bool is_lone = works.size() == 1 && first.algorithm == kernels::Algorithm::one_shot_ll &&
                       first.share_bytes <= kernels::kSingleShotBytes &&
                       first.first_channel + first.channels <= layout.channels;
  return is_lone ? kernels::FastPath::ll_single : kernels::FastPath::ll_batch;
}

kernels::ShotProgram shot_program(const Resources& resources) {
  const int ranks = resources.layout().ranks;
  kernels::ShotProgram program = {.area_bytes = resources.layout().area_bytes()};
  for (int distance = 0; distance < kernels::kFastPathRanks; ++distance)
    program.arenas[distance] = resources.links->arena((resources.rank + distance) % ranks);
  return program;
}

std::optional<kernels::StepsLLProgram> steps_ll_program(const Resources& resources,
                                                        const PlannedWork& planned) {
  const kernels::Work& work = planned.work;
  const kernels::Schedule& schedule = planned.plan.schedule;
  const schedule::Routes* routes = planned.plan.routes;
  if (routes == nullptr || routes->ends == 0 || routes->count > kernels::kStepsLLRoutes ||
      schedule.rounds != 1 || !may_take_fast_paths(resources))
    return std::nullopt;
  if (work.first_channel + work.channels > resources.layout().channels ||
      work.share_bytes * work.channels * schedule.chunks > INT32_MAX)
    return std::nullopt;
  const bool sums = reduces(work.collective);
  if (sums && schedule.wide != (partial_growth(work.type, work.op) > 1)) return std::nullopt;
  if (sums && !is_steps_ll_sum(work)) return std::nullopt;
  // A sum travels as float32.
  const std::uint64_t slice = std::min<std::uint64_t>(work.share_bytes, schedule.slice_bytes) *
                              (sums ? sizeof(float) / size_of(work.type) : 1);
  bool fits = slice <= kernels::kStepsLLElements * sizeof(float);
  if (fits && !resources.links->moves_without_proxy()) {
    schedule::each_role(routes->load_of(work.first_channel).ends, [&](int end) {
      const transport::LinkId link =
          resources.links->link_at(kernels::schedule_link(work.first_channel, 0, false) + end);
      fits = fits && slice <= resources.links->shape(link).ll_bytes;
    });
  }
  if (!fits) return std::nullopt;

  const kernels::Range second = kernels::share_of(work, 1, 0);
  const std::uint64_t count_stride = std::min(second.input, second.output);
  kernels::StepsLLProgram program = {
      .links = resources.link_states,
      .longest_slice = static_cast<std::uint32_t>(slice),
      .has_proxy = resources.links->moves_without_proxy() ? 0U : 1U,
      .count_stride = static_cast<std::uint32_t>(count_stride),
      .input_stride = static_cast<std::uint32_t>(second.input - count_stride),
      .output_stride = static_cast<std::uint32_t>(second.output - count_stride)};
  std::ranges::transform(routes->loads, program.ends, &schedule::LinkLoad::ends);
  return program;
}

void find_p2p_pairs(const Resources& resources, std::span<const PlannedTransfer> transfers,
                    std::vector<P2pPair>& pairs) {
  pairs.clear();
  if (transfers.size() > kMostShortTransfers || !may_take_fast_paths(resources)) return;
  for (const PlannedTransfer& planned : transfers) {
    if (!fits_ll(resources, planned)) return pairs.clear();
    for (int stripe = 0; stripe < planned.transfer.stripes; ++stripe) {
      if (!assign(resources, planned, stripe, pairs)) return pairs.clear();
    }
  }
}

bool suit_p2p_fast(const Resources& resources, std::span<const PlannedTransfer> transfers) {
  const transport::Links& links = *resources.links;
  return !transfers.empty() && may_take_fast_paths(resources) &&
         std::ranges::all_of(transfers, [&](const PlannedTransfer& planned) {
           const kernels::Transfer& transfer = planned.transfer;
           const transport::LinkShape link = links.shape({planned.peer});
           const std::uint64_t share = std::min(transfer.share_bytes, transfer.bytes());
           // A link without packets needs the waiting kernel's help: with copy engines, or on a CPU rank's
           // network.
           const bool is_unaided =
               link.ll_bytes > 0 || links.path(planned.peer) <= transport::Path::peer_access;
           return is_unaided && is_short_share(link, share) && (!transfer.ll_only || share <= link.ll_bytes);
         });
}

}  // namespace tutti::comm
