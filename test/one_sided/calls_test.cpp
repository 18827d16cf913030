// Puts, signals and waits in programs that are right, and the calls that are refused.
#include <rccl/rccl.h>

#include <deque>
#include <functional>
#include <thread>

#include "faults/caller.hpp"
#include "one_sided/window.hpp"
#include "sequences/client.hpp"
#include "support/random.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

using Puts = OnStage;
using PutArguments = OnStage;

bool has_one_sided_calls(ncclComm_t comm) {
  CommProperties properties{.size = sizeof properties, .magic = NCCL_API_MAGIC, .version = NCCL_VERSION_CODE};
  query(comm, properties);
  return properties.has_one_sided_calls;
}

// All ranks draw the same puts. Each origin has its own part of every window.
class SeededRounds {
 public:
  SeededRounds(Team& team, Memory last_window) : team_(team) {
    team.together([&](Rank& rank) {
      Window& source = windows_.emplace_back(rank, kPart);
      for (std::size_t i = 0; i < kPart; ++i) source.image(i, 1)[0] = byte_of(rank.index, i);
      source.upload();
      windows_.emplace_back(rank, team.size() * kPart, Memory::from_tutti, 100 + rank.index);
      windows_.emplace_back(rank, team.size() * kPart, last_window);
    });
    team.settle();
  }

  void play(int round) {
    Random random({static_cast<std::uint64_t>(round)});
    std::vector<Put> puts(1 + random.below(12));
    for (Put& put : puts) put = draw(random);
    const auto lane = static_cast<Lane>(random.below(team_.vendor() == gpu::Vendor::cpu ? 3 : 2));
    const auto enqueue = [&](Rank& rank) { make_calls(rank, puts, lane); };
    if (random.one_in(2)) {
      team_.together(enqueue);
    } else {
      in_group([&] { team_.together(enqueue); });
    }
    // Only the waits tell a rank that its data has come.
    team_.synchronize();
    for (const Window& window : windows_) window.check();
    team_.settle();
  }

 private:
  static constexpr std::size_t kPart = 600'000;
  static constexpr int kWindows = 3;

  struct Put {
    int origin, target, window, index;
    std::size_t bytes, from, to;
  };

  static std::byte byte_of(int rank, std::size_t offset) {
    return static_cast<std::byte>(1 + (offset * 7 + offset / 251 + rank * std::size_t{29}) % 255);
  }

  Put draw(Random& random) const {
    Put put = {random.below(team_.size()), random.below(team_.size()), 1 + random.below(2), random.below(3)};
    put.bytes = random.below(random.pick(std::array<std::size_t, 4>{2, 100, 70'000, kPart}));
    put.from = random.below(kPart - put.bytes + 1);
    put.to = put.origin * kPart + random.below(kPart - put.bytes + 1);
    return put;
  }

  Window& window_of(const Rank& rank, int which) {
    return windows_[(rank.index - team_.worker().rank()) * kWindows + which];
  }

  void make_calls(Rank& rank, const std::vector<Put>& puts, Lane lane) {
    const Origin on(rank, lane);
    std::map<std::pair<int, int>, int> counts;
    for (const Put& put : puts) {
      Window& window = window_of(rank, put.window);
      if (put.origin == rank.index)
        TUTTI_MUST(
            on.put(window_of(rank, 0).data() + put.from, put.bytes, put.target, window, put.to, put.index));
      if (put.target != rank.index) continue;
      ++counts[{put.origin, put.index}];
      std::ranges::generate(window.image(put.to, put.bytes),
                            [&, at = put.from]() mutable { return byte_of(put.origin, at++); });
    }
    std::vector<ncclWaitSignalDesc_t> signals;
    signals.reserve(counts.size());
    for (const auto& [from, count] : counts) signals.push_back({count, from.first, from.second, 0});
    if (!signals.empty())
      TUTTI_MUST(ncclWaitSignal(static_cast<int>(signals.size()), signals.data(), on.comm, on.stream));
  }

  Team& team_;
  std::deque<Window> windows_;
};

TEST_P(Puts, SeededRoundsLandInOrderAndNowhereElse) {
  for (const Mode mode : {Mode::processes, Mode::threads, Mode::one_thread}) {
    play({.ranks = 3, .mode = mode}, [](Team& team) {
      SeededRounds rounds(team, GetParam() == kMappedGpus ? Memory::from_tutti : Memory::plain);
      for (int round = 0; round < setting("ONE_SIDED_ROUNDS", kSanitized ? 8 : 25); ++round)
        rounds.play(round);
    });
  }
}

// The second put overwrites the source of the first, and the third passes the new data on.
TEST_P(Puts, OneToOneselfKeepsItsPlaceAmongTheOthers) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    const int peer = 1 - caller.rank;
    Window window(caller.self, 300);
    window.expect(0, 100, 7);
    window.upload();
    team.settle();
    in_group([&] {
      TUTTI_MUST(on.put(window.data(), 100, peer, window, 100));
      TUTTI_MUST(on.put(caller.input.data, 100, caller.rank, window));
      TUTTI_MUST(on.put(window.data(), 100, peer, window, 200));
      TUTTI_MUST(on.wait(peer, 2));
    });
    team.settle();
    window.expect(0, 300, 1);
    window.expect(100, 100, 7);
    window.check();
  });
}

