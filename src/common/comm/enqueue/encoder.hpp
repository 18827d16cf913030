// Writes planned calls as a program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "comm/enqueue/planned.hpp"
#include "comm/state/resources.hpp"

namespace tutti::comm {

// A vector of bytes without the checks and the zeroing that a small call would feel.
class ProgramBytes {
 public:
  [[nodiscard]] const std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  void clear() { size_ = 0; }
  // Leaves room for `put`.
  void skip(std::size_t bytes) {
    if (size_ + bytes > bytes_.size()) bytes_.resize(2 * (size_ + bytes));
    size_ += bytes;
  }

  template <class T>
  void put(std::size_t at, const T& value) {
    std::memcpy(bytes_.data() + at, &value, sizeof value);
  }

  template <class T>
  void append(const T& value) {
    static_assert(sizeof(T) % 8 == 0);
    skip(sizeof value);
    put(size_ - sizeof value, value);
  }

 private:
  std::vector<std::byte> bytes_;
  std::size_t size_ = 0;
};

// One rank's calls in a program: works or transfers, of which none waits for another.
struct Cut {
  const Resources* rank = nullptr;
  std::span<const PlannedWork> works;
  std::span<const PlannedTransfer> transfers;
  // What the group has added to the rank's tally before the program, and after it.
  kernels::Tally before{};
  Tallies after;
  kernels::Condition condition = kernels::Condition::always;
  std::uint32_t proposal = 0;

  // A bit for each channel that the calls use.
  [[nodiscard]] std::uint64_t channels() const;
  [[nodiscard]] std::size_t queues() const;
  // In a program without a fast path.
  [[nodiscard]] std::size_t bytes() const;
};

// How many of the works, and at least one, fit a program of their own. It stops before one that must wait for
// another of them.
std::size_t works_in_program(const Resources& rank, std::span<const PlannedWork> works, std::size_t capacity);

// A bit for each of `count` channels from `first` on, of `all`.
std::uint64_t channel_bits(int first, int count, int all);

class Encoder {
 public:
  // The cuts must fit the device's programs.
  void write(std::span<const Cut> cuts);
  // Writes a task, with a block for each channel from the first to the last of `channels`.
  void write_task(const Cut& cut, std::uint64_t channels);

  [[nodiscard]] kernels::Launch launch(kernels::Pass pass);
  // About how many waits the program's slowest block makes.
  [[nodiscard]] std::uint64_t waits() const { return waits_; }
  // Whether the program should run in wide blocks.
  [[nodiscard]] bool is_wide() const;

 private:
  void start(std::size_t parts);
  kernels::FastPath write_fast_path(const Cut& cut);
  void write_part(std::size_t index, const Cut& cut, std::uint64_t channels);
  void write_works(const Cut& cut);
  void write_transfers(const Cut& cut, kernels::Part& part);
  void write_shot_masks(const Cut& cut);
  void write_p2p_channels(std::uint64_t channels);

  ProgramBytes program_;
  kernels::FastPath fast_path_ = kernels::FastPath::none;
  std::vector<kernels::P2pPair> pairs_;
  int blocks_ = 0;
  int host_threads_ = 1;
  std::uint64_t waits_ = 0;
  std::uint64_t bytes_ = 0;  // of the calls
  bool may_be_wide_ = true;
  bool is_direct_ = true;
};

}  // namespace tutti::comm
