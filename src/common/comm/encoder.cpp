#include "comm/encoder.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include <limits>

#include "comm/shortcuts.hpp"
#include "schedule/transfer.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;

// Bounds the search for calls that depend on each other, and the masks and 16-bit counts of a program.
constexpr std::size_t kMostWorks = 64;
constexpr std::size_t kMostTransfers = 1024;
static_assert(2 * sizeof(kernels::ShotProgram) + sizeof(kernels::Work) +
                  kernels::kMaxPieces * sizeof(kernels::Range) +
                  kernels::kMaxChannels * sizeof(std::uint64_t) <=
              kernels::kGpuProgramBytes);
static_assert(sizeof(kernels::ErrandProgram) +
                  kernels::kMaxPeers * (sizeof(kernels::Queue) + sizeof(kernels::Transfer)) <=
              kernels::kGpuProgramBytes);

bool overlap(const std::byte* a, std::uint64_t a_bytes, const std::byte* b, std::uint64_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return a_bytes > 0 && b_bytes > 0 && first < second + b_bytes && second < first + a_bytes;
}

// Blocks do not wait for each other, so calls that share a buffer take separate launches.
bool conflict(const PlannedWork& a, const PlannedWork& b) {
  const auto touches = [](const PlannedWork& writer, const PlannedWork& other) {
    return overlap(writer.work.output, writer.output_bytes, other.work.input, other.input_bytes) ||
           overlap(writer.work.output, writer.output_bytes, other.work.output, other.output_bytes);
  };
  return touches(a, b) || touches(b, a);
}

bool same_queue(const PlannedTransfer& a, const PlannedTransfer& b) {
  return a.peer == b.peer && a.direction == b.direction;
}

bool starts_queue(std::span<const PlannedTransfer> earlier, const PlannedTransfer& transfer) {
  return transfer.is_first || std::ranges::none_of(earlier, [&](const PlannedTransfer& other) {
           return same_queue(other, transfer);
         });
}

// The last of `transfers` is a receive that replaces the buffer of the send just before it.
kernels::Transfer behind_its_send(std::span<const PlannedTransfer> transfers) {
  kernels::Transfer receive = transfers.back().transfer;
  const auto earlier = transfers.first(transfers.size() - 2);
  const PlannedTransfer& send = transfers[earlier.size()];
  for (std::size_t i = 0; !same_queue(transfers[i], send); ++i) {
    receive.replaced_queue += starts_queue(transfers.first(i), transfers[i]) ? 1 : 0;
  }
  receive.replaced_transfer =
      std::ranges::count_if(earlier, [&](const PlannedTransfer& t) { return same_queue(t, send); });
  return receive;
}

// A bit for each of `count` channels from `first` on, of `all`.
std::uint64_t channel_bits(int first, int count, int all) {
  const auto lowest = [](int bits) { return bits >= 64 ? ~0ULL : (1ULL << bits) - 1; };
  return (lowest(count) << first | (first + count > all ? lowest(first + count - all) : 0)) & lowest(all);
}

// A device address.
kernels::Range* stash_of(const Batch& batch) {
  return reinterpret_cast<kernels::Range*>(reinterpret_cast<std::byte*>(batch.resources().state()) +
                                           offsetof(kernels::RankState, pieces));
}

// What follows `taken` in `all`.
template <class T>
std::span<const T> after(const std::vector<T>& all, std::span<const T> taken) {
  return std::span(all).subspan(taken.data() - all.data() + taken.size());
}

template <class T>
void grow(std::span<const T>& span, std::size_t more) {
  span = {span.data(), span.size() + more};
}

}  // namespace

bool Encoder::Cut::is_last() const {
  return after(batch->works(), works).empty() && after(batch->transfers(), transfers).empty();
}

void Encoder::reset(std::span<Batch* const> batches) {
  cuts_.clear();
  for (Batch* batch : batches)
    cuts_.push_back({batch, std::span(batch->works()).first(0), std::span(batch->transfers()).first(0)});
  shortcut_ = kernels::Shortcut::none;
  capacity_ = batches.front()->resources().device.info().max_program_bytes;
}

