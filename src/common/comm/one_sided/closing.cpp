#include "comm/one_sided/closing.hpp"

#include <chrono>
#include <cstdint>
#include <optional>

#include "base/backoff.hpp"
#include "base/log.hpp"
#include "transport/one_sided/one_sided.hpp"

namespace tutti::comm {
namespace {

constexpr std::chrono::milliseconds kPutPatience{2000};
constexpr std::chrono::milliseconds kAbortedPutPatience{100};
// A peer that has failed holds its streams for a while, and their copies are made only after that.
constexpr std::chrono::milliseconds kHeldPutPatience = Health::kLongestHold + std::chrono::seconds(1);

// A wait that is enqueued lands the window's parked data. Once the rank has no call in flight, this does.
// Returns whether all has landed, or been dropped after a failure.
bool land_parked(Resources& rank, std::span<std::byte> window, std::chrono::milliseconds patience) {
  transport::ParkedData& parked = rank.one_sided->target().parked();
  const auto begin = reinterpret_cast<std::uintptr_t>(window.data());
  const transport::ParkedData::Range range = {begin, begin + window.size()};
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Backoff backoff; parked.has_any(range);) {
    if (rank.health.has_failed()) {
      parked.clear();
    } else if (const auto piece = rank.order->idle() ? parked.take(range) : std::nullopt) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      rank.device.copy_now(reinterpret_cast<void*>(piece->address), piece->data.data(), piece->data.size());
      parked.note_landed();
      continue;
    }
    if (std::chrono::steady_clock::now() > deadline) return false;
    backoff.wait();
  }
  return true;
}

}  // namespace

void close_window(ActiveRank& rank, transport::WindowNumber number, std::span<std::byte> bytes,
                  bool is_aborted) noexcept {
  const bool streams_copy = !rank.one_sided->may_stage();
  std::chrono::milliseconds patience = kPutPatience;
  if (rank.health.has_failed())
    patience = streams_copy && !is_aborted ? kHeldPutPatience : kAbortedPutPatience;
  try {
    const std::optional<int> late = rank.one_sided->target().close(number, patience);
    if (late && streams_copy && !is_aborted) {
      log::alert(
          "{} may still put into a window that rank {} has deregistered: free its memory, and do not "
          "reuse it",
          bootstrap::name_rank(*late, rank.mesh->member(*late)), rank.rank);
    }
    // A later wait would take the signal of data that never landed, so the communicator fails.
    if (!land_parked(rank, bytes, patience))
      fail(Status::invalid_usage, "it deregistered a window before a wait had taken the data of a put");
  } catch (const std::exception&) {
    rank.fail(current_error());
    // With the failure in place this only drops the data, and awaits a chore that is under way.
    static_cast<void>(land_parked(rank, bytes, kAbortedPutPatience));
  }
}

}  // namespace tutti::comm
