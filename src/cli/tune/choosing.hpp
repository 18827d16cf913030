// From timings to switch points. All functions are pure.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "schedule/tune_file.hpp"

namespace tutti::cli::tune {

// Seconds, by the bytes of the call's count and then by choice.
using Timings = std::map<std::uint64_t, std::map<schedule::Choice, double>>;

// Whether the choice can mean anything for such a call. `direct` is whether the settings allow peer access.
bool is_candidate(schedule::Choice choice, const schedule::JobKind& kind, bool direct, Collective collective,
                  std::uint64_t bytes);

// The fastest way through all the sizes, where each switch must pay for itself, so that noise makes none.
std::vector<schedule::Stretch> choose_stretches(const Timings& timings);

}  // namespace tutti::cli::tune