bool Encoder::advance() {
  if (shortcut_ != kernels::Shortcut::stash) {
    if (std::ranges::all_of(cuts_, &Cut::is_last)) return false;
    for (Cut& cut : cuts_) {
      cut.works = after(cut.batch->works(), cut.works).first(0);
      cut.transfers = after(cut.batch->transfers(), cut.transfers).first(0);
      cut.has_stashed = false;
    }
    if (!take_works()) take_transfers();
  }
  const auto unstashed = std::ranges::find_if(
      cuts_, [&](const Cut& cut) { return stashes() && cut.ends_with_bundle() && !cut.has_stashed; });
  unstashed == cuts_.end() ? write() : write_stash(*unstashed);
  return true;
}

kernels::Launch Encoder::launch(kernels::Pass pass) {
  const kernels::Preamble preamble = {static_cast<std::uint32_t>(program_.size() / 8), pass, shortcut_};
  program_.put(0, preamble);
  return {program_.data(), program_.size(), blocks_,
          static_cast<int>(cuts_.front().batch->resources().settings.cpu_block_threads)};
}

std::size_t Encoder::fixed_bytes() const {
  return sizeof(kernels::Preamble) + std::min(cuts_.size() * sizeof(kernels::Part), capacity_ / 2);
}

std::size_t Encoder::size_of(const PlannedWork& planned) const {
  return planned.work.size - (stashes() ? planned.pieces.size_bytes() : 0);
}

// Takes the next call of every batch, for as long as all of them fit. If not even the first ones do, there
// are dozens of communicators on one stream, and they run one after the other.
bool Encoder::take_works() {
  std::size_t bytes = fixed_bytes();
  if (cuts_.size() == 1)
    bytes += sizeof(kernels::ShotProgram) +
             cuts_.front().batch->resources().job().channels * sizeof(std::uint64_t);
  for (std::size_t taken = 0; taken < kMostWorks; ++taken) {
    std::size_t more = 0;
    bool depends = false;
    for (const Cut& cut : cuts_) {
      const auto rest = after(cut.batch->works(), cut.works);
      if (rest.empty()) continue;
      more += size_of(rest.front());
      depends = depends || cut.ends_with_bundle() ||
                (cut.batch->resources().job().channels > 1 &&
                 std::ranges::any_of(
                     cut.works, [&](const PlannedWork& earlier) { return conflict(earlier, rest.front()); }));
    }
    if (more == 0 || (taken > 0 && (depends || bytes + more > capacity_))) return taken > 0;
    for (Cut& cut : cuts_) {
      const auto rest = after(cut.batch->works(), cut.works);
      if (rest.empty()) continue;
      if (bytes + size_of(rest.front()) > capacity_) return true;
      bytes += size_of(rest.front());
      grow(cut.works, 1);
    }
  }
  return true;
}

// The same, a stage at a time. A stage has at most a send and a receive, or one local transfer, per batch.
void Encoder::take_transfers() {
  constexpr std::uint64_t kNone = std::numeric_limits<std::uint64_t>::max();
  const auto next_in = [](const Cut& cut, std::uint64_t stage) {
    const auto rest = after(cut.batch->transfers(), cut.transfers);
    return rest.first(std::ranges::find_if(rest, [&](const PlannedTransfer& t) { return t.stage != stage; }) -
                      rest.begin());
  };
  const auto new_queues = [](const Cut& cut, std::span<const PlannedTransfer> next) -> std::size_t {
    return std::ranges::count_if(next,
                                 [&](const PlannedTransfer& t) { return starts_queue(cut.transfers, t); });
  };
  const auto bytes_of = [&](const Cut& cut, std::span<const PlannedTransfer> next) {
    return next.size() * sizeof(kernels::Transfer) + new_queues(cut, next) * sizeof(kernels::Queue);
  };

  std::size_t bytes = fixed_bytes() + (cuts_.size() == 1 ? sizeof(kernels::ErrandProgram) : 0);
  // Most groups have one transfer a queue, and fit whole.
  if (Cut& cut = cuts_.front(); cuts_.size() == 1) {
    const auto rest = after(cut.batch->transfers(), cut.transfers);
    cut.queues = rest.size();
    if (rest.size() <= kernels::kMaxPeers && std::ranges::all_of(rest, &PlannedTransfer::is_first))
      return grow(cut.transfers, rest.size());
  }
  for (Cut& cut : cuts_) cut.queues = 0;
  for (bool first = true;; first = false) {
    std::uint64_t stage = kNone;
    for (const Cut& cut : cuts_) {
      const auto rest = after(cut.batch->transfers(), cut.transfers);
      if (!rest.empty()) stage = std::min(stage, rest.front().stage);
    }
    if (stage == kNone) return;
    std::size_t more = 0;
    for (const Cut& cut : cuts_) {
      const auto next = next_in(cut, stage);
      if (cut.queues + new_queues(cut, next) > kernels::kMaxPeers || cut.transfers.size() >= kMostTransfers)
        return;
      more += bytes_of(cut, next);
    }
    if (!first && bytes + more > capacity_) return;
    for (Cut& cut : cuts_) {
      const auto next = next_in(cut, stage);
      bytes += bytes_of(cut, next);
      if (bytes > capacity_) return;
      cut.queues += new_queues(cut, next);
      grow(cut.transfers, next.size());
    }
  }
}

