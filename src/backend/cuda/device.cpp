// CUDA's devices, contexts and launches.
#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cstring>
#include <string>

#include "abi/entry.hpp"
#include "backend/cuda/multicast.hpp"
#include "backend/shared/vendor.hpp"

namespace tutti::vendor {
namespace {

// The context that CUDA's runtime uses for a device, and so the one that holds the application's streams.
struct PrimaryContext {
  std::atomic<CUcontext> handle;
  std::atomic<unsigned long long> id;  // a reset keeps the handle, and changes this
};

PrimaryContext& primary_of(int ordinal) {
  static std::array<PrimaryContext, 256> contexts{};
  return contexts.at(ordinal);
}

// The context is never released, so it stays up while the application's runtime unloads at exit.
CUcontext retain_primary(int ordinal) {
  CUcontext context = nullptr;
  check(cuDevicePrimaryCtxRetain(&context, ordinal), "use the GPU");
  unsigned long long id = 0;
  check(cuCtxGetId(context, &id), "use the GPU");
  primary_of(ordinal).id = id;
  primary_of(ordinal).handle = context;
  return context;
}

CUcontext primary_context(int ordinal) {
  CUcontext known = primary_of(ordinal).handle;
  return known != nullptr ? known : retain_primary(ordinal);
}

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

// Says what a failure to load the kernel may be due to.
std::string describe_versions(int ordinal) {
  int driver = 0;
  cuDriverGetVersion(&driver);
  return fmt::format("it was built with CUDA {}, the driver is for CUDA {}, and the GPU is sm_{}{}",
                     version_text(CUDA_VERSION), version_text(driver),
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal),
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal));
}

}  // namespace

int count_devices() {
  const Result result = cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) return 0;
  check(result, "start NVIDIA's driver");
  int count = 0;
  check(cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

// cudaSetDevice makes the device's context current. The runtime gives a thread without one device 0.
int current_ordinal() {
  CUcontext current = nullptr;
  check(cuCtxGetCurrent(&current), "find the current device");
  if (current == nullptr) return 0;
  CUdevice device = 0;
  check(cuCtxGetDevice(&device), "find the current device");
  return device;
}

void select(int ordinal) { check(cuCtxSetCurrent(primary_context(ordinal)), "select a device"); }

bool was_reset(int ordinal) {
  const PrimaryContext& primary = primary_of(ordinal);
  unsigned long long id = 0;
  if (primary.handle == nullptr || (cuCtxGetId(primary.handle, &id) == CUDA_SUCCESS && id == primary.id))
    return false;
  const unsigned long long before = primary.id;
  retain_primary(ordinal);
  return primary.id != before;
}

Result enable_peer_access(int peer) { return cuCtxEnablePeerAccess(primary_context(peer), 0); }

gpu::DeviceInfo describe(int ordinal) {
  gpu::DeviceInfo info{.vendor = kVendor, .ordinal = ordinal};
  std::array<char, 256> text{};
  check(cuDeviceGetName(text.data(), text.size(), ordinal), "name a device");
  info.name = text.data();
  info.pci_id = pci_id_of(ordinal);
  CUuuid uuid;
  check(cuDeviceGetUuid_v2(&uuid, ordinal), "identify a device");
  std::memcpy(info.uuid.data(), uuid.bytes, info.uuid.size());
  info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal);
  info.max_program_bytes = kernels::kGpuProgramBytes;
  info.fine_grain_frees_at_once = true;
  info.aliases_memory =
      attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal) != 0;
  info.multicasts = info.aliases_memory && has_multicast(ordinal);
  // Where the CPU reaches the GPU by a coherent link, news of a write takes another way than the NIC's data.
  info.orders_nic_writes =
      attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, ordinal) >=
          CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
      attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, ordinal) == 0;
  return info;
}

// A thread that had no context has none afterwards.
Current::Current(int ordinal) {
  CUcontext wanted = primary_context(ordinal);
  CUcontext current = nullptr;
  if (cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == wanted) return;
  check(cuCtxPushCurrent(wanted), "use the GPU");
  previous_ = 0;
}

