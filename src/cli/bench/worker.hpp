// The child process in which some ranks measure one library under one environment.
#pragma once

namespace tutti::cli {

// The hidden subcommand that starts one, followed by the members of WorkerOptions.
inline constexpr const char* kWorkerCommand = "bench-worker";

struct WorkerOptions {
  int board = -1;  // an inherited descriptor
  int first_rank = 0;
  int threads = 1;
};

// Returns the exit status.
int work(const WorkerOptions& options);

}  // namespace tutti::cli
