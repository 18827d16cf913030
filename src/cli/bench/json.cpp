#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "base/text.hpp"
#include "cli/bench/report.hpp"

namespace tutti::cli {
namespace {

using text::join;
using JsonText = std::string;
using Members = std::vector<std::pair<std::string, JsonText>>;

JsonText quote(std::string_view words) {
  JsonText json = "\"";
  for (const char letter : words) {
    const bool special = letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ';
    json += special ? fmt::format("\\u{:04x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return json + "\"";
}

JsonText number(double value) { return std::isfinite(value) ? fmt::format("{:.6g}", value) : "null"; }

JsonText boolean(bool value) { return value ? "true" : "false"; }

JsonText array(const std::vector<JsonText>& items) {
  return items.empty() ? "[]" : "[\n  " + join(items, ",\n  ") + "]";
}

JsonText strings(std::vector<std::string> texts) {
  for (std::string& text : texts) text = quote(text);
  return "[" + join(texts, ", ") + "]";
}

JsonText object(const Members& members, std::string_view separator = ", ") {
  std::vector<JsonText> items;
  for (const auto& [name, value] : members) items.push_back(quote(name) + ": " + value);
  return "{" + join(items, separator) + "}";
}

Members cell_members(const Cell& cell) {
  return {{"collective", quote(cell.traits().name)},
          {"ranks", std::to_string(cell.ranks)},
          {"size", std::to_string(cell.bytes())},
          {"count", std::to_string(cell.count)},
          {"type", quote(name_of(cell.type))},
          {"redop", cell.traits().reduces ? quote(name_of(cell.op)) : "null"},
          {"root", cell.traits().rooted ? std::to_string(cell.root) : "null"},
          {"in_place", boolean(cell.in_place)}};
}

JsonText sample_object(const Row& row, const Sample& sample) {
  return object({{"time_us", number(sample.seconds * 1e6)},
                 {"algbw_gbps", number(row.algorithm_bandwidth(sample))},
                 {"busbw_gbps", number(row.bus_bandwidth(sample))},
                 {"wrong", std::to_string(sample.wrong)}});
}

JsonText row_object(const Results& results, const Row& row) {
  Members members = cell_members(row.cell);
  for (std::size_t column = 0; column < row.samples.size(); ++column) {
    const auto& sample = row.samples[column];
    members.emplace_back(results.columns[column].name, sample ? sample_object(row, *sample) : "null");
  }
  return object(members);
}

JsonText column_object(const Results& results, std::size_t column) {
  Members starts;
  JsonText version = "null";
  for (const Section& section : results.sections) {
    if (const auto& start = section.starts[column]) {
      starts.emplace_back(std::to_string(section.ranks), number(start->seconds * 1e3));
      version = std::to_string(start->version);
    }
  }
  const Column& about = results.columns[column];
  return object({{"name", quote(about.name)},
                 {"library", quote(about.library)},
                 {"version", version},
                 {"settings", strings(about.tries)},
                 {"init_ms", object(starts)}});
}

JsonText comparison_object(const Results& results, Pairing pairing) {
  const Comparison comparison = results.compare(pairing);
  const bool any = comparison.cells > 0;
  return object({{"column", quote(results.columns[pairing.ours].name)},
                 {"peer", quote(results.columns[pairing.theirs].name)},
                 {"cells", std::to_string(comparison.cells)},
                 {"slower_cells", std::to_string(comparison.slower)},
                 {"geometric_mean", any ? number(comparison.geometric_mean) : "null"},
                 {"worst_ratio", any ? number(comparison.worst_ratio) : "null"},
                 {"worst_cell", any ? object(cell_members(comparison.worst)) : "null"}});
}

}  // namespace

std::string to_json(const Results& results) {
  std::vector<JsonText> columns(results.columns.size());
  for (std::size_t column = 0; column < columns.size(); ++column)
    columns[column] = column_object(results, column);
  std::vector<JsonText> rows;
  for (const Section& section : results.sections) {
    for (const Row& row : section.rows) rows.push_back(row_object(results, row));
  }
  std::vector<JsonText> comparisons;
  for (const Pairing pairing : results.pairings()) comparisons.push_back(comparison_object(results, pairing));
  const Members members{{"passed", boolean(results.passed())}, {"setup", quote(describe_setup(results))},
                        {"columns", array(columns)},           {"cells", array(rows)},
                        {"comparisons", array(comparisons)},   {"problems", strings(results.problems)}};
  return object(members, ",\n ") + "\n";
}

}  // namespace tutti::cli
