// What happens to a process around the library: signals, fork and exit.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "faults/processes.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

using Signals = OnPath;

// The default action of SIGPIPE would end the survivor.
TEST_P(Signals, SignalsDisturbNoCallAndWritingToADeadPeerRaisesNone) {
  play({}, [](Worker& worker) {
    struct sigaction action {};
    action.sa_handler = [](int /*signal*/) {};
    ::sigaction(SIGUSR1, &action, nullptr);
    const std::jthread storm([target = ::pthread_self()](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(200us)) ::pthread_kill(target, SIGUSR1);
    });
    ncclComm_t comm = join(worker);
    for (int i = 0; i < 10; ++i) expect_sum(comm, 2, 100'000);
    worker.barrier();
    if (worker.rank() == 1) worker.die();
    std::vector<char> data(8 << 20);
    EXPECT_EQ(ncclSend(data.data(), data.size(), ncclChar, 1, comm, nullptr), ncclRemoteError);
    TUTTI_MUST(ncclCommDestroy(comm));
  });
}

TEST_P(Signals, AForkedChildNeitherEndsItsParentsRankNorKeepsItAlive) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer's own locks do not survive a fork";
  play({}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    expect_sum(comm, 2);
    const pid_t leaver = ::fork();
    if (leaver == 0) std::exit(ncclCommDestroy(comm));
    int status = -1;
    ::waitpid(leaver, &status, 0);
    EXPECT_EQ(status, 0);
    expect_sum(comm, 2);
    const pid_t survivor = worker.broadcast(::getpid());
    worker.barrier();
    if (worker.rank() == 1) {
      if (::fork() == 0) {
        while (::kill(survivor, 0) == 0) ::usleep(10'000);
        ::_exit(0);
      }
      std::this_thread::sleep_for(50ms);
      worker.die();
    }
    int value = 0;
    EXPECT_EQ(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr), ncclRemoteError);
    EXPECT_THAT(ncclGetLastError(comm), testing::HasSubstr("has died"));
  });
}

TEST_P(Signals, AnExitWithoutDestroyIsNoFailureAndItsDataArrives) {
  const Outcome outcome = play({}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    std::vector<int> values(1000, 7 + worker.rank());
    if (worker.rank() == 0)
      return TUTTI_MUST(ncclSend(values.data(), values.size(), ncclInt32, 1, comm, nullptr));
    worker.await_exit(0);
    std::this_thread::sleep_for(500ms);
    TUTTI_MUST(ncclRecv(values.data(), values.size(), ncclInt32, 0, comm, nullptr));
    EXPECT_TRUE(values == std::vector<int>(1000, 7));
  });
  EXPECT_FALSE(outcome.logged("WARN"));
}

TUTTI_ON_EVERY_TRANSPORT(Signals);

}  // namespace
}  // namespace tutti::test
