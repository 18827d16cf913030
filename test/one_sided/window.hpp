// A registered window with an image of what it should hold, and short forms of the one-sided calls.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "api/handles.hpp"
#include "api/rank.hpp"
#include "faults/stages.hpp"
#include "support/team.hpp"

namespace tutti::test {

// Peers can map only the first.
enum class Memory { from_tutti, plain };

class Window : Immovable {
 public:
  // It is registered with the rank's first communicator, and starts `shift` bytes into its allocation.
  Window(Rank& rank, std::size_t bytes, Memory memory = Memory::from_tutti, std::size_t shift = 0)
      : rank_(rank), image_(shift + bytes + kGuardBytes, std::byte{0xA5}), shift_(shift) {
    expect(0, bytes, 0);
    rank.device.select();
    if (memory == Memory::from_tutti) {
      TUTTI_MUST(ncclMemAlloc(&start_, image_.size()));
    } else {
      plain_ = rank.device.allocate(image_.size(), gpu::MemoryKind::device);
      start_ = plain_->data();
    }
    upload();
    TUTTI_MUST(ncclCommWindowRegister(rank.comms.front(), data(), bytes, &handle_, NCCL_WIN_COLL_SYMMETRIC));
  }

  ~Window() {
    if (rank_.comms.front() != nullptr) deregister();
    if (!plain_) TUTTI_MUST(ncclMemFree(start_));
  }

  [[nodiscard]] ncclWindow_t handle() const { return handle_; }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(start_) + shift_; }
  [[nodiscard]] std::span<std::byte> image(std::size_t offset, std::size_t bytes) {
    return std::span(image_).subspan(shift_ + offset, bytes);
  }

  void deregister() {
    TUTTI_MUST(ncclCommWindowDeregister(rank_.comms.front(), std::exchange(handle_, nullptr)));
  }
  void upload() const {
    rank_.device.copy_now(start_, image_.data(), image_.size());
    hand_over();
  }
  void expect(std::size_t offset, std::size_t bytes, int value) {
    std::ranges::fill(image(offset, bytes), static_cast<std::byte>(value));
  }

  // The bytes around the window count too.
  void check() const {
    std::vector<std::byte> found(image_.size());
    rank_.device.copy_now(found.data(), start_, found.size());
    hand_over();
    if (std::memcmp(found.data(), image_.data(), found.size()) == 0) return;
    ADD_FAILURE() << "the allocation differs at byte "
                  << std::ranges::mismatch(found, image_).in1 - found.begin();
  }

 private:
  static constexpr std::size_t kGuardBytes = 64;

  // The order between this thread and a later put passes through another process, which ThreadSanitizer
  // cannot see. This takes the lock under which a staged put is written.
  void hand_over() const {
    if (const auto rank = api::try_find(rank_.comms.front()))
      static_cast<void>(rank->communicator().has_window_in({}));
  }

  Rank& rank_;
  std::vector<std::byte> image_;
  std::size_t shift_;
  std::unique_ptr<gpu::Memory> plain_;
  void* start_ = nullptr;
  ncclWindow_t handle_ = nullptr;
};

// Calls on a rank's first communicator.
struct Origin {
  explicit Origin(Rank& rank, Lane lane = Lane::first)
      : comm(rank.comms.front()), stream(rank.api_stream(lane)) {}

  ncclResult_t put(const void* input, std::size_t bytes, int peer, const Window& window,
                   std::size_t offset = 0, int index = 0) const {
    return ncclPutSignal(input, bytes, ncclUint8, peer, window.handle(), offset, index, 0, 0, comm, stream);
  }
  ncclResult_t signal(int peer, int index = 0, int context = 0) const {
    return ncclSignal(peer, index, context, 0, comm, stream);
  }
  ncclResult_t wait(int peer, int count = 1, int index = 0, int context = 0) const {
    ncclWaitSignalDesc_t signals = {count, peer, index, context};
    return ncclWaitSignal(1, &signals, comm, stream);
  }

  ncclComm_t comm;
  tuttiStream_t stream;
};

// On the first, streams copy into the peers' windows. On the others, kernels stage the data.
inline constexpr Stage kMappedGpus = {gpu::Vendor::cuda, Path::direct};
inline constexpr std::array<Stage, 2> kStagingGpus = {
    {{gpu::Vendor::cuda, Path::network}, {gpu::Vendor::hip, Path::direct}}};

inline std::vector<Stage> with_one_sided_calls(const std::vector<Path>& on_cpus) {
  std::vector<Stage> all = stages(on_cpus, {});
  all.push_back(kMappedGpus);
  all.insert(all.end(), kStagingGpus.begin(), kStagingGpus.end());
  return all;
}

}  // namespace tutti::test