// Each hop moves the data on by one place, so a hop that ran early or twice would leave a hole.
TEST_P(Puts, ReplaysAndPlainCallsShareTheirSignals) {
  play({.mode = Mode::processes}, [](Team& team) {
    constexpr std::size_t kBytes = 1000;
    Rank& self = team.ranks().front();
    const Origin on(self);
    Window window(self, 20 * kBytes);
    window.expect(0, kBytes, self.index == 0 ? 7 : 0);
    window.upload();
    team.settle();
    const auto round_trip = [&] {
      if (self.index == 1) TUTTI_MUST(on.wait(0));
      TUTTI_MUST(on.put(window.data(), 19 * kBytes, 1 - self.index, window, kBytes));
      if (self.index == 0) TUTTI_MUST(on.wait(1));
    };
    const auto graph = self.device.capture(on.stream, round_trip);
    for (int trip = 0; trip < 6; ++trip) {
      (trip + self.index) % 3 == 0 ? round_trip() : graph->launch(on.stream);
      if (trip == 3) std::this_thread::sleep_for(300ms);  // The helper thread naps by then.
    }
    team.settle();
    for (int place = self.index; place <= 12; place += 2) window.expect(place * kBytes, kBytes, 7);
    window.check();
  });
}

TEST_P(Puts, SignalsRunAheadOfTheirWaitsAndEachKindIsCountedApart) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    for (int sent = 0; caller.rank == 0 && sent < 300; ++sent) TUTTI_MUST(on.signal(1, 255, 15));
    if (caller.rank == 0) TUTTI_MUST(on.signal(1, 255, 14));
    caller.expect_sum(2);
    if (caller.rank == 1) {
      for (const int count : {1, 199, 100}) TUTTI_MUST(on.wait(0, count, 255, 15));
      caller.wait();
      TUTTI_MUST(on.wait(0, 1, 255, 15));
      const auto event = caller.self.device.create_event(false);
      event->record(on.stream);
      std::this_thread::sleep_for(50ms);
      EXPECT_FALSE(event->reached());
    }
    team.worker().barrier();
    if (caller.rank == 0) TUTTI_MUST(on.signal(1, 255, 15));
    team.settle();
  });
}

// Rank 0's group would wait for ever if it ran in the order of its calls.
TEST_P(Puts, AGroupMixesThemWithOtherCalls) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    Window window(caller.self, 100);
    team.settle();
    if (caller.rank == 0) {
      in_group([&] {
        caller.receive(10, 1);
        TUTTI_MUST(on.put(caller.input.data, 100, 1, window));
        TUTTI_MUST(on.wait(1));
        caller.send(kLarge, 1);
      });
    } else {
      TUTTI_MUST(on.wait(0));
      in_group([&] {
        caller.send(10, 0);
        caller.receive(kLarge, 0);
      });
      TUTTI_MUST(on.signal(0));
      window.expect(0, 100, 1);
    }
    team.settle();
    window.check();
    caller.expect_output(caller.rank == 0 ? 10 : kLarge, 1);
  });
}

