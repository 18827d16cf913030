// Predicts what an algorithm takes, from latencies and bandwidths. It uses integers alone, so all ranks get
// the same whatever their floating-point mode or processor.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "abi/types.hpp"
#include "schedule/hierarchy.hpp"
#include "schedule/layout.hpp"

namespace tutti::schedule {

// Where a call has one chunk, slices are no smaller than this.
inline constexpr std::uint64_t kSmallestSlice = 32 << 10;

// How partial sums travel from rank to rank.
enum class Partials : std::uint8_t {
  none,
  exact,  // those of a narrow type as float32
  // The same, but sums of bfloat16 stay in that type, which has float32's range. Each is rounded.
  may_round,
};

// Whether the call's partial sums stay bfloat16 in a form that allows it.
bool may_stay_narrow(const Shape& shape);

// What one algorithm takes for one collective.
struct Cost {
  std::uint64_t latency = 0;       // in nanoseconds, like the next two
  std::uint64_t per_mib = 0;       // of the call's count, on the busiest link
  std::uint64_t fill_per_mib = 0;  // of the first slice, over the longest path
  int hops = 1;                    // of that path
  // All links are busy at once, so later slices move while the first make their hops.
  bool hides_latency = false;
  Partials partials = Partials::none;
  Form form;  // of a hierarchical collective

  // How much larger the data on a link can be than its elements.
  [[nodiscard]] std::uint64_t growth(const Shape& shape) const;
  [[nodiscard]] std::uint64_t nanoseconds(const Shape& shape) const;
};

// A cost for each form of the algorithm, or none if the job lacks it for the collective.
std::vector<Cost> predict(const CommLayout& layout, const std::optional<Hierarchy>& hierarchy,
                          Collective collective, AlgorithmChoice algorithm);

}  // namespace tutti::schedule
