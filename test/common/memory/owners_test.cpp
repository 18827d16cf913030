#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>

#include "common/memory/checks.hpp"
#include "common/memory/fake_device.hpp"
#include "memory/device_memory.hpp"
#include "memory/pages.hpp"
#include "memory/reaper.hpp"
#include "memory/shared_host.hpp"

namespace tutti::memory {
namespace {

using namespace std::chrono_literals;

int lowest_free_descriptor() { return Descriptor(::open("/", O_RDONLY | O_CLOEXEC)).get(); }

TEST(Pages, AreWholeAndZeroed) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  for (const auto& [bytes, count] : {std::pair<std::size_t, int>{0, 1}, {1, 1}, {page, 1}, {page + 1, 2}}) {
    const Pages pages = Pages::allocate(bytes);
    EXPECT_EQ(pages.size(), count * page);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pages.data()) % page, 0);
    EXPECT_EQ(std::count(pages.data(), pages.data() + pages.size(), std::byte{0}), pages.size());
  }
}

TEST(Pages, PreferTheirNumaNodeAndDoWithoutOneThatIsMissing) {
  EXPECT_NE(Pages::allocate(1, 1000).data(), nullptr);
  const Pages pages = Pages::allocate(1, 0);
  int policy = -1;
  if (::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, pages.data(), MPOL_F_ADDR) != 0) {
    GTEST_SKIP() << "this kernel or container has no memory policies";
  }
  EXPECT_EQ(policy, MPOL_PREFERRED);
}

