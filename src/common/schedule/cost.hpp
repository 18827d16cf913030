// A latency and bandwidth model of collectives.
#pragma once

#include <cstdint>

#include "kernels/types.hpp"
#include "schedule/job.hpp"

namespace tutti::schedule {

// `bytes` is that of the call's count.
double estimate_seconds(const Job& job, Collective collective, std::uint64_t bytes);

}  // namespace tutti::schedule
