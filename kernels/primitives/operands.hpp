// The arguments of reduce_copy, the one function through which the algorithms move data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/types.hpp"
#include "kernels/primitives/ll.hpp"

namespace tutti::kernels {

// A source or a destination: plain memory, packets of the LL protocol, or all ranks' copies of a slot.
struct alignas(16) Operand {
  std::byte* address;
  std::uint32_t flag;  // of the packets, or 0
  // The bytes pass only once, so they should not drive the slots out of the cache.
  bool is_streamed;
  // The address is a multicast address, aligned to 16 bytes. Such a source is the only one, and yields a sum.
  // Such a destination is the first, and its last word is written whole.
  bool is_in_switch;

  [[nodiscard]] TUTTI_INLINE bool is_multicast() const { return kHasMulticast && is_in_switch; }

  // These move the 8 bytes at `offset`, or the `left` bytes that remain. Packets have arrived before.
  [[nodiscard]] TUTTI_INLINE std::uint64_t load(std::size_t offset, int left) const {
    return flag != 0 ? data_of(load_words(packet_at(offset))) : load_packet_data(address + offset, left);
  }
  TUTTI_INLINE void store(std::size_t offset, std::uint64_t data, int left) const {
    if (is_multicast()) return multicast_word(reinterpret_cast<std::uint64_t*>(address + offset), data);
    flag != 0 ? store_words(packet_at(offset), to_packet(data, flag))
              : store_packet_data(address + offset, data, left);
  }

 private:
  [[nodiscard]] TUTTI_INLINE WordPair* packet_at(std::size_t offset) const {
    return reinterpret_cast<WordPair*>(address) + offset / kPacketData;
  }
};

TUTTI_INLINE Operand plain(const std::byte* address, bool is_streamed = false) {
  return {const_cast<std::byte*>(address), 0, is_streamed, false};
}

TUTTI_INLINE Operand packets(std::byte* address, std::uint32_t sequence) {
  return {address, flag_of(sequence), false, false};
}

TUTTI_INLINE Operand multicast(std::byte* address) { return {address, 0, false, true}; }

// Reduces the sources in their order, or copies the only one, and writes the result to each destination.
//
// Each field has a 32-bit word to itself. The assembler of CUDA 13.0 reads an unset register for the upper
// half of a word that it has moved to a uniform register.
struct alignas(16) ReduceCopyArgs {
  int sources = 1;
  int destinations = 1;
  alignas(4) bool has_packets = false;
  // The rest is for reductions.
  alignas(4) bool reduces = false;
  alignas(4) DataType type = DataType::uint8;
  alignas(4) Operator op = Operator::sum;
  int inputs = 0;                      // the first sources are ranks' inputs, and the others partial results
  alignas(4) bool is_partial = false;  // the result will be reduced further
  alignas(4) bool is_wide = false;     // partial results of a narrow type are float32
  std::uint32_t ranks = 1;             // what an average divides by

  [[nodiscard]] constexpr bool divides() const { return op == Operator::avg && !is_partial; }
  [[nodiscard]] constexpr bool is_wide_source(int source) const { return is_wide && source >= inputs; }
  [[nodiscard]] constexpr bool has_wide_result() const { return is_wide && is_partial; }
};

// A destination may be one of the sources. Otherwise they do not overlap.
struct Operands {
  const Operand* sources;
  const Operand* destinations;
  const std::uint64_t* scalars;  // of each input, for Operator::premul_sum
};

#if !TUTTI_ON_GPU
// The CPU back end compiles the reduction for each instruction set, and chooses among them when it runs.
void reduce_on_host(Team team, Operands operands, const ReduceCopyArgs& args, std::size_t bytes);
#endif

}  // namespace tutti::kernels
