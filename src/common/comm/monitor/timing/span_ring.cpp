#include "comm/monitor/timing/span_ring.hpp"

#include <algorithm>
#include <utility>

#include "comm/monitor/snapshot.hpp"

namespace tutti::comm {

SpanRing::SpanRing(memory::PinnedPool& pool, std::uint32_t capacity)
    : capacity_(capacity),
      memory_(pool.allocate(sizeof(Waits) + capacity * sizeof(kernels::Span), "the times of calls")) {}

kernels::Stopwatch SpanRing::first_state() const {
  return {.spans = reinterpret_cast<kernels::Span*>(memory_.device() + sizeof(Waits)),
          .waited = reinterpret_cast<std::uint64_t*>(memory_.device()),
          .span_mask = capacity_ - 1};
}

std::uint64_t SpanRing::read(std::vector<Reading>& readings) {
  const auto* spans = reinterpret_cast<const kernels::Span*>(memory_.host() + sizeof(Waits));
  std::uint64_t lost = 0;
  // Kernels may post as fast as this reads, so it stops after one lap.
  for (std::uint32_t taken = 0; taken < capacity_; ++next_ticket_) {
    const kernels::Span& span = spans[next_ticket_ & (capacity_ - 1)];
    const std::uint32_t flag = next_ticket_ + 1;
    bool is_whole = true;
    bool is_overwritten = false;
    const auto half = [&](const std::uint64_t& shared) {
      const std::uint64_t word = __atomic_load_n(&shared, __ATOMIC_ACQUIRE);  // pairs with end_lap
      is_whole = is_whole && word >> 32 == flag;
      is_overwritten = is_overwritten || precedes(flag, static_cast<std::uint32_t>(word >> 32));
      return word & 0xFFFFFFFF;
    };
    const std::uint64_t high_bits = half(span.high_bits);
    const Reading reading = {static_cast<std::uint32_t>(half(span.stamp)),
                             (high_bits & 0xFFFF) << 32 | half(span.start),
                             high_bits >> 16 << 32 | half(span.end)};
    if (is_overwritten) {
      ++lost;
    } else if (is_whole) {
      readings.push_back(reading);
      ++taken;
    } else {
      break;
    }
  }
  return lost;
}

std::uint64_t SpanRing::take_waited() {
  const auto* shared = reinterpret_cast<const std::uint64_t*>(memory_.host());
  std::uint64_t longest = 0;
  for (std::size_t channel = 0; channel < waited_.size(); ++channel) {
    const std::uint64_t total = __atomic_load_n(shared + channel, __ATOMIC_RELAXED);
    const std::uint64_t before = std::exchange(waited_[channel], total);
    if (total > before) longest = std::max(longest, total - before);
  }
  return longest;
}

}  // namespace tutti::comm
