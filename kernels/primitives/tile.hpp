// A tile is the elements that one thread handles at a time. On a GPU it is several 16-byte packs in
// registers, whose loads are in flight together. On the host it is a run that the compiler vectorises.
//
// A tiling names a type of tile and walks over a range of elements. `left` is always the number of elements
// from the tile's first to the end of the range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/primitives/operands.hpp"

namespace tutti::kernels {

#if TUTTI_ON_GPU

inline constexpr int kPackBytes = 16;
// The packs that a thread keeps in flight. A wide block then has 112 KiB on the way, which covers a round
// trip of 2 microseconds at the rate at which it can copy.
inline constexpr int kLoadsInFlight = 16;

// Elements in registers. An index must be a constant after unrolling, or they move to local memory.
template <class T, int Elements>
struct Registers {
  std::uint32_t words[Elements * sizeof(T) / 4];

  [[nodiscard]] TUTTI_INLINE T get(int i) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(std::uint64_t{words[2 * i + 1]} << 32 | words[2 * i]);
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(words[i]);
    } else {
      return static_cast<T>(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
    }
  }

  // Elements are set in rising order.
  TUTTI_INLINE void set(int i, T value) {
    if constexpr (sizeof(T) == 8) {
      words[2 * i] = static_cast<std::uint32_t>(bit_cast<std::uint64_t>(value));
      words[2 * i + 1] = static_cast<std::uint32_t>(bit_cast<std::uint64_t>(value) >> 32);
    } else if constexpr (sizeof(T) == 4) {
      words[i] = bit_cast<std::uint32_t>(value);
    } else {
      const int shift = i * sizeof(T) % 4 * 8;
      std::uint32_t& word = words[i * sizeof(T) / 4];
      word = (shift == 0 ? 0 : word) | std::uint32_t{value} << shift;
    }
  }
};

// `Depth` groups of `Group` neighbouring elements, in plain memory. The groups of a warp interleave, so
// accesses coalesce and every offset is a constant. A group is wholly inside the range or wholly outside.
template <int Group, int Depth>
struct Packs {
  static constexpr int kElements = Group * Depth;

  template <class T>
  class Tile : public Registers<T, kElements> {
   public:
    // Each word outside the range becomes `filler`.
    template <bool MayStream = true>
    TUTTI_INLINE void load_aligned(const Operand& from, std::size_t at, int left, std::uint32_t filler = 0) {
      const std::byte* first = from.address + at * sizeof(T);
      TUTTI_UNROLL
      for (std::uint32_t& word : this->words) word = filler;
      MayStream&& kHasStreamedAccess&& from.is_streamed ? load_packs<true>(first, left)
                                                        : load_packs<false>(first, left);
    }

    // From an address that is no multiple of 4, it reads up to 3 bytes past a group.
    TUTTI_INLINE void load(const Operand& from, std::size_t at, int left) {
      const std::byte* first = from.address + at * sizeof(T);
      if (low_bits(first) % kPackBytes == 0) return load_aligned<false>(from, at, left);
      const std::uint32_t skew = low_bits(first) % 4;
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const auto* source = reinterpret_cast<const std::uint32_t*>(first - skew + offset(p));
        std::uint32_t raw[5];
        TUTTI_UNROLL
        for (int i = 0; i < 5; ++i) raw[i] = is_inside(p, left) && (i < 4 || skew != 0) ? source[i] : 0;
        put(p, {shifted(raw[0], raw[1], skew), shifted(raw[1], raw[2], skew), shifted(raw[2], raw[3], skew),
                shifted(raw[3], raw[4], skew)});
      }
    }

