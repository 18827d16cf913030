// What the user asked of `tutti bench`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/method.hpp"

namespace tutti::cli {

struct BenchOptions {
  // The cells. Empty lists take their defaults, which `grid` changes.
  bool grid = false;
  std::vector<std::string> collectives;
  std::vector<int> ranks;
  std::vector<std::string> sizes;
  std::string min_size = "8";
  std::string max_size = "32M";
  int factor = 4;
  std::vector<std::string> types{"float32"};
  std::vector<std::string> operators{"sum"};
  int root = 0;
  bool in_place = false;

  Method method;
  bool processes = false;
  double timeout = 60;  // seconds without a result

  // The columns. Settings are in the form that parse_settings reads.
  std::string tutti;
  std::vector<std::string> variants;
  std::vector<std::string> peers;
  std::vector<std::string> peer_settings;
  std::vector<std::string> peer_tries;

  std::optional<std::string> json;  // a file; empty replaces the table
  std::string plot;
};

}  // namespace tutti::cli
