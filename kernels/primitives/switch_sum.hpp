// Sums and averages that an NVSwitch makes: one load from a multicast address returns the sum of all ranks'
// copies. has_switch_sum says which there are. The source may be read up to the end of its last 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/primitives/reduce_tile.hpp"
#if TUTTI_ON_GPU
#include "kernels/primitives/sum.hpp"
#endif

namespace tutti::kernels {

#if TUTTI_ON_GPU

// Scaling also gives a NaN its canonical bits.
template <class Format, DataType Type, class Tile>
TUTTI_INLINE void load_scaled_sums(Tile& tile, const Operand& from, std::size_t at, int left, float scale) {
  tile.template load_sums<Type>(from, at, left);
  TUTTI_UNROLL
  for (std::uint32_t& word : tile.words) {
    if constexpr (Type == DataType::float32) {
      word = Format::narrow(Format::widen(word) * scale);
    } else {
      word = Format::narrow_pair(Format::widen(static_cast<std::uint16_t>(word)) * scale,
                                 Format::widen(static_cast<std::uint16_t>(word >> 16)) * scale);
    }
  }
}

template <class Tile>
TUTTI_INLINE Tile switch_sums(const Operand& from, const ReduceCopyArgs& args, std::size_t at, int left) {
  Tile tile;
  const float scale = exact_scale(args);
  args.type == DataType::float32 ? load_scaled_sums<Float32, DataType::float32>(tile, from, at, left, scale)
  : args.type == DataType::bfloat16
      ? load_scaled_sums<BFloat16, DataType::bfloat16>(tile, from, at, left, scale)
      : load_scaled_sums<Float16, DataType::float16>(tile, from, at, left, scale);
  return tile;
}

// The word that holds the sums at an offset.
TUTTI_INLINE std::uint64_t switch_sum_word(const Operand& from, const ReduceCopyArgs& args, std::size_t at) {
  const auto pack =
      switch_sums<Packs<kPackBytes, 1>::Tile<std::uint8_t>>(from, args, at - at % kPackBytes, 1);
  return at % kPackBytes == 0 ? std::uint64_t{pack.words[1]} << 32 | pack.words[0]
                              : std::uint64_t{pack.words[3]} << 32 | pack.words[2];
}

TUTTI_INLINE void sum_in_switch(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  using Tiling = Packs<kPackBytes, kLoadsInFlight / 2>;
  const Operand from = operands.sources[0];
  const Body body = Body::of({}, bytes);
  Tiling::walk(team, body.begin, body.end, [&](std::size_t at, int left) {
    const auto tile = switch_sums<Tiling::Tile<std::uint8_t>>(from, args, at, left);
    TUTTI_NO_UNROLL
    for (int d = 0; d < args.destinations; ++d) tile.store(operands.destinations[d], at, left);
  });
  Words<kPacketData>::walk_around(team, body, bytes, [&](std::size_t at, int left) {
    const std::uint64_t word = switch_sum_word(from, args, at);
    TUTTI_NO_UNROLL
    for (int d = 0; d < args.destinations; ++d) operands.destinations[d].store(at, word, left);
  });
}

#else

inline std::uint64_t switch_sum_word(const Operand& from, const ReduceCopyArgs& args, std::size_t at) {
  std::uint64_t word = 0;
  load_sum_of_bytes(reinterpret_cast<std::byte*>(&word), from.address + at, sizeof word, args.type);
  return word;
}

// Each run of sums is reduced once more by itself, which divides it. There are one or two destinations.
inline void sum_in_switch(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  constexpr int kRunBytes = 2048;
  Runs<kRunBytes>::walk(team, 0, bytes, [&](std::size_t at, int left) {
    alignas(64) std::byte sums[kRunBytes] = {};
    load_sum_of_bytes(sums, operands.sources[0].address + at, left, args.type);
    const Operand source = plain(sums);
    Operand destinations[] = {operands.destinations[0], operands.destinations[args.destinations - 1]};
    for (Operand& destination : destinations) destination.address += at;
    reduce_on_host({0, 1}, {&source, destinations, nullptr}, args, left);
  });
}

#endif

}  // namespace tutti::kernels
