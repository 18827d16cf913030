// `tutti tune`: times every algorithm on this machine, and writes down where each is the fastest.
#pragma once

#include <string>
#include <vector>

namespace tutti::cli::tune {

struct Options {
  std::string file;
  std::vector<int> ranks;  // empty is the launcher's, else one for each GPU and at least 2
  std::string min_size = "64";
  std::string max_size = "64M";
  bool threads = false;
  double timeout = 60;  // seconds without a result
};

// Returns the exit status. The file changes only if all went well.
int write_file(const Options& options);

}  // namespace tutti::cli::tune
