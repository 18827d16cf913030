#include "cli/bench/units.hpp"

#include <array>
#include <charconv>

#include "base/error.hpp"
#include "base/text.hpp"

namespace tutti::cli {
namespace {

constexpr std::array<std::string_view, 5> kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
// Leaves room to multiply by the largest group without overflow.
constexpr std::size_t kLargestSize = std::size_t{1} << 44;

bool spells(std::string_view suffix, std::size_t power) {
  const std::string given = text::upper(suffix);
  const std::string unit = text::upper(kUnits.at(power));
  if (power == 0) return given.empty() || given == unit;
  return given == unit || given == unit.substr(0, 1) || given == unit.substr(0, 1) + "B";
}

}  // namespace

std::optional<int> parse_natural(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || number < 0) return std::nullopt;
  return number;
}

std::size_t parse_size(std::string_view text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string_view suffix = text.substr(end - text.data());
  if (suffix.starts_with(' ')) suffix.remove_prefix(1);
  for (std::size_t power = 0; power < kUnits.size() && error == std::errc{}; ++power) {
    if (spells(suffix, power) && number > 0 && number <= kLargestSize >> 10 * power)
      return number << 10 * power;
  }
  fail(Status::invalid_argument,
       "'{}' is not a size: give a whole number from 1 to {}, such as 512, 4K or 1G", text,
       format_size(kLargestSize));
}

std::string format_size(std::size_t bytes) {
  std::size_t power = 0;
  for (; power + 1 < kUnits.size() && bytes > 0 && bytes % 1024 == 0; ++power) bytes /= 1024;
  return fmt::format("{} {}", bytes, kUnits.at(power));
}

}  // namespace tutti::cli