    template <DataType Type>
    TUTTI_INLINE void load_sums(const Operand& from, std::size_t at, int left) {
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        uint4 sums = {};
        load_sum_of_packs<Type>(from.address + at * sizeof(T) + offset(p), sums, first_element(p), left);
        put(p, sums);
      }
    }

    TUTTI_INLINE void store_aligned(const Operand& to, std::size_t at, int left) const {
      std::byte* first = to.address + at * sizeof(T);
      if (to.is_multicast()) return multicast_packs(first, left);
      kHasStreamedAccess&& to.is_streamed ? store_packs<true>(first, left) : store_packs<false>(first, left);
    }

    // At any address, the words in the middle of a pack are stored whole.
    TUTTI_INLINE void store(const Operand& to, std::size_t at, int left) const {
      std::byte* first = to.address + at * sizeof(T);
      if (to.is_multicast()) return multicast_packs(first, left);
      if (low_bits(first) % kPackBytes == 0) return store_packs<false>(first, left);
      const int head = static_cast<int>((0 - low_bits(first)) % 4);
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        if (!is_inside(p, left)) return;
        const uint4 value = pack(p);
        std::byte* bytes = first + offset(p);
        auto* middle = reinterpret_cast<std::uint32_t*>(bytes + head);
        middle[0] = shifted(value.x, value.y, head);
        middle[1] = shifted(value.y, value.z, head);
        middle[2] = shifted(value.z, value.w, head);
        if (head == 0) {
          middle[3] = value.w;
          continue;
        }
        TUTTI_UNROLL
        for (int i = 0; i < 4; ++i)
          bytes[i < head ? i : 12 + i] = static_cast<std::byte>((i < head ? value.x : value.w) >> 8 * i);
      }
    }

   private:
    static constexpr int kPerGroup = Group * sizeof(T) / kPackBytes;
    static constexpr int kPacks = Depth * kPerGroup;

    TUTTI_INLINE static int first_element(int p) { return p / kPerGroup * kWarpThreads * Group; }
    TUTTI_INLINE static bool is_inside(int p, int left) { return first_element(p) < left; }
    TUTTI_INLINE static int offset(int p) {
      return (p / kPerGroup * kWarpThreads * kPerGroup + p % kPerGroup) * kPackBytes;
    }
    // The four bytes that start `bytes` bytes into `low`.
    TUTTI_INLINE static std::uint32_t shifted(std::uint32_t low, std::uint32_t high, std::uint32_t bytes) {
      return static_cast<std::uint32_t>((std::uint64_t{high} << 32 | low) >> (8 * bytes & 31));
    }

    template <bool IsStreamed>
    TUTTI_INLINE void load_packs(const std::byte* first, int left) {
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        uint4 loaded = pack(p);
        load_pack<IsStreamed>(first + offset(p), loaded, first_element(p), left);
        put(p, loaded);
      }
    }
    template <bool IsStreamed>
    TUTTI_INLINE void store_packs(std::byte* first, int left) const {
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p)
        store_pack<IsStreamed>(first + offset(p), pack(p), first_element(p), left);
    }
    TUTTI_INLINE void multicast_packs(std::byte* first, int left) const {
      TUTTI_UNROLL
      for (int p = 0; p < kPacks; ++p) multicast_pack(first + offset(p), pack(p), first_element(p), left);
    }

    [[nodiscard]] TUTTI_INLINE uint4 pack(int p) const {
      return {this->words[4 * p], this->words[4 * p + 1], this->words[4 * p + 2], this->words[4 * p + 3]};
    }
    TUTTI_INLINE void put(int p, uint4 value) {
      this->words[4 * p] = value.x;
      this->words[4 * p + 1] = value.y;
      this->words[4 * p + 2] = value.z;
      this->words[4 * p + 3] = value.w;
    }
  };

  // A thread computes on its whole tile, and drops the excess when it stores.
  TUTTI_INLINE static constexpr int count(int /*left*/) { return kElements; }

  // Calls job(first element, left) for each of this thread's tiles.
  template <class Job>
  TUTTI_INLINE static void walk(Team team, std::size_t begin, std::size_t end, Job job) {
    const auto index = static_cast<std::uint32_t>(team.index);
    const std::uint32_t stride = team.count * kElements;
    TUTTI_NO_UNROLL
    for (std::size_t at =
             begin + (index / kWarpThreads * kWarpThreads * Depth + index % kWarpThreads) * Group;
         at < end; at += stride)
      job(at, static_cast<int>(least<std::size_t>(end - at, stride)));
  }
};

// Packs are aligned for the address `lead`. `skew` has the low bits in which other addresses differ from it.
struct Alignment {
  std::uint32_t lead;
  std::uint32_t skew;

  // The whole warp calls it, and each lane looks at some of the operands.
  TUTTI_INLINE static Alignment of(Operands operands, const ReduceCopyArgs& args, std::uint32_t lead) {
    std::uint32_t own = 0;
    each_lane(first_lanes(kLanes), [&](int lane) {
      for (int i = lane; i < 2 * kLanes; i += kLanes) {
        if (i < args.sources) own |= low_bits(operands.sources[i].address) ^ lead;
        if (i < args.destinations) own |= low_bits(operands.destinations[i].address) ^ lead;
      }
    });
    return {lead,
            (warp_ballot(own % 4 != 0) != 0 ? 1U : 0U) | (warp_ballot(own % kPackBytes != 0) != 0 ? 4U : 0U)};
  }
};

// The bytes of an operand that packs cover. The head before and the tail after them are shorter than two.
struct Body {
  std::size_t begin = 0;
  std::size_t end = 0;