void Encoder::write_stash(Cut& cut) {
  const std::span<const kernels::Range> pieces = cut.works.back().pieces;
  program_.clear();
  program_.append(kernels::StashProgram{.stash = stash_of(*cut.batch), .pieces = pieces.size()});
  for (const kernels::Range& piece : pieces) program_.append(piece);
  shortcut_ = kernels::Shortcut::stash;
  blocks_ = 1;
  cut.has_stashed = true;
}

void Encoder::write() {
  const std::size_t parts = cuts_.size() - std::ranges::count_if(cuts_, &Cut::empty);
  program_.clear();
  program_.append(kernels::Preamble{});
  std::size_t part_at = program_.size();
  program_.skip(parts * sizeof(kernels::Part));
  blocks_ = 0;
  waits_ = 0;
  shortcut_ = cuts_.size() == 1 ? write_shortcut(cuts_.front()) : kernels::Shortcut::none;
  for (const Cut& cut : cuts_) {
    if (cut.empty()) continue;
    const Resources& resources = cut.batch->resources();
    kernels::Part part = {.state = resources.state(),
                          .rank = resources.rank,
                          .ranks = resources.job().ranks,
                          .channels = static_cast<std::uint8_t>(resources.job().channels)};
    std::uint64_t channels = 0;
    write_works(cut, part, channels);
    write_transfers(cut, part, channels);
    part.first_channel = static_cast<std::uint8_t>(std::countr_zero(channels));
    part.blocks = static_cast<std::uint8_t>(std::bit_width(channels) - part.first_channel);
    blocks_ += shortcut_ == kernels::Shortcut::errands ? write_errand_channels(channels) : part.blocks;
    program_.put(part_at, part);
    part_at += sizeof part;
  }
  if (shortcut_ == kernels::Shortcut::shots) write_shot_masks(cuts_.front());
  if (shortcut_ == kernels::Shortcut::short_errands) blocks_ = static_cast<int>(errands_.size());
}

// The program so far has room for the preamble and the part.
kernels::Shortcut Encoder::write_shortcut(const Cut& cut) {
  const Resources& resources = cut.batch->resources();
  const auto start_with = [&](const auto& head, kernels::Shortcut shortcut) {
    program_.clear();
    program_.append(head);
    return shortcut;
  };
  if (const kernels::Shortcut shots = shot_shortcut(resources, cut.works); shots != kernels::Shortcut::none)
    return start_with(shot_program(resources), shots);
  if (const auto relay = cut.works.size() == 1 ? relay_program(resources, cut.works.front()) : std::nullopt)
    return start_with(*relay, kernels::Shortcut::relay);
  find_short_errands(resources, cut.transfers, errands_);
  if (!errands_.empty()) {
    start_with(kernels::ShortErrandProgram{.links = resources.link_states}, kernels::Shortcut::short_errands);
    for (const kernels::ShortErrand& errand : errands_) program_.append(errand);
    return kernels::Shortcut::short_errands;
  }
  if (cut.queues == cut.transfers.size() && are_errands(resources, cut.transfers))
    return start_with(kernels::ErrandProgram{.links = resources.link_states}, kernels::Shortcut::errands);
  return kernels::Shortcut::none;
}

