// Folds sources into destinations, element by element and in the order of the sources. Every algorithm
// reduces through this one function, so no other code depends on the element type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/copy.hpp"
#include "kernels/numbers.hpp"
#include "kernels/pack.hpp"
#include "kernels/team.hpp"
#include "kernels/types.hpp"

namespace tutti::kernels {

// In the block's scratch memory. A destination may be one of the sources.
struct Operands {
  const std::byte* sources[kMaxPeers];
  std::byte* destinations[kMaxPeers];
  std::uint64_t scalars[kMaxPeers];  // per source, for Operator::premul_sum
};

struct alignas(8) Fold {
  enum Flag : std::uint8_t {
    partial = 1,  // the result will be folded further
    wide = 2,     // partial results of a narrow type are float32
    // An average divides the inputs instead of the sum, so that narrow partial results cannot overflow.
    divides_first = 4,
  };

  DataType type;
  Operator op;
  std::uint8_t sources;
  std::uint8_t destinations;
  std::uint8_t partials = 0;  // how many of the first sources are partial results rather than inputs
  std::uint8_t flags = 0;
};

// The accumulators of one pack. Only those of its first `bytes` are meaningful.
template <class Format>
struct Values {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  static constexpr int kGrowth = sizeof(Value) / sizeof(Bits);
  static constexpr int kPerWidePack = kPackBytes / sizeof(Value);

  Value at[kPackBytes / sizeof(Bits)];

  // Sets each accumulator to next(its index).
  template <class Next>
  TUTTI_INLINE void assign(int bytes, Next next) {
    TUTTI_UNROLL
    for (int i = 0; i < elements_in<Bits>(bytes); ++i) at[i] = next(i);
  }

  TUTTI_INLINE void widen(const LoadedPack& pack, int bytes) {
    assign(bytes, [&](int i) { return Format::widen(pack.get<Bits>(i)); });
  }

  TUTTI_INLINE void add(const LoadedPack& pack, int bytes) {
    assign(bytes, [&](int i) { return Format::add(at[i], Format::widen(pack.get<Bits>(i))); });
  }

  TUTTI_INLINE void narrow(Pack& pack, int bytes) const {
    TUTTI_UNROLL
    for (int i = 0; i < elements_in<Bits>(bytes); ++i) pack.set(i, Format::narrow(at[i]));
  }

  TUTTI_INLINE void load_wide(const std::byte* from, int bytes) {
    TUTTI_UNROLL
    for (int piece = 0; piece < kGrowth; ++piece) {
      const int length = least(bytes * kGrowth - piece * kPackBytes, +kPackBytes);
      if (length <= 0) continue;
      const LoadedPack pack = load_pack(from + std::ptrdiff_t{piece} * kPackBytes, length);
      TUTTI_UNROLL
      for (int i = 0; i < elements_in<Value>(length); ++i) at[piece * kPerWidePack + i] = pack.get<Value>(i);
    }
  }

  TUTTI_INLINE void store_wide(std::byte* to, int bytes) const {
    TUTTI_UNROLL
    for (int piece = 0; piece < kGrowth; ++piece) {
      const int length = least(bytes * kGrowth - piece * kPackBytes, +kPackBytes);
      if (length <= 0) continue;
      Pack pack;
      TUTTI_UNROLL
      for (int i = 0; i < elements_in<Value>(length); ++i) pack.set(i, at[piece * kPerWidePack + i]);
      store_pack(to + std::ptrdiff_t{piece} * kPackBytes, pack, length);
    }
  }
};

// Handles every operator, alignment and wire type, one pack at a time.
template <class Format>
class GeneralFold {
 public:
  TUTTI_INLINE GeneralFold(const Operands& operands, Fold fold, std::uint32_t ranks)
      : operands_(operands), fold_(fold), ranks_(ranks) {}