TEST_P(Puts, AGroupKeepsTheOrderOfCallsThatShareMemory) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    const int peer = 1 - caller.rank;
    Window window(caller.self, 400);
    const auto sum_window = [&] {
      TUTTI_MUST(
          ncclAllReduce(window.data(), caller.output.data, 100, ncclInt32, ncclSum, on.comm, on.stream));
    };
    team.settle();
    in_group([&] {
      caller.all_reduce(100);
      TUTTI_MUST(on.put(caller.output.data, 400, peer, window));
    });
    in_group([&] {
      TUTTI_MUST(on.wait(peer));
      sum_window();
    });
    team.settle();
    caller.expect_output(100, 4);

    // A sum may read the window as its input, its bias or its factor.
    ncclRedOp_t scaled = ncclSum;
    TUTTI_MUST(ncclRedOpCreatePreMulSum(&scaled, window.data(), ncclInt32, ncclScalarDevice, on.comm));
    const std::array<std::function<void()>, 3> readers = {
        sum_window, [&] { caller.all_reduce(100, ncclInt32, scaled); },
        [&] {
          TUTTI_MUST(ncclAllReduceWithBias(caller.input.data, caller.output.data, 100, ncclInt32, ncclSum,
                                           on.comm, on.stream, window.data()));
        }};
    for (const auto& read_window : readers) {
      TUTTI_MUST(ncclGroupStart());
      read_window();
      TUTTI_MUST(on.wait(peer));
      read_window();
      EXPECT_ERROR(ncclGroupEnd(), ncclInvalidUsage, "make several groups");
    }
    TUTTI_MUST(ncclRedOpDestroy(scaled, on.comm));
    caller.expect_sum(2);
  });
}

// The ranks name the communicators in opposite orders, and rank 1 passes on what it gets through the first.
TEST_P(Puts, AGroupKeepsTheOrderOfCallsOnSeveralCommunicators) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const int peer = 1 - caller.rank;
    Window first(caller.self, 100);
    team.connect();
    std::swap(caller.self.comms[0], caller.self.comms[1]);
    Window second(caller.self, 100);
    team.settle();
    for (const Lane lane : {Lane::first, Lane::null_stream}) {
      std::array on = {Origin(caller.self, lane), Origin(caller.self, lane)};
      on[0].comm = caller.comm;
      in_group([&] {
        for (const int which : {caller.rank, peer}) TUTTI_MUST(on.at(which).signal(peer, 1));
        for (const int which : {caller.rank, peer}) TUTTI_MUST(on.at(which).wait(peer, 1, 1));
        const std::size_t offset = lane == Lane::first ? 0 : 50;
        if (caller.rank == 0) TUTTI_MUST(on[0].put(caller.input.data, 50, 1, first, offset));
        TUTTI_MUST(on.at(peer).wait(peer));
        if (caller.rank == 1) TUTTI_MUST(on[1].put(first.data() + offset, 50, 0, second, offset));
      });
      caller.self.device.synchronize(on[0].stream);
      team.settle();
    }
    Window& filled = caller.rank == 0 ? second : first;
    filled.expect(0, 100, 1);
    filled.check();
    second.deregister();
    std::swap(caller.self.comms[0], caller.self.comms[1]);
  });
}

TEST_P(Puts, OneDoesNotOvertakeAWaitOnAnotherCommunicator) {
  play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    Window window(caller.self, 100);
    team.connect();
    team.settle();
    const Origin on(caller.self, Lane::null_stream);
    Origin credits = on;
    credits.comm = caller.self.comms.back();
    if (caller.rank == 0) {
      in_group([&] {
        TUTTI_MUST(credits.wait(1));
        TUTTI_MUST(on.put(caller.input.data, 100, 1, window));
      });
    } else {
      std::this_thread::sleep_for(100ms);
      window.check();
      TUTTI_MUST(credits.signal(0));
      TUTTI_MUST(on.wait(0));
      window.expect(0, 100, 1);
    }
    caller.self.device.synchronize(on.stream);
    team.settle();
    window.check();
  });
}

