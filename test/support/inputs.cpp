#include "support/inputs.hpp"

#include <array>

#include "support/random.hpp"

namespace tutti::test {
namespace {

// Each generator draws from `column` what all ranks must agree on for an element, and the rest from `own`.

Bits any_sign(const Type& type, Random& own) { return own.one_in(2) ? type.sign_bit() : 0; }

Bits near_one(const Type& type, Random& own) {
  const Bits octave = type.smallest_normal();
  const Bits code = type.one() - 3 * octave + own.below(6 * octave);
  return code | any_sign(type, own);
}

Bits special(const Type& type, Random& own) {
  const Bits half_ulp_of_one = type.one() - (type.fraction_bits + 1) * type.smallest_normal();
  const Bits code = own.pick(std::array<Bits, 12>{
      0, 0, 1, type.smallest_normal() - 1, type.smallest_normal(), half_ulp_of_one, type.one(),
      type.one() + 1, type.largest(), type.largest() + 1, type.largest() + 2, type.canonical_nan()});
  return code | any_sign(type, own);
}

Bits wild_integer(const Type& type, Random& column, Random& own) {
  switch (column.below(4)) {
    case 0:
      return (own.below<Bits>(9) - 4) & type.mask();
    case 1:
      return (type.sign_bit() + own.below<Bits>(5) - 2) & type.mask();
    default:
      return own.next() & type.mask();
  }
}

Bits wild(const Type& type, Random& column, Random& own) {
  if (!type.floating()) return wild_integer(type, column, own);
  const Bits sign = any_sign(type, own);
  switch (column.below(12)) {
    case 0:
      return own.next() & type.mask();
    case 1:
    case 2:
      return special(type, own);
    case 3:
      return sign | own.below(2 * type.smallest_normal());
    case 4:
      return sign | (type.largest() - own.below(2 * type.smallest_normal()));
    case 5:
      return own.one_in(2) ? sign : sign | type.canonical_nan();
    default:
      return near_one(type, own);
  }
}

// The narrowest type holds the integers only up to 8, so all but two ranks give an element a neutral value.
double exact(const Inputs& inputs, int rank, Random& column, Random& own) {
  const int first = column.below(inputs.ranks);
  const int second = column.below(inputs.ranks);
  const bool active = rank == first || rank == second;
  const double sign = own.one_in(2) ? 1 : -1;
  if (inputs.op == Op::prod) return active ? sign * own.pick(std::array{0.0, 0.5, 2.0, 4.0}) : sign;
  if (inputs.op == Op::avg) {
    // Exact whether the division comes before the sum or after it.
    const double value = sign * inputs.ranks;
    return active && decode(inputs.type, encode(inputs.type, value)) == value ? value : 0;
  }
  if (inputs.type.bytes >= sizeof(float)) return own.below(2001) - 1000;
  return active || inputs.type.bytes == 2 ? own.below(5) - 2 : 0;
}

}  // namespace

Bits Inputs::element(int rank, std::size_t index) const {
  Random column{seed, index};
  Random own{column.next(), static_cast<std::uint64_t>(rank)};
  if (values == Values::pairs && rank == 0) return index & type.mask();
  if (values == Values::pairs && rank == 1 && type.bytes == 1) return index >> 8 & type.mask();
  if (type.floating() && values == Values::exact) return encode(type, exact(*this, rank, column, own));
  if (type.floating() && values == Values::finite) return near_one(type, own);
  return wild(type, column, own) & type.mask();
}

Bits Inputs::scalar(int rank) const {
  Random own{seed, period(), static_cast<std::uint64_t>(rank)};
  if (!type.floating()) return own.next() & type.mask();
  if (values == Values::exact) return encode(type, own.pick(std::array{-2.0, -1.0, 1.0, 2.0}));
  return near_one(type, own);
}

}  // namespace tutti::test
