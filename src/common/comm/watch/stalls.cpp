#include "comm/watch/stalls.hpp"

#include <algorithm>
#include <optional>

#include "comm/batch.hpp"
#include "comm/resources.hpp"
#include "comm/watch/diagnosis.hpp"

namespace tutti::comm {
namespace {

using kernels::WaitKind;

constexpr int kSteadySightings = 3;

// Pairs with the release in Block::pause.
std::uint64_t load(const std::uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

std::uint64_t elements(std::uint64_t bytes, DataType type) {
  return bytes / std::max<std::size_t>(size_of(type), 1);
}

// The inverse of Block::record.
std::optional<Begun> read_call(const kernels::ChannelReport& report, int channel, std::uint32_t number) {
  std::array<std::uint32_t, 6> data{};
  for (std::size_t i = 0; i < data.size(); ++i) {
    const std::uint64_t word = load(report.history[number % kernels::kCallHistory].words[i]);
    if (!kernels::has_flag(word, number)) return std::nullopt;
    data[i] = static_cast<std::uint32_t>(word);
  }
  const auto kind = std::bit_cast<std::array<std::uint8_t, 4>>(data[1]);
  const DataType type{kind[1]};
  return Begun{.call = {elements(std::uint64_t{data[3]} << 32 | data[2], type),
                        static_cast<std::int32_t>(data[4]), Collective{kind[0]}, type, Operator{kind[2]}},
               .number = number,
               .hash = data[0],
               .channel = static_cast<std::uint16_t>(channel),
               .first_channel = kind[3]};
}

// The inverse of tag_of. A plain transfer's tag has no type, so it gets that of `plain` if its size allows.
Signature read_transfer(std::uint32_t tag, std::uint64_t bytes, Signature plain) {
  if (tag != 0) {
    plain = {0, static_cast<std::int32_t>(tag >> 8), static_cast<Collective>(tag & 15),
             static_cast<DataType>(tag >> 4 & 15)};
  }
  if (elements(bytes, plain.type) * size_of(plain.type) != bytes) plain.type = DataType::uint8;
  plain.count = elements(bytes, plain.type);
  return plain;
}

}  // namespace

Stalls::Stalls(Resources& rank) : rank_(rank), channels_(rank.job().channels) {}

bool Stalls::look() {
  bool found = false;
  for (int index = 0; Channel & channel : channels_) {
    const int number = index++;
    std::uint64_t& stall = rank_.health.report(number).stall;
    const std::uint64_t word = load(stall);
    channel.is_current = false;
    if (word == 0) continue;
    found = true;
    std::vector<Wait> waits = read_waits(number, word);
    if (load(stall) != word) continue;
    __atomic_store_n(&stall, 0, __ATOMIC_RELAXED);  // the block writes it again on its next pause
    const bool has_moved = word != channel.word;
    channel.age = has_moved ? 0 : channel.age + 1;
    channel.sightings = has_moved || waits != channel.waits ? 1 : channel.sightings + 1;
    channel.word = word;
    channel.waits = std::move(waits);
    channel.is_current = true;
  }
  return found;
}

std::vector<int> Stalls::awaited() const {
  Snapshot all;
  for (const Channel& channel : channels_) {
    if (channel.is_current) all.waits.insert(all.waits.end(), channel.waits.begin(), channel.waits.end());
  }
  return awaited_ranks(all);
}

std::vector<Wait> Stalls::steady() const {
  std::vector<Wait> waits;
  for (const Channel& channel : channels_) {
    if (channel.is_current && channel.sightings >= kSteadySightings)
      waits.insert(waits.end(), channel.waits.begin(), channel.waits.end());
  }
  return waits;
}

std::vector<Begun> Stalls::begun() const {
  std::vector<Begun> all;
  for (int channel = 0; channel < rank_.job().channels; ++channel) {
    const kernels::ChannelReport& report = rank_.health.report(channel);
    const auto latest = static_cast<std::uint32_t>(load(report.calls));
    for (std::uint32_t back = kernels::kCallHistory; back-- > 0;) {
      if (const auto begun = read_call(report, channel, latest - back)) all.push_back(*begun);
    }
  }
  return all;
}

std::vector<Wait> Stalls::read_waits(int channel, std::uint64_t word) const {
  const kernels::ChannelReport& report = rank_.health.report(channel);
  Wait common = {.stamp = static_cast<std::uint32_t>(word), .channel = static_cast<std::uint16_t>(channel)};
  const bool in_collective = static_cast<kernels::Stall>(word >> 32) == kernels::Stall::collective;
  if (in_collective) {
    const auto begun = read_call(report, channel, static_cast<std::uint32_t>(load(report.calls)));
    if (!begun) return {};
    common.call = begun->call;
    common.number = begun->number;
  }

  std::vector<Wait> waits;
  for (const kernels::WaitRecord& shared : report.waits) {
    const kernels::WaitRecord record = {load(shared.what), load(shared.bytes), load(shared.hashes),
                                        load(shared.claimed)};
    const auto kind = static_cast<WaitKind>(record.what >> 32);
    const auto whom = static_cast<std::uint32_t>(record.what);
    if (kind == WaitKind::none) continue;
    Wait& wait = waits.emplace_back(common);
    wait.peer = kind == WaitKind::rank ? static_cast<int>(whom) : rank_.links->link_at(whom).peer;
    wait.need = kind == WaitKind::credit     ? Wait::credit
                : kind == WaitKind::mismatch ? Wait::other_call
                                             : Wait::data;
    if (!in_collective) describe_transfer(record, wait);
  }
  return waits;
}

void Stalls::describe_transfer(const kernels::WaitRecord& record, Wait& wait) const {
  Signature plain = {0, wait.peer, wait.need == Wait::credit ? Collective::send : Collective::receive};
  for (const Enqueued& known : rank_.recorder.last_calls()) {
    const Signature& call = known.call;
    if (call.collective == plain.collective && call.root == wait.peer &&
        call.count * size_of(call.type) == record.bytes)
      plain.type = call.type;
  }
  wait.call = read_transfer(static_cast<std::uint32_t>(record.hashes), record.bytes, plain);
  if (wait.need != Wait::other_call) return;
  wait.announced =
      read_transfer(record.hashes >> 32, record.claimed, {0, rank_.rank, Collective::send, wait.call.type});
}

}  // namespace tutti::comm
