#include "comm/enqueue/encoder.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "abi/shares.hpp"
#include "comm/enqueue/fast_paths.hpp"
#include "schedule/transfer.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;

constexpr std::uint64_t kWideBlockBytes = 48 << 10;
// A channel's mask has a bit for each.
constexpr std::size_t kMostWorks = 64;
static_assert(sizeof(kernels::ShotProgram) + sizeof(kernels::Work) +
                  kernels::kMaxSegments * sizeof(kernels::Range) +
                  kernels::kMaxChannels * sizeof(std::uint64_t) <=
              kernels::kGpuProgramBytes);
static_assert(sizeof(kernels::P2pFastProgram) +
                  kernels::kMaxPeers * (sizeof(kernels::Queue) + sizeof(kernels::Transfer)) <=
              kernels::kGpuProgramBytes);

int first_channel_of(const Resources& rank, const PlannedTransfer& planned) {
  return schedule::first_channel_of(rank.layout(), rank.rank, planned.peer);
}

}  // namespace

std::uint64_t channel_bits(int first, int count, int all) {
  const auto lowest = [](int bits) { return bits >= 64 ? ~0ULL : (1ULL << bits) - 1; };
  return (lowest(count) << first | (first + count > all ? lowest(first + count - all) : 0)) & lowest(all);
}

std::uint64_t Cut::channels() const {
  const int all = rank->layout().channels;
  if (all == 1) return 1;
  std::uint64_t bits = 0;
  for (const PlannedWork& planned : works)
    bits |= channel_bits(planned.work.first_channel, planned.work.channels, all);
  for (const PlannedTransfer& planned : transfers)
    bits |= channel_bits(first_channel_of(*rank, planned), planned.transfer.stripes, all);
  // A collective that leaves this rank nothing to do still counts.
  return bits != 0 ? bits : 1;
}

std::size_t Cut::queues() const {
  std::size_t count = 0;
  for (std::size_t i = 0; i < transfers.size(); ++i)
    count += i == 0 || !transfers[i].shares_queue_with(transfers[i - 1]) ? 1 : 0;
  return count;
}

std::size_t Cut::bytes() const {
  std::size_t total = sizeof(kernels::Part) + queues() * sizeof(kernels::Queue) +
                      transfers.size() * sizeof(kernels::Transfer);
  for (const PlannedWork& planned : works) total += planned.work.size;
  return total;
}

// Blocks do not wait for each other, so only the end of a program orders calls on several channels.
std::size_t works_in_program(const Resources& rank, std::span<const PlannedWork> works,
                             std::size_t capacity) {
  const int channels = rank.layout().channels;
  std::size_t bytes =
      sizeof(kernels::ShotProgram) + channels * sizeof(std::uint64_t) + works.front().work.size;
  std::size_t count = 1;
  for (; count < std::min(works.size(), kMostWorks) && works[count - 1].work.segments == 0; ++count) {
    bytes += works[count].work.size;
    if (bytes > capacity || (channels > 1 && works[count].after >= works.front().position)) break;
  }
  return count;
}

void Encoder::write(std::span<const Cut> cuts) {
  start(cuts.size());
  host_threads_ = static_cast<int>(cuts.front().rank->settings.cpu_block_threads);
  if (cuts.size() == 1) fast_path_ = write_fast_path(cuts.front());
  for (std::size_t i = 0; i < cuts.size(); ++i) write_part(i, cuts[i], cuts[i].channels());
  if (fast_path_ == kernels::FastPath::ll_batch) write_shot_masks(cuts.front());
}

void Encoder::write_task(const Cut& cut, std::uint64_t channels) {
  start(1);
  write_part(0, cut, channels);
}

kernels::Launch Encoder::launch(kernels::Pass pass) {
  program_.put(0, kernels::Preamble{.words = static_cast<std::uint16_t>(program_.size() / 8),
                                    .pass = pass,
                                    .fast_path = fast_path_,
                                    .is_wide = is_wide(),
                                    .is_direct = is_direct_});
  return {program_.data(), program_.size(), blocks_, host_threads_};
}

// A wide block must wait for a multiprocessor that is wholly free, which only enough data repays.
bool Encoder::is_wide() const {
  return fast_path_ == kernels::FastPath::none && may_be_wide_ && bytes_ >= kWideBlockBytes * blocks_;
}

void Encoder::start(std::size_t parts) {
  program_.clear();
  program_.skip(sizeof(kernels::Preamble) + parts * sizeof(kernels::Part));
  fast_path_ = kernels::FastPath::none;
  blocks_ = 0;
  waits_ = 0;
  bytes_ = 0;
  may_be_wide_ = true;
  is_direct_ = true;
}

// A fast path's program starts with a struct of its own, which has room for the preamble and the part.
kernels::FastPath Encoder::write_fast_path(const Cut& cut) {
  const Resources& rank = *cut.rank;
  const auto start_with = [&](const auto& head, kernels::FastPath fast_path) {
    program_.clear();
    program_.append(head);
    return fast_path;
  };
  // The two leanest count no votes.
  const bool proposes = cut.proposal != 0;
  if (const kernels::FastPath shots = direct_fast_path(rank, cut.works); shots != kernels::FastPath::none)
    return start_with(shot_program(rank), proposes ? kernels::FastPath::ll_batch : shots);
  if (const auto steps =
          cut.works.size() == 1 && !proposes ? steps_ll_program(rank, cut.works.front()) : std::nullopt)
    return start_with(*steps, kernels::FastPath::steps_ll);
  find_p2p_pairs(rank, cut.transfers, pairs_);
  if (!pairs_.empty()) {
    start_with(kernels::P2pLLProgram{.links = rank.link_states}, kernels::FastPath::p2p_ll);
    for (const kernels::P2pPair& pair : pairs_) program_.append(pair);
    return kernels::FastPath::p2p_ll;
  }
  if (cut.queues() == cut.transfers.size() && suit_p2p_fast(rank, cut.transfers))
    return start_with(kernels::P2pFastProgram{.links = rank.link_states}, kernels::FastPath::p2p_fast);
  return kernels::FastPath::none;
}

