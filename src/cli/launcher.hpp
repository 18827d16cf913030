// Finds this process's rank in the variables of torchrun, `tutti run`, mpirun or srun.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cli/environment.hpp"

namespace tutti::cli {

struct Launcher {
  std::string name;
  int rank = 0;
  int ranks = 0;
  int local_rank = 0;
  std::string host;  // rank 0's; empty if the user has set NCCL_COMM_ID
  int port = 0;

  // Nothing unless a launcher started at least two ranks.
  static std::optional<Launcher> detect();

  // What lets the ranks of the next job meet. Each job has a port of its own, since the last may linger.
  Environment next_meeting();
};

// Of the processes that a launcher starts, one prints.
inline bool speaks(const std::optional<Launcher>& launcher) { return !launcher || launcher->rank == 0; }

// The first host of a Slurm list such as "gpu[03-05,09],login1".
std::string first_slurm_host(std::string_view list);

}  // namespace tutti::cli
