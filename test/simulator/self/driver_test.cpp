// Each test breaks a rule of CUDA's, which the stand-in must notice. HIP's stand-in shares the code that
// does.
#include <cuda.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "support/backends.hpp"

namespace tutti::test {
namespace {

#define TUTTI_ALLOWED(call) ASSERT_EQ(call, CUDA_SUCCESS)

constexpr std::size_t kGranularity = 2 << 20;

void make_current(int ordinal) {
  CUcontext context = nullptr;
  TUTTI_ALLOWED(cuInit(0));
  TUTTI_ALLOWED(cuDevicePrimaryCtxRetain(&context, ordinal));
  TUTTI_ALLOWED(cuCtxSetCurrent(context));
}

CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  EXPECT_EQ(cuStreamCreate(&stream, flags), CUDA_SUCCESS);
  return stream;
}

CUevent new_event() {
  CUevent event = nullptr;
  EXPECT_EQ(cuEventCreate(&event, 0), CUDA_SUCCESS);
  return event;
}

CUdeviceptr new_buffer() {
  CUdeviceptr buffer = 0;
  EXPECT_EQ(cuMemAlloc(&buffer, 256), CUDA_SUCCESS);
  return buffer;
}

CUresult try_to_allocate() {
  CUdeviceptr buffer = 0;
  return cuMemAlloc(&buffer, 256);
}

CUresult end_capture(CUstream stream) {
  CUgraph graph = nullptr;
  const CUresult result = cuStreamEndCapture(stream, &graph);
  if (result == CUDA_SUCCESS) cuGraphDestroy(graph);
  return result;
}

template <class Body>
void on_another_thread(Body body) {
  std::jthread([&] {
    make_current(0);
    body();
  }).join();
}

class Driver : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(is_simulated(gpu::Vendor::cuda)) << "run this program under scripts/simulate";
    make_current(0);
  }
};

TEST_F(Driver, NeedsACurrentContext) {
  std::jthread([] { EXPECT_EQ(try_to_allocate(), CUDA_ERROR_INVALID_CONTEXT); }).join();
  EXPECT_EQ(try_to_allocate(), CUDA_SUCCESS);
}

