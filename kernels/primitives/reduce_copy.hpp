// Reduces sources into destinations, element by element and in the order of the sources, or copies one
// source. Every algorithm moves its data through this one function, so no other code depends on the element
// type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "abi/program.hpp"
#include "kernels/primitives/copy.hpp"
#include "kernels/primitives/reduce_tile.hpp"
#include "kernels/primitives/switch_sum.hpp"
#if TUTTI_ON_GPU
#include "kernels/primitives/sum.hpp"
#endif

namespace tutti::kernels {

// Calls job(Format{}) for the type.
template <class Job>
TUTTI_INLINE void with_format(DataType type, Job job) {
  switch (type) {
    case DataType::int8:
    case DataType::uint8:
      return job(Integer<std::uint8_t>{});
    case DataType::int32:
    case DataType::uint32:
      return job(Integer<std::uint32_t>{});
    case DataType::int64:
    case DataType::uint64:
      return job(Integer<std::uint64_t>{});
    case DataType::float16:
      return job(Float16{});
    case DataType::float32:
      return job(Float32{});
    case DataType::float64:
      return job(Float64{});
    case DataType::bfloat16:
      return job(BFloat16{});
    case DataType::float8_e4m3:
      return job(Float8E4M3{});
    case DataType::float8_e5m2:
      return job(Float8E5M2{});
    case DataType::float8_e4m3_fnuz:
    case DataType::float8_e5m2_fnuz:
      if constexpr (kMeetsFnuz)
        type == DataType::float8_e4m3_fnuz ? job(Float8E4M3Fnuz{}) : job(Float8E5M2Fnuz{});
  }
}

// Calls job(Format{}) for a type that is_common accepts.
template <class Job>
TUTTI_INLINE void with_common_format(DataType type, Job job) {
  if (type == DataType::float32) return job(Float32{});
  if (type == DataType::bfloat16) return job(BFloat16{});
  if (type == DataType::float16) return job(Float16{});
  size_of(type) == 4 ? job(Integer<std::uint32_t>{}) : job(Integer<std::uint64_t>{});
}

#if TUTTI_ON_GPU

// The same arguments, in a form that shows the compiler which of them the kernel never gets for a format.
template <Kernel K, class Format>
TUTTI_INLINE ReduceCopyArgs narrowed(ReduceCopyArgs args) {
  const bool averages = std::is_floating_point_v<typename Format::Value> && args.op == Operator::avg;
  if (K != Kernel::general) args.op = averages ? Operator::avg : Operator::sum;
  return args;
}

// `bytes` counts the elements in their own type. The latency kernel has only what a fast path can leave
// unfinished, which is a few KiB.
template <Kernel K>
TUTTI_INLINE void reduce(Team team, Operands operands, ReduceCopyArgs args, std::size_t bytes) {
  constexpr bool kHasPacks = K != Kernel::latency;
  if (K == Kernel::direct) args.is_wide = args.has_packets = false;
  const auto with_own_format = [&](auto job) TUTTI_INLINE_LAMBDA {
    if constexpr (K == Kernel::general) {
      with_format(args.type, job);
    } else {
      with_common_format(args.type, job);
    }
  };
  // Packs start at an element, and wide operands fit no alignment but the elements' own.
  const std::uint32_t first = low_bits(operands.destinations[0].address);
  const std::uint32_t lead = args.is_wide || (first & (size_of(args.type) - 1)) != 0 ? 0 : first;
  const std::uint32_t skew = kHasPacks ? Alignment::of(operands, args, lead).skew : 0;
  const Body body = !kHasPacks || args.has_packets ? Body{} : Body::of({lead, skew}, bytes);

  if (kHasPacks && body.end != 0 && (skew % kPackBytes != 0 || !try_sum(team, operands, args, body))) {
    with_own_format([&]<class Format>(Format) {
      constexpr int kSize = sizeof(typename Format::Bits);
      using Tiling = Packs<kPackBytes / kSize, kSize == 1 ? 1 : kSize == 2 ? 2 : 4>;
      Tiling::walk(team, body.begin / kSize, body.end / kSize, [&](std::size_t at, int left) {
        TileReduction<Format, Tiling>(operands, narrowed<K, Format>(args), at, left).run();
      });
    });
  }
  if (body.end - body.begin == bytes) return;
  with_own_format([&]<class Format>(Format) {
    using Tiling = Words<kPacketData / sizeof(typename Format::Bits)>;
    Tiling::walk_around(team, body, bytes, [&](std::size_t at, int left) {
      TileReduction<Format, Tiling>(operands, narrowed<K, Format>(args), at, left).run();
    });
  });
}

// About how many bytes of each operand a warp handles at a time, as a power of two. Only speed depends on it.
template <Kernel K>
TUTTI_INLINE int log2_of_warp_tile(const ReduceCopyArgs& args) {
  const int pack = lowest_bit(kWarpThreads * kPackBytes);
  if (args.has_packets || (args.reduces && K == Kernel::latency)) return pack - 1;
  if (!args.reduces) return pack + lowest_bit(kLoadsInFlight);
  if (args.is_wide) return pack + 2;
  const bool has_hot_loop = (args.op == Operator::sum || args.op == Operator::avg) &&
                            (args.type == DataType::float32 || size_of(args.type) == 2);
  return pack + (has_hot_loop ? lowest_bit(kLoadsInFlight) - lowest_bit(batch_for(args)) : 0);
}

#else

inline void reduce_runs(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  with_format(args.type, [&]<class Format>(Format) {
    using Tiling = Runs<2048 / sizeof(typename Format::Value)>;
    Tiling::walk(team, 0, bytes / sizeof(typename Format::Bits), [&](std::size_t at, int left) {
      TileReduction<Format, Tiling>(operands, args, at, left).run();
    });
  });
}

template <Kernel K>
void reduce(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  reduce_on_host(team, operands, args, bytes);
}

template <Kernel K>
int log2_of_warp_tile(const ReduceCopyArgs& /*args*/) {
  return 11;
}

#endif

template <Kernel K>
TUTTI_INLINE void reduce_copy(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  if (K != Kernel::latency && operands.sources[0].is_multicast())
    return sum_in_switch(team, operands, args, bytes);
  if (args.reduces) return reduce<K>(team, operands, args, bytes);
  copy(team, operands, args, bytes);
}

}  // namespace tutti::kernels
