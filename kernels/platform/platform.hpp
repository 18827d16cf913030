// What differs between nvcc, AMD's clang and the host compiler. Only this folder names a vendor.
//
// Memory that a peer touches is read and written in aligned 8-byte words at system scope:
//   load_word, store_word   order nothing on a GPU, so each word must carry its own flag
//   release_fence           orders all that the thread has done or synchronised with before later store_words
//   acquire_word            pairs with that fence
//
// A multicast address stands for a copy of the same memory on each GPU of a host:
//   multicast_*             store to all copies
//   load_sum_*              add up all copies, in an order of the switch's own
//   alias_fence             comes between an access by that address and one to a copy by its own
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/types.hpp"

namespace tutti::kernels {

struct alignas(16) WordPair {
  std::uint64_t first;
  std::uint64_t second;
};

}  // namespace tutti::kernels

#if defined(__CUDACC__) || defined(__HIP__)
#define TUTTI_ON_GPU 1
#define TUTTI_INLINE __attribute__((device, always_inline)) inline
#define TUTTI_INLINE_LAMBDA __attribute__((always_inline))
#define TUTTI_UNROLL _Pragma("unroll")
#define TUTTI_UNROLL_BY_4 _Pragma("unroll 4")
#define TUTTI_NO_UNROLL _Pragma("unroll 1")
#else
#define TUTTI_ON_GPU 0
#define TUTTI_INLINE inline
#define TUTTI_UNROLL
#define TUTTI_UNROLL_BY_4
#define TUTTI_NO_UNROLL
#endif

#if defined(__HIP__)
#include "kernels/platform/hip.hpp"
#elif defined(__CUDACC__)
#include "kernels/platform/cuda.hpp"
#else
#include "kernels/platform/host.hpp"
#endif

namespace tutti::kernels {

#if TUTTI_ON_GPU
// The threads of one block. Every one of them must make each call of sync, all and any.
struct Threads {
  int threads = kNarrowBlockThreads;

  [[nodiscard]] TUTTI_INLINE int index() const { return thread_index(); }
  [[nodiscard]] TUTTI_INLINE int count() const { return threads; }
  // How often a fast path polls before it gives up.
  [[nodiscard]] TUTTI_INLINE int fast_path_polls() const { return 2048; }
  TUTTI_INLINE void sync() const { barrier(); }
  [[nodiscard]] TUTTI_INLINE bool all(bool vote) const { return barrier_and(vote); }
  [[nodiscard]] TUTTI_INLINE bool any(bool vote) const { return !all(!vote); }
};

TUTTI_INLINE void prefetch(const std::byte* /*address*/) {}
#endif

#if defined(TUTTI_MULTICAST)
inline constexpr bool kHasMulticast = true;
#else
inline constexpr bool kHasMulticast = false;
#endif

// Without multicast these are never called. Of the hosts, only a simulated GPU has it.
#if !TUTTI_ON_GPU
#if defined(TUTTI_MULTICAST)
void multicast_bytes(std::byte* to, const std::byte* from, std::size_t bytes);
void load_sum_of_bytes(std::byte* to, const std::byte* from, std::size_t bytes, DataType type);
#else
inline void multicast_bytes(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/) {}
inline void load_sum_of_bytes(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/,
                              DataType /*type*/) {}
#endif
inline void multicast_word(std::uint64_t* word, std::uint64_t value) {
  multicast_bytes(reinterpret_cast<std::byte*>(word), reinterpret_cast<std::byte*>(&value), sizeof value);
}
inline void alias_fence() {}
#elif !defined(TUTTI_MULTICAST)
TUTTI_INLINE void multicast_pack(std::byte* /*to*/, uint4 /*pack*/, int /*first*/, int /*left*/) {}
TUTTI_INLINE void multicast_word(std::uint64_t* /*word*/, std::uint64_t /*value*/) {}
template <DataType Type>
TUTTI_INLINE void load_sum_of_packs(const std::byte* /*from*/, uint4& /*pack*/, int /*first*/, int /*left*/) {
}
TUTTI_INLINE void alias_fence() {}
#endif

#if !defined(TUTTI_PREDICATED_WORDS)
TUTTI_INLINE void load_words_if(bool wanted, const WordPair* pair, WordPair& value) {
  if (wanted) value = load_words(pair);
}
TUTTI_INLINE void store_words_if(bool wanted, WordPair* pair, WordPair value) {
  if (wanted) store_words(pair, value);
}
#endif

#if !defined(TUTTI_NATIVE_PHASE_BARRIER)
// A barrier in a block's shared memory that is used again and again. Phase p ends when the expected number of
// warps has arrived p + 1 times, and a warp that sees this also sees all that those warps did before.
class PhaseBarrier {
 public:
  TUTTI_INLINE void init(std::uint32_t warps) {
    arrivals_ = 0;
    warps_ = warps;
  }
  // For one lane, after a warp_sync.
  TUTTI_INLINE void arrive() { count_in_block(&arrivals_); }
  // Phase -1 has always ended.
  [[nodiscard]] TUTTI_INLINE bool has_ended(std::uint32_t phase) const {
    return static_cast<std::int32_t>(acquire_in_block(&arrivals_) - (phase + 1) * warps_) >= 0;
  }
  TUTTI_INLINE void wait(std::uint32_t phase) const {
    while (!has_ended(phase)) yield_to_block();
  }

 private:
  std::uint32_t arrivals_;
  std::uint32_t warps_;
};
#endif

// Calls job(i) for each i below the count, which is then a constant.
template <int Count, class Job>
TUTTI_INLINE void unrolled(Job job) {
  TUTTI_UNROLL
  for (int i = 0; i < Count; ++i) job(i);
}

TUTTI_INLINE std::byte* as_pointer(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

TUTTI_INLINE std::uint64_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}
TUTTI_INLINE std::uint32_t low_bits(const void* pointer) {
  return static_cast<std::uint32_t>(address_of(pointer));
}

template <class To, class From>
TUTTI_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace tutti::kernels
