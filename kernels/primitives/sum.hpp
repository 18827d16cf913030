// A GPU's hot loops: sums and averages of aligned packs, with the loads of several sources in flight
// together. They give the same bits as TileReduction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/primitives/numbers.hpp"
#include "kernels/primitives/tile.hpp"

namespace tutti::kernels {

// Rounds totals, which have been through an addition, into registers. Two 16-bit elements take one
// instruction.
template <class Format, int Elements>
TUTTI_INLINE void round_into(Registers<typename Format::Bits, Elements>& result,
                             const typename Format::Value (&totals)[Elements]) {
  if constexpr (sizeof(typename Format::Bits) == 2) {
    unrolled<Elements / 2>(
        [&](int i) { result.words[i] = Format::narrow_pair(totals[2 * i], totals[2 * i + 1]); });
  } else if constexpr (std::is_same_v<Format, Float32> && kAddsGiveCanonicalNan) {
    unrolled<Elements>([&](int i) { result.set(i, bit_cast<std::uint32_t>(totals[i])); });
  } else {
    unrolled<Elements>([&](int i) { result.set(i, Format::narrow(totals[i])); });
  }
}

// What to multiply a sum by, if an average is over a power of two.
TUTTI_INLINE float exact_scale(const ReduceCopyArgs& args) {
  return args.divides() ? bit_cast<float>((127 - lowest_bit(args.ranks)) << 23) : 1;
}

// Returns `value`, in a way that depends on the addresses. A warp has only six counters for its pending
// loads. If a read of an address shared one with an earlier load of data, the loads after it would wait for
// that.
template <int Count>
TUTTI_INLINE int once_addresses_are_read(int value, const Operand (&sources)[Count],
                                         const ReduceCopyArgs& args) {
  std::uint32_t bits = 0;
  unrolled<Count>([&](int s) { bits |= low_bits(sources[s].address); });
  const auto zero = static_cast<std::uint32_t>(args.sources) >> 16;
  return value | static_cast<int>(bits & zero);
}

// The loads of `Batch` sources are in flight together. Unless it `Loops`, there are no more sources than
// that, so no total outlives its pack, and an average is over a power of two, whose reciprocal is exact.
template <class Format, int Batch, bool Loops>
TUTTI_INLINE void sum_packs(Team team, Operands operands, const ReduceCopyArgs& args, Body body) {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  using Tiling = Packs<kPackBytes / sizeof(Bits), kLoadsInFlight / Batch>;
  using Tile = typename Tiling::template Tile<Bits>;
  constexpr int kElements = Tiling::kElements;
  constexpr bool kIsReal = std::is_floating_point_v<Value>;
  // A word of -0, which stands in for absent sources.
  constexpr std::uint32_t kNothing = !kIsReal ? 0 : sizeof(Bits) == 2 ? 0x80008000 : 0x80000000;

  Operand sources[Batch];
  if constexpr (!Loops) unrolled<Batch>([&](int s) { sources[s] = operands.sources[s]; });
  const float scale = Loops ? 1 : exact_scale(args);
  Tiling::walk(team, body.begin / sizeof(Bits), body.end / sizeof(Bits), [&](std::size_t at, int left) {
    Value totals[kElements];
    unrolled<kElements>([&](int i) { totals[i] = Format::kNothing; });
    int first = 0;
    do {
      Tile tiles[Batch];
      if constexpr (Loops) unrolled<Batch>([&](int s) { sources[s] = operands.sources[first + s]; });
      const int limit = Loops ? once_addresses_are_read(left, sources, args) : left;
      unrolled<Batch>([&](int s) {
        tiles[s].template load_aligned<!Loops>(sources[s], at, first + s < args.sources ? limit : 0,
                                               kNothing);
      });
      unrolled<kElements>([&](int i) {
        unrolled<Batch>([&](int s) { totals[i] = Format::add(totals[i], Format::widen(tiles[s].get(i))); });
      });
    } while (Loops && (first += Batch) < args.sources);

    if constexpr (!Loops) {
      unrolled<kElements>([&](int i) { totals[i] *= scale; });
    } else if constexpr (kIsReal) {
      if (args.divides())
        unrolled<kElements>([&](int i) { totals[i] = Format::divide(totals[i], args.ranks, 0); });
    }
    Tile result;
    round_into<Format>(result, totals);
    TUTTI_NO_UNROLL
    for (int d = 0; d < args.destinations; ++d) result.store_aligned(operands.destinations[d], at, left);
  });
}

// One input of a 16-bit type, and partial results that are float32. A thread takes groups of four elements,
// so that the accesses of both widths coalesce. The input is in flight together with the first partial
// result.
template <class Format>
TUTTI_INLINE void sum_wide(Team team, Operands operands, const ReduceCopyArgs& args, Body body) {
  constexpr int kDepth = 8;
  using Tiling = Packs<4, kDepth>;
  using Wide = typename Tiling::template Tile<float>;
  using Narrow = Registers<std::uint16_t, Tiling::kElements>;
  constexpr int kElements = Tiling::kElements;
  Tiling::walk(team, body.begin / 2, body.end / 2, [&](std::size_t at, int left) {
    const auto word_at = [&](const Operand& operand, int group) {
      return reinterpret_cast<std::uint64_t*>(operand.address + 2 * at) + group * kWarpThreads;
    };
    const auto is_inside = [&](int group) { return group * kWarpThreads * 4 < left; };
    const Operand input = operands.sources[0];
    Wide partial;
    partial.template load_aligned<false>(operands.sources[1], at, args.sources > 1 ? left : 0, 0x80000000);
    std::uint64_t words[kDepth];
    unrolled<kDepth>([&](int group) { words[group] = is_inside(group) ? *word_at(input, group) : 0; });
    float totals[kElements];
    unrolled<kElements>(
        [&](int i) { totals[i] = Format::widen(static_cast<std::uint16_t>(words[i / 4] >> i % 4 * 16)); });
    TUTTI_NO_UNROLL
    for (int source = 2;; ++source) {
      unrolled<kElements>([&](int i) { totals[i] += partial.get(i); });
      if (source >= args.sources) break;
      partial.template load_aligned<false>(operands.sources[source], at, left);
    }

    if (args.is_partial) {
      unrolled<kElements>([&](int i) { partial.set(i, totals[i]); });
      TUTTI_NO_UNROLL
      for (int d = 0; d < args.destinations; ++d) partial.store_aligned(operands.destinations[d], at, left);
      return;
    }
    if (args.divides())
      unrolled<kElements>([&](int i) { totals[i] = Format::divide(totals[i], args.ranks, 0); });
    Narrow result;
    round_into<Format>(result, totals);
    TUTTI_NO_UNROLL
    for (int d = 0; d < args.destinations; ++d) {
      const Operand to = operands.destinations[d];
      unrolled<kDepth>([&](int group) {
        const std::uint64_t word = std::uint64_t{result.words[2 * group + 1]} << 32 | result.words[2 * group];
        if (!is_inside(group)) return;
        if (to.is_multicast()) return multicast_word(word_at(to, group), word);
        *word_at(to, group) = word;
      });
    }
  });
}

// How many sources sum_packs takes at once. A smaller batch has deeper tiles.
TUTTI_INLINE int batch_for(const ReduceCopyArgs& args) {
  const bool needs_division = args.divides() && bit_count(args.ranks) != 1;
  return args.sources > 4 || needs_division ? 8 : args.sources > 2 ? 4 : 2;
}

template <class Format>
TUTTI_INLINE void sum_reals(Team team, Operands operands, const ReduceCopyArgs& args, Body body) {
  if constexpr (sizeof(typename Format::Bits) == 2) {
    if (args.is_wide) return sum_wide<Format>(team, operands, args, body);
  }
  const int batch = batch_for(args);
  batch == 2   ? sum_packs<Format, 2, false>(team, operands, args, body)
  : batch == 4 ? sum_packs<Format, 4, false>(team, operands, args, body)
               : sum_packs<Format, 8, true>(team, operands, args, body);
}

// Returns false if no loop suits the type and the operator.
TUTTI_INLINE bool try_sum(Team team, Operands operands, const ReduceCopyArgs& args, Body body) {
  if ((args.op != Operator::sum && args.op != Operator::avg) || (args.is_wide && args.inputs != 1))
    return false;
  if (args.type == DataType::float32) {
    sum_reals<Float32>(team, operands, args, body);
  } else if (args.type == DataType::bfloat16) {
    sum_reals<BFloat16>(team, operands, args, body);
  } else if (args.type == DataType::float16) {
    sum_reals<Float16>(team, operands, args, body);
  } else if (args.type <= DataType::uint8 && args.op == Operator::sum && body.begin % 4 == 0) {
    // This loop counts in words, so the body must start at a whole one.
    sum_packs<PackedBytes, 4, true>(team, operands, args, body);
  } else {
    return false;
  }
  return true;
}

}  // namespace tutti::kernels
