// `tutti bench`: checked timings of Tutti, beside those of other libraries with NCCL's ABI.
#pragma once

#include "cli/bench/options.hpp"

namespace tutti::cli {

// Returns the exit status, which is 1 if a cell is wrong or missing.
int bench(const BenchOptions& options);

}  // namespace tutti::cli
