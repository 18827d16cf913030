// Workers that measure a list of cells for one library, in processes of their own: libraries read their
// environment once, and one that hangs must be killed.
#pragma once

#include <functional>
#include <span>

#include "cli/bench/results.hpp"
#include "cli/launcher.hpp"

namespace tutti::cli {

struct Job {
  std::string library;
  Environment environment;
  Method method;
  std::span<const Cell> cells;  // at least one, all with the same number of ranks
  bool processes = false;
  std::optional<Launcher> launcher;
  double timeout = 0;  // seconds without a result
};

struct JobOutcome {
  std::optional<Start> start;
  std::vector<Sample> samples;  // of the first cells
  std::string failure;          // empty if the workers ended well
};

// `settings`, and what the workers of the next job need to meet and to share a GPU.
Environment worker_environment(Environment settings, std::optional<Launcher>& launcher);

// Calls `progress` now and then with the number of finished cells.
JobOutcome run_job(const Job& job, const std::function<void(std::size_t)>& progress);

}  // namespace tutti::cli
