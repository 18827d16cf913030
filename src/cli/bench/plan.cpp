#include "cli/bench/plan.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/bench/board.hpp"
#include "cli/bench/units.hpp"
#include "cli/paths.hpp"

namespace tutti::cli {
namespace {

const char* name_of(Work work) { return Cell{.work = work}.traits().name; }

// The last of each list that a user can ask for.
constexpr Work kLastWork = Work::ping_pong;
constexpr DataType kLastType = DataType::float8_e5m2;
constexpr Operator kLastOperator = Operator::avg;

template <class Enum>
std::vector<Enum> up_to(Enum last) {
  std::vector<Enum> values;
  for (int value = 0; value <= static_cast<int>(last); ++value) values.push_back(static_cast<Enum>(value));
  return values;
}

template <class Enum>
std::string names_up_to(Enum last) {
  std::string names;
  for (const Enum value : up_to(last))
    names += fmt::format("{}{}", names.empty() ? "" : ", ", name_of(value));
  return names;
}

// Makes "AllReduce", "all-reduce" and "all_reduce" the same, and knows nccl-tests' names of types.
std::string plain(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (letter != '_' && letter != '-') letters += static_cast<char>(std::tolower(letter));
  }
  if (letters == "half") return "float16";
  if (letters == "float") return "float32";
  return letters == "double" ? "float64" : letters;
}

template <class Enum>
std::vector<Enum> choose(const std::vector<std::string>& names, Enum last, const char* what) {
  std::vector<Enum> chosen;
  for (const std::string& name : names) {
    const std::size_t before = chosen.size();
    for (const Enum value : up_to(last)) {
      if (name == "all" || plain(name) == plain(name_of(value))) chosen.push_back(value);
    }
    if (chosen.size() == before) {
      fail(Status::invalid_argument, "unknown {} '{}': choose from {} or all", what, name, names_up_to(last));
    }
  }
  return chosen;
}

std::vector<Work> plan_works(const BenchOptions& options) {
  if (options.collectives.empty()) return up_to(options.grid ? Work::all_to_all : Work::all_reduce);
  std::vector<Work> works = choose(options.collectives, kLastWork, "collective");
  const auto lacks_windows = [&](Work work) {
    return Cell{.work = work}.traits().needs_windows && !options.method.windows;
  };
  if (std::ranges::count(options.collectives, "all") > 0) std::erase_if(works, lacks_windows);
  if (const auto put = std::ranges::find_if(works, lacks_windows); put != works.end())
    fail(Status::invalid_argument, "{} needs --windows", name_of(*put));
  return works;
}

std::vector<std::size_t> plan_sizes(const BenchOptions& options) {
  std::vector<std::size_t> sizes(options.sizes.size());
  std::ranges::transform(options.sizes, sizes.begin(), parse_size);
  std::ranges::sort(sizes);
  if (!sizes.empty()) return sizes;
  if (options.grid) return {1 << 10, 32 << 10, 1 << 20, 16 << 20, 256 << 20};
  const std::size_t last = parse_size(options.max_size);
  for (std::size_t size = parse_size(options.min_size); size <= last; size *= options.factor) {
    sizes.push_back(size);
  }
  if (sizes.empty()) {
    fail(Status::invalid_argument, "--min-size {} is above --max-size {}", options.min_size,
         options.max_size);
  }
  return sizes;
}

// Sizes round down to whole elements for each rank, but not to none.
void add_sweep(std::vector<Cell>& cells, Cell cell, const std::vector<std::size_t>& sizes,
               std::size_t offset) {
  if (cell.root >= cell.ranks)
    fail(Status::invalid_argument, "--root {} is not one of {} ranks", cell.root, cell.ranks);
  if (offset % size_of(cell.type) != 0) {
    fail(Status::invalid_argument, "--offset {} is not a whole number of {} elements", offset,
         name_of(cell.type));
  }
  cell.count = 1;
  const std::size_t unit = cell.bytes();
  for (const std::size_t size : sizes) {
    cell.count = std::max<std::size_t>(size / unit, 1);
    if (std::ranges::find(cells, cell) == cells.end()) cells.push_back(cell);
    if (cells.size() > kMaxCells)
      fail(Status::invalid_argument, "more than {} cells for one rank count", kMaxCells);
  }
}

void apply_setting(Environment& environment, std::string_view word, int ranks) {
  const std::size_t equals = word.find('=');
  const std::string_view target = word.substr(0, equals);
  const std::size_t at = target.find('@');
  const std::string_view name = target.substr(0, at);
  const auto only = at == std::string_view::npos ? ranks : parse_natural(target.substr(at + 1));
  if (equals == std::string_view::npos || name.empty() || !only) {
    fail(Status::invalid_argument, "'{}' is not a setting: write NAME=VALUE or NAME@RANKS=VALUE", word);
  }
  if (*only == ranks) environment[std::string(name)] = word.substr(equals + 1);
}

}  // namespace

std::string collective_names() { return names_up_to(kLastWork); }
std::string type_names() { return names_up_to(kLastType); }
std::string operator_names() { return names_up_to(kLastOperator); }

std::vector<int> plan_rank_counts(const BenchOptions& options) {
  if (!options.ranks.empty()) return options.ranks;
  return options.grid ? std::vector{2, 4, 8} : std::vector{2};
}

std::vector<Cell> plan_cells(const BenchOptions& options, int ranks) {
  const std::vector<std::size_t> sizes = plan_sizes(options);
  const std::vector<DataType> types = choose(options.types, kLastType, "type");
  const std::vector<Operator> operators = choose(options.operators, kLastOperator, "operator");
  std::vector<Cell> cells;
  for (const Work work : plan_works(options)) {
    const WorkTraits traits = Cell{.work = work}.traits();
    for (const DataType type : types) {
      for (const Operator op : operators) {
        const Cell cell{.work = work,
                        .type = type,
                        .op = traits.reduces ? op : Operator::sum,
                        .in_place = options.in_place && traits.has_in_place,
                        .ranks = ranks,
                        .root = traits.rooted ? options.root : 0};
        add_sweep(cells, cell, sizes, options.method.offset);
      }
    }
  }
  return cells;
}

std::vector<Column> plan_columns(const BenchOptions& options) {
  const std::string tutti = options.tutti.empty() ? measured_library() : options.tutti;
  std::vector<Column> columns{{.name = "tutti", .library = tutti, .tries = {""}}};
  for (const std::string& variant : options.variants) {
    columns.push_back(
        {.name = fmt::format("tutti{}", columns.size() + 1), .library = tutti, .tries = {variant}});
  }
  std::vector<std::string> tries{text::join(options.peer_settings, " ")};
  for (const std::string& extra : options.peer_tries) tries.push_back(tries.front() + " " + extra);
  for (std::size_t index = 0; index < options.peers.size(); ++index) {
    const std::string name = index == 0 ? "peer" : fmt::format("peer{}", index + 1);
    columns.push_back({.name = name, .library = options.peers[index], .peer = true, .tries = tries});
  }
  // A mistake should show now, not after minutes of measuring.
  for (const Column& column : columns) parse_settings(text::join(column.tries, " "), 0);
  return columns;
}

Environment parse_settings(std::string_view words, int ranks) {
  Environment environment;
  for (const std::string_view word : text::split(words, " \t\n")) apply_setting(environment, word, ranks);
  return environment;
}

}  // namespace tutti::cli
