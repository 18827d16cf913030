#include "comm/suspension.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "base/log.hpp"
#include "bootstrap/plain.hpp"
#include "bootstrap/together.hpp"
#include "comm/active_rank.hpp"
#include "comm/enqueue/entering.hpp"
#include "comm/monitor/watchdog.hpp"
#include "transport/multicast/multicast.hpp"
#include "transport/staging/staging.hpp"
#include "transport/symmetric/symmetric_memory.hpp"

namespace tutti::comm {
namespace {

// How far a rank's kernels have come. The counts wrap.
struct Position {
  std::uint32_t steps_sent = 0;
  std::uint32_t steps_received = 0;
  std::uint32_t calls = 0;
};
static_assert(sizeof(Position) == 12);

Position position_of(const ActiveRank& rank) {
  Position position;
  std::vector<kernels::LinkState> links(rank.links->table_size());
  rank.device.copy_now(links.data(), rank.link_states, std::span(links).size_bytes());
  for (std::uint32_t index = 0; index < links.size(); ++index) {
    (rank.links->link_at(index).sending ? position.steps_sent : position.steps_received) +=
        links[index].step - links[index].end.first_step;
  }
  kernels::Tally tally{};
  rank.device.copy_now(&tally, &rank.state()->sequences[0].tally, sizeof tally);
  position.calls = tally.calls;
  return position;
}

// All device memory but the rank's state.
std::vector<transport::Links::Allocation> allocations_of(const ActiveRank& rank) {
  std::vector<transport::Links::Allocation> all = rank.links->allocations();
  if (gpu::Memory* scratch = rank.launch_memory.scratch_memory()) all.push_back({scratch});
  if (rank.multicast) all.push_back({&rank.multicast->own_slots()});
  return all;
}

// The ranks may be out of step after an error, so it fails the communicator.
template <class Work>
void failing_on_error(const ActiveRank& rank, Work work) {
  guarded(work, [&](const Error& why) { rank.fail(why); });
}

}  // namespace

void Suspension::suspend() {
  failing_on_error(rank_, [this] {
    is_drained_ = agree_on_drained();
    bootstrap::together(*rank_.mesh, "suspend", [this] {
      rank_.links->suspend(is_drained_);
      save();
      is_suspended_ = true;
      release();
    });
  });
  log::info(log::Subsystem::init, "Rank {} is suspended, and has given back {} bytes", rank_.rank,
            footprint().releasable);
}

void Suspension::resume() {
  std::optional<Error> refusal;
  failing_on_error(rank_, [&] {
    rank_.watchdog->meetings().hold_with_all("Resume", [this] { rank_.mesh->all_gather({}); });
    try {
      bootstrap::together(*rank_.mesh, "resume", [this] { restore(); });
      bootstrap::together(*rank_.mesh, "resume", [this] { rank_.links->reattach(); });
    } catch (const bootstrap::AgreedError& error) {
      refusal.emplace(error.status(), error.what());
      rank_.links->suspend(is_drained_);
      release();
    }
  });
  if (refusal) throw Error(*refusal);
  saved_ = {};
  rank_.links->resume();
  is_suspended_ = false;
  log::info(log::Subsystem::init, "Rank {} is resumed", rank_.rank);
}

Footprint Suspension::footprint() const {
  Footprint footprint = {.persistent = rank_.state_memory->footprint() + rank_.symmetric_memory->footprint()};
  if (rank_.staging) footprint.persistent += rank_.staging->device_bytes();
  for (const auto& [memory, state] : allocations_of(rank_))
    (memory->is_releasable() ? footprint.releasable : footprint.persistent) += memory->footprint();
  return footprint;
}

// A small send ends before its receive is posted, and leaves its data in a slot. No link has received more
// than it was sent, so equal sums show that all are empty.
bool Suspension::agree_on_drained() const {
  const Position mine = position_of(rank_);
  std::vector<Position> all;
  rank_.watchdog->meetings().hold_with_all("Suspend",
                                           [&] { all = bootstrap::all_gather(*rank_.mesh, mine); });
  std::uint32_t steps_in_slots = 0;
  bool same_calls = true;
  for (const Position& theirs : all) {
    steps_in_slots += theirs.steps_sent - theirs.steps_received;
    same_calls = same_calls && theirs.calls == mine.calls;
  }
  return steps_in_slots == 0 && same_calls;
}

// Restored memory is zeroed, so pieces of zeros need no copy.
void Suspension::save() {
  constexpr std::size_t kPieceBytes = 256 << 10;
  for (auto& [memory, parts] : allocations_of(rank_)) {
    if (!memory->is_releasable()) continue;
    if (!is_drained_) parts = {{memory->data(), memory->size()}};
    for (const std::span<std::byte> part : parts) {
      for (std::size_t at = 0; at < part.size(); at += kPieceBytes) {
        std::vector<std::byte> bytes(std::min(kPieceBytes, part.size() - at));
        rank_.device.copy_now(bytes.data(), &part[at], bytes.size());
        if (std::ranges::any_of(bytes, [](std::byte byte) { return byte != std::byte{0}; }))
          saved_.push_back({&part[at], std::move(bytes)});
      }
    }
  }
}

void Suspension::release() {
  if (rank_.multicast) rank_.multicast->unbind_slots();
  for (const auto& [memory, state] : allocations_of(rank_)) {
    if (memory->is_releasable()) memory->release();
  }
}

void Suspension::restore() const {
  for (const auto& [memory, state] : allocations_of(rank_)) {
    if (memory->is_releasable()) rank_.device.restore(*memory);
  }
  for (const auto& [address, bytes] : saved_) rank_.device.copy_now(address, bytes.data(), bytes.size());
  if (rank_.multicast) rank_.multicast->bind_slots();
}

}  // namespace tutti::comm
