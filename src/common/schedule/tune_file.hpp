// The file that `tutti tune` writes, which docs/commands.md specifies. Users keep these files, so every later
// release must read version 1 as this one does.
#pragma once

#include <compare>
#include <map>
#include <string>
#include <string_view>

#include "schedule/tuning.hpp"

namespace tutti::schedule {

// The jobs that share a tuning.
struct JobKind {
  std::string backend;  // rank 0's
  int ranks = 1;
  int hosts = 1;

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the implied comparison with 0
  friend auto operator<=>(const JobKind&, const JobKind&) = default;
};

using TuneFile = std::map<JobKind, Tuning>;

// Takes all of the text or throws, with the line at fault.
TuneFile parse_tune_file(std::string_view text);
// The same for a file. The error leaves it to the caller to name the path.
TuneFile read_tune_file(const std::string& path);

std::string format_tune_file(const TuneFile& file);
// The lines of one job.
std::string format_tuning(const JobKind& kind, const Tuning& tuning);

}  // namespace tutti::schedule