// Returns how many there are.
int Encoder::write_errand_channels(std::uint64_t channels) {
  int block = 0;
  for (; channels != 0; channels &= channels - 1)
    program_.put(offsetof(kernels::ErrandProgram, channels) + block++,
                 static_cast<std::uint8_t>(std::countr_zero(channels)));
  return block;
}

void Encoder::write_shot_masks(const Cut& cut) {
  if (cut.works.size() == 1) return;
  const int channels = cut.batch->resources().job().channels;
  std::array<std::uint64_t, kernels::kMaxChannels> masks{};
  for (std::size_t item = 0; item < cut.works.size(); ++item) {
    const kernels::Work& work = cut.works[item].work;
    for (int lane = 0; lane < work.channels; ++lane)
      masks[(work.first_channel + lane) % channels] |= 1ULL << item;
  }
  for (int channel = 0; channel < channels; ++channel) program_.append(masks[channel]);
}

void Encoder::write_works(const Cut& cut, kernels::Part& part, std::uint64_t& channels) {
  part.work_offset = program_.size();
  part.calls = cut.works.size();
  for (const PlannedWork& planned : cut.works) {
    kernels::Work work = planned.work;
    if (stashes() && work.pieces != 0) {
      work.scalar = reinterpret_cast<std::uintptr_t>(stash_of(*cut.batch));
      work.scalar_is_address = true;
      work.size = sizeof work;
    }
    program_.append(work);
    for (const kernels::Range& piece : planned.pieces.first(stashes() ? 0 : work.pieces))
      program_.append(piece);
    channels |= channel_bits(planned.work.first_channel, planned.work.channels, part.channels);
    waits_ += planned.plan.waits;
    if (planned.plan.routes == nullptr) continue;
    program_.append(planned.plan.schedule);
    for (const kernels::Step& step : planned.plan.routes->steps) program_.append(step);
  }
}

void Encoder::write_transfers(const Cut& cut, kernels::Part& part, std::uint64_t& channels) {
  const Resources& resources = cut.batch->resources();
  const transport::Links& links = *resources.links;
  part.queue_offset = program_.size();
  if (cut.transfers.empty()) return;
  program_.skip(cut.queues * sizeof(kernels::Queue));

  std::uint64_t most_waits = 0;
  for (std::size_t i = 0; i < cut.transfers.size(); ++i) {
    const PlannedTransfer& head = cut.transfers[i];
    if (!starts_queue(cut.transfers.first(i), head)) continue;
    const transport::LinkId link = {head.peer, head.direction == Direction::send};
    kernels::Queue queue = {
        .first_link = head.direction == Direction::local ? 0 : links.index_of(link),
        .transfer_offset = static_cast<std::uint32_t>(program_.size()),
        .peer = head.peer,
        .first_channel =
            static_cast<std::uint8_t>(schedule::first_channel_of(resources.job(), resources.rank, head.peer)),
        .direction = head.direction,
        .takes_offers = links.path(head.peer) == transport::Path::peer_access,
    };
    const transport::LinkShape shape = links.shape(link);
    std::uint64_t slots = 0;
    const std::size_t end = cut.queues == cut.transfers.size() ? i + 1 : cut.transfers.size();
    for (std::size_t j = i; j < end; ++j) {
      if (!same_queue(head, cut.transfers[j])) continue;
      const kernels::Transfer& transfer = cut.transfers[j].transfer;
      program_.append(transfer.replaces ? behind_its_send(cut.transfers.first(j + 1)) : transfer);
      ++queue.transfers;
      queue.lanes = std::max(queue.lanes, transfer.lanes);
      slots += 1 + std::min(transfer.bytes, transfer.share_bytes) / shape.slot_bytes;
    }
    if (head.direction != Direction::local)
      most_waits = std::max(most_waits, kernels::divide_up<std::uint64_t>(slots, shape.slot_count));
    channels |= channel_bits(queue.first_channel, queue.lanes, part.channels);
    program_.put(part.queue_offset + part.queues++ * sizeof queue, queue);
  }
  waits_ += most_waits;
}

}  // namespace tutti::comm