  TUTTI_INLINE void run(std::size_t at, int bytes) const {
    Values<Format> total;
    TUTTI_NO_UNROLL
    for (int source = 0; source < fold_.sources; ++source) {
      if (source > 0 && is_plain_sum(source)) {
        total.add(load_pack(operands_.sources[source] + at, bytes), bytes);
      } else if constexpr (TUTTI_ON_GPU) {
        // One copy of the loading code, where the host would rather save a pass.
        Values<Format> next;
        load(next, source, at, bytes);
        source == 0 ? static_cast<void>(total = next) : combine(total, next, bytes);
      } else if (source == 0) {
        load(total, source, at, bytes);
      } else {
        Values<Format> next;
        load(next, source, at, bytes);
        combine(total, next, bytes);
      }
    }
    store(total, at, bytes);
  }

 private:
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  static constexpr int kGrowth = Values<Format>::kGrowth;

  [[nodiscard]] TUTTI_INLINE bool has(Fold::Flag flag) const { return (fold_.flags & flag) != 0; }
  [[nodiscard]] TUTTI_INLINE bool is_wide() const { return kGrowth > 1 && has(Fold::wide); }
  [[nodiscard]] TUTTI_INLINE bool is_plain_sum(int source) const {
    return !TUTTI_ON_GPU && fold_.op == Operator::sum && !(source < fold_.partials && is_wide());
  }
  [[nodiscard]] TUTTI_INLINE Bits sign() const {
    const bool is_signed =
        fold_.type == DataType::int8 || fold_.type == DataType::int32 || fold_.type == DataType::int64;
    return is_signed ? static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1)) : Bits{0};
  }

  TUTTI_INLINE void divide(Values<Format>& values, int bytes) const {
    const Bits top = sign();
    values.assign(bytes, [&, ranks = ranks_](int i) { return Format::divide(values.at[i], ranks, top); });
  }

  TUTTI_INLINE void load(Values<Format>& values, int source, std::size_t at, int bytes) const {
    const bool is_input = source >= fold_.partials;
    if constexpr (kGrowth > 1) {
      if (!is_input && is_wide()) return values.load_wide(operands_.sources[source] + at * kGrowth, bytes);
    }
    values.widen(load_pack(operands_.sources[source] + at, bytes), bytes);
    if (is_input && fold_.op == Operator::premul_sum) {
      const Value scalar = Format::widen(static_cast<Bits>(operands_.scalars[source]));
      values.assign(bytes, [&](int i) { return static_cast<Value>(values.at[i] * scalar); });
    }
    if constexpr (kGrowth > 1) {
      if (is_input && has(Fold::divides_first)) divide(values, bytes);
    }
  }

  TUTTI_INLINE void combine(Values<Format>& total, const Values<Format>& next, int bytes) const {
    const Bits top = sign();
    if (fold_.op == Operator::prod) {
      total.assign(bytes, [&](int i) { return static_cast<Value>(total.at[i] * next.at[i]); });
    } else if (fold_.op == Operator::min) {
      total.assign(bytes, [&](int i) { return Format::min(total.at[i], next.at[i], top); });
    } else if (fold_.op == Operator::max) {
      total.assign(bytes, [&](int i) { return Format::max(total.at[i], next.at[i], top); });
    } else {
      total.assign(bytes, [&](int i) { return Format::add(total.at[i], next.at[i]); });
    }
  }

  TUTTI_INLINE void store(Values<Format>& total, std::size_t at, int bytes) const {
    if constexpr (kGrowth > 1) {
      if (has(Fold::partial) && is_wide()) {
        TUTTI_NO_UNROLL
        for (int i = 0; i < fold_.destinations; ++i)
          total.store_wide(operands_.destinations[i] + at * kGrowth, bytes);
        return;
      }
    }
    if (fold_.op == Operator::avg && !has(Fold::partial) && !has(Fold::divides_first)) divide(total, bytes);
    Pack pack;
    total.narrow(pack, bytes);
    TUTTI_NO_UNROLL
    for (int i = 0; i < fold_.destinations; ++i) store_pack(operands_.destinations[i] + at, pack, bytes);
  }

  const Operands& operands_;
  Fold fold_;
  std::uint32_t ranks_;
};

