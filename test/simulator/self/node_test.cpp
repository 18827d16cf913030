// What kernels may touch on a simulated node, and how Tutti fares on one that has a fault.
#include <gmock/gmock.h>

#include "abi/program.hpp"
#include "faults/caller.hpp"
#include "support/backends.hpp"

namespace tutti::test {
namespace {

using gpu::MemoryKind;

class Node : public testing::TestWithParam<gpu::Vendor> {
 protected:
  void SetUp() override {
    if (!is_simulated(GetParam())) GTEST_SKIP() << "it needs that machine of scripts/simulate";
  }

  static gpu::Device& gpu(int ordinal) { return gpu::load_backend(GetParam()).device(ordinal); }
  static bool is_cuda() { return GetParam() == gpu::Vendor::cuda; }

  // Whether a kernel on GPU 0 can read the word. A fault ends that GPU's use in the process.
  static bool kernel_reads(const void* word) {
    static const auto& target = *gpu(0).allocate(8, MemoryKind::device).release();
    const kernels::WordMove move = {reinterpret_cast<std::uint64_t*>(target.data()),
                                    static_cast<const std::uint64_t*>(word)};
    try {
      gpu(0).move_words_now({&move, 1});
      return true;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("illegal memory access"));
      return false;
    }
  }

  static void expect_fault(const char* words, const std::function<const void*()>& prepare) {
    const Outcome outcome = run({.ranks = 1}, [&](Worker&) { EXPECT_FALSE(kernel_reads(prepare())); });
    EXPECT_TRUE(outcome.logged(words)) << words;
  }

  static std::byte* leaked(int ordinal, MemoryKind kind) {
    return gpu(ordinal).allocate(256, kind).release()->data();
  }

  static Outcome sum_with(const char* fault, Mode mode) {
    const Environment environment = {{"SIMULATED_FAULTS", fault}, {"NCCL_DEBUG", "INFO"}};
    return run(on_backend(GetParam(), {3, mode, environment}), [](Worker& worker) {
      Team team(worker, GetParam());
      Caller(team).expect_sum(3);
    });
  }
};

TEST_P(Node, FaultsOnPageableMemory) {
  expect_fault("not mapped for any GPU", [] { return new std::uint64_t; });
}

TEST_P(Node, FaultsPastTheEndOfAnAllocation) {
  expect_fault("not mapped for any GPU", [] {
    EXPECT_TRUE(kernel_reads(leaked(0, MemoryKind::device) + 248));
    return leaked(0, MemoryKind::device) + 256;
  });
}

TEST_P(Node, FaultsOnAPeersPlainMemoryWithoutPeerAccess) {
  expect_fault("memory of GPU 1 that it was not granted", [] { return leaked(1, MemoryKind::device); });
}

TEST_P(Node, OpensAPeersPlainMemoryOnlyWhereThatIsCoherent) {
  const Outcome outcome = run({.ranks = 1}, [](Worker&) {
    ASSERT_TRUE(gpu(0).enable_peer(1));
    EXPECT_EQ(kernel_reads(leaked(1, MemoryKind::device)), is_cuda());
  });
  EXPECT_EQ(outcome.logged("in cached memory of GPU 1"), !is_cuda());
}

TEST_P(Node, FaultsOnVirtualMemoryThatWasNotGrantedDespitePeerAccess) {
  expect_fault("memory of GPU 1 that it was not granted", [] {
    EXPECT_TRUE(gpu(0).enable_peer(1));
    const auto granted = gpu(1).allocate(256, MemoryKind::fine_grain);
    granted->grant(0);
    EXPECT_TRUE(kernel_reads(granted->data()));
    return leaked(1, MemoryKind::fine_grain);
  });
}

TEST_P(Node, FaultsOnMemoryThatWasReleased) {
  expect_fault("not mapped for any GPU", [] {
    gpu::Memory& memory = *gpu(0).allocate(256, MemoryKind::fine_grain).release();
    EXPECT_TRUE(kernel_reads(memory.data()));
    memory.release();
    return memory.data();
  });
}

TEST_P(Node, FaultsOnAnOrdinaryLoadFromAMulticastAddress) {
  if (!is_cuda()) GTEST_SKIP() << "only NVIDIA's GPUs multicast";
  expect_fault("which is a multicast address", [] {
    gpu::Multicast& object = *gpu(0).create_multicast(256, 2).release();
    object.join();
    gpu(1).import_multicast(object.share(), 2)->join();
    return object.map();
  });
}

// On AMD the application computes on it, so it is cached, and then closed to peers.
TEST_P(Node, GivesPeersWhatNcclMemAllocReturnsOnlyOnNvidia) {
  const Outcome outcome = run(on_backend(GetParam(), {.ranks = 1}), [](Worker&) {
    void* memory = nullptr;
    gpu(5).select();
    TUTTI_MUST(ncclMemAlloc(&memory, 256));
    EXPECT_TRUE(is_cuda() || gpu(0).enable_peer(5));
    EXPECT_EQ(kernel_reads(memory), is_cuda());
  });
  EXPECT_EQ(outcome.logged("in cached memory of GPU 5"), !is_cuda());
}

TEST_P(Node, MapsAllPeersWhenNothingIsWrong) {
  for (const Mode mode : {Mode::threads, Mode::processes})
    EXPECT_TRUE(sum_with("", mode).logged("all peers mapped"));
}

TEST_P(Node, MapsAllPeersWithAnOldDriver) {
  for (const Mode mode : {Mode::threads, Mode::processes})
    EXPECT_TRUE(sum_with("old-driver", mode).logged("all peers mapped"));
}

TEST_P(Node, UsesHostMemoryWhereKernelsWritesAreLost) {
  for (const Mode mode : {Mode::threads, Mode::processes}) {
    const Outcome outcome = sum_with("lost-peer-writes", mode);
    EXPECT_TRUE(outcome.logged("a test read and write failed"));
    EXPECT_TRUE(outcome.logged("via SHM"));
  }
}

TEST_P(Node, UsesHostMemoryWithoutPeerAccess) {
  for (const Mode mode : {Mode::threads, Mode::processes})
    EXPECT_TRUE(sum_with("no-peer-access", mode).logged("via SHM"));
}

TEST_P(Node, SaysWhyItUsesHostMemoryWhenIpcIsRefused) {
  const Outcome outcome = sum_with("refused-ipc", Mode::processes);
  EXPECT_TRUE(outcome.logged("use host memory instead of peer access: cannot share device memory"));
  EXPECT_EQ(outcome.logged("HSA_ENABLE_IPC_MODE_LEGACY"), !is_cuda());
}

TEST_P(Node, FailsInitWithABrokenDriver) {
  run(on_backend(GetParam(), {.ranks = 1, .environment = {{"SIMULATED_FAULTS", "broken-driver"}}}),
      [](Worker&) {
        ncclComm_t comm = nullptr;
        EXPECT_EQ(ncclCommInitAll(&comm, 1, nullptr), ncclUnhandledCudaError);
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("back end is not usable"));
      });
}

INSTANTIATE_TEST_SUITE_P(, Node, testing::Values(gpu::Vendor::cuda, gpu::Vendor::hip),
                         [](const auto& test) { return std::string(gpu::name_of(test.param)); });

}  // namespace
}  // namespace tutti::test
