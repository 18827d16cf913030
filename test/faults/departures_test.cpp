// Ranks that are killed, abort, exit or destroy their communicator while others go on.
#include <thread>

#include "faults/caller.hpp"
#include "faults/processes.hpp"
#include "faults/stages.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

using Deaths = OnStage;
// The same, on fewer paths.
using Departures = OnStage;
using DeathsOnANetwork = OnStage;

TEST_P(Deaths, SurvivorsLearnOfAKillInAReplayAndShrinkAndGoOn) {
  const Outcome outcome = play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    Caller on(team);
    auto graph = on.self.device.capture(on.stream, [&] { on.all_reduce(kLarge); });
    graph->launch(on.stream);
    team.settle();
    if (on.rank == 0) team.worker().die();
    graph->launch(on.stream);
    on.expect_release(ncclRemoteError, "has died");
    EXPECT_THAT(ncclGetLastError(on.comm), testing::StartsWith("rank 0 ("));
    on.expect_output(kLarge, 0xFF);

    int victim = 0;
    ncclComm_t smaller = nullptr;
    TUTTI_MUST(ncclCommShrink(on.comm, &victim, 1, &smaller, nullptr, NCCL_SHRINK_ABORT));
    on.abort();
    on.self.comms.front() = on.comm = smaller;
    on.expect_sum(2);
    graph.reset();
  });
  EXPECT_EQ(count_in(outcome, "NCCL WARN"), 2);
}

// On a ring, rank 0 has no link with rank 2.
TEST_P(Deaths, ACallFailsThoughOnlyLateRanksLieBetweenItAndTheDead) {
  play({.ranks = 4, .mode = Mode::processes}, [](Team& team) {
    const Caller on(team);
    on.expect_sum(4);
    team.settle();
    if (on.rank == 2) team.worker().die();
    if (on.rank == 0) {
      on.all_reduce(kLarge);
      on.expect_release(ncclRemoteError, "rank 2 (");
    }
    team.worker().barrier();
    on.abort();
  });
}

TEST_P(Departures, AnAbortNeedsNoPeerAndIsSilentAndTheOthersHearOfIt) {
  const Outcome outcome = play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    const Caller on(team);
    on.expect_sum(3);
    team.settle();
    if (on.rank == 2) team.worker().die(SIGSTOP);
    on.all_reduce(kLarge);
    if (on.rank == 0) {
      std::this_thread::sleep_for(200ms);
      std::thread([&] { on.abort(); }).join();
      return on.wait();
    }
    on.expect_release(ncclRemoteError, "abort");
    on.abort();
  });
  EXPECT_EQ(count_in(outcome, "NCCL WARN"), 1);
  EXPECT_THAT(outcome.logs.at(1), HasSubstr("rank 0 ("));
}

TEST_P(Departures, ARankThatExitsFailsOnlyTheCallsThatNeedIt) {
  play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    const Caller on(team);
    if (on.rank == 0) {
      on.send(100, 1);
      on.wait();
      team.worker().die();
    }
    team.worker().await_exit(0);
    if (on.rank == 1) {
      on.receive(100, 0);
      std::this_thread::sleep_for(800ms);
      on.send(100, 2);
    } else {
      on.receive(100, 1);
    }
    team.settle();
    on.expect_output(100, 1);
    team.worker().barrier();
    // This send finds room, so it would never wait.
    if (on.rank == 1) on.send(1, 0);
    if (on.rank == 2) on.receive(1, 1);
    on.expect_release(ncclRemoteError, "rank 0 (");
    on.abort();
  });
}

// Each call takes another path of the kernel, once the round before it has connected its links.
TEST_P(DeathsOnANetwork, SpareWhatAFinishedCallHasSent) {
  for (const auto& [count, broadcasts] :
       {std::pair<std::size_t, bool>{100, true}, {100, false}, {4000, false}, {kLarge, true}}) {
    play({.mode = Mode::processes, .environment = {{"TUTTI_CPU_CHANNELS", "1"}}}, [&](Team& team) {
      const Caller on(team);
      const auto call = [&] {
        broadcasts ? on.broadcast(count, 0) : on.rank == 0 ? on.send(count, 1) : on.receive(count, 0);
        on.wait();
      };
      call();
      team.settle();
      on.self.arena.upload();
      call();
      if (on.rank == 0) team.worker().die();
      on.expect_output(count, 1);
      on.abort();
    });
  }
}

// The graph keeps rank 1's resources, and so its place in the mesh.
TEST_P(Departures, ACommunicatorThatOnlyAGraphHoldsHasLeftOnceItsWorkIsDone) {
  play({}, [](Team& team) {
    const Caller on(team);
    const auto graph = on.self.device.capture(on.stream, [&] { on.all_reduce(10); });
    team.settle();
    graph->launch(on.stream);
    if (on.rank == 1) TUTTI_MUST(ncclCommDestroy(std::exchange(on.self.comms.front(), nullptr)));
    on.wait();
    on.expect_output(10, 2);
    if (on.rank == 0) {
      graph->launch(on.stream);
      on.expect_release(ncclRemoteError, "has left");
      on.abort();
    }
    team.worker().barrier();
  });
}

TEST_P(Departures, AGraphMayOutliveItsCommunicatorAndThePeer) {
  play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    const Caller on(team);
    auto graph = on.self.device.capture(on.stream, [&] { on.all_reduce(kLarge); });
    graph->launch(on.stream);
    team.settle();
    if (on.rank == 2) team.worker().die();
    team.worker().await_exit(2);
    on.rank == 0 ? on.abort() : TUTTI_MUST(ncclCommDestroy(std::exchange(on.self.comms.front(), nullptr)));
    graph.reset();
    on.expect_output(kLarge, 3);
  });
}

// Rank 0 has learned of the death in a call, and so never comes to the split.
TEST(Splits, EndAfterADeathThoughALiveRankNeverComes) {
  run(cpu_job(Path::direct, {.ranks = 4}), [](Worker& worker) {
    ncclComm_t comm = join(worker);
    worker.barrier();
    if (worker.rank() == 2) worker.die();
    ncclComm_t child = nullptr;
    if (worker.rank() != 0) {
      EXPECT_EQ(ncclCommSplit(comm, 0, 0, &child, nullptr), ncclRemoteError);
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("ncclCommSplit: rank 2 ("));
    }
    worker.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Deaths,
                         testing::ValuesIn(stages(usually({Path::direct, Path::shared_memory, Path::network}),
                                                  {Path::direct, Path::network})),
                         name_stage);
INSTANTIATE_TEST_SUITE_P(, DeathsOnANetwork,
                         testing::ValuesIn(stages(std::array{Path::network}, {Path::network})), name_stage);
INSTANTIATE_TEST_SUITE_P(, Departures, testing::ValuesIn(stages(usually({Path::direct}), {Path::direct})),
                         name_stage);

}  // namespace
}  // namespace tutti::test
