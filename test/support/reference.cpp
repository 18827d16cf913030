#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace tutti::test {
namespace {

// The value of a code without its sign, as if no code stood for infinity or NaN.
double magnitude(const Type& type, Bits code) {
  const auto bias = static_cast<int>(type.one() >> type.fraction_bits);
  const auto exponent = static_cast<int>(code >> type.fraction_bits);
  const Bits fraction = code % type.smallest_normal();
  const Bits significand = exponent == 0 ? fraction : type.smallest_normal() + fraction;
  return std::ldexp(static_cast<double>(significand), std::max(exponent, 1) - bias - type.fraction_bits);
}

// The magnitude of each code of a narrow type, up to the first that overflows.
const std::vector<double>& ladder_of(const Type& type) {
  static const auto ladders = [] {
    std::array<std::vector<double>, kTypes.size()> all;
    for (const Type& narrow : {kFloat16, kBfloat16, kE4m3, kE5m2}) {
      for (Bits code = 0; code <= narrow.largest() + 1; ++code) {
        all.at(narrow.code).push_back(magnitude(narrow, code));
      }
    }
    return all;
  }();
  return ladders.at(type.code);
}

Bits nearest_code(const std::vector<double>& ladder, double value) {
  if (value >= ladder.back()) return ladder.size() - 1;
  const auto above =
      static_cast<Bits>(std::upper_bound(ladder.begin(), ladder.end(), value) - ladder.begin());
  const Bits below = above - 1;
  const double middle = (ladder[below] + ladder[above]) / 2;
  if (value == middle) return below % 2 == 0 ? below : above;
  return value < middle ? below : above;
}

template <class Real>
bool precedes(Real a, Real b) {
  return a < b || (a == b && std::signbit(a) && !std::signbit(b));
}

template <class Real>
Real combine(Op op, Real a, Real b) {
  if (op == Op::prod) return a * b;
  if (op != Op::min && op != Op::max) return a + b;
  if (std::isnan(a)) return b;
  if (std::isnan(b)) return a;
  return precedes(a, b) == (op == Op::min) ? a : b;
}

template <class Real>
Bits reduce_reals(const Type& type, Op op, std::span<const Bits> inputs, std::span<const Bits> scalars) {
  const auto term = [&](std::size_t rank) {
    const auto input = static_cast<Real>(decode(type, inputs[rank]));
    return op == Op::premul_sum ? input * static_cast<Real>(decode(type, scalars[rank])) : input;
  };
  Real result = term(0);
  for (std::size_t rank = 1; rank < inputs.size(); ++rank) result = combine(op, result, term(rank));
  if (op == Op::avg) result /= static_cast<Real>(inputs.size());
  return encode(type, result);
}

Bits reduce_integers(const Type& type, Op op, std::span<const Bits> inputs, std::span<const Bits> scalars) {
  // Flipping the sign bit puts signed values in unsigned order.
  const Bits flip = type.is_signed ? type.sign_bit() : 0;
  const auto less = [&](Bits a, Bits b) { return (a ^ flip) < (b ^ flip); };
  if (op == Op::min) return *std::min_element(inputs.begin(), inputs.end(), less);
  if (op == Op::max) return *std::max_element(inputs.begin(), inputs.end(), less);

  Bits result = op == Op::prod ? 1 : 0;
  for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
    const Bits term = op == Op::premul_sum ? inputs[rank] * scalars[rank] : inputs[rank];
    result = (op == Op::prod ? result * term : result + term) & type.mask();
  }
  if (op != Op::avg) return result;
  const auto negate = [&](Bits value) { return (0 - value) & type.mask(); };
  return (result & flip) != 0 ? negate(negate(result) / inputs.size()) : result / inputs.size();
}

}  // namespace

double decode(const Type& type, Bits bits) {
  const Bits code = bits & ~type.sign_bit();
  double value = std::numeric_limits<double>::quiet_NaN();
  if (code <= type.largest()) value = magnitude(type, code);
  if (code == type.largest() + 1 && type.has_infinity) value = std::numeric_limits<double>::infinity();
  return code == bits ? value : -value;
}

Bits encode(const Type& type, double value) {
  if (std::isnan(value)) return type.canonical_nan();
  if (type.bytes == sizeof(double)) return std::bit_cast<std::uint64_t>(value);
  if (type.bytes == sizeof(float)) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  Bits code = nearest_code(ladder_of(type), std::fabs(value));
  if (type.bytes == 1) code = std::min(code, type.largest());
  return std::signbit(value) ? code | type.sign_bit() : code;
}

Bits reduce(const Type& type, Op op, std::span<const Bits> inputs, std::span<const Bits> scalars) {
  if (inputs.size() == 1 && op != Op::premul_sum) return inputs.front();
  if (!type.floating()) return reduce_integers(type, op, inputs, scalars);
  if (type.bytes == sizeof(double)) return reduce_reals<double>(type, op, inputs, scalars);
  return reduce_reals<float>(type, op, inputs, scalars);
}

}  // namespace tutti::test
