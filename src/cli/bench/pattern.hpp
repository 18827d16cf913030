// The data that a cell is checked with.
//
// Inputs repeat with a prime period, so a buffer of any size is filled and checked with copies of one
// tile, while data that lands a whole number of chunks off still shows. Inputs to reductions are small
// integers whose result is exact in any order and any precision, so results compare as bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cli/bench/cell.hpp"

namespace tutti::cli {

class Pattern {
 public:
  static constexpr std::size_t kPeriod = 2039;  // elements

  Pattern(const Cell& cell, std::uint64_t seed) : cell_(cell), seed_(seed) {}

  // Fills `tile` with the input of rank `source` from element `first` on, or with the reduction over
  // Segment::kAllRanks.
  void write(std::span<std::byte> tile, int source, std::size_t first) const;

  // The number of elements that differ.
  [[nodiscard]] std::size_t count_wrong(std::span<const std::byte> actual, const std::byte* expected) const;

 private:
  [[nodiscard]] std::uint64_t noise(int rank, std::size_t index) const;
  [[nodiscard]] std::uint64_t operand(int rank, std::size_t index) const;
  [[nodiscard]] double reduction(std::size_t index) const;
  [[nodiscard]] std::uint64_t bits(int source, std::size_t index) const;

  Cell cell_;
  std::uint64_t seed_;
};

}  // namespace tutti::cli
