#include "cli/bench/results.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/bench/units.hpp"

namespace tutti::cli {
namespace {

template <class Predicate>
std::size_t count_samples(const std::vector<Section>& sections, Predicate predicate) {
  std::size_t count = 0;
  for (const Section& section : sections) {
    for (const Row& row : section.rows) count += std::ranges::count_if(row.samples, predicate);
  }
  return count;
}

}  // namespace

std::optional<double> Row::ratio(std::size_t ours, std::size_t theirs) const {
  const auto& own = samples.at(ours);
  const auto& other = samples.at(theirs);
  if (!own || !other || own->wrong != 0 || other->wrong != 0) return std::nullopt;
  return other->seconds / own->seconds;
}

double Row::algorithm_bandwidth(const Sample& sample) const {
  return static_cast<double>(cell.bytes()) / sample.seconds / 1e9;
}

double Row::bus_bandwidth(const Sample& sample) const {
  return algorithm_bandwidth(sample) * cell.bus_factor();
}

std::vector<Pairing> Results::pairings() const {
  std::vector<Pairing> all;
  for (std::size_t theirs = 0; theirs < columns.size(); ++theirs) {
    for (std::size_t ours = 0; ours < columns.size(); ++ours) {
      if (columns[theirs].peer && !columns[ours].peer) all.push_back({ours, theirs});
    }
  }
  return all;
}

Comparison Results::compare(Pairing pairing, std::optional<Work> only) const {
  Comparison comparison;
  double logarithms = 0;
  for (const Section& section : sections) {
    for (const Row& row : section.rows) {
      const auto ratio = row.ratio(pairing.ours, pairing.theirs);
      if (!ratio || only.value_or(row.cell.work) != row.cell.work) continue;
      if (comparison.cells++ == 0 || *ratio < comparison.worst_ratio) {
        comparison.worst_ratio = *ratio;
        comparison.worst = row.cell;
      }
      if (*ratio < 1) ++comparison.slower;
      logarithms += std::log(std::min(*ratio, Comparison::kCap));
      comparison.geometric_mean = std::exp(logarithms / static_cast<double>(comparison.cells));
    }
  }
  return comparison;
}

std::size_t Results::wrong_cells() const {
  return count_samples(sections, [](const auto& sample) { return sample && sample->wrong != 0; });
}

std::size_t Results::missing_cells() const {
  return count_samples(sections, [](const auto& sample) { return !sample; });
}

std::string describe_sweep(const Cell& cell) {
  return fmt::format("{}, {} rank{}, {}{}{}", cell.traits().name, cell.ranks, cell.ranks == 1 ? "" : "s",
                     name_of(cell.type), cell.traits().reduces ? fmt::format(" {}", name_of(cell.op)) : "",
                     cell.in_place ? ", in place" : "");
}

std::string describe(const Cell& cell) {
  return fmt::format("{}, {}", describe_sweep(cell), format_size(cell.bytes()));
}

}  // namespace tutti::cli
