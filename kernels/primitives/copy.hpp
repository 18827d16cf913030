// Copies one source to several destinations, and keeps every bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/primitives/tile.hpp"

namespace tutti::kernels {

// Calls job(destination) for each that is not the source itself.
template <class Job>
TUTTI_INLINE void each_other(const Operand& from, const Operand* to, int count, Job job) {
  TUTTI_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    const Operand destination = to[i];
    if (destination.address != from.address) job(destination);
  }
}

#if TUTTI_ON_GPU

// A thread keeps `Depth` packs in flight. The source is read once for all destinations.
template <int Depth = kLoadsInFlight>
TUTTI_INLINE void copy(Team team, Operand from, const Operand* to, int count, std::size_t bytes, Body body,
                       std::uint32_t skew) {
  if (Depth == kLoadsInFlight && skew % kPackBytes == 0) {
    using Aligned = Packs<kPackBytes, Depth>;
    Aligned::walk(team, body.begin, body.end, [&](std::size_t at, int left) {
      typename Aligned::template Tile<std::uint8_t> tile;
      tile.load_aligned(from, at, left);
      each_other(from, to, count,
                 [&](const Operand& destination) { tile.store_aligned(destination, at, left); });
    });
  } else {
    using Skewed = Packs<kPackBytes, least(Depth, kLoadsInFlight / 2)>;
    Skewed::walk(team, body.begin, body.end, [&](std::size_t at, int left) {
      typename Skewed::template Tile<std::uint8_t> tile;
      tile.load(from, at, left);
      each_other(from, to, count, [&](const Operand& destination) { tile.store(destination, at, left); });
    });
  }
  Words<kPacketData>::walk_around(team, body, bytes, [&](std::size_t at, int left) {
    const std::uint64_t data = from.load(at, left);
    each_other(from, to, count, [&](const Operand& destination) { destination.store(at, data, left); });
  });
}

TUTTI_INLINE void copy(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  const Operand from = operands.sources[0];
  const std::byte* first = operands.destinations[0].address;
  const Alignment alignment = Alignment::of(operands, args, low_bits(first));
  if (args.destinations > 1 || first != from.address)
    copy(team, from, operands.destinations, args.destinations, bytes,
         args.has_packets ? Body{} : Body::of(alignment, bytes), alignment.skew);
}

// The same in less code, for a few packs a thread.
TUTTI_INLINE void copy_short(Team team, std::byte* to, const std::byte* from, std::size_t bytes) {
  const Operand destination = plain(to);
  const Alignment alignment = {low_bits(to), low_bits(to) ^ low_bits(from)};
  copy<4>(team, plain(from), &destination, 1, bytes, Body::of(alignment, bytes), alignment.skew);
}

// All bits set is a NaN in every floating-point type.
TUTTI_INLINE void fill_with_ones(Team team, std::byte* to, std::size_t bytes) {
  const Body body = Body::of({low_bits(to), 0}, bytes);
  Packs<kPackBytes, 1>::walk(team, body.begin, body.end, [&](std::size_t at, int /*left*/) {
    *reinterpret_cast<uint4*>(to + at) = uint4{~0U, ~0U, ~0U, ~0U};
  });
  Words<kPacketData>::walk_around(team, body, bytes, [&](std::size_t at, int left) {
    store_packet_data(to + at, ~std::uint64_t{0}, left);
  });
}

#else

// A run stays in the cache for all destinations.
inline void copy(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes) {
  const Operand from = operands.sources[0];
  const Operand* to = operands.destinations;
  const int count = args.destinations;
  if (team.count == 1 && count == 1 && (from.flag | to->flag) == 0 && !to->is_multicast()) {
    if (to->address != from.address && bytes > 0) std::memcpy(to->address, from.address, unbounded(bytes));
    return;
  }
  using Tiling = Runs<8 << 10>;
  Tiling::walk(team, 0, bytes, [&](std::size_t at, int left) {
    Tiling::Tile<std::uint8_t> tile;
    tile.load(from, at, left);
    each_other(from, to, count, [&](const Operand& destination) { tile.store(destination, at, left); });
  });
}

inline void copy_short(Team team, std::byte* to, const std::byte* from, std::size_t bytes) {
  const Operand source = plain(from);
  const Operand destination = plain(to);
  copy(team, {&source, &destination, nullptr}, {}, bytes);
}

inline void fill_with_ones(Team /*team*/, std::byte* to, std::size_t bytes) { std::memset(to, 0xFF, bytes); }

#endif

}  // namespace tutti::kernels
