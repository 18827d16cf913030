// Writes batches that must run together as a series of programs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/batch.hpp"

namespace tutti::comm {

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
    [[nodiscard]] bool ends_with_bundle() const { return !works.empty() && works.back().work.pieces != 0; }
  };

  bool take_works();
  bool take_transfers();
  void write_stash(Cut& cut);
  void write();
  kernels::Shortcut write_shortcut(const Cut& cut);
  void write_works(const Cut& cut, kernels::Part& part, std::uint64_t& channels);
  void write_transfers(const Cut& cut, kernels::Part& part, std::uint64_t& channels);
  void write_shot_masks(const Cut& cut);
  int write_errand_channels(std::uint64_t channels);
  template <class T>
  void append(const T& value);
  [[nodiscard]] std::size_t fixed_bytes() const;
  // One program has no room for the pieces of several bundles, so they go ahead in launches of their own.
  [[nodiscard]] bool stashes() const { return cuts_.size() > 1; }
  [[nodiscard]] std::size_t size_of(const PlannedWork& planned) const;

  std::vector<Cut> cuts_;
  std::size_t capacity_ = 0;
  std::vector<std::byte> program_;
  kernels::Shortcut shortcut_ = kernels::Shortcut::none;

  int blocks_ = 0;
  std::uint64_t waits_ = 0;
};

}  // namespace tutti::comm