void Encoder::write_part(std::size_t index, const Cut& cut, std::uint64_t channels) {
  const schedule::CommLayout& layout = cut.rank->layout();
  const int first = std::countr_zero(channels);
  const int blocks = static_cast<int>(std::bit_width(channels)) - first;
  const bool has_gaps = fast_path_ == kernels::FastPath::p2p_fast || fast_path_ == kernels::FastPath::p2p_ll;
  const std::uint64_t served = has_gaps ? channels : channel_bits(first, blocks, layout.channels);
  const bool has_checkpoint = cut.after.checkpoint.calls > cut.before.calls;
  kernels::Part part = {.state = cut.rank->state(),
                        .step = cut.after.all - cut.before,
                        .checkpoint = has_checkpoint ? cut.after.checkpoint - cut.before : kernels::Tally{},
                        .idle_channels = ~served,
                        .proposal = cut.proposal,
                        .rank = cut.rank->rank,
                        .ranks = layout.ranks,
                        .work_offset = static_cast<std::uint32_t>(program_.size()),
                        .calls = static_cast<std::uint16_t>(cut.works.size()),
                        .channels = static_cast<std::uint8_t>(layout.channels),
                        .first_channel = static_cast<std::uint8_t>(first),
                        .blocks = static_cast<std::uint8_t>(blocks),
                        .condition = cut.condition,
                        .has_doorbells = cut.rank->links->doorbells().all() != nullptr};
  may_be_wide_ = may_be_wide_ && layout.has_wide_blocks;
  write_works(cut);
  write_transfers(cut, part);
  program_.put(sizeof(kernels::Preamble) + index * sizeof part, part);
  if (fast_path_ == kernels::FastPath::p2p_fast) write_p2p_channels(channels);
  blocks_ += std::popcount(served);
}

void Encoder::write_p2p_channels(std::uint64_t channels) {
  for (int block = 0; channels != 0; channels &= channels - 1)
    program_.put(offsetof(kernels::P2pFastProgram, channels) + block++,
                 static_cast<std::uint8_t>(std::countr_zero(channels)));
}

void Encoder::write_shot_masks(const Cut& cut) {
  if (cut.works.size() == 1) return;
  const int channels = cut.rank->layout().channels;
  std::array<std::uint64_t, kernels::kMaxChannels> masks{};
  for (std::size_t item = 0; item < cut.works.size(); ++item) {
    const kernels::Work& work = cut.works[item].work;
    for (int stripe = 0; stripe < work.channels; ++stripe)
      masks[(work.first_channel + stripe) % channels] |= 1ULL << item;
  }
  for (int channel = 0; channel < channels; ++channel) program_.append(masks[channel]);
}

void Encoder::write_works(const Cut& cut) {
  for (const PlannedWork& planned : cut.works) {
    kernels::Work work = planned.work;
    work.signature -= cut.before.hash;
    program_.append(work);
    for (const kernels::Range& segment : planned.segments) program_.append(segment);
    is_direct_ = is_direct_ && work.algorithm == kernels::Algorithm::two_shot_simple &&
                 kernels::is_common(work.collective, work.type, work.op);
    waits_ += planned.plan.waits;
    bytes_ += std::max(planned.input_bytes, planned.output_bytes);
    if (planned.plan.routes == nullptr) continue;
    program_.append(planned.plan.schedule);
    for (const kernels::Step& step : planned.plan.routes->in_program()) program_.append(step);
  }
}

void Encoder::write_transfers(const Cut& cut, kernels::Part& part) {
  const transport::Links& links = *cut.rank->links;
  part.queue_offset = program_.size();
  program_.skip(cut.queues() * sizeof(kernels::Queue));
  std::uint64_t most_waits = 0;
  for (auto next = cut.transfers.begin(); next != cut.transfers.end();) {
    const PlannedTransfer& head = *next;
    const transport::LinkId link = {head.peer, head.direction == Direction::send};
    kernels::Queue queue = {
        .first_link = head.direction == Direction::local ? 0 : links.index_of(link),
        .transfer_offset = static_cast<std::uint32_t>(program_.size()),
        .peer = head.peer,
        .first_channel = static_cast<std::uint8_t>(first_channel_of(*cut.rank, head)),
        .direction = head.direction,
        .takes_offers = links.path(head.peer) == transport::Path::peer_access,
    };
    const transport::LinkShape shape = links.shape(link);
    const bool is_on_network = links.path(head.peer) == transport::Path::network;
    is_direct_ = is_direct_ && !is_on_network;
    std::uint64_t slots = 0;
    for (; next != cut.transfers.end() && next->shares_queue_with(head); ++next) {
      const kernels::Transfer& transfer = next->transfer;
      program_.append(transfer);
      ++queue.transfers;
      queue.shows_buffers = queue.shows_buffers || (is_on_network && transfer.reach != kernels::kUnreachable);
      bytes_ += transfer.bytes();
      queue.stripes = std::max(queue.stripes, transfer.stripes);
      slots += 1 + std::min(transfer.bytes(), transfer.share_bytes) / shape.slot_bytes;
    }
    if (head.direction != Direction::local)
      most_waits = std::max(most_waits, kernels::divide_up<std::uint64_t>(slots, shape.slot_count));
    program_.put(part.queue_offset + part.queues++ * sizeof queue, queue);
  }
  waits_ += most_waits;
}

}  // namespace tutti::comm
