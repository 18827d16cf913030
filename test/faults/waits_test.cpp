// Calls that wait for each other in a cycle, or for a rank that is late.
#include <tutti.h>

#include <thread>

#include "faults/caller.hpp"
#include "faults/stages.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

using Waits = OnStage;

TEST_P(Waits, SendsThatWaitForEachOtherAreACycle) {
  play({.environment = {{"NCCL_BUFFSIZE", "65536"}, {"NCCL_MAX_NCHANNELS", "1"}}}, [](Team& team) {
    const Caller on(team);
    constexpr std::size_t kMoreThanALinkHolds = Team::kArenaBytes / 2;
    const Buffer data = on.self.arena.carve(kMoreThanALinkHolds, 0, [] { return "the data"; });
    team.settle();
    ncclSend(data.data, kMoreThanALinkHolds, ncclChar, 1 - on.rank, on.comm, on.stream);
    on.expect_release(ncclInvalidUsage, "cycle");
    team.worker().barrier();
    on.abort();
  });
}

// One of the two fails on all ranks, which lets the other finish.
TEST_P(Waits, CommunicatorsInOppositeOrderOnOneStreamAreACycle) {
  play({.ranks = 3}, [](Team& team) {
    team.connect();
    const Caller first(team);
    const Caller second(first.self, first.self.comms.back(), first.stream);
    team.settle();
    (first.rank == 2 ? second : first).all_reduce(10);
    (first.rank == 2 ? first : second).all_reduce(10);
    const auto start = Clock::now();
    first.wait();
    expect_in_time(start, kPromise, vendor());
    std::this_thread::sleep_for(300ms);
    const bool first_failed = state_of(first.comm) != ncclSuccess;
    (first_failed ? first : second).expect_release(ncclInvalidUsage, "share a stream in the same order");
    (first_failed ? second : first).expect_sum(3);
    team.worker().barrier();
    (first_failed ? first : second).abort();
  });
}

// Ranks 0 and 1 each wait in one communicator for the other. But rank 1 has yet to make its call, and will
// make it on another stream.
TEST_P(Waits, CommunicatorsInOppositeOrderOnTwoStreamsAreNoCycle) {
  play({}, [](Team& team) {
    team.connect();
    const Caller first(team);
    const Caller second(first.self, first.self.comms.back(), first.stream);
    const Caller aside(first.self, first.comm, first.self.stream(Lane::second));
    first.expect_sum(2);
    team.settle();
    if (first.rank == 0) first.all_reduce(10);
    second.all_reduce(10);
    if (first.rank == 1) {
      std::this_thread::sleep_for(1500ms);
      aside.all_reduce(10);
    }
    team.settle();
    second.expect_output(10, 2);
  });
}

// All but the late rank wait: in a chain, for each other in both directions, and in a collective.
TEST_P(Waits, ALateRankIsReportedOnceAndFailsNobody) {
  const Outcome outcome = play({.ranks = 4, .environment = {{"TUTTI_STALL_REPORT", "1"}}}, [](Team& team) {
    const Caller on(team);
    team.settle();
    if (on.rank == 3) std::this_thread::sleep_for(2500ms);
    if (on.rank == 1 || on.rank == 2) on.receive(5, on.rank + 1);
    if (on.rank == 2 || on.rank == 3) on.send(5, on.rank - 1);
    on.expect_sum(4);
    tuttiCommStats_t stats{};
    TUTTI_MUST(tuttiCommGetStats(on.comm, &stats));
    if (on.rank != 2) return;
    EXPECT_EQ(stats.mostAwaitedRank, 3);
    EXPECT_GT(stats.mostAwaitedSeconds, 1);
  });
  EXPECT_EQ(count_in(outcome, "has not arrived after 1 s"), 3) << outcome.logs.front();
  for (const char* words :
       {"still waiting: rank 3 (", "rank 3 has made no call", "rank 0 waits in AllReduce(count 100000",
        "rank 1 waits in Recv(count 5, int32, peer 2) for rank 2"})
    EXPECT_TRUE(outcome.logged(words)) << words;
}

TEST_P(Waits, ATimeoutNamesTheMissingRank) {
  play({.ranks = 3, .environment = {{"TUTTI_TIMEOUT", "0.5"}}}, [](Team& team) {
    const Caller on(team);
    team.settle();
    if (on.rank != 1) {
      on.all_reduce(10);
      on.expect_release(ncclRemoteError, "(TUTTI_TIMEOUT): rank 1 (");
    }
    team.worker().barrier();
    on.abort();
  });
}

INSTANTIATE_TEST_SUITE_P(, Waits, testing::ValuesIn(stages(usually({Path::direct}), {Path::direct})),
                         name_stage);

}  // namespace
}  // namespace tutti::test
