// Settings and mounts that a job inherits from its cluster.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mount.h>

#include <future>

#include "faults/processes.hpp"

namespace tutti::test {
namespace {

using testing::HasSubstr;

TEST(Surroundings, TuningThatWasMeantForAnotherLibraryBreaksNoCall) {
  const std::pair<const char*, const char*> inherited[] = {{"NCCL_ALGO", "NVLS"},
                                                           {"NCCL_ALGO", "^NVLS"},
                                                           {"NCCL_ALGO", "allreduce:tree"},
                                                           {"NCCL_ALGO", "bogus"},
                                                           {"NCCL_BUFFSIZE", "abc"}};
  for (const auto& [name, value] : inherited) {
    run(cpu_job(Path::direct, {.environment = {{name, value}}}),
        [name = name, value = std::string_view(value)](Worker& worker) {
          const std::size_t start = Worker::log().size();
          int number = 5 + worker.rank();
          TUTTI_MUST(ncclBcast(&number, 1, ncclInt32, 1, join(worker), nullptr));
          EXPECT_EQ(number, 6);
          const std::string log = Worker::log().substr(start);
          const bool can_be_met = value == "^NVLS" || value == "allreduce:tree";
          EXPECT_EQ(std::ranges::count(log, '\n'), can_be_met ? 0 : 1) << log;
          EXPECT_THAT(log, HasSubstr(can_be_met ? "" : fmt::format("{}={}", name, value)));
        });
  }
}

TEST(Surroundings, AnInterfaceThatIsNotThereIsAnErrorThatListsTheOthers) {
  run(cpu_job(Path::network, {.environment = {{"NCCL_SOCKET_IFNAME", "nosuch0"}}}), [](Worker& worker) {
    ncclUniqueId id{};
    EXPECT_EQ(ncclGetUniqueId(&id), ncclInvalidUsage);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::AllOf(HasSubstr("nosuch0"), HasSubstr("lo (")));
    set_variables({{"NCCL_SOCKET_IFNAME", worker.rank() == 0 ? "nosuch0,lo" : "=lo"}});
    expect_sum(join(worker), 2);
  });
}

// For this thread and those that it starts.
bool close_dev_shm() {
  return ::unshare(CLONE_NEWNS) == 0 && ::mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::mount("none", "/dev/shm", "tmpfs", MS_RDONLY, "size=4k") == 0;
}

TEST(Surroundings, AReadOnlyDevShmChangesNothing) {
  if (!std::async(std::launch::async, close_dev_shm).get()) GTEST_SKIP() << "needs the right to mount";
  const Outcome outcome = run(cpu_job(Path::shared_memory, {}), [](Worker& worker) {
    ASSERT_TRUE(close_dev_shm());
    expect_sum(join(worker), 2, kSanitized ? 1 << 20 : 16 << 20);
  });
  EXPECT_FALSE(outcome.logged("WARN"));
}

}  // namespace
}  // namespace tutti::test
