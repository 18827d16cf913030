// A simulated node of 8 GPUs, as one process sees it. CUDA's and HIP's stand-ins each hold a copy of this
// core.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tutti::simulator {

inline constexpr int kGpus = 8;

// What each stand-in says of its vendor.
struct Vendor {
  std::vector<const char*> masks;  // the variables that hide devices, in the order in which they apply
  int first_bus;
};
const Vendor& vendor();

// The numbers are the same in CUDA's driver, CUDA's runtime and HIP.
enum class Code : int {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  no_device = 100,
  invalid_device = 101,
  invalid_image = 200,
  invalid_context = 201,
  no_binary_for_gpu = 209,
  peer_access_unsupported = 217,
  invalid_handle = 400,
  illegal_state = 401,
  not_found = 500,
  not_ready = 600,
  illegal_address = 700,
  peer_access_already_enabled = 704,
  host_memory_already_registered = 712,
  host_memory_not_registered = 713,
  illegal_instruction = 715,
  not_permitted = 800,
  not_supported = 801,
  system_not_ready = 802,
  system_driver_mismatch = 803,
  capture_unsupported = 900,
  capture_invalidated = 901,
  capture_merge = 902,
  capture_unmatched = 903,
  capture_unjoined = 904,
  capture_isolation = 905,
  capture_implicit = 906,
  captured_event = 907,
  capture_wrong_thread = 908,
};

const char* text_of(Code code);

// Ends a call with an error.
struct Refusal {
  Code code;
};

inline void require(bool condition, Code code) {
  if (!condition) throw Refusal{code};
}

// Whether this thread is in a host function or a destructor that the runtime has called.
bool& is_in_callback();

// Runs the body of one of the API's functions.
template <class Body>
Code guarded(Body body) {
  if (is_in_callback()) return Code::not_permitted;
  try {
    body();
    return Code::success;
  } catch (const Refusal& refusal) {
    return refusal.code;
  }
}

// For what the vendors leave undefined. A real machine might go on, so this one ends the process.
[[noreturn]] void violate(std::string_view rule);

// Whether SIMULATED_FAULTS lists it. scripts/simulate has the names.
bool has_fault(std::string_view name);

// A GPU is its place in the node, which is the same in all processes. An ordinal is its place in this list.
const std::vector<int>& visible_gpus();
int gpu_at(int ordinal);
// -1 for a hidden GPU.
int ordinal_of(int gpu);

std::string pci_id_of(int gpu);
bool can_access_peer(int gpu, int peer);

// A set of GPUs.
using Gpus = std::uint32_t;
inline constexpr Gpus kAllGpus = (1U << kGpus) - 1;
constexpr Gpus only(int gpu) { return 1U << gpu; }

}  // namespace tutti::simulator
