// NVIDIA's GPUs. Include platform.hpp instead.
#pragma once

#include "abi/entry.hpp"

// Each thread may have 128 registers. Two narrow blocks then fit one multiprocessor, or one wide block.
#define TUTTI_KERNEL(threads) \
  __global__ __launch_bounds__(threads, ::tutti::kernels::kWideBlockThreads / (threads))
#define TUTTI_BY_VALUE const __grid_constant__

namespace tutti::kernels {

inline constexpr int kWarpThreads = 32;
// No NVIDIA rank has FNUZ types, and ranks that differ in type never combine.
inline constexpr bool kMeetsFnuz = false;
inline constexpr bool kHasWindows = true;
inline constexpr bool kAddsGiveCanonicalNan = true;
inline constexpr bool kHasStreamedAccess = true;

TUTTI_INLINE std::uint64_t load_word(const std::uint64_t* word) {
  std::uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
TUTTI_INLINE std::uint64_t acquire_word(const std::uint64_t* word) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
TUTTI_INLINE void store_word(std::uint64_t* word, std::uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
TUTTI_INLINE WordPair load_words(const WordPair* pair) {
  WordPair value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.first), "=l"(value.second)
               : "l"(pair)
               : "memory");
  return value;
}
TUTTI_INLINE WordPair acquire_words(const WordPair* pair) {
  WordPair value;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.first), "=l"(value.second)
               : "l"(pair)
               : "memory");
  return value;
}
TUTTI_INLINE void store_words(WordPair* pair, WordPair value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(value.first), "l"(value.second)
               : "memory");
}
// These use a predicate, since a branch would wait for the accesses before it.
#define TUTTI_PREDICATED_WORDS 1
TUTTI_INLINE void load_words_if(bool wanted, const WordPair* pair, WordPair& value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
               : "+l"(value.first), "+l"(value.second)
               : "l"(pair), "r"(wanted ? 1U : 0U)
               : "memory");
}
TUTTI_INLINE void store_words_if(bool wanted, WordPair* pair, WordPair value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::"l"(pair),
      "l"(value.first), "l"(value.second), "r"(wanted ? 1U : 0U)
      : "memory");
}
TUTTI_INLINE void release_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// For counters that only the blocks of one device touch.
TUTTI_INLINE std::uint32_t fetch_add(std::uint32_t* counter, std::uint32_t amount) {
  return atomicAdd(counter, amount);
}

