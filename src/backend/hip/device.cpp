// HIP's devices and launches.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "abi/entry.hpp"
#include "backend/shared/vendor.hpp"

namespace tutti::vendor {
namespace {

// gfx12 has no uncached memory, and fine-grain memory only on request. A trial would not tell, since the
// runtime then gives plain memory in silence.
bool has_fine_grain(int ordinal) {
  const char* forced = std::getenv("HSA_FORCE_FINE_GRAIN_PCIE");  // NOLINT(concurrency-mt-unsafe)
  return !architecture_of(ordinal).starts_with("gfx12") ||
         (forced != nullptr && std::string_view(forced) == "1");
}

bool shares_xgmi(int ordinal, int peer) {
  constexpr std::uint32_t kXgmi = 4;  // in the HSA runtime's list of link types
  std::uint32_t type = 0;
  std::uint32_t hops = 0;
  return hipExtGetLinkTypeAndHopCount(ordinal, peer, &type, &hops) == hipSuccess && type == kXgmi;
}

// This attribute is an address, although the function's parameter is an int.
std::uint32_t* flush_register_of(int ordinal) {
  std::uint32_t* address = nullptr;
  const hipError_t result =
      hipDeviceGetAttribute(reinterpret_cast<int*>(&address), hipDeviceAttributeHdpMemFlushCntl, ordinal);
  return result == hipSuccess ? address : nullptr;
}

// Older cards buffer what PCIe brings in their host data path (HDP), until a register is written.
bool has_host_data_path(int ordinal) {
  const std::string architecture = architecture_of(ordinal);
  return !architecture.starts_with("gfx90a") && !architecture.starts_with("gfx94") &&
         !architecture.starts_with("gfx95");
}

// Of the cards that this one can write to over PCIe.
kernels::FlushRegisters flush_registers_for(int ordinal) {
  kernels::FlushRegisters registers{};
  int devices = 0;
  check(hipGetDeviceCount(&devices), "count the GPUs");
  for (int peer = 0; peer < devices && registers.count < std::size(registers.at); ++peer) {
    int reaches = 0;
    if (peer != ordinal) check(hipDeviceCanAccessPeer(&reaches, ordinal, peer), "ask for peer access");
    if (reaches == 0 || !has_host_data_path(peer) || shares_xgmi(ordinal, peer)) continue;
    if (std::uint32_t* address = flush_register_of(peer)) registers.at[registers.count++] = address;
  }
  return registers;
}

}  // namespace

gpu::DeviceInfo describe(int ordinal) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, ordinal), "describe a device");
  gpu::DeviceInfo info{.vendor = kVendor, .ordinal = ordinal, .name = properties.name};
  info.pci_id = pci_id_of(ordinal);
  // Many cards report no UUID, and this one need only be unique on its host.
  std::copy_n(info.pci_id.begin(), std::min(info.pci_id.size(), info.uuid.size()), info.uuid.begin());
  info.multiprocessors = properties.multiProcessorCount;
  info.max_program_bytes = kernels::kGpuProgramBytes;
  info.fine_grain = has_fine_grain(ordinal);
  info.plain_is_coherent = false;
  // HIP promises stream waits only on its own signal memory, which processes cannot share.
  info.stream_waits = false;
  info.fnuz_fp8 = architecture_of(ordinal).starts_with("gfx94");
  info.nic_may_read = !has_host_data_path(ordinal);
  info.nic_may_reorder = false;
  return info;
}

int count_devices() {
  int count = 0;
  const Result result = hipGetDeviceCount(&count);
  if (result != hipErrorNoDevice) check(result, "find a GPU");
  clear_last_error();
  return result == hipSuccess ? count : 0;
}

int current_ordinal() {
  int ordinal = 0;
  check(hipGetDevice(&ordinal), "find the current device");
  return ordinal;
}

void select(int ordinal) { check(hipSetDevice(ordinal), "select a device"); }

// HIP does not tell.
bool was_reset(int /*ordinal*/) { return false; }

Result enable_peer_access(int peer) { return hipDeviceEnablePeerAccess(peer, 0); }

Current::Current(int ordinal) {
  int current = -1;
  if (hipGetDevice(&current) == hipSuccess && current != ordinal && hipSetDevice(ordinal) == hipSuccess)
    previous_ = current;
}

Current::~Current() {
  if (previous_ >= 0) static_cast<void>(hipSetDevice(previous_));
}

// The flush register of a card that this process does not see is out of reach.
bool may_write_to(int ordinal, std::string_view pci_id) {
  int peer = -1;
  if (!has_host_data_path(ordinal) ||
      hipDeviceGetByPCIBusId(&peer, std::string(pci_id).c_str()) == hipSuccess)
    return true;
  static_cast<void>(hipGetLastError());
  return false;
}

// The function came with ROCm 7.1, and the module must load with 7.0 too.
unsigned long long number_of(Stream stream) {
  static const auto get_id =
      reinterpret_cast<Result (*)(Stream, unsigned long long*)>(dlsym(RTLD_DEFAULT, "hipStreamGetId"));
  unsigned long long number = 0;
  return get_id != nullptr && get_id(stream, &number) == hipSuccess ? number + 1 : 0;
}

// Unlike HIP's own write of a value, a fill can be captured.
void write_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(hipMemsetD32Async(word, static_cast<int>(value), 1, stream), "make a stream write a value");
}

void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(hipStreamWaitValue32(stream, word, value, hipStreamWaitValueEq, ~0U),
        "make a stream wait for a value");
}

void write_and_await_zero(Stream stream, std::uint32_t* word, std::uint32_t value) {
  write_value(stream, word, value);
  wait_value(stream, word, 0);
}

Kernels load_kernels(int ordinal) {
  hipModule_t module = nullptr;
  Kernels loaded;
  Result result = hipModuleLoadData(&module, tutti_device_code);
  for (std::size_t i = 0; i < loaded.functions.size() && result == hipSuccess; ++i) {
    hipFunction_t function = nullptr;
    result = hipModuleGetFunction(&function, module, kernels::kKernelNames[i]);
    loaded.functions.at(i) = function;
  }
  check(result, fmt::format("load the kernel, which was built for " TUTTI_HIP_TARGETS ", on {}",
                            architecture_of(ordinal))
                    .c_str());
  if (const kernels::FlushRegisters registers = flush_registers_for(ordinal); registers.count > 0) {
    constexpr const char* kWhat = "tell the kernel of its peers' flush registers";
    hipDeviceptr_t address = nullptr;
    std::size_t bytes = 0;
    check(hipModuleGetGlobal(&address, &bytes, module, "tutti_flush_registers"), kWhat);
    check(hipMemcpy(address, &registers, sizeof registers, hipMemcpyHostToDevice), kWhat);
  }
  return loaded;
}

// HIP copies the whole argument, however little of it is used.
void launch(const Kernels& loaded, const kernels::Launch& launch, Stream stream) {
  kernels::GpuProgram program{};
  std::memcpy(program.bytes, launch.program, launch.bytes);
  std::size_t bytes = sizeof program;
  std::array<void*, 5> argument = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &program, HIP_LAUNCH_PARAM_BUFFER_SIZE,
                                   &bytes, HIP_LAUNCH_PARAM_END};
  check(hipModuleLaunchKernel(static_cast<hipFunction_t>(loaded.function_for(launch)), launch.blocks, 1, 1,
                              kernels::block_threads(launch.preamble()), 1, 1, 0, stream, nullptr,
                              argument.data()),
        "launch the kernel");
}

}  // namespace tutti::vendor
