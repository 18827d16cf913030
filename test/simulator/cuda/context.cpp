// The driver's devices and contexts.
#include "simulator/cuda/context.hpp"

#include <array>
#include <cstdio>

#include "simulator/core/address_space.hpp"
#include "simulator/cuda/multicast.hpp"

namespace tutti::simulator {
namespace {

std::atomic<bool> has_started = false;

struct ThreadState {
  std::array<Device*, 16> contexts;
  std::size_t depth;
};
thread_local ThreadState this_thread{};

Device* top_context() {
  return this_thread.depth == 0 ? nullptr : this_thread.contexts[this_thread.depth - 1];
}

Device& device_of(CUcontext context) {
  require(context != nullptr, Code::invalid_context);
  return *reinterpret_cast<Device*>(context);
}

int attribute_of(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 132;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return has_fault("old-driver") ? 0 : 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return has_multicast() ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT:
      return 4;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return 0;
    default:
      throw Refusal{Code::invalid_value};
  }
}

}  // namespace

const Vendor& vendor() {
  static const auto& nvidia = *new Vendor{{"CUDA_VISIBLE_DEVICES"}, 0x18};
  return nvidia;
}

bool is_initialized() { return has_started; }

Device& current_device() { return device_of(reinterpret_cast<CUcontext>(top_context())); }

Stream& stream_of(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return current_device().null_stream();
  return handle == CU_STREAM_PER_THREAD ? current_device().thread_stream() : live_stream(handle);
}

Stream& current_stream(CUstream handle) {
  Stream& stream = stream_of(handle);
  require(stream.gpu == current_device().gpu(), Code::invalid_handle);
  return stream;
}

}  // namespace tutti::simulator

using namespace tutti::simulator;

CUresult cuInit(unsigned flags) {
  return static_cast<CUresult>(guarded([&] {
    require(flags == 0, Code::invalid_value);
    require(!has_fault("broken-driver"), Code::system_driver_mismatch);
    require(!visible_gpus().empty(), Code::no_device);
    has_started = true;
  }));
}

CUresult cuDriverGetVersion(int* version) {
  *version = has_fault("old-driver") ? 12000 : 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = text_of(static_cast<Code>(error));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return driver_call([&] { *count = static_cast<int>(visible_gpus().size()); });
}

CUresult cuDeviceGetName(char* name, int room, CUdevice ordinal) {
  return driver_call([&] {
    gpu_at(ordinal);
    std::snprintf(name, room, "Simulated H100");
  });
}

CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice ordinal) {
  return driver_call([&] { std::snprintf(id, room, "%s", pci_id_of(gpu_at(ordinal)).c_str()); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice ordinal) {
  return driver_call([&] { *uuid = {{'s', 'i', 'm', static_cast<char>('0' + gpu_at(ordinal))}}; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice ordinal) {
  return driver_call([&] {
    gpu_at(ordinal);
    *value = attribute_of(which);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice ordinal, CUdevice peer) {
  return driver_call([&] { *can = can_access_peer(gpu_at(ordinal), gpu_at(peer)) ? 1 : 0; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  return driver_call([&] { *context = reinterpret_cast<CUcontext>(&device(gpu_at(ordinal))); });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return driver_call([&] { *id = 1 + (context != nullptr ? device_of(context) : current_device()).gpu(); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call([&] { *context = reinterpret_cast<CUcontext>(top_context()); });
}

CUresult cuCtxGetDevice(CUdevice* ordinal) {
  return driver_call([&] { *ordinal = ordinal_of(current_device().gpu()); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driver_call([&] {
    if (this_thread.depth == this_thread.contexts.size()) violate("contexts are pushed and never popped");
    this_thread.contexts[this_thread.depth] = &device_of(context);
    ++this_thread.depth;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return driver_call([&] {
    Device& popped = current_device();
    if (context != nullptr) *context = reinterpret_cast<CUcontext>(&popped);
    --this_thread.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call([&] {
    if (this_thread.depth > 0) --this_thread.depth;
    if (context != nullptr) this_thread.contexts[this_thread.depth++] = &device_of(context);
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  return driver_call([&] { enable_peer_access(current_device().gpu(), device_of(peer).gpu()); });
}

CUresult cuCtxSynchronize() {
  return driver_call([] { current_device().synchronize(); });
}
