// Inputs that any rank can compute for any other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "support/reference.hpp"

namespace tutti::test {

enum class Values {
  wild,    // any bits, rich in ties, cancellation, denormals, overflow, infinities and NaNs
  finite,  // values near 1, whose sums and products round
  exact,   // no partial result rounds, in whichever order ranks are folded
  pairs,   // ranks 0 and 1 hold every pair of 8-bit codes, or every 16-bit code beside a wild one
};

// An endless sequence of elements for each rank. It repeats, so that the slow reference runs only over one
// period; that is prime, so that data which lands a whole number of vectors, slots or chunks away differs.
struct Inputs {
  Type type;
  Op op;
  Values values;
  int ranks;
  std::uint64_t seed;

  [[nodiscard]] std::size_t period() const { return values == Values::pairs ? 65'537 : 251; }
  // `index` is below the period.
  [[nodiscard]] Bits element(int rank, std::size_t index) const;
  // The rank's factor for Op::premul_sum.
  [[nodiscard]] Bits scalar(int rank) const;
};

}  // namespace tutti::test
