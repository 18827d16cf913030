// The library's threads sleep, and the program's threads may call it at once.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <ctime>
#include <thread>

#include "faults/processes.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

using Threads = OnPath;

TEST_P(Threads, NeitherIdleCommunicatorsNorALongWaitKeepACoreBusy) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has threads and costs of its own";
  play({}, [](Worker& worker) {
    const auto cpu_seconds = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
    const std::array comms = {join(worker), join(worker), join(worker), join(worker)};
    for (ncclComm_t comm : comms) expect_sum(comm, 2);
    std::this_thread::sleep_for(200ms);
    const double start = cpu_seconds();
    std::this_thread::sleep_for(1s);
    const double idle = cpu_seconds() - start;
    if (worker.rank() == 1) std::this_thread::sleep_for(1s);
    expect_sum(comms[0], 2);
    const double waiting = cpu_seconds() - start - idle;
    // A thread that spins takes most of a core, even on a busy machine.
    EXPECT_LT(idle, setting("FAULTS_PUNCTUAL", 0) != 0 ? 0.01 : 0.05);
    EXPECT_LT(waiting, 0.25);
    fmt::print("of a core: {:.2f}% idle, {:.2f}% waiting\n", 100 * idle, 100 * waiting);
  });
}

TEST_P(Threads, TwoThreadsDriveTwoCommunicatorsWhicheverStartsFirst) {
  play({}, [](Worker& worker) {
    const std::array comms = {join(worker), join(worker)};
    const auto drive = [&](int which) {
      if (which == worker.rank()) std::this_thread::sleep_for(50ms);
      for (int i = 0; i < 20; ++i) expect_sum(comms.at(which), 2, i % 2 == 0 ? 10 : 100'000);
    };
    const std::jthread other(drive, 1);
    drive(0);
  });
}

TEST_P(Threads, ANonBlockingCommunicatorTakesManyCallsWhileAnotherThreadPolls) {
  play({}, [](Worker& worker) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const auto outcome = [&](ncclResult_t result) {
      for (; result == ncclInProgress; std::this_thread::yield())
        TUTTI_MUST(ncclCommGetAsyncError(comm, &result));
      return result;
    };
    TUTTI_MUST(outcome(ncclCommInitRankConfig(&comm, 2, share_id(worker), worker.rank(), &config)));
    std::jthread poller([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(100us)) TUTTI_MUST(outcome(ncclInProgress));
    });
    for (int call = setting("NON_BLOCKING_CALLS", 300); call > 0; --call) {
      int value = call;
      TUTTI_MUST(outcome(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr)));
      ASSERT_EQ(value, 2 * call);
    }
    TUTTI_MUST(outcome(ncclCommFinalize(comm)));
    poller = {};
    TUTTI_MUST(ncclCommDestroy(comm));
  });
}

TUTTI_ON_EVERY_TRANSPORT(Threads);

}  // namespace
}  // namespace tutti::test