TEST(PinnedPages, AreNeitherInheritedNorTornDownByAForkedChild) {
  FakeDevice device;
  PinnedPages pages(device, Pages::allocate(100));
  EXPECT_TRUE(holds_in_child([&] {
    std::byte* address = pages.host();
    if (is_mapped(address)) return false;
    if (::mmap(address, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != address)
      return false;
    pages = {};
    return is_mapped(address) && device.calls == 1;
  }));
  EXPECT_TRUE(is_mapped(pages.host()));
}

TEST(PinnedPages, AssignmentUnpinsAndUnmapsTheOldOnes) {
  FakeDevice device;
  PinnedPages pages(device, Pages::allocate(kMiB));
  std::byte* old = pages.host();
  pages = PinnedPages(device, Pages::allocate(2 * kMiB));
  EXPECT_FALSE(is_mapped(old));
  EXPECT_EQ(device.held, 2 * kMiB);
  EXPECT_EQ(pages.device(), FakeDevice::alias(pages.host()));
}

TEST(SharedHostMemory, IsReservedZeroedSealedAndClosedOnExec) {
  FakeDevice device;
  const auto memory = SharedHostMemory::create(device, kMiB, "slots");
  const int file = memory.descriptor().get();
  struct stat status {};
  ASSERT_EQ(::fstat(file, &status), 0);
  EXPECT_GE(status.st_blocks * 512, kMiB);
  EXPECT_EQ(std::count(memory.host(), memory.host() + kMiB, std::byte{0}), kMiB);
  EXPECT_NE(::ftruncate(file, 0), 0);
  EXPECT_EQ(::fcntl(file, F_GETFD), FD_CLOEXEC);
}

TEST(SharedHostMemory, IsSeenByAnotherProcess) {
  FakeDevice device;
  const auto memory = SharedHostMemory::create(device, 5000, "slots");
  EXPECT_TRUE(holds_in_child([&] {
    if (is_mapped(memory.host())) return false;
    SharedHostMemory::open(device, memory.descriptor().duplicate(), 5000).host()[4999] = std::byte{7};
    return true;
  }));
  EXPECT_EQ(memory.host()[4999], std::byte{7});
}

TEST(SharedHostMemory, OutlivesItsMakerAndItsDescriptor) {
  FakeDevice device;
  const int free_descriptor = lowest_free_descriptor();
  auto made = SharedHostMemory::create(device, 100, "slots");
  made.host()[0] = std::byte{7};
  auto opened = SharedHostMemory::open(device, made.descriptor().duplicate(), 100);
  made = {};
  EXPECT_EQ(lowest_free_descriptor(), free_descriptor);
  const int number = opened.descriptor().get();
  opened.drop_descriptor();
  EXPECT_EQ(::fcntl(number, F_GETFD), -1);
  EXPECT_EQ(opened.host()[0], std::byte{7});
  EXPECT_EQ(opened.size(), 100);
  EXPECT_EQ(opened.device(), FakeDevice::alias(opened.host()));
}

TEST(SharedHostMemory, RefusesWhatCouldRaiseSigbus) {
  FakeDevice device;
  const auto small = SharedHostMemory::create(device, kMiB, "slots");
  EXPECT_TRUE(fails([&] { SharedHostMemory::open(device, small.descriptor().duplicate(), 2 * kMiB); },
                    Status::system_error, {"2097152 bytes", "it has 1048576"}));
  const Descriptor unsealed(::memfd_create("unsealed", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(unsealed.get(), kMiB), 0);
  EXPECT_TRUE(fails([&] { SharedHostMemory::open(device, unsealed.duplicate(), kMiB); }, Status::system_error,
                    {"not sealed"}));
  EXPECT_TRUE(fails([&] { SharedHostMemory::open(device, {}, kMiB); }, Status::system_error, {"Bad file"}));
}

TEST(SharedHostMemory, AFailureSaysHowMuchForWhatAndLeaksNothing) {
  FakeDevice device;
  device.capacity = 0;
  const int free_descriptor = lowest_free_descriptor();
  EXPECT_TRUE(fails([&] { SharedHostMemory::create(device, 5000, "rank 3's slots"); }, Status::device_error,
                    {"5000 bytes", "rank 3's slots", "is full"}));
  EXPECT_TRUE(fails([&] { SharedHostMemory::create(device, SIZE_MAX, "slots"); }, Status::system_error,
                    {"18446744073709551615 bytes"}));
  EXPECT_EQ(lowest_free_descriptor(), free_descriptor);
}

TEST(SharedHostMemory, AFileSizeLimitIsAnErrorAndNotASignal) {
  EXPECT_TRUE(holds_in_child([] {
    FakeDevice device;
    const rlimit limit{kKiB, kKiB};
    return ::setrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           fails([&] { SharedHostMemory::create(device, kMiB, "slots"); }, Status::system_error,
                 {"ulimit -f"});
  }));
}

TEST(HostMemory, MoreThanTheHostHasIsRefused) {
  EXPECT_TRUE(fails([] { require_host_memory(std::size_t{1} << 60); }, Status::system_error, {"available"}));
}

TEST(DeviceMemory, AFailureSaysHowMuchOfWhatKindForWhat) {
  FakeDevice device;
  device.capacity = 1000;
  EXPECT_EQ(allocate(device, 1000, gpu::MemoryKind::device, "the arena")->size(), 1000);
  EXPECT_TRUE(fails([&] { allocate(device, 1001, gpu::MemoryKind::fine_grain, "the arena"); },
                    Status::device_error,
                    {"1001 bytes of fine-grain device memory for the arena", "is full"}));
}

TEST(DeviceMemory, PolledMemoryIsFineGrainOrElseOnTheHost) {
  FakeDevice device;
  Settings settings;
  EXPECT_EQ(polled_kind(device, settings), gpu::MemoryKind::fine_grain);
  settings.fine_grain = false;
  EXPECT_EQ(polled_kind(device, settings), std::nullopt);
  device.description.fine_grain = false;
  EXPECT_EQ(polled_kind(device, Settings{}), std::nullopt);
}

std::shared_ptr<void> on_drop(std::function<void()> action) {
  return {nullptr, [action = std::move(action)](void* /*null*/) { action(); }};
}

int thread_count() {
  struct stat status {};
  ::stat("/proc/self/task", &status);
  return static_cast<int>(status.st_nlink) - 2;
}

TEST(Reaper, DropsEachOwnerOnAnotherThreadOnceItIsReady) {
  std::atomic<bool> ready = false;
  std::thread::id slow;
  std::promise<void> quick;
  release_later(on_drop([&] { slow = std::this_thread::get_id(); }), [&] { return ready.load(); });
  release_later(on_drop([&] { quick.set_value(); }));
  quick.get_future().wait();
  EXPECT_FALSE(wait_for_releases(2ms));
  ready = true;
  ASSERT_TRUE(wait_for_releases(60s));
  EXPECT_NE(slow, std::thread::id{});
  EXPECT_NE(slow, std::this_thread::get_id());
}

TEST(Reaper, ItsThreadEndsWhenNothingIsPending) {
  int busy = 0;
  release_later(on_drop([&] { busy = thread_count(); }));
  ASSERT_TRUE(wait_for_releases(60s));
  for (int tries = 0; tries < 10'000 && thread_count() >= busy; ++tries) std::this_thread::sleep_for(1ms);
  EXPECT_LT(thread_count(), busy);
}

TEST(Reaper, ABlockedDestructorBlocksNoCallerAndMayItselfRelease) {
  std::promise<void> entered;
  std::promise<void> resume;
  int dropped = 0;
  release_later(on_drop([&] {
    entered.set_value();
    resume.get_future().wait();
    release_later(on_drop([&] { ++dropped; }));
  }));
  entered.get_future().wait();
  release_later(on_drop([&] { ++dropped; }));
  resume.set_value();
  ASSERT_TRUE(wait_for_releases(60s));
  EXPECT_EQ(dropped, 2);
}

TEST(Reaper, KeepsAnOwnerWhoseReadinessCannotBeKnown) {
  const auto owner = std::make_shared<int>();
  release_later(owner, []() -> bool { fail(Status::device_error, "the device is lost"); });
  ASSERT_TRUE(wait_for_releases(60s));
  EXPECT_EQ(owner.use_count(), 2);
}

TEST(Reaper, AForkedChildHasNothingOfItsParentsPending) {
  std::promise<void> entered;
  std::promise<void> resume;
  release_later(on_drop([&] {
    entered.set_value();
    resume.get_future().wait();
  }));
  entered.get_future().wait();
  EXPECT_TRUE(holds_in_child([] { return wait_for_releases(0ms); }));
  resume.set_value();
  EXPECT_TRUE(wait_for_releases(60s));
}

// The exit status counts the destructors that had finished when the runtime had unloaded.
[[noreturn]] void exit_while_releasing() {
  static std::atomic<int> dropped = 0;
  static std::atomic<bool> entered = false;
  const auto unload_runtime = [] {
    const int before = dropped;
    release_later(on_drop([] { ++dropped; }));
    wait_for_releases(20ms);
    ::_exit(10 * before + dropped);
  };
  if (std::atexit(unload_runtime) != 0) std::abort();
  release_later(on_drop([] {
    entered = true;
    std::this_thread::sleep_for(20ms);
    ++dropped;
  }));
  while (!entered) std::this_thread::yield();
  std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is what is tested
}

TEST(Reaper, ExitFinishesTheRunningDestructorAndStartsNoOther) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_while_releasing(), testing::ExitedWithCode(11), "");
}

}  // namespace
}  // namespace tutti::memory
