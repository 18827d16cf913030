#include "comm/shortcuts.hpp"

#include <algorithm>

#include "schedule/transfer.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;
using kernels::Errand;

// With the transfers themselves, they fit any program.
constexpr std::size_t kMostShortTransfers = 24;
constexpr std::size_t kMostErrands = 32;

// Shortcuts ring no bells.
bool may_take_shortcuts(const Resources& resources) { return resources.links->bells().all() == nullptr; }

bool is_plain(const kernels::Work& work) {
  if (!reduces(work.collective)) return true;
  if (size_of(work.type) == 1 || work.type == DataType::float64) return false;
  return work.op == Operator::sum || (work.op == Operator::avg && is_floating(work.type));
}

// Adds a lane of a transfer to its channel's errand. Returns false if that has no room for it.
bool assign(const Resources& resources, const PlannedTransfer& planned, int lane,
            std::vector<Errand>& errands) {
  const kernels::Transfer& transfer = planned.transfer;
  const int channel = (schedule::first_channel_of(resources.job(), resources.rank, planned.peer) + lane) %
                      resources.job().channels;
  auto errand = std::ranges::find(errands, channel, &Errand::channel);
  if (errand == errands.end())
    errand = errands.insert(errand, Errand{.channel = static_cast<std::uint8_t>(channel)});

  const bool sending = planned.direction == Direction::send;
  const bool is_local = planned.direction == Direction::local;
  Errand::Half& half = sending ? errand->send : errand->receive;
  if (half.bytes != 0 || errand->is_local || (is_local && errand->send.bytes != 0)) return false;
  const std::uint64_t begin = lane * transfer.share_bytes;
  half = {.data = transfer.data + begin,
          .link = is_local ? 0
                           : resources.links->index_of(
                                 {planned.peer, sending, transport::LinkId::kTransfers, lane}),
          .bytes = static_cast<std::uint32_t>(std::min(transfer.share_bytes, transfer.bytes - begin)),
          .whole_bytes = static_cast<std::uint32_t>(transfer.bytes),
          .tag = transfer.tag};
  errand->is_local = is_local;
  if (is_local) errand->send.data = const_cast<std::byte*>(transfer.source) + begin;
  return errands.size() <= kMostErrands;
}

bool fits_lines(const Resources& resources, const PlannedTransfer& planned) {
  const kernels::Transfer& transfer = planned.transfer;
  const std::uint64_t share = std::min(transfer.share_bytes, transfer.bytes);
  const std::uint64_t room = planned.direction == Direction::local
                                 ? kernels::kMaxLinkLineData
                                 : resources.links->shape({planned.peer}).line_data;
  return share > 0 && share <= room && !transfer.replaces;
}

}  // namespace

std::optional<kernels::ShotProgram> shot_shortcut(const Resources& resources, const kernels::Work& work) {
  const int ranks = resources.job().ranks;
  if (work.algorithm != kernels::Algorithm::one_shot || ranks > kernels::kShortShotRanks ||
      work.first_channel != 0 || work.share_bytes > kernels::kShortShotBytes || !is_plain(work) ||
      !may_take_shortcuts(resources)) {
    return std::nullopt;
  }
  const auto all = static_cast<std::uint8_t>((1U << ranks) - 1);
  const auto root = static_cast<std::uint8_t>(1U << work.root);
  const bool is_broadcast = work.collective == Collective::broadcast;
  kernels::ShotProgram program = {
      .area_bytes =
          static_cast<std::uint32_t>(kernels::channel_area_bytes(ranks, resources.job().slot_bytes)),
      .place_bytes = static_cast<std::uint16_t>(is_broadcast ? 0 : work.share_bytes),
      .senders = is_broadcast ? root : all,
      .receivers = work.collective == Collective::reduce ? root : all,
      .work = work,
  };
  for (int distance = 0; distance < ranks; ++distance)
    program.arenas[distance] = resources.links->arena((resources.rank + distance) % ranks);
  return program;
}

void find_errands(const Resources& resources, std::span<const PlannedTransfer> transfers,
                  std::vector<Errand>& errands) {
  errands.clear();
  if (transfers.size() > kMostShortTransfers || !may_take_shortcuts(resources)) return;
  for (const PlannedTransfer& planned : transfers) {
    if (!fits_lines(resources, planned)) return errands.clear();
    for (int lane = 0; lane < planned.transfer.lanes; ++lane) {
      if (!assign(resources, planned, lane, errands)) return errands.clear();
    }
  }
}

}  // namespace tutti::comm
