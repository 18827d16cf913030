// The forms that results are shown in.
#pragma once

#include <string>

#include "cli/bench/results.hpp"

namespace tutti::cli {

// The table comes in three parts, so that a long run shows each section when it is done. Every line but a
// cell's starts with '#', and a cell's starts with the columns of nccl-tests.
std::string table_heading(const Results& results);
std::string table_section(const Results& results, const Section& section);
std::string table_summary(const Results& results);

std::string to_json(const Results& results);

// Time and bus bandwidth by size: a pair of panels for each sweep, with a line for each column.
std::string to_svg(const Results& results);

// Such as "2.28.9"; empty if the library never started.
std::string api_version(const Results& results, std::size_t column);
// What the ranks ran on, and how they were timed.
std::string describe_setup(const Results& results);

}  // namespace tutti::cli
