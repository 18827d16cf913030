// Writes batches that must run together as a series of programs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "comm/batch.hpp"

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

// The batches are cut into programs at the same places, so ranks that share the launches never wait for a
// call that a later launch holds.
class Encoder {
 public:
  void reset(std::span<Batch* const> batches);

  // Writes the next program. Returns false if none is left.
  bool advance();

  [[nodiscard]] kernels::Launch launch(kernels::Pass pass);
  // About how many waits the program's slowest block makes.
  [[nodiscard]] std::uint64_t waits() const { return waits_; }

 private:
  // The part of a batch that the program holds.
  struct Cut {
    Batch* batch;
    std::span<const PlannedWork> works;
    std::span<const PlannedTransfer> transfers;
    std::size_t queues = 0;
    bool has_stashed = false;

    [[nodiscard]] bool empty() const { return works.empty() && transfers.empty(); }
    [[nodiscard]] bool is_last() const;
    [[nodiscard]] bool ends_with_bundle() const { return !works.empty() && works.back().work.pieces != 0; }
  };

  bool take_works();
  void take_transfers();
  void write_stash(Cut& cut);
  void write();
  kernels::Shortcut write_shortcut(const Cut& cut);
  void write_works(const Cut& cut, kernels::Part& part, std::uint64_t& channels);
  void write_transfers(const Cut& cut, kernels::Part& part, std::uint64_t& channels);
  void write_shot_masks(const Cut& cut);
  int write_errand_channels(std::uint64_t channels);

  [[nodiscard]] std::size_t fixed_bytes() const;
  // One program has no room for the pieces of several bundles, so they go ahead in launches of their own.
  [[nodiscard]] bool stashes() const { return cuts_.size() > 1; }
  [[nodiscard]] std::size_t size_of(const PlannedWork& planned) const;

  std::vector<Cut> cuts_;
  std::size_t capacity_ = 0;
  ProgramBytes program_;
  kernels::Shortcut shortcut_ = kernels::Shortcut::none;

  std::vector<kernels::ShortErrand> errands_;
  int blocks_ = 0;
  std::uint64_t waits_ = 0;
};

}  // namespace tutti::comm
