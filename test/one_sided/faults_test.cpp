// One-sided calls whose peer dies, never signals, closes its window or sends nonsense.
#include <thread>

#include "faults/caller.hpp"
#include "one_sided/window.hpp"
#include "support/random.hpp"
#include "transport/one_sided/messages.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

using PutFaults = OnStage;
using EarlyPuts = OnStage;
using LatePuts = OnStage;
using LateCopies = OnStage;
using ParkedPuts = OnStage;
using PutMessages = OnStage;

TEST_P(PutFaults, AWaitForADeadPeerFailsAndLaterReplaysEnd) {
  play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    team.settle();
    if (caller.rank == 2) team.worker().die();
    team.worker().await_exit(2);
    if (caller.rank == 1) {
      on.wait(0);
      caller.expect_release(ncclRemoteError, "rank 2 (");
    } else {
      const auto graph = caller.self.device.capture(on.stream, [&] {
        // The live peer comes first, and must not hide the dead one.
        std::array<ncclWaitSignalDesc_t, 2> signals = {{{1, 1, 1, 0}, {1, 2, 0, 0}}};
        TUTTI_MUST(ncclWaitSignal(2, signals.data(), on.comm, on.stream));
        TUTTI_MUST(on.signal(1));
      });
      graph->launch(on.stream);
      caller.expect_release(ncclRemoteError, "rank 2 (");
      graph->launch(on.stream);
      caller.wait();
    }
    team.worker().barrier();
    caller.abort();
  });
}

TEST_P(PutFaults, AWaitAndACollectiveThatWaitForEachOtherAreNamed) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    if (caller.rank == 0) {
      Origin(caller.self).wait(1, 3);
    } else {
      caller.all_reduce(10);
    }
    caller.expect_release(ncclInvalidUsage, "waits in WaitSignal(opCnt 3, peer 1) for rank 1");
    caller.abort();
  });
}

// Rank 0's stream has stalled, but its program may yet register the window. On GPUs, registering would wait.
TEST_P(EarlyPuts, APutThatAwaitsItsWindowIsNoDeadlockButEndsAtTheTimeout) {
  play({.mode = Mode::processes, .environment = {{"TUTTI_TIMEOUT", "1.5"}}}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    std::optional<Window> window;
    if (caller.rank == 1) window.emplace(caller.self, 4);
    team.worker().barrier();
    if (caller.rank == 0) {
      on.wait(1);
    } else {
      EXPECT_EQ(on.put(caller.input.data, 4, 0, *window), ncclRemoteError);
    }
    caller.expect_release(ncclRemoteError, "timed out");
    caller.abort();
  });
}

TEST_P(PutFaults, AnAbortEndsAWaitAndAWaitForOneselfFails) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    if (caller.rank == 0) {
      TUTTI_MUST(on.wait(1));
      caller.abort();
      caller.wait();
    }
    team.worker().barrier();
    if (caller.rank == 0) return;
    on.wait(1);
    caller.expect_release(ncclInvalidUsage, "a signal from itself");
    caller.abort();
  });
}

TEST_P(PutFaults, DeregisteringAwaitsEnqueuedPutsAndLaterOnesAreErrors) {
  play({.ranks = 3, .mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    std::unique_ptr<gpu::Graph> graph;
    if (caller.rank == 0) {
      graph = caller.self.device.capture(on.stream,
                                         [&] { TUTTI_MUST(on.put(caller.input.data, 10, 1, window, 50)); });
      TUTTI_MUST(on.wait(2));
      TUTTI_MUST(on.put(caller.input.data, 10, 1, window));
    }
    team.worker().barrier();
    if (caller.rank == 2) {
      std::this_thread::sleep_for(100ms);
      TUTTI_MUST(on.signal(0));
    }
    if (caller.rank == 1) {
      window.deregister();
      window.expect(0, 10, 1);
      window.check();
    }
    team.settle();
    if (caller.rank == 0) {
      EXPECT_ERROR(on.put(caller.input.data, 10, 1, window), ncclInvalidUsage, "rank 1 has deregistered");
      graph->launch(on.stream);
    }
    caller.expect_release(caller.rank == 0 ? ncclInvalidUsage : ncclRemoteError,
                          "a graph's put came after rank 1 had deregistered its window");
    team.worker().barrier();
    // A stream's copy takes no notice of the host.
    if (GetParam() != kMappedGpus) window.check();
    caller.abort();
  });
}

// Rank 0 reads its error late, and its stream is held until then.
TEST_P(PutFaults, APutBehindAFailureWritesNothingOnceItsTargetHasDeregistered) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    if (caller.rank == 0) {
      TUTTI_MUST(on.wait(1));
      TUTTI_MUST(on.put(caller.input.data, 100, 1, window));
    }
    team.worker().barrier();
    if (caller.rank == 1) {
      on.wait(1);
      caller.expect_release(ncclInvalidUsage, "a signal from itself");
    }
    team.worker().barrier();
    if (caller.rank == 0) {
      std::this_thread::sleep_for(300ms);
      caller.expect_release(ncclRemoteError, "a signal from itself");
    } else {
      window.deregister();
      if (GetParam() == kMappedGpus) window.upload();  // Its copy has been made by now.
    }
    team.worker().barrier();
    window.check();
    caller.abort();
  });
}

