// `tutti run`: a program with the drop-in preloaded, once or as several ranks.
#pragma once

#include <string>

#include "cli/process.hpp"

namespace tutti::cli {

struct RunOptions {
  Command command;
  int ranks = 0;        // 0 runs the command in place of this process, with no rank
  int port = 0;         // 0 finds a free one
  double grace = 5;     // seconds from SIGTERM to SIGKILL
  std::string drop_in;  // "nccl" or "rccl"; empty goes by the host's GPU driver
};

// Returns the exit status of the first rank that failed, or 0.
int run(const RunOptions& options);

}  // namespace tutti::cli
