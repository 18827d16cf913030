#include "cli/bench/pattern.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace tutti::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "an element is the first bytes of a 64-bit word");

int fraction_bits(DataType type) {
  switch (type) {
    case DataType::float64:
      return 52;
    case DataType::float32:
      return 23;
    case DataType::float16:
      return 10;
    case DataType::bfloat16:
      return 7;
    case DataType::float8_e4m3:
      return 3;
    default:
      return 2;
  }
}

// The type holds every integer up to two to this power.
int exact_bits(DataType type) {
  if (is_floating(type)) return std::min(fraction_bits(type) + 1, 24);
  return size_of(type) == 1 ? 6 : 24;
}

// The nearest element to a value that is in range and not negative. Integers round down.
std::uint64_t encode(DataType type, double value) {
  if (!is_floating(type) || value == 0) return static_cast<std::uint64_t>(value);
  const int fraction = fraction_bits(type);
  const int bias = (1 << (8 * static_cast<int>(size_of(type)) - fraction - 2)) - 1;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  // A normal number's leading one carries into the exponent field.
  const auto significand = static_cast<std::uint64_t>(std::llrint(std::ldexp(value, fraction - exponent)));
  return (static_cast<std::uint64_t>(exponent + bias - 1) << fraction) + significand;
}

std::uint64_t mix(std::uint64_t word) {
  for (int round = 0; round < 3; ++round) word = (word ^ word >> 31) * 0x9e3779b97f4a7c15 + 1;
  return word ^ word >> 32;
}

std::uint64_t load(const std::byte* element, std::size_t size) {
  std::uint64_t word = 0;
  std::memcpy(&word, element, size);
  return word;
}

}  // namespace

std::uint64_t Pattern::noise(int rank, std::size_t index) const {
  return mix(mix(seed_) + static_cast<std::uint64_t>(rank) * kPeriod + index);
}

// Where all ranks together would leave the exact range, only some count, and they take turns.
std::uint64_t Pattern::operand(int rank, std::size_t index) const {
  const std::uint64_t random = noise(rank, index);
  const std::uint64_t bits = exact_bits(cell_.type);
  const std::uint64_t limit = std::uint64_t{1} << bits;
  const std::uint64_t ranks = cell_.ranks;
  const std::uint64_t turn = (rank + index) % ranks;
  if (cell_.op == Operator::min || cell_.op == Operator::max) return random % (limit + 1);
  if (cell_.op == Operator::prod) return turn < bits ? 1 + random % 2 : 1;
  return turn < limit ? random % (limit / std::min(ranks, limit) + 1) : 0;
}

double Pattern::reduction(std::size_t index) const {
  std::uint64_t result = operand(0, index);
  for (int rank = 1; rank < cell_.ranks; ++rank) {
    const std::uint64_t next = operand(rank, index);
    if (cell_.op == Operator::min) {
      result = std::min(result, next);
    } else if (cell_.op == Operator::max) {
      result = std::max(result, next);
    } else {
      result = cell_.op == Operator::prod ? result * next : result + next;
    }
  }
  return static_cast<double>(result) / (cell_.op == Operator::avg ? cell_.ranks : 1);
}

std::uint64_t Pattern::bits(int source, std::size_t index) const {
  if (!cell_.traits().reduces) return noise(source, index);
  if (source == Segment::kAllRanks) return encode(cell_.type, reduction(index));
  return encode(cell_.type, static_cast<double>(operand(source, index)));
}

void Pattern::write(std::span<std::byte> tile, int source, std::size_t first) const {
  const std::size_t size = size_of(cell_.type);
  const std::size_t distinct = std::min(tile.size() / size, kPeriod);
  for (std::size_t index = 0; index < distinct; ++index) {
    const std::uint64_t word = bits(source, (first + index) % kPeriod);
    std::memcpy(&tile[index * size], &word, size);
  }
  for (std::size_t done = kPeriod * size; done < tile.size(); done *= 2) {
    std::memcpy(&tile[done], tile.data(), std::min(done, tile.size() - done));
  }
}

std::size_t Pattern::count_wrong(std::span<const std::byte> actual, const std::byte* expected) const {
  if (std::memcmp(actual.data(), expected, actual.size()) == 0) return 0;
  // A library may scale each input of an average, which rounds unless the scale is a power of two.
  const bool rounds = cell_.traits().reduces && cell_.op == Operator::avg && is_floating(cell_.type) &&
                      !std::has_single_bit(static_cast<unsigned>(cell_.ranks));
  const std::uint64_t last_places = rounds ? cell_.ranks : 0;
  const std::size_t size = size_of(cell_.type);
  std::size_t wrong = 0;
  for (std::size_t at = 0; at < actual.size(); at += size) {
    const auto [low, high] = std::minmax({load(&actual[at], size), load(expected + at, size)});
    if (high - low > last_places) ++wrong;
  }
  return wrong;
}

}  // namespace tutti::cli