TEST_F(Driver, KeepsStreamsAndEventsToTheirContext) {
  CUstream stream = new_stream();
  const CUdeviceptr buffer = new_buffer();
  make_current(1);
  EXPECT_EQ(cuMemsetD8Async(buffer, 0, 1, stream), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuEventRecord(new_event(), stream), CUDA_ERROR_INVALID_HANDLE);
  make_current(0);
  EXPECT_EQ(cuMemsetD8Async(buffer, 0, 1, stream), CUDA_SUCCESS);
  TUTTI_ALLOWED(cuStreamDestroy(stream));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Driver, KeepsACopyInsideItsAllocation) {
  EXPECT_EQ(cuMemcpyAsync(new_buffer(), new_buffer() + 1, 256, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemcpyAsync(new_buffer(), new_buffer(), 256, nullptr), CUDA_SUCCESS);
}

TEST_F(Driver, HoldsVirtualMemoryToItsGranularityAndGrants) {
  const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                          .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle pages = 0;
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemCreate(&pages, kGranularity / 2, &properties, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAddressReserve(&address, kGranularity / 2, 0, 0, 0), CUDA_ERROR_INVALID_VALUE);
  TUTTI_ALLOWED(cuMemCreate(&pages, kGranularity, &properties, 0));
  TUTTI_ALLOWED(cuMemAddressReserve(&address, 2 * kGranularity, 0, 0, 0));
  EXPECT_EQ(cuMemMap(address + 4096, kGranularity, 0, pages, 0), CUDA_ERROR_INVALID_VALUE);
  TUTTI_ALLOWED(cuMemMap(address, kGranularity, 0, pages, 0));
  EXPECT_EQ(cuMemsetD8Async(address, 0, 1, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAddressFree(address, 2 * kGranularity), CUDA_ERROR_INVALID_VALUE);
  int descriptor = -1;
  EXPECT_EQ(cuMemExportToShareableHandle(&descriptor, pages, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
            CUDA_ERROR_INVALID_VALUE);
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  TUTTI_ALLOWED(cuMemSetAccess(address, kGranularity, &access, 1));
  EXPECT_EQ(cuMemsetD8Async(address, 0, 1, nullptr), CUDA_SUCCESS);
}

// A multicast object of GPUs 0 and 1, which only the first has joined.
CUmemGenericAllocationHandle new_multicast() {
  const CUmulticastObjectProp properties = {2, 2 * kGranularity, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0};
  CUmemGenericAllocationHandle object = 0;
  EXPECT_EQ(cuMulticastCreate(&object, &properties), CUDA_SUCCESS);
  EXPECT_EQ(cuMulticastAddDevice(object, 0), CUDA_SUCCESS);
  return object;
}

CUdeviceptr new_mapping(int ordinal,
                        CUmemAllocationHandleType sharing = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
  const CUmemAllocationProp properties = {
      CU_MEM_ALLOCATION_TYPE_PINNED, sharing, {CU_MEM_LOCATION_TYPE_DEVICE, ordinal}};
  CUmemGenericAllocationHandle pages = 0;
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemCreate(&pages, kGranularity, &properties, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuMemAddressReserve(&address, kGranularity, 0, 0, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuMemMap(address, kGranularity, 0, pages, 0), CUDA_SUCCESS);
  return address;
}

TEST_F(Driver, BindsForMulticastOnlyWholeShareablePagesOfTheTeam) {
  const CUmemGenericAllocationHandle object = new_multicast();
  EXPECT_EQ(cuMulticastAddDevice(object, 0), CUDA_ERROR_INVALID_DEVICE);
  TUTTI_ALLOWED(cuMulticastAddDevice(object, 1));
  EXPECT_EQ(cuMulticastAddDevice(object, 2), CUDA_ERROR_INVALID_DEVICE);
  const auto binds = [&](std::size_t place, CUdeviceptr address, std::size_t bytes = kGranularity) {
    return cuMulticastBindAddr(object, place, address, bytes, 0) == CUDA_SUCCESS;
  };
  EXPECT_FALSE(binds(0, new_buffer()));
  EXPECT_FALSE(binds(0, new_mapping(0, CU_MEM_HANDLE_TYPE_NONE)));
  EXPECT_FALSE(binds(0, new_mapping(2)));
  EXPECT_FALSE(binds(0, new_mapping(0), kGranularity / 2));
  EXPECT_FALSE(binds(4096, new_mapping(0)));
  EXPECT_FALSE(binds(2 * kGranularity, new_mapping(0)));
  EXPECT_TRUE(binds(0, new_mapping(0)));
  EXPECT_FALSE(binds(0, new_mapping(0)));
}

TEST_F(Driver, HoldsABindAndAMappingUntilAllGpusHaveJoined) {
  const CUmemGenericAllocationHandle object = new_multicast();
  CUdeviceptr address = 0;
  TUTTI_ALLOWED(cuMemAddressReserve(&address, 2 * kGranularity, 0, 0, 0));
  std::atomic<int> ended = 0;
  std::jthread binder([&] { ended += cuMulticastBindAddr(object, 0, new_mapping(0), kGranularity, 0) == 0; });
  std::jthread mapper([&] { ended += cuMemMap(address, 2 * kGranularity, 0, object, 0) == 0; });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_EQ(ended, 0);
  TUTTI_ALLOWED(cuMulticastAddDevice(object, 1));
  binder.join();
  mapper.join();
  EXPECT_EQ(ended, 2);
}

TEST_F(Driver, EndsAProcessThatUnbindsWronglyOrNotAtAll) {
  const auto end_with = [](std::size_t unbound) {
    return attempt({.ranks = 1}, [=](Worker&) {
      make_current(0);
      const CUmemGenericAllocationHandle object = new_multicast();
      TUTTI_ALLOWED(cuMulticastAddDevice(object, 1));
      TUTTI_ALLOWED(cuMulticastBindAddr(object, 0, new_mapping(0), kGranularity, 0));
      if (unbound != 0) cuMulticastUnbind(object, 0, 0, unbound);
      cuMemRelease(object);
    });
  };
  EXPECT_EQ(end_with(kGranularity).failure, "");
  EXPECT_TRUE(end_with(2 * kGranularity).logged("does not repeat the offset and the size"));
  EXPECT_TRUE(end_with(0).logged("released while memory is bound"));
}

TEST_F(Driver, ShowsOnlyTheVisibleDevicesInTheMasksOrder) {
  run({.ranks = 1, .environment = {{"CUDA_VISIBLE_DEVICES", "5,2,9,1"}}}, [](Worker&) {
    int count = 0;
    std::array<char, 16> id{};
    TUTTI_ALLOWED(cuDeviceGetCount(&count));
    EXPECT_EQ(count, 2);
    TUTTI_ALLOWED(cuDeviceGetPCIBusId(id.data(), id.size(), 0));
    EXPECT_STREQ(id.data(), "0000:68:00.0");
    EXPECT_EQ(cuDeviceGetPCIBusId(id.data(), id.size(), 2), CUDA_ERROR_INVALID_DEVICE);
  });
}

TEST_F(Driver, FreesOnlyWhenTheDevicesWorkHasEnded) {
  static std::atomic<bool> has_ended;
  has_ended = false;
  const auto work = [](void*) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    has_ended = true;
  };
  TUTTI_ALLOWED(cuLaunchHostFunc(new_stream(), work, nullptr));
  TUTTI_ALLOWED(cuMemFree(new_buffer()));
  EXPECT_TRUE(has_ended);
}

TEST_F(Driver, EndsAProcessThatFreesWhatAPeerHasOpen) {
  const auto free_after = [](bool closes) {
    return attempt({2, Mode::processes}, [=](Worker& worker) {
      make_current(0);
      CUdeviceptr buffer = new_buffer();
      CUipcMemHandle handle{};
      TUTTI_ALLOWED(cuIpcGetMemHandle(&handle, buffer));
      handle = worker.broadcast(handle);
      if (worker.rank() == 1) {
        TUTTI_ALLOWED(cuIpcOpenMemHandle(&buffer, handle, 0));
        EXPECT_TRUE(!closes || cuIpcCloseMemHandle(buffer) == CUDA_SUCCESS);
      }
      worker.barrier();
      EXPECT_TRUE(worker.rank() == 1 || cuMemFree(buffer) == CUDA_SUCCESS);
      worker.barrier();
    });
  };
  EXPECT_EQ(free_after(true).failure, "");
  const Outcome outcome = free_after(false);
  EXPECT_NE(outcome.failure, "");
  EXPECT_TRUE(outcome.logged("freed while another process has its IPC handle open"));
}

TEST_F(Driver, RefusesCallsFromAHostFunction) {
  CUresult result = CUDA_SUCCESS;
  TUTTI_ALLOWED(cuLaunchHostFunc(
      nullptr, [](void* out) { *static_cast<CUresult*>(out) = try_to_allocate(); }, &result));
  TUTTI_ALLOWED(cuStreamSynchronize(nullptr));
  EXPECT_EQ(result, CUDA_ERROR_NOT_PERMITTED);
}

TEST_F(Driver, ForbidsAllocationsAsTheCapturesModeSays) {
  CUstream stream = new_stream();
  TUTTI_ALLOWED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  on_another_thread([] {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TUTTI_ALLOWED(cuThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(try_to_allocate(), CUDA_SUCCESS);
  });
  on_another_thread([] { EXPECT_EQ(try_to_allocate(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); });
  EXPECT_EQ(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

  TUTTI_ALLOWED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  on_another_thread([&] {
    EXPECT_EQ(try_to_allocate(), CUDA_SUCCESS);
    EXPECT_EQ(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  });
  EXPECT_EQ(try_to_allocate(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Driver, LetsNoCaptureBeAwaitedOrLeak) {
  CUstream stream = new_stream(CU_STREAM_DEFAULT);
  CUstream other = new_stream();
  CUevent inside = new_event();
  CUevent outside = new_event();
  const CUdeviceptr buffer = new_buffer();
  TUTTI_ALLOWED(cuEventRecord(outside, other));
  const auto breaks_capture = [&](CUresult expected, const std::function<CUresult()>& call) {
    TUTTI_ALLOWED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    TUTTI_ALLOWED(cuEventRecord(inside, stream));
    EXPECT_EQ(call(), expected);
    EXPECT_EQ(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  };
  breaks_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&] { return cuStreamSynchronize(stream); });
  breaks_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [] { return cuCtxSynchronize(); });
  breaks_capture(CUDA_ERROR_CAPTURED_EVENT, [&] { return cuEventQuery(inside); });
  breaks_capture(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, [&] { return cuStreamWaitEvent(stream, outside, 0); });
  breaks_capture(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&] { return cuMemsetD8Async(buffer, 0, 1, nullptr); });

  TUTTI_ALLOWED(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  TUTTI_ALLOWED(cuEventRecord(inside, stream));
  TUTTI_ALLOWED(cuStreamWaitEvent(other, inside, 0));
  TUTTI_ALLOWED(cuMemsetD8Async(buffer, 0, 1, other));
  EXPECT_EQ(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

}  // namespace
}  // namespace tutti::test
