// HIP on its own platform, and what only that one has.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <string>

namespace tutti::vendor {

// Such as "gfx90a:sramecc+".
inline std::string architecture_of(int ordinal) {
  hipDeviceProp_t properties{};
  return hipGetDeviceProperties(&properties, ordinal) == hipSuccess ? properties.gcnArchName : "";
}

inline bool shares_xgmi(int ordinal, int peer) {
  constexpr std::uint32_t kXgmi = 4;  // in the HSA runtime's list of link types
  std::uint32_t type = 0;
  std::uint32_t hops = 0;
  return hipExtGetLinkTypeAndHopCount(ordinal, peer, &type, &hops) == hipSuccess && type == kXgmi;
}

// This attribute is an address, although the function's parameter is an int.
inline std::uint32_t* flush_register_of(int ordinal) {
  std::uint32_t* address = nullptr;
  const hipError_t result =
      hipDeviceGetAttribute(reinterpret_cast<int*>(&address), hipDeviceAttributeHdpMemFlushCntl, ordinal);
  return result == hipSuccess ? address : nullptr;
}

}  // namespace tutti::vendor