  TUTTI_INLINE static Body of(Alignment alignment, std::size_t bytes) {
    const auto [lead, skew] = alignment;
    const std::size_t usable = bytes - least<std::size_t>(skew % 4 != 0 ? 3 : 0, bytes);
    const std::size_t begin = least<std::size_t>((0 - lead) % kPackBytes, usable);
    const std::size_t end = usable - (usable - begin) % kPackBytes;
    return begin == end ? Body{} : Body{begin, end};
  }
};

// The `Elements` that fill one packet, at any address and with any protocol.
template <int Elements>
struct Words {
  static constexpr int kElements = Elements;

  template <class T>
  struct Tile : Registers<T, Elements> {
    TUTTI_INLINE void load(const Operand& from, std::size_t at, int left) {
      each_word(left, [&](int i, int bytes) {
        const std::uint64_t data = bytes > 0 ? from.load(at * sizeof(T) + i * kPacketData, bytes) : 0;
        this->words[2 * i] = static_cast<std::uint32_t>(data);
        this->words[2 * i + 1] = static_cast<std::uint32_t>(data >> 32);
      });
    }
    TUTTI_INLINE void store(const Operand& to, std::size_t at, int left) const {
      each_word(left, [&](int i, int bytes) {
        if (bytes > 0)
          to.store(at * sizeof(T) + i * kPacketData,
                   std::uint64_t{this->words[2 * i + 1]} << 32 | this->words[2 * i], bytes);
      });
    }

   private:
    template <class Job>
    TUTTI_INLINE static void each_word(int left, Job job) {
      TUTTI_UNROLL
      for (int i = 0; i < int{Elements * sizeof(T) / kPacketData}; ++i)
        job(i, left * int{sizeof(T)} - i * int{kPacketData});
    }
  };

  TUTTI_INLINE static constexpr int count(int /*left*/) { return kElements; }

  // Covers all of `bytes` but the body.
  template <class Job>
  TUTTI_INLINE static void walk_around(Team team, Body body, std::size_t bytes, Job job) {
    constexpr std::uint32_t kSize = kPacketData / Elements;
    const auto head = divide_up(static_cast<std::uint32_t>(body.begin), kPacketData);
    const auto tail = divide_up(static_cast<std::uint32_t>(bytes - body.end), kPacketData);
    TUTTI_NO_UNROLL
    for (std::uint32_t i = team.index; i < head + tail; i += team.count) {
      const std::size_t at = i < head ? i * kPacketData : body.end + (i - head) * kPacketData;
      job(at / kSize, static_cast<int>(((i < head ? body.begin : bytes) - at) / kSize));
    }
  }
};

#else

// Hides a bound on a size, for which GCC would trade the C library's copy for a slow instruction.
inline std::size_t unbounded(std::size_t bytes) {
  asm("" : "+r"(bytes));
  return bytes;
}

template <int Elements>
struct Runs {
  static constexpr int kElements = Elements;

  // Plain memory is read where it lies.
  template <class T>
  class alignas(64) Tile {
   public:
    void load(const Operand& from, std::size_t at, int left) {
      data_ = from.flag == 0 ? from.address + at * sizeof(T) : own_;
      for (int i = 0; from.flag != 0 && i < left * int{sizeof(T)}; i += kPacketData)
        store_aligned_word(own_ + i, 0, from.load(at * sizeof(T) + i, kPacketData));
    }
    void store(const Operand& to, std::size_t at, int left) const {
      const int bytes = left * int{sizeof(T)};
      if (to.is_multicast()) return multicast_bytes(to.address + at * sizeof(T), data_, bytes);
      if (to.flag == 0) std::memcpy(to.address + at * sizeof(T), data_, unbounded(bytes));
      for (int i = 0; to.flag != 0 && i < bytes; i += kPacketData)
        to.store(at * sizeof(T) + i, load_packet_data(data_ + i, bytes - i), kPacketData);
    }
    [[nodiscard]] T get(int i) const {
      T value;
      std::memcpy(&value, data_ + i * sizeof(T), sizeof(T));
      return value;
    }
    void set(int i, T value) { std::memcpy(own_ + i * sizeof(T), &value, sizeof(T)); }

   private:
    std::byte own_[Elements * sizeof(T)];
    const std::byte* data_ = own_;
  };

  static constexpr int count(int left) { return left; }

  template <class Job>
  static void walk(Team team, std::size_t begin, std::size_t end, Job job) {
    for (std::size_t at = begin + std::size_t{Elements} * team.index; at < end;
         at += std::size_t{Elements} * team.count)
      job(at, static_cast<int>(least<std::size_t>(end - at, Elements)));
  }
};

#endif

}  // namespace tutti::kernels
