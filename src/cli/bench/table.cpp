#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/text.hpp"
#include "cli/bench/report.hpp"

namespace tutti::cli {
namespace {

constexpr int kWidth = 10;

std::string field(std::string_view text, int width = kWidth) {
  return fmt::format(" {:>{}}", text, width - 1);
}

std::string figure(double value) {
  return fmt::format("{:.{}f}", value, value < 100 ? 2 : value < 10000 ? 1 : 0);
}

std::string time_of(const std::optional<Sample>& sample) {
  return sample ? figure(sample->seconds * 1e6) : "missing";
}

// The fields that nccl-tests prints, in its order.
std::string usual_fields(const std::array<std::string, 9>& texts) {
  constexpr std::array kWidths{12, 12, 12, 6, 5, kWidth, 8, 8, 7};
  std::string line;
  for (std::size_t index = 0; index < texts.size(); ++index)
    line += field(texts.at(index), kWidths.at(index));
  return line;
}

std::string row_line(const Results& results, const Row& row) {
  const Cell& cell = row.cell;
  const auto& own = row.samples.front();
  std::string line =
      usual_fields({std::to_string(cell.bytes()), std::to_string(cell.count), name_of(cell.type),
                    cell.traits().reduces ? name_of(cell.op) : "none",
                    std::to_string(cell.traits().rooted ? cell.root : -1), time_of(own),
                    own ? figure(row.algorithm_bandwidth(*own)) : "-",
                    own ? figure(row.bus_bandwidth(*own)) : "-", own ? std::to_string(own->wrong) : "-"});
  for (std::size_t column = 1; column < row.samples.size(); ++column) {
    const auto& sample = row.samples[column];
    line += field(sample && sample->wrong != 0 ? "wrong" : time_of(sample));
  }
  for (const Pairing pairing : results.pairings()) {
    const auto ratio = row.ratio(pairing.ours, pairing.theirs);
    line += field(ratio ? fmt::format("{:.2f}x", *ratio) : "-", 8);
  }
  return line + "\n";
}

std::string column_titles(const Results& results) {
  std::string names =
      usual_fields({"size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"});
  std::string units = usual_fields({"(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""});
  for (std::size_t column = 1; column < results.columns.size(); ++column) {
    names += field(results.columns[column].name);
    units += field("(us)");
  }
  for (const Pairing pairing : results.pairings()) {
    names += field(results.columns[pairing.theirs].name, 8);
    units += field("/" + results.columns[pairing.ours].name, 8);
  }
  return fmt::format("#{}\n#{}\n", names.substr(1), units.substr(1, units.find_last_not_of(' ')));
}

std::string start_line(const Results& results, const Section& section) {
  std::string times;
  for (std::size_t column = 0; column < section.starts.size(); ++column) {
    const auto& start = section.starts[column];
    if (start) times += fmt::format(", {} {:.0f} ms", results.columns[column].name, start->seconds * 1e3);
  }
  return times.empty() ? "" : fmt::format("# Init to first result:{}\n", times.substr(1));
}

std::string comparison_lines(const Results& results, Pairing pairing) {
  const Comparison all = results.compare(pairing);
  if (all.cells == 0) return "";
  std::string text = fmt::format(
      "# {} against {}: geometric mean {:.2f}x over {} cells (each capped at {}x), slower in {}\n"
      "#   worst {:.2f}x: {}\n",
      results.columns[pairing.ours].name, results.columns[pairing.theirs].name, all.geometric_mean, all.cells,
      Comparison::kCap, all.slower, all.worst_ratio, describe(all.worst));
  std::string parts;
  for (std::size_t work = 0; work < kWorks.size(); ++work) {
    const Comparison part = results.compare(pairing, static_cast<Work>(work));
    if (part.cells == 0 || part.cells == all.cells) continue;
    parts += fmt::format(", {} {:.2f}x", kWorks.at(work).name, part.geometric_mean);
  }
  return parts.empty() ? text : text + fmt::format("#  {}\n", parts.substr(1));
}

const Start* first_start(const Results& results, std::size_t column) {
  for (const Section& section : results.sections) {
    if (const auto& start = section.starts.at(column)) return &*start;
  }
  return nullptr;
}

std::string describe_column(const Results& results, std::size_t column) {
  const Column& about = results.columns.at(column);
  std::string text = fmt::format("{}: {}", about.name, about.library);
  if (const std::string version = api_version(results, column); !version.empty())
    text += " (API " + version + ")";
  if (!about.tries.front().empty()) text += " with " + about.tries.front();
  for (const std::string& settings : std::span(about.tries).subspan(1)) {
    const std::string extra = settings.substr(about.tries.front().size());
    text += ", or where faster also " + extra.substr(std::min(extra.find_first_not_of(' '), extra.size()));
  }
  return text;
}

}  // namespace

std::string api_version(const Results& results, std::size_t column) {
  const Start* start = first_start(results, column);
  if (start == nullptr) return "";
  return fmt::format("{}.{}.{}", start->version / 10000, start->version / 100 % 100, start->version % 100);
}

std::string describe_setup(const Results& results) {
  const Start* start = nullptr;
  for (std::size_t column = 0; column < results.columns.size() && start == nullptr; ++column) {
    start = first_start(results, column);
  }
  if (start == nullptr) return "No rank started";
  std::string text =
      start->devices == 0 ? "CPU ranks" : fmt::format("{} x {}", start->devices, start->device);
  text +=
      fmt::format("; ranks are {}; {}", results.ranks_are, start->graphs ? "replayed graphs" : "no graph");
  if (results.method.registered) text += "; registered buffers";
  if (results.method.windows) text += "; buffers in symmetric windows";
  if (results.method.bind) text += "; bound to CPUs";
  if (results.method.group > 1) text += fmt::format("; groups of {} calls", results.method.group);
  if (results.method.after_ms >= 0)
    text += fmt::format("; after {} ms of other work", results.method.after_ms);
  if (results.method.offset > 0)
    text += fmt::format("; buffers {} bytes off alignment", results.method.offset);
  return text;
}

std::string table_heading(const Results& results) {
  std::string text =
      fmt::format("# {}\n# Time is per call, of the slowest rank, and the median of {} batches\n",
                  describe_setup(results), results.method.batches);
  for (std::size_t column = 0; column < results.columns.size(); ++column) {
    text += fmt::format("# {}\n", text::printable(describe_column(results, column)));
  }
  return text;
}

std::string table_section(const Results& results, const Section& section) {
  std::string text = "#\n" + column_titles(results);
  std::string sweep;
  for (const Row& row : section.rows) {
    if (std::exchange(sweep, describe_sweep(row.cell)) != describe_sweep(row.cell))
      text += "# " + sweep + "\n";
    text += row_line(results, row);
  }
  return text + start_line(results, section);
}

std::string table_summary(const Results& results) {
  std::string text = "#\n";
  for (const Pairing pairing : results.pairings()) text += comparison_lines(results, pairing);
  for (const std::string& problem : results.problems)
    text += fmt::format("# Problem: {}\n", text::printable(problem));
  return text + fmt::format("# {}: {} wrong and {} missing cells\n", results.passed() ? "OK" : "FAILED",
                            results.wrong_cells(), results.missing_cells());
}

}  // namespace tutti::cli