// These move an aligned pack of 16 bytes in global memory, if `first` is less than `left`. The caches give up
// streamed lines before others.
#define TUTTI_IF_LESS(access) "{ .reg .pred p; setp.lt.s32 p, %5, %6; @p " access "; }"
template <bool IsStreamed>
TUTTI_INLINE void load_pack(const std::byte* from, uint4& pack, int first, int left) {
  if constexpr (IsStreamed) {
    asm volatile(TUTTI_IF_LESS("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
                 : "l"(from), "r"(first), "r"(left)
                 : "memory");
  } else {
    asm volatile(TUTTI_IF_LESS("ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
                 : "l"(from), "r"(first), "r"(left)
                 : "memory");
  }
}
template <bool IsStreamed>
TUTTI_INLINE void store_pack(std::byte* to, uint4 pack, int first, int left) {
  if constexpr (IsStreamed) {
    asm volatile(TUTTI_IF_LESS("st.global.cs.v4.u32 [%4], {%0, %1, %2, %3}")::"r"(pack.x), "r"(pack.y),
                 "r"(pack.z), "r"(pack.w), "l"(to), "r"(first), "r"(left)
                 : "memory");
  } else {
    asm volatile(TUTTI_IF_LESS("st.global.v4.u32 [%4], {%0, %1, %2, %3}")::"r"(pack.x), "r"(pack.y),
                 "r"(pack.z), "r"(pack.w), "l"(to), "r"(first), "r"(left)
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 900 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
#define TUTTI_MULTICAST 1
TUTTI_INLINE void multicast_pack(std::byte* to, uint4 pack, int first, int left) {
  asm volatile(TUTTI_IF_LESS("multimem.st.weak.global.v4.f32 [%4], {%0, %1, %2, %3}")::"r"(pack.x),
               "r"(pack.y), "r"(pack.z), "r"(pack.w), "l"(to), "r"(first), "r"(left)
               : "memory");
}
TUTTI_INLINE void multicast_word(std::uint64_t* word, std::uint64_t value) {
  asm volatile("multimem.st.weak.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
#define TUTTI_LOAD_SUM(form)                                                                             \
  asm volatile(TUTTI_IF_LESS("multimem.ld_reduce.relaxed.sys.global.add" form " {%0, %1, %2, %3}, [%4]") \
               : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)                                  \
               : "l"(from), "r"(first), "r"(left)                                                        \
               : "memory")
template <DataType Type>
TUTTI_INLINE void load_sum_of_packs(const std::byte* from, uint4& pack, int first, int left) {
  if constexpr (Type == DataType::float32) TUTTI_LOAD_SUM(".v4.f32");
  if constexpr (Type == DataType::bfloat16) TUTTI_LOAD_SUM(".acc::f32.v4.bf16x2");
  if constexpr (Type == DataType::float16) TUTTI_LOAD_SUM(".acc::f32.v4.f16x2");
}
#undef TUTTI_LOAD_SUM
TUTTI_INLINE void alias_fence() { asm volatile("fence.proxy.alias;" ::: "memory"); }
#endif
#undef TUTTI_IF_LESS

TUTTI_INLINE std::uint64_t nanoseconds() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
TUTTI_INLINE void relax() {}
// Brings a word into the multiprocessor's cache. It has arrived by the thread's next barrier.
TUTTI_INLINE void warm_cache(const void* address) {
  __shared__ std::uint32_t sink[64];
  asm volatile(
      "{ .reg .b32 word; ld.global.ca.u32 word, [%0]; st.volatile.shared.u32 [%1], word; }" ::"l"(address),
      "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(sink + threadIdx.x % 64))));
}

// A kernel may be launched while the one before it in the stream still ends. It calls the first function
// before it touches memory, and may call the second once it will wait for no peer again.
TUTTI_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
TUTTI_INLINE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TUTTI_INLINE int block_index() { return static_cast<int>(blockIdx.x); }
// Stops the compiler from computing all that follows from a value ahead of every loop, and keeping it in
// registers.
TUTTI_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
TUTTI_INLINE int thread_index() {
  const int index = opaque(static_cast<int>(threadIdx.x));
  __builtin_assume(index >= 0 && index < kWideBlockThreads);
  return index;
}
TUTTI_INLINE void barrier() { __syncthreads(); }
TUTTI_INLINE bool barrier_and(bool vote) { return __syncthreads_and(vote) != 0; }
TUTTI_INLINE void warp_sync() { __syncwarp(); }
TUTTI_INLINE std::uint32_t warp_ballot(bool vote) { return __ballot_sync(~0U, vote); }
// Tells the compiler that all lanes hold the same value.
TUTTI_INLINE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

#if __CUDA_ARCH__ >= 900
// The hardware suspends a warp that waits here, so it takes no instruction slots from the others.
#define TUTTI_NATIVE_PHASE_BARRIER 1
class PhaseBarrier {
 public:
  TUTTI_INLINE void init(std::uint32_t warps) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }
  TUTTI_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  [[nodiscard]] TUTTI_INLINE bool has_ended(std::uint32_t phase) const {
    std::uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(phase % 2)
                 : "memory");
    return ended != 0;
  }
  TUTTI_INLINE void wait(std::uint32_t phase) const {
    for (std::uint32_t ended = 0; ended == 0;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(address()), "r"(phase % 2)
                   : "memory");
    }
  }

 private:
  [[nodiscard]] TUTTI_INLINE std::uint32_t address() const {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(&state_));
  }

  std::uint64_t state_;
};
#else
TUTTI_INLINE void count_in_block(std::uint32_t* counter) {
  asm volatile("red.release.cta.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
TUTTI_INLINE std::uint32_t acquire_in_block(const std::uint32_t* counter) {
  std::uint32_t value;
  asm volatile("ld.acquire.cta.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
TUTTI_INLINE void yield_to_block() { __nanosleep(20); }
#endif

template <class T>
TUTTI_INLINE const T& in_place(const T& first_argument) {
  return first_argument;
}
// Hides that an address is in the kernel's arguments, whose own cache serves one address at a time.
TUTTI_INLINE const std::byte* generic(const std::byte* address) {
  asm("" : "+l"(address));
  return address;
}

TUTTI_INLINE int bit_count(std::uint32_t bits) { return __popc(bits); }
TUTTI_INLINE int lowest_bit(std::uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

// The conversions give the canonical NaN by themselves. Those of two values run at a higher rate.
#define TUTTI_NATIVE_HALF 1
TUTTI_INLINE float native_from_half(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
TUTTI_INLINE std::uint16_t native_to_half(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#if __CUDA_ARCH__ >= 800
#define TUTTI_NATIVE_PAIRS 1
TUTTI_INLINE std::uint32_t native_to_halves(float low, float high) {
  std::uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
TUTTI_INLINE std::uint32_t native_to_bfloats(float low, float high) {
  std::uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

}  // namespace tutti::kernels