Current::~Current() {
  CUcontext popped = nullptr;
  if (previous_ >= 0) cuCtxPopCurrent(&popped);
}

unsigned long long number_of(Stream stream) {
  unsigned long long number = 0;
  return cuStreamGetId(stream, &number) == CUDA_SUCCESS ? number + 1 : 0;
}

void write_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(cuStreamWriteValue32(stream, device_address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
        "make a stream write a value");
}

void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value) {
  check(cuStreamWaitValue32(stream, device_address(word), value, CU_STREAM_WAIT_VALUE_EQ),
        "make a stream wait for a value");
}

// A batch is one call of the driver, and one node in a graph.
void write_and_await_zero(Stream stream, std::uint32_t* word, std::uint32_t value) {
  std::array<CUstreamBatchMemOpParams, 2> batch{};
  batch[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  batch[0].writeValue.address = device_address(word);
  batch[0].writeValue.value = value;
  batch[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  batch[1].waitValue.address = device_address(word);
  batch[1].waitValue.value = 0;
  batch[1].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  check(cuStreamBatchMemOp(stream, batch.size(), batch.data(), 0), "make a stream write and await a value");
}

void call_host(Stream stream, void (*function)(void*), void* argument) {
  check(cuLaunchHostFunc(stream, function, argument), "enqueue a host function");
}

bool may_write_to(int /*ordinal*/, std::string_view /*pci_id*/) { return true; }

// Asking for a function loads its code, which a first launch would otherwise do while peers spin.
Kernels load_kernels(int ordinal) {
  Kernels loaded = {.has_domains = attribute(CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT, ordinal) > 1};
  CUmodule module = nullptr;
  Result result = cuModuleLoadData(&module, tutti_device_code);
  for (std::size_t i = 0; i < loaded.functions.size() && result == CUDA_SUCCESS; ++i) {
    CUfunction function = nullptr;
    result = cuModuleGetFunction(&function, module, kernels::kKernelNames[i]);
    loaded.functions.at(i) = function;
  }
  if (result != CUDA_SUCCESS)
    fail(Status::device_error, "cannot load the kernel: {}; {}", error_text(result),
         describe_versions(ordinal));
  // Only code that was compiled for sm_90 or later has the wait, and a graph can hold such a launch from
  // CUDA 12.3 on.
  int compiled_for = 0;
  int driver = 0;
  check(cuFuncGetAttribute(&compiled_for, CU_FUNC_ATTRIBUTE_PTX_VERSION,
                           static_cast<CUfunction>(loaded.functions[0])),
        "describe the kernel");
  check(cuDriverGetVersion(&driver), "find the driver's version");
  loaded.may_launch_early = compiled_for >= 90 && driver >= 12030;
  return loaded;
}

// Only the used part of the argument travels, which makes a short program launch sooner.
void launch(const Kernels& loaded, const kernels::Launch& launch, Stream stream) {
  std::size_t bytes = launch.bytes;
  std::array<void*, 5> argument = {CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<std::byte*>(launch.program),
                                   CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  // A fence waits for the writes of all kernels in its domain. In the application's, ours would wait for
  // those of an overlapping kernel, and its fences for our writes to peers.
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (loaded.has_domains) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
    attributes[count++].value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
  }
  // The launch then overlaps with the end of the kernel before it, for which our kernels wait themselves.
  // A pass that is to resume is left out: its blocks would hold SMs that other ranks' kernels need.
  if (const kernels::Pass& pass = launch.preamble().pass;
      loaded.may_launch_early && !pass.may_yield && !pass.resumes) {
    attributes.at(count).id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes.at(count++).value.programmaticStreamSerializationAllowed = 1;
  }
  const auto blocks = static_cast<unsigned>(launch.blocks);
  const auto threads = static_cast<unsigned>(kernels::block_threads(launch.preamble()));
  const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, 0, stream, attributes.data(), count};
  check(cuLaunchKernelEx(&config, static_cast<CUfunction>(loaded.function_for(launch)), nullptr,
                         argument.data()),
        "launch the kernel");
}

}  // namespace tutti::vendor
