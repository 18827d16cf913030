// What a run has measured, and the figures that follow from it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/plan.hpp"

namespace tutti::cli {

// What a worker says of itself after its first call.
struct Start {
  std::string device;
  int devices = 0;  // 0 for CPU ranks
  bool graphs = false;
  int version = 0;
  double seconds = 0;  // from init to the first result
  std::string backend;
  int hosts = 1;
};

struct Row {
  Cell cell;
  std::vector<std::optional<Sample>> samples;  // by column; empty where the cell is missing

  // How many times as fast `ours` is as `theirs`, if both are there and right.
  [[nodiscard]] std::optional<double> ratio(std::size_t ours, std::size_t theirs) const;
  // In GB/s.
  [[nodiscard]] double algorithm_bandwidth(const Sample& sample) const;
  [[nodiscard]] double bus_bandwidth(const Sample& sample) const;
};

// The rows of one rank count.
struct Section {
  int ranks = 0;
  std::vector<Row> rows;
  std::vector<std::optional<Start>> starts;  // by column
};

// One of Tutti's columns against a peer's.
struct Pairing {
  std::size_t ours = 0;
  std::size_t theirs = 0;
};

struct Comparison {
  static constexpr double kCap = 6;  // so that a few cells cannot carry the mean

  std::size_t cells = 0;
  std::size_t slower = 0;
  double geometric_mean = 0;
  double worst_ratio = 0;
  Cell worst;
};

struct Results {
  Method method;
  std::string ranks_are;  // such as "threads"
  std::vector<Column> columns;
  std::vector<Section> sections;
  std::vector<std::string> problems;
  bool crashed = false;  // Tutti's workers did not end well, whatever they had measured by then

  [[nodiscard]] std::vector<Pairing> pairings() const;
  // Over every row, or those of one collective.
  [[nodiscard]] Comparison compare(Pairing pairing, std::optional<Work> only = std::nullopt) const;
  [[nodiscard]] std::size_t wrong_cells() const;
  [[nodiscard]] std::size_t missing_cells() const;
  [[nodiscard]] bool passed() const { return !crashed && wrong_cells() == 0 && missing_cells() == 0; }
};

// Such as "all_reduce, 4 ranks, float32 sum, in place": all but the size.
std::string describe_sweep(const Cell& cell);
std::string describe(const Cell& cell);

}  // namespace tutti::cli
