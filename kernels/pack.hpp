// A pack is what one thread handles at a time: 16 bytes in registers on a GPU, and on the host a run that
// is long enough for the compiler to vectorise the loops over it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/platform.hpp"

namespace tutti::kernels {

TUTTI_INLINE std::uint32_t low_bits(const void* address) {
  return static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(address));
}

#if TUTTI_ON_GPU

inline constexpr int kPackBytes = 16;

struct alignas(16) Pack {
  std::uint32_t words[4];

  // `i` must be a constant after unrolling, or the pack leaves the registers.
  template <class T>
  [[nodiscard]] TUTTI_INLINE T get(int i) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(std::uint64_t{words[2 * i + 1]} << 32 | words[2 * i]);
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(words[i]);
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      return static_cast<T>(words[i / kPerWord] >> 8 * sizeof(T) * (i % kPerWord));
    }
  }

  // Elements are set in rising order.
  template <class T>
  TUTTI_INLINE void set(int i, T value) {
    if constexpr (sizeof(T) == 8) {
      words[2 * i] = static_cast<std::uint32_t>(bit_cast<std::uint64_t>(value));
      words[2 * i + 1] = static_cast<std::uint32_t>(bit_cast<std::uint64_t>(value) >> 32);
    } else if constexpr (sizeof(T) == 4) {
      words[i] = bit_cast<std::uint32_t>(value);
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      const std::uint32_t before = i % kPerWord == 0 ? 0 : words[i / kPerWord];
      words[i / kPerWord] = before | std::uint32_t{value} << 8 * sizeof(T) * (i % kPerWord);
    }
  }
};

using LoadedPack = Pack;

// A GPU computes on whole packs, and drops the excess when it stores.
template <class T>
TUTTI_INLINE constexpr int elements_in(int /*bytes*/) {
  return kPackBytes / sizeof(T);
}

TUTTI_INLINE Pack load_aligned(const std::byte* from) {
  const uint4 value = *reinterpret_cast<const uint4*>(from);
  return {{value.x, value.y, value.z, value.w}};
}

TUTTI_INLINE void store_aligned(std::byte* to, const Pack& pack) {
  *reinterpret_cast<uint4*>(to) = make_uint4(pack.words[0], pack.words[1], pack.words[2], pack.words[3]);
}

template <class Unit>
TUTTI_INLINE Pack load_units(const std::byte* from, int bytes) {
  Pack pack;
  TUTTI_UNROLL
  for (int i = 0; i < elements_in<Unit>(bytes); ++i) {
    pack.set<Unit>(i, i * int{sizeof(Unit)} < bytes ? reinterpret_cast<const Unit*>(from)[i] : Unit{0});
  }
  return pack;
}

template <class Unit>
TUTTI_INLINE void store_units(std::byte* to, const Pack& pack, int bytes) {
  TUTTI_UNROLL
  for (int i = 0; i < elements_in<Unit>(bytes); ++i) {
    if (i * int{sizeof(Unit)} < bytes) reinterpret_cast<Unit*>(to)[i] = pack.get<Unit>(i);
  }
}

TUTTI_OUTLINE Pack load_ragged(const std::byte* from, int bytes) {
  if ((low_bits(from) | bytes) % 2 == 0) return load_units<std::uint16_t>(from, bytes);
  return load_units<std::uint8_t>(from, bytes);
}

TUTTI_OUTLINE void store_ragged(std::byte* to, Pack pack, int bytes) {
  if ((low_bits(to) | bytes) % 2 == 0) return store_units<std::uint16_t>(to, pack, bytes);
  store_units<std::uint8_t>(to, pack, bytes);
}

// Takes any address and 1 to kPackBytes bytes, with the widest accesses that they allow.
TUTTI_INLINE Pack load_pack(const std::byte* from, int bytes) {
  if ((low_bits(from) | bytes) % kPackBytes == 0) return load_aligned(from);
  if ((low_bits(from) | bytes) % 4 == 0) return load_units<std::uint32_t>(from, bytes);
  return load_ragged(from, bytes);
}

TUTTI_INLINE void store_pack(std::byte* to, const Pack& pack, int bytes) {
  if ((low_bits(to) | bytes) % kPackBytes == 0) return store_aligned(to, pack);
  if ((low_bits(to) | bytes) % 4 == 0) return store_units<std::uint32_t>(to, pack, bytes);
  store_ragged(to, pack, bytes);
}

TUTTI_INLINE std::uint64_t load_aligned_word(const std::byte* words, int i) {
  return reinterpret_cast<const std::uint64_t*>(words)[i];
}

TUTTI_INLINE void store_aligned_word(std::byte* words, int i, std::uint64_t value) {
  reinterpret_cast<std::uint64_t*>(words)[i] = value;
}

// Takes any address and 1 to 8 bytes.
TUTTI_OUTLINE std::uint64_t load_bytes(const std::byte* from, int bytes) {
  __builtin_assume(bytes <= 8);
  const bool words = (low_bits(from) | bytes) % 4 == 0;
  return (words ? load_units<std::uint32_t>(from, bytes) : load_units<std::uint8_t>(from, bytes))
      .get<std::uint64_t>(0);
}

TUTTI_OUTLINE void store_bytes(std::byte* to, std::uint64_t value, int bytes) {
  __builtin_assume(bytes <= 8);
  Pack pack{};
  pack.set(0, value);
  if ((low_bits(to) | bytes) % 4 == 0) return store_units<std::uint32_t>(to, pack, bytes);
  store_units<std::uint8_t>(to, pack, bytes);
}

#else

inline constexpr int kPackBytes = 1024;

// Loading is free: the elements are read where they lie.
struct LoadedPack {
  const std::byte* data;

  template <class T>
  [[nodiscard]] T get(int i) const {
    T value;
    std::memcpy(&value, data + i * sizeof(T), sizeof(T));
    return value;
  }
};

struct alignas(64) Pack {
  std::byte data[kPackBytes];

  template <class T>
  void set(int i, T value) {
    std::memcpy(data + i * sizeof(T), &value, sizeof(T));
  }
};

template <class T>
constexpr int elements_in(int bytes) {
  return bytes / int{sizeof(T)};
}

inline LoadedPack load_pack(const std::byte* from, int /*bytes*/) { return {from}; }
inline void store_pack(std::byte* to, const Pack& pack, int bytes) { std::memcpy(to, pack.data, bytes); }

inline std::uint64_t load_bytes(const std::byte* from, int bytes) {
  std::uint64_t value = 0;
  std::memcpy(&value, from, bytes);
  return value;
}

inline void store_bytes(std::byte* to, std::uint64_t value, int bytes) { std::memcpy(to, &value, bytes); }

// The host needs no alignment for these.
inline std::uint64_t load_aligned_word(const std::byte* words, int i) {
  return load_bytes(words + i * 8L, 8);
}
inline void store_aligned_word(std::byte* words, int i, std::uint64_t value) {
  store_bytes(words + i * 8L, value, 8);
}

#endif

}  // namespace tutti::kernels
