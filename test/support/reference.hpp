// What a reduction must give, computed the plain way and with none of the library's code.
#pragma once

#include <nccl.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tutti::test {

// One element, in the low bytes.
using Bits = std::uint64_t;

struct Type {
  const char* name;
  ncclDataType_t code;
  std::size_t bytes;
  bool is_signed = true;
  int fraction_bits = 0;  // 0 for an integer
  bool has_infinity = true;

  [[nodiscard]] constexpr bool floating() const { return fraction_bits > 0; }
  [[nodiscard]] constexpr Bits sign_bit() const { return Bits{1} << (8 * bytes - 1); }
  [[nodiscard]] constexpr Bits mask() const { return sign_bit() | (sign_bit() - 1); }

  // The rest is for floating-point types.
  [[nodiscard]] constexpr Bits smallest_normal() const { return Bits{1} << fraction_bits; }
  [[nodiscard]] constexpr Bits one() const { return sign_bit() / 2 - smallest_normal(); }
  [[nodiscard]] constexpr Bits canonical_nan() const { return sign_bit() - 1; }
  // The next code is infinity, or NaN in a type without one.
  [[nodiscard]] constexpr Bits largest() const {
    return (has_infinity ? sign_bit() - smallest_normal() : canonical_nan()) - 1;
  }
};

inline constexpr Type kInt8{"int8", ncclInt8, 1};
inline constexpr Type kUint8{"uint8", ncclUint8, 1, false};
inline constexpr Type kInt32{"int32", ncclInt32, 4};
inline constexpr Type kUint32{"uint32", ncclUint32, 4, false};
inline constexpr Type kInt64{"int64", ncclInt64, 8};
inline constexpr Type kUint64{"uint64", ncclUint64, 8, false};
inline constexpr Type kFloat16{"float16", ncclFloat16, 2, true, 10};
inline constexpr Type kFloat32{"float32", ncclFloat32, 4, true, 23};
inline constexpr Type kFloat64{"float64", ncclFloat64, 8, true, 52};
inline constexpr Type kBfloat16{"bfloat16", ncclBfloat16, 2, true, 7};
inline constexpr Type kE4m3{"float8_e4m3", ncclFloat8e4m3, 1, true, 3, false};
inline constexpr Type kE5m2{"float8_e5m2", ncclFloat8e5m2, 1, true, 2};
inline constexpr std::array kTypes = {kInt8,    kUint8,   kInt32,   kUint32,   kInt64, kUint64,
                                      kFloat16, kFloat32, kFloat64, kBfloat16, kE4m3,  kE5m2};

// The first five are in the order of ncclRedOp_t.
enum class Op { sum, prod, max, min, avg, premul_sum };
inline constexpr std::array kOps = {Op::sum, Op::prod, Op::max, Op::min, Op::avg, Op::premul_sum};

// For floating-point types. Encoding rounds to nearest even; fp8 saturates and the others overflow.
double decode(const Type& type, Bits bits);
Bits encode(const Type& type, double value);

// Folds one element of each rank, in rank order. Only Op::premul_sum reads `scalars`, one for each rank.
Bits reduce(const Type& type, Op op, std::span<const Bits> inputs, std::span<const Bits> scalars = {});

}  // namespace tutti::test
