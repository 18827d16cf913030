// Turns options into the rows and columns of the table.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cli/bench/cell.hpp"
#include "cli/bench/options.hpp"
#include "cli/environment.hpp"

namespace tutti::cli {

// One library under one choice of settings.
struct Column {
  std::string name;
  std::string library;
  bool peer = false;
  // Each is measured, and a cell keeps its best time.
  std::vector<std::string> tries;
};

// The names that the options accept, with commas between them.
std::string collective_names();
std::string type_names();
std::string operator_names();

std::vector<int> plan_rank_counts(const BenchOptions& options);
std::vector<Cell> plan_cells(const BenchOptions& options, int ranks);
// Tutti as it is comes first, then its variants, then the peers.
std::vector<Column> plan_columns(const BenchOptions& options);

// Reads words such as "A=1 B@4=2", where B is set only for 4 ranks. A later word wins.
Environment parse_settings(std::string_view words, int ranks);

}  // namespace tutti::cli
