// Moves bytes, keeping every bit. Source and destination are the same or do not overlap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/pack.hpp"
#include "kernels/team.hpp"
#include "kernels/wire.hpp"

namespace tutti::kernels {

// Up to kMaxPeers addresses, in the block's scratch memory.
struct Destinations {
  std::byte* const* at;
  int count;
};

#if TUTTI_ON_GPU

// Gives put(offset, pack) each whole pack, with `Depth` loads in flight per thread.
template <int Depth, class Load, class Put>
TUTTI_INLINE void stream_packs(Team team, std::size_t begin, std::size_t end, Load load, Put put) {
  const int stride = team.count * kPackBytes;
  TUTTI_NO_UNROLL
  for (std::size_t at = begin + team.index * kPackBytes; at < end; at += Depth * stride) {
    const auto left = static_cast<int>(least<std::size_t>(end - at, Depth * stride));
    Pack packs[Depth];
    TUTTI_UNROLL
    for (int i = 0; i < Depth; ++i) {
      if (i * stride < left) packs[i] = load(at, i * stride);
    }
    put(at, [&](std::byte* to, auto store) {
      TUTTI_UNROLL
      for (int i = 0; i < Depth; ++i) {
        if (i * stride < left) store(to + i * stride, packs[i]);
      }
    });
  }
}

// `each(job)` calls job(address) for every destination. The packs are aligned for `lead`, one of them.
template <class Each>
TUTTI_INLINE void copy_to_each(Team team, const std::byte* lead, const std::byte* from, std::size_t bytes,
                               Each each) {
  std::uint32_t skew = low_bits(from) ^ low_bits(lead);
  each([&](std::byte* to) { skew |= low_bits(to) ^ low_bits(lead); });
  const std::size_t begin = least<std::size_t>((0 - low_bits(lead)) % kPackBytes, bytes);
  const std::size_t end = bytes - (bytes - begin) % kPackBytes;
  if (skew % kPackBytes == 0) {
    stream_packs<8>(
        team, begin, end, [&](std::size_t at, int more) { return load_aligned(from + at + more); },
        [&](std::size_t at, auto write) {
          each([&](std::byte* to) {
            write(to + at, [](std::byte* a, const Pack& p) { store_aligned(a, p); });
          });
        });
  } else {
    stream_packs<4>(
        team, begin, end, [&](std::size_t at, int more) { return load_pack(from + at + more, kPackBytes); },
        [&](std::size_t at, auto write) {
          each([&](std::byte* to) {
            write(to + at, [](std::byte* a, const Pack& p) { store_pack(a, p, kPackBytes); });
          });
        });
  }
  // The two ragged ends are 30 bytes at most, and a team has more threads than that.
  const std::size_t at = team.index < begin ? team.index : end + team.index - begin;
  if (at < bytes) {
    const std::byte value = from[at];
    each([&](std::byte* to) { to[at] = value; });
  }
}

TUTTI_OUTLINE void copy(Team team, std::byte* to, const std::byte* from, std::size_t bytes) {
  if (to != from) copy_to_each(team, to, from, bytes, [&](auto job) { job(to); });
}

// Reads the source once for all destinations.
TUTTI_OUTLINE void spread(Team team, Destinations to, const std::byte* from, std::size_t bytes) {
  copy_to_each(team, to.at[0], from, bytes, [&](auto job) {
    TUTTI_NO_UNROLL
    for (int i = 0; i < to.count; ++i) {
      if (to.at[i] != from) job(to.at[i]);
    }
  });
}

TUTTI_OUTLINE void fill(Team team, std::byte* to, std::uint8_t value, std::size_t bytes) {
  const std::uint32_t word = value * 0x01010101U;
  TUTTI_NO_UNROLL
  for (std::size_t at = team.index * kPackBytes; at < bytes; at += team.count * kPackBytes) {
    store_pack(to + at, {{word, word, word, word}},
               static_cast<int>(least<std::size_t>(bytes - at, kPackBytes)));
  }
}

#else

// Calls job(offset, bytes) for this thread's runs of at most `most` bytes.
template <class Job>
void in_runs(Team team, std::size_t bytes, std::size_t most, Job job) {
  const std::size_t run = team.count == 1 ? most : kPackBytes;
  for (std::size_t at = team.index * run; at < bytes; at += team.count * run) job(at, least(run, bytes - at));
}

inline void copy(Team team, std::byte* to, const std::byte* from, std::size_t bytes) {
  if (to == from) return;
  in_runs(team, bytes, bytes, [&](std::size_t at, std::size_t run) { std::memcpy(to + at, from + at, run); });
}

// A run stays in the cache for all destinations.
inline void spread(Team team, Destinations to, const std::byte* from, std::size_t bytes) {
  in_runs(team, bytes, 64 << 10, [&](std::size_t at, std::size_t run) {
    for (int i = 0; i < to.count; ++i) {
      if (to.at[i] != from) std::memcpy(to.at[i] + at, from + at, run);
    }
  });
}

inline void fill(Team team, std::byte* to, std::uint8_t value, std::size_t bytes) {
  in_runs(team, bytes, bytes, [&](std::size_t at, std::size_t run) { std::memset(to + at, value, run); });
}

#endif

}  // namespace tutti::kernels