TEST_P(LateCopies, DeregisteringSaysWhenItGivesUpOnOne) {
  const Outcome outcome = play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    if (caller.rank == 0) {
      TUTTI_MUST(on.wait(1));
      TUTTI_MUST(on.put(caller.input.data, 100, 1, window));
    }
    team.worker().barrier();
    if (caller.rank == 1) window.deregister();
    team.worker().barrier();
    caller.abort();
    caller.wait();
  });
  EXPECT_EQ(count_in(outcome, "may still put into a window that rank 1 has deregistered"), 1);
}

// Rank 1's wait is queued behind a sum that rank 0 never joins.
TEST_P(ParkedPuts, DeregisteringFailsTheWaitForDataThatCouldNotLand) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    if (caller.rank == 0) TUTTI_MUST(on.put(caller.input.data, 100, 1, window));
    team.settle();
    if (caller.rank == 1) {
      caller.all_reduce(10);
      TUTTI_MUST(on.wait(0));
      window.deregister();
      caller.expect_release(ncclInvalidUsage, "before a wait had taken the data of a put");
      window.check();
    }
    team.worker().barrier();
    caller.abort();
  });
}

// Unlike a call, a replay does not first ask whether the peer has gone.
TEST_P(PutFaults, AReplayedPutToADeadPeerIsNoSuccess) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    const Window window(caller.self, 100);
    const auto graph =
        caller.self.device.capture(on.stream, [&] { TUTTI_MUST(on.put(caller.input.data, 100, 1, window)); });
    team.settle();
    if (caller.rank == 1) team.worker().die();
    EXPECT_TRUE(eventually([&] { return api::find(on.comm)->communicator().mesh().has_departed(1); }));
    graph->launch(on.stream);
    caller.expect_release(ncclRemoteError, "rank 1 (");
    caller.abort();
  });
}

// Rank 0's puts wait for a credit that comes only after both have given up their windows.
TEST_P(LatePuts, FailAndWriteNothingOnceDeregisteringHasGivenUp) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    if (caller.rank == 0) {
      TUTTI_MUST(on.wait(1));
      for (const int peer : {0, 1}) TUTTI_MUST(on.put(caller.input.data, 100, peer, window));
    }
    team.worker().barrier();
    window.deregister();
    // This call's messages follow those about the rank's own window.
    if (caller.rank == 0) {
      EXPECT_ERROR(on.put(caller.input.data, 1, 0, Window(caller.self, 1), 1), ncclInvalidArgument,
                   "do not fit");
    }
    team.worker().barrier();
    if (caller.rank == 1) on.signal(0);
    caller.expect_release(caller.rank == 0 ? ncclInvalidUsage : ncclRemoteError,
                          "a put came after rank 0 had deregistered its window");
    team.worker().barrier();
    window.check();
    caller.abort();
  });
}

TEST_P(PutMessages, NonsenseIsAnErrorAndWritesNothingOutsideAWindow) {
  play({.mode = Mode::processes}, [](Team& team) {
    constexpr std::size_t kBytes = 100;
    const Caller caller(team);
    Window window(caller.self, kBytes, Memory::plain, 64);
    team.settle();
    bootstrap::Mesh& mesh = api::find(caller.comm)->communicator().mesh();
    Random random({1});
    const auto edge = [&] {
      return random.pick(
          std::array<std::uint64_t, 7>{0, 1, kBytes - 1, kBytes, 4096, ~0U, ~std::uint64_t{0}});
    };
    for (int sent = 0; caller.rank == 0 && sent < 3000; ++sent) {
      bootstrap::Bytes bytes = bootstrap::to_bytes(transport::OneSidedMessage{
          static_cast<transport::OneSidedMessage::Kind>(random.below(10)),
          static_cast<transport::Signal>(edge()), edge(), edge(), edge(), edge(), edge()});
      // The data is zeros, as the window is, and the guards are not.
      bytes.resize(random.one_in(10) ? random.below(bytes.size()) : bytes.size() + random.below(2 * kBytes));
      mesh.send(1, bootstrap::Topic::one_sided, {std::move(bytes)});
    }
    mesh.flush();
    team.worker().barrier();
    EXPECT_TRUE(eventually([&] { return state_of(caller.comm) != ncclSuccess; }));
    team.worker().barrier();
    caller.abort();
    window.check();
  });
}

INSTANTIATE_TEST_SUITE_P(, PutFaults,
                         testing::ValuesIn(with_one_sided_calls(usually({Path::direct, Path::network}))),
                         name_stage);
INSTANTIATE_TEST_SUITE_P(, EarlyPuts, testing::ValuesIn(stages(usually({Path::direct, Path::network}), {})),
                         name_stage);
INSTANTIATE_TEST_SUITE_P(, LatePuts, testing::Values(Stage{gpu::Vendor::cpu, Path::direct}), name_stage);
INSTANTIATE_TEST_SUITE_P(, LateCopies, testing::Values(kMappedGpus), name_stage);
INSTANTIATE_TEST_SUITE_P(, ParkedPuts, testing::Values(kStagingGpus.front()), name_stage);
INSTANTIATE_TEST_SUITE_P(, PutMessages, testing::Values(Stage{gpu::Vendor::cpu, Path::direct}), name_stage);

}  // namespace
}  // namespace tutti::test