// Each rank's sum follows its own wait, and must not hold back the other's put.
TEST_P(Puts, OneThreadMixesThemWithOtherCallsOnSeveralRanks) {
  play({.mode = Mode::one_thread}, [](Team& team) {
    std::deque<Caller> callers;
    std::deque<Window> windows;
    team.together([&](Rank& rank) {
      callers.emplace_back(rank, rank.comms.front(), rank.stream());
      windows.emplace_back(rank, 400);
    });
    team.settle();
    team.together([&](Rank& rank) {
      const Caller& caller = callers[rank.index];
      const Window& window = windows[rank.index];
      const Origin on(rank);
      TUTTI_MUST(on.put(caller.input.data, 400, 1 - rank.index, window));
      TUTTI_MUST(on.wait(1 - rank.index));
      TUTTI_MUST(
          ncclAllReduce(window.data(), caller.output.data, 100, ncclInt32, ncclSum, on.comm, on.stream));
    });
    team.settle();
    for (const Caller& caller : callers) caller.expect_output(100, 2);
  });
}

TEST_P(Puts, OneWaitsForALateRegistrationAndOutlastsItsProcess) {
  const Outcome outcome = play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    if (caller.rank == 1) std::this_thread::sleep_for(100ms);
    Window window(caller.self, kBufferBytes);
    if (caller.rank == 0) {
      TUTTI_MUST(on.put(caller.input.data, kBufferBytes, 1, window));
      caller.wait();
      team.worker().die();
    }
    team.worker().await_exit(0);
    TUTTI_MUST(on.wait(0));
    // Nobody need wait for a signal.
    TUTTI_MUST(on.signal(0));
    team.synchronize();
    window.expect(0, kBufferBytes, 1);
    window.check();
  });
  EXPECT_EQ(count_in(outcome, "NCCL WARN"), 0);
}

TEST_P(PutArguments, ABadOneIsNamedAndLeavesTheCommunicatorUsable) {
  const Outcome outcome = play({.mode = Mode::processes}, [](Team& team) {
    const Caller caller(team);
    const Origin on(caller.self);
    const int peer = 1 - caller.rank;
    const std::size_t theirs = 1000 + peer;
    const std::byte* input = caller.input.data;
    Window window(caller.self, 1000 + caller.rank);
    const Window empty_on_one(caller.self, caller.rank == 0 ? 10 : 0);
    const Window plain(caller.self, 10, Memory::plain);
    EXPECT_TRUE(has_one_sided_calls(on.comm));

    EXPECT_REFUSED(on.put(input, theirs + 1, peer, window), fmt::format("which has {}", theirs));
    EXPECT_REFUSED(on.put(input, 1, peer, window, theirs), "do not fit the window");
    EXPECT_REFUSED(on.put(input, 2, peer, window, ~std::size_t{0}), "do not fit the window");
    EXPECT_REFUSED(on.put(nullptr, 1, peer, window), "localbuff");
    EXPECT_REFUSED(on.put(input, ~std::size_t{0}, peer, window), "overflow");
    EXPECT_REFUSED(on.put(input, 1, 2, window), "peer is 2");
    EXPECT_REFUSED(on.put(window.data(), 10, caller.rank, window, 5), "overlaps");
    EXPECT_REFUSED(ncclPutSignal(input, 1, ncclUint8, peer, nullptr, 0, 0, 0, 0, on.comm, on.stream),
                   "peerWin");
    EXPECT_REFUSED(ncclSignal(peer, 0, 0, 1, on.comm, on.stream), "flags is 1");
    EXPECT_REFUSED(on.signal(peer, 256), "sigIdx is 256");
    EXPECT_REFUSED(on.signal(peer, 0, -1), "ctx is -1");
    EXPECT_REFUSED(on.wait(peer, 0), "opCnt is 0");
    EXPECT_REFUSED(ncclWaitSignal(1, nullptr, on.comm, on.stream), "signalDescs is null");
    EXPECT_REFUSED(ncclWaitSignal(0, nullptr, on.comm, on.stream), "nDesc is 0");
    if (caller.rank == 0) {
      EXPECT_ERROR(on.put(input, 1, 1, empty_on_one), ncclInvalidUsage, "an empty one");
    }
    if (GetParam() == kMappedGpus) {
      EXPECT_ERROR(on.put(input, 1, peer, plain), ncclInvalidUsage, "allocate it with ncclMemAlloc");
    }

    TUTTI_MUST(ncclGroupStart());
    TUTTI_MUST(on.put(input, 5, peer, window));
    EXPECT_REFUSED(on.signal(-1), "peer is -1");
    EXPECT_REFUSED(ncclGroupEnd(), "nothing in the group ran");

    TUTTI_MUST(on.put(input, 1, peer, window, theirs - 1));
    TUTTI_MUST(on.wait(peer));
    team.settle();
    window.expect(999 + caller.rank, 1, 1);
    window.check();
  });
  EXPECT_FALSE(outcome.logged("staged"));
}