// Folds `bytes`, leaving out the range from `gap` to `resume`. A gap starts within the first pack.
template <class Format>
TUTTI_OUTLINE void fold_general(Team team, const Operands& operands, Fold fold, std::uint32_t ranks, int gap,
                                std::size_t resume, std::size_t bytes) {
  const GeneralFold<Format> general(operands, fold, ranks);
  const std::size_t stride = static_cast<std::size_t>(team.count) * kPackBytes;
  bool head = gap > 0 && team.index == team.count - 1;
  TUTTI_NO_UNROLL
  for (std::size_t at = resume + static_cast<std::size_t>(team.index) * kPackBytes; head || at < bytes;) {
    general.run(head ? 0 : at, head ? gap : static_cast<int>(least<std::size_t>(bytes - at, kPackBytes)));
    at += head ? 0 : stride;
    head = false;
  }
}

#if TUTTI_ON_GPU

// The hot loop: a sum of aligned packs, with the loads of several sources in flight. A `divisor` other than
// 0 makes it an average.
template <class Format>
TUTTI_OUTLINE void sum_aligned(Team team, const Operands& operands, Fold fold, std::uint32_t divisor,
                               std::size_t begin, std::size_t end) {
  constexpr int kDepth = 2;
  constexpr int kBatch = Values<Format>::kGrowth == 1 ? 4 : 2;
  const int stride = team.count * kPackBytes;
  TUTTI_NO_UNROLL
  for (std::size_t at = begin + team.index * kPackBytes; at < end; at += kDepth * stride) {
    // Past the end, the second pack repeats the first, which costs less than a test at each access.
    const int offsets[kDepth] = {0, at + stride < end ? stride : 0};
    Values<Format> totals[kDepth];
    TUTTI_NO_UNROLL
    for (int first = 0; first < fold.sources; first += kBatch) {
      Pack packs[kBatch][kDepth];
      TUTTI_UNROLL
      for (int s = 0; s < kBatch; ++s) {
        if (s > 0 && first + s >= fold.sources) continue;
        const std::byte* from = operands.sources[first + s] + at;
        TUTTI_UNROLL
        for (int i = 0; i < kDepth; ++i) packs[s][i] = load_aligned(from + offsets[i]);
      }
      TUTTI_UNROLL
      for (int s = 0; s < kBatch; ++s) {
        if (s > 0 && first + s >= fold.sources) continue;
        TUTTI_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          s == 0 && first == 0 ? totals[i].widen(packs[s][i], kPackBytes)
                               : totals[i].add(packs[s][i], kPackBytes);
        }
      }
    }
    Pack results[kDepth];
    TUTTI_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if constexpr (std::is_same_v<typename Format::Value, float>) {
        if (divisor != 0)
          totals[i].assign(kPackBytes, [&](int e) { return Format::divide(totals[i].at[e], divisor, 0); });
      }
      totals[i].narrow(results[i], kPackBytes);
    }
    TUTTI_NO_UNROLL
    for (int d = 0; d < fold.destinations; ++d) {
      std::byte* to = operands.destinations[d] + at;
      store_aligned(to, results[0]);
      if (offsets[1] != 0) store_aligned(to + stride, results[1]);
    }
  }
}

