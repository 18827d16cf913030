// What every launch does around its work: it enters the rank's order, and deals with errors.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <optional>

#include "comm/active_rank.hpp"

namespace tutti::comm {

inline bool runs_on_caller(const Resources& rank, gpu::StreamHandle stream) {
  return stream == nullptr && rank.peer_table.info(rank.rank).vendor == gpu::Vendor::cpu;
}

// Returns whether the stream is being captured.
inline bool enter_order(const std::shared_ptr<ActiveRank>& rank, gpu::StreamHandle stream, bool is_alone) {
  // The handle that CUDA and HIP give a thread's default stream, which is another on each thread.
  constexpr std::uintptr_t kPerThreadStream = 2;
  const bool is_per_thread =
      runs_on_caller(*rank, stream) || reinterpret_cast<std::uintptr_t>(stream) == kPerThreadStream;
  rank->recorder.note_launch(is_alone && !is_per_thread ? std::optional(stream) : std::nullopt);
  rank->health.note_launch(runs_on_caller(*rank, stream));
  const bool is_captured = rank->launch_memory.enter(*rank->order, stream, rank);
  if (is_captured) rank->recorder.note_capture();
  return is_captured;
}

// Holds back later work on one stream until another has done what it has so far.
inline void chain(gpu::Device& device, gpu::StreamHandle before, gpu::StreamHandle after) {
  const std::unique_ptr<gpu::Event> event = device.create_event(false);
  event->record(before);
  event->block(after);
}

// Runs `work`, and gives `react` what it throws before that goes on.
template <class Work, class React>
void guarded(Work work, React react) {
  // This error is made beforehand, since it is needed when no memory is left.
  static const Error& out_of_memory = *new Error(Status::system_error, "out of host memory");
  try {
    work();
  } catch (const Error& error) {
    react(error);
    throw;
  } catch (const std::bad_alloc&) {
    react(out_of_memory);
    throw;
  }
}

// Runs clean-up after an error. A second error is dropped, since the first says more.
template <class Work>
void quietly(Work work) noexcept {
  try {
    work();
  } catch (const Error&) {
    // Dropped.
  }
}

inline void throw_failure(const Resources& resources) {
  if (resources.health.has_failed()) throw Error(*resources.health.failure());
}

}  // namespace tutti::comm