// Rank 0's wait goes ahead of its send, and holds the thread until rank 1 has passed a signal on.
TEST(PutChains, OneThreadRunsAllThatAWaitNeedsBeforeTheOtherCalls) {
  run(on_backend(gpu::Vendor::cpu, {.ranks = 3, .mode = Mode::one_thread}), [](Worker& worker) {
    Team team(worker, gpu::Vendor::cpu);
    std::deque<Window> windows;
    for (Rank& rank : team.ranks()) windows.emplace_back(rank, 1);
    const std::byte sent{7};
    std::byte received{};
    team.together([&](Rank& rank) {
      const Origin on(rank, Lane::null_stream);
      if (rank.index < 2) TUTTI_MUST(on.wait(rank.index + 1));
      if (rank.index == 0) TUTTI_MUST(ncclSend(windows[0].data(), 1, ncclUint8, 2, on.comm, nullptr));
      if (rank.index == 1) TUTTI_MUST(on.put(&sent, 1, 0, windows[1]));
      if (rank.index < 2) return;
      TUTTI_MUST(on.signal(1));
      TUTTI_MUST(ncclRecv(&received, 1, ncclUint8, 0, on.comm, nullptr));
    });
    EXPECT_EQ(received, sent);
  });
}

TEST(PutDuringInit, OneToAWindowThatItsTargetRegisteredTooEarlyIsRefused) {
  run(on_backend(gpu::Vendor::cpu, {}), [](Worker& worker) {
    ncclUniqueId id{};
    TUTTI_MUST(ncclGetUniqueId(&id));
    id = worker.broadcast(id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    ncclWindow_t window = nullptr;
    int data = 0;
    const auto add_window = [&] { TUTTI_MUST(ncclCommWindowRegister(comm, &data, sizeof data, &window, 0)); };
    if (worker.rank() == 0) worker.barrier();
    ncclCommInitRankConfig(&comm, 2, id, worker.rank(), &config);
    if (worker.rank() == 1) {
      add_window();
      worker.barrier();
    }
    EXPECT_TRUE(eventually([&] { return state_of(comm) == ncclSuccess; }));
    if (worker.rank() == 0) {
      add_window();
      EXPECT_ERROR(ncclPutSignal(&data, 1, ncclInt32, 1, window, 0, 0, 0, 0, comm, nullptr), ncclInvalidUsage,
                   "before its init had ended");
    }
    worker.barrier();
    TUTTI_MUST(ncclCommAbort(comm));
  });
}

INSTANTIATE_TEST_SUITE_P(, Puts, testing::ValuesIn(with_one_sided_calls({Path::direct, Path::two_per_host})),
                         name_stage);
INSTANTIATE_TEST_SUITE_P(, PutArguments, testing::ValuesIn(with_one_sided_calls({Path::direct})), name_stage);

}  // namespace
}  // namespace tutti::test