// Gives the hot loop all that it can take, and the general one the rest. `Packed` is the hot loop's format.
template <class Format, class Packed = Format>
TUTTI_INLINE void fold_as(Team team, const Operands& operands, Fold fold, std::uint32_t ranks,
                          std::size_t bytes, std::uint32_t lead, bool congruent) {
  std::size_t begin = 0;
  std::size_t end = 0;
  if constexpr (!std::is_void_v<Packed>) {
    const bool averages = fold.op == Operator::avg && std::is_same_v<typename Format::Value, float>;
    const bool plain = (fold.flags & (Fold::wide | Fold::divides_first)) == 0;
    if ((fold.op == Operator::sum || averages) && plain && congruent &&
        lead % sizeof(typename Format::Bits) == 0) {
      begin = least<std::size_t>((0 - lead) % kPackBytes, bytes);
      end = bytes - (bytes - begin) % kPackBytes;
      sum_aligned<Packed>(team, operands, fold, averages && !(fold.flags & Fold::partial) ? ranks : 0, begin,
                          end);
      if (begin == 0 && end == bytes) return;
    }
  }
  fold_general<Format>(team, operands, fold, ranks, static_cast<int>(begin), end, bytes);
}

#else

template <class Format, class Packed = Format>
void fold_as(Team team, const Operands& operands, Fold fold, std::uint32_t ranks, std::size_t bytes,
             std::uint32_t /*lead*/, bool /*congruent*/) {
  fold_general<Format>(team, operands, fold, ranks, 0, 0, bytes);
}

#endif

// `bytes` counts the elements in their own type. `ranks` is what an average divides by.
TUTTI_OUTLINE void reduce_any_type(Team team, const Operands& operands, Fold fold, std::uint32_t ranks,
                                   std::size_t bytes) {
  if (static_cast<std::size_t>(team.index) * kPackBytes >= bytes + kPackBytes && team.index != team.count - 1)
    return;
  const std::uint32_t lead = low_bits(operands.destinations[0]);
  std::uint32_t skew = 0;
  for (int i = 0; i < fold.sources; ++i) skew |= low_bits(operands.sources[i]) ^ lead;
  for (int i = 1; i < fold.destinations; ++i) skew |= low_bits(operands.destinations[i]) ^ lead;

#define TUTTI_FOLD_AS(...) \
  return fold_as<__VA_ARGS__>(team, operands, fold, ranks, bytes, lead, skew % kPackBytes == 0)
  switch (fold.type) {
    case DataType::int8:
    case DataType::uint8:
      TUTTI_FOLD_AS(Integer<std::uint8_t>, PackedBytes);
    case DataType::int32:
    case DataType::uint32:
      TUTTI_FOLD_AS(Integer<std::uint32_t>);
    case DataType::int64:
    case DataType::uint64:
      TUTTI_FOLD_AS(Integer<std::uint64_t>);
    case DataType::float16:
      TUTTI_FOLD_AS(Float16);
    case DataType::float32:
      TUTTI_FOLD_AS(Float32);
    case DataType::float64:
      TUTTI_FOLD_AS(Float64);
    case DataType::bfloat16:
      TUTTI_FOLD_AS(BFloat16);
    // Sixteen accumulators a pack leave no registers for more loads in flight.
    case DataType::float8_e4m3:
      TUTTI_FOLD_AS(Float8E4M3, void);
    case DataType::float8_e5m2:
      TUTTI_FOLD_AS(Float8E5M2, void);
    case DataType::float8_e4m3_fnuz:
      TUTTI_FOLD_AS(Float8E4M3Fnuz, void);
    case DataType::float8_e5m2_fnuz:
      TUTTI_FOLD_AS(Float8E5M2Fnuz, void);
  }
#undef TUTTI_FOLD_AS
}

#if TUTTI_ON_GPU
TUTTI_INLINE void reduce(Team team, const Operands& operands, Fold fold, std::uint32_t ranks,
                         std::size_t bytes) {
  reduce_any_type(team, operands, fold, ranks, bytes);
}
#else
// The CPU back end compiles reduce_any_type for each instruction set, and chooses when it runs.
void reduce(Team team, const Operands& operands, Fold fold, std::uint32_t ranks, std::size_t bytes);
#endif

}  // namespace tutti::kernels
