// When Tutti uses an NVSwitch's multicast, and what comes of it. The collectives' suite has the sweeps.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <set>
#include <thread>

#include "faults/caller.hpp"
#include "faults/stages.hpp"
#include "support/trial.hpp"

namespace tutti::test {
namespace {

constexpr gpu::Vendor kCuda = gpu::Vendor::cuda;
constexpr std::size_t kCount = 24'000;
const Environment kSums = {{"NCCL_NVLS_ENABLE", "1"}};

// What this process has had the switch do.
struct Traffic {
  std::uint64_t stored;
  std::uint64_t summed;

  // In the allocation at an address, or in all.
  static Traffic in(const void* allocation = nullptr) {
    auto* const bytes = reinterpret_cast<std::uint64_t (*)(bool, const void*)>(
        ::dlsym(RTLD_DEFAULT, "simulated_multicast_bytes"));
    return {bytes(false, allocation), bytes(true, allocation)};
  }
};

enum Use { none = 0, stores = 1, sums = 2, both = 3 };

// Makes the call, checks its results, and says how this rank has used the switch for it.
Use use_of(Team& team, Call call, bool only_in_buffers = false) {
  if (call.count == 0) call.count = kCount;
  Batch batch(team, {call}, 1);
  const void* allocation = only_in_buffers ? batch.trial(team.ranks().front(), 0).output().data : nullptr;
  const Traffic before = Traffic::in(allocation);
  batch.load();
  batch.enqueue_all();
  batch.check();
  const Traffic after = Traffic::in(allocation);
  return static_cast<Use>((after.stored > before.stored ? stores : 0) |
                          (after.summed > before.summed ? sums : 0));
}

Use use_in_windows(Team& team, const Call& call) { return use_of(team, call, true); }

Outcome play(int ranks, Environment environment, const std::function<void(Team&)>& body,
             std::vector<Environment> by_rank = {}) {
  environment.insert({{"NCCL_PROTO", "Simple"}, {"NCCL_MAX_NCHANNELS", "2"}, {"NCCL_BUFFSIZE", "64K"}});
  return run(on_backend(kCuda, {ranks, Mode::processes, environment, std::move(by_rank)}),
             [&](Worker& worker) {
               Team team(worker, kCuda);
               body(team);
             });
}

Use root_stores(Team& team, int root) { return team.worker().rank() == root ? stores : none; }

TEST(Multicast, MovesResultsByDefaultAndLeavesSumsInRankOrder) {
  play(3, {}, [](Team& team) {
    EXPECT_EQ(use_of(team, {.values = Values::wild}), stores);
    EXPECT_EQ(use_of(team, {.type = kBfloat16, .shifted = true, .values = Values::wild}), stores);
    EXPECT_EQ(use_of(team, {Kind::all_gather, kCount + 1, kInt8}), stores);
    EXPECT_EQ(use_of(team, {.kind = Kind::broadcast, .root = 1}), root_stores(team, 1));
    EXPECT_EQ(use_of(team, {.kind = Kind::reduce_scatter, .values = Values::wild}), none);
    EXPECT_EQ(use_of(team, {Kind::reduce}), none);
  });
}

TEST(Multicast, SumsWhenAskedWhatTheSwitchRoundsOnlyOnce) {
  play(4, kSums, [](Team& team) {
    for (const Type& type : {kFloat32, kBfloat16, kFloat16}) {
      EXPECT_EQ(use_of(team, {.type = type}), both);
      EXPECT_EQ(use_of(team, {.kind = Kind::reduce_scatter, .count = kCount + 1, .type = type}), sums);
    }
    EXPECT_EQ(use_of(team, {.type = kBfloat16, .op = Op::avg, .place = Place::in_place}), both);
    EXPECT_EQ(use_of(team, {.type = kFloat16, .op = Op::avg, .values = Values::wild}), stores);
    EXPECT_EQ(use_of(team, {.op = Op::max, .values = Values::wild}), stores);
    EXPECT_EQ(use_of(team, {.type = kFloat64, .values = Values::wild}), stores);
  });
  play(3, kSums,
       [](Team& team) { EXPECT_EQ(use_of(team, {.op = Op::avg, .values = Values::wild}), stores); });
}

// In float32 the terms 2^24, 1 and -2^24 add up to 0 or to 1, by their order.
TEST(Multicast, GivesAllRanksTheSameBitsThoughTheOrderOfASumVaries) {
  play(3, kSums, [](Team& team) {
    const Caller on(team);
    std::vector<float> values(kCount, std::array{0x1p24F, 1.0F, -0x1p24F}.at(on.rank));
    on.self.device.copy_now(on.input.data, values.data(), sizeof(float) * kCount);
    on.all_reduce(kCount, ncclFloat32);
    on.wait();
    on.self.device.copy_now(values.data(), on.output.data, sizeof(float) * kCount);
    EXPECT_THAT(std::set(values.begin(), values.end()), testing::ElementsAre(0, 1));
    const std::size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char*>(values.data()), sizeof(float) * kCount});
    EXPECT_EQ(team.worker().broadcast(hash), hash);
  });
}

TEST(Multicast, ObeysEachSettingThatLimitsIt) {
  const auto expect = [](Environment environment, Use all_reduce, Use all_gather) {
    environment.insert(kSums.begin(), kSums.end());
    const Outcome outcome = play(3, environment, [&](Team& team) {
      EXPECT_EQ(use_of(team, {}), all_reduce);
      EXPECT_EQ(use_of(team, {Kind::all_gather}), all_gather);
    });
    EXPECT_FALSE(outcome.logged("WARN"));
  };
  expect({{"NCCL_NVLS_ENABLE", "0"}}, none, none);
  expect({{"NCCL_NVLS_ENABLE", "2"}}, stores, stores);
  expect({{"NCCL_ALGO", "^NVLS"}}, none, none);
  expect({{"NCCL_ALGO", "allreduce:^NVLS"}}, none, stores);
  expect({{"NCCL_ALGO", "NVLS"}}, both, stores);
  expect({{"TUTTI_REPRODUCIBLE", "1"}}, stores, stores);
  expect({{"CUDA_VISIBLE_DEVICES", "0,1"}}, none, none);
  expect({{"SIMULATED_FAULTS", "no-multicast"}}, none, none);
}

TEST(Multicast, ObeysTheConfigsOfACallAndOfACommunicator) {
  play(3, kSums, [](Team& team) {
    const Caller on(team);
    const auto summed = [&](ncclComm_t comm, const char* selection) {
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.algSelection = selection;
      const std::uint64_t before = Traffic::in().summed;
      TUTTI_MUST(ncclAllReduceConfig(on.input.data, on.output.data, kCount, ncclFloat32, ncclSum, comm,
                                     on.stream, &config));
      on.wait();
      return Traffic::in().summed > before;
    };
    EXPECT_TRUE(summed(on.comm, "NVLS"));
    EXPECT_FALSE(summed(on.comm, "^NVLS"));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.nvlsHostMode = ncclNvlsHostModeDisable;
    TUTTI_MUST(ncclCommSplit(on.comm, 0, on.rank, &on.self.comms.emplace_back(), &config));
    EXPECT_FALSE(summed(on.self.comms.back(), nullptr));
  });
}

TEST(Multicast, IsGivenUpByAllRanksIfItsTrialFailsOnOne) {
  for (const auto& [fault, cause] : {std::pair("failed-binds", "cannot bind its slots"),
                                     {"lost-multicast", "a test store of rank 0 did not arrive"},
                                     {"wrong-sums", "a test sum was wrong"}}) {
    const Outcome outcome = play(3, {*kSums.begin(), {"SIMULATED_FAULTS", fault}},
                                 [](Team& team) { EXPECT_EQ(use_of(team, {.values = Values::wild}), none); });
    EXPECT_EQ(count_in(outcome, "No rank uses multicast"), outcome.logs.size());
    EXPECT_EQ(count_in(outcome, cause), outcome.logs.size());
  }
}

TEST(Multicast, IsTheStageInsideAHost) {
  std::vector<Environment> hosts;
  for (const char* host : {"a", "a", "a", "b", "b", "b"}) hosts.push_back({{"NCCL_HOSTID", host}});
  const auto body = [](Team& team) {
    EXPECT_EQ(use_of(team, {.kind = Kind::all_gather, .count = 3 * kCount}), stores);
    EXPECT_EQ(use_of(team, {.count = 20 * kCount, .type = kFloat16}), stores);
  };
  play(6, {{"NCCL_ALGO", "Hierarchical,NVLS"}, {"NCCL_BUFFSIZE", "256K"}}, body, hosts);
}

TEST(Multicast, ReachesWindowsWithNoStaging) {
  for (const bool has_sums : {false, true}) {
    play(4, has_sums ? kSums : Environment(), [&](Team& team) {
      team.register_arenas();
      EXPECT_EQ(use_in_windows(team, {.type = kBfloat16, .op = Op::avg}), has_sums ? both : stores);
      EXPECT_EQ(use_in_windows(team, {.op = Op::premul_sum, .place = Place::in_place}), stores);
      EXPECT_EQ(use_in_windows(team, {Kind::reduce_scatter}), has_sums ? sums : none);
      EXPECT_EQ(use_in_windows(team, {.kind = Kind::all_gather, .place = Place::in_place}), stores);
      EXPECT_EQ(use_in_windows(team, {.kind = Kind::bcast, .root = 2}), root_stores(team, 2));
      // A store of whole words would run past these outputs, and the others have no common address.
      EXPECT_EQ(use_in_windows(team, {Kind::all_gather, kCount + 1}), none);
      EXPECT_EQ(use_in_windows(team, {.kind = Kind::all_gather, .place = Place::mixed}), none);
    });
  }
}

TEST(Multicast, LeavesAWindowThatOneRankCannotBindToZeroCopy) {
  const Outcome outcome = play(3, {{"SIMULATED_FAULTS", "full-switch"}}, [](Team& team) {
    team.register_arenas();
    EXPECT_EQ(use_of(team, {Kind::all_gather}), none);
  });
  EXPECT_TRUE(outcome.logged("A window has no multicast address: rank 1"));
}

// The second window takes the first one's place in the group.
TEST(Multicast, LetsAGraphOutliveItsWindow) {
  play(3, {}, [](Team& team) {
    ncclWindow_t window = team.register_arenas();
    const Caller on(team);
    const auto graph = on.self.device.capture(on.stream, [&] { on.all_reduce(kCount); });
    const auto replay_stores = [&] {
      const std::uint64_t before = Traffic::in(on.output.data).stored;
      on.self.device.fill(on.output.data, 0, kBufferBytes, on.stream);
      graph->launch(on.stream);
      team.settle();
      on.expect_output(kCount, 3);
      return Traffic::in(on.output.data).stored > before;
    };
    EXPECT_TRUE(replay_stores());
    TUTTI_MUST(ncclCommWindowDeregister(on.comm, window));
    const auto other = on.self.device.allocate(kBufferBytes, gpu::MemoryKind::fine_grain);
    TUTTI_MUST(
        ncclCommWindowRegister(on.comm, other->data(), other->size(), &window, NCCL_WIN_COLL_SYMMETRIC));
    EXPECT_FALSE(replay_stores());
    EXPECT_EQ(Traffic::in(other->data()).stored, 0);
    TUTTI_MUST(ncclCommWindowDeregister(on.comm, window));
  });
}

TEST(Multicast, KeepsARanksInputsUntilItsPeersHaveSummedThem) {
  const Environment environment = {*kSums.begin(),
                                   {"SIMULATED_FAULTS", "late-sums"},
                                   {"NCCL_PROTO", "Simple"},
                                   {"NCCL_MAX_NCHANNELS", "1"}};
  run(on_backend(kCuda, {3, Mode::processes, environment}), [](Worker& worker) {
    Team team(worker, kCuda);
    Rank& rank = team.ranks().front();
    Batch batch(team, {{Kind::reduce_scatter, 4000}}, 1);
    batch.load();
    batch.enqueue_all();
    team.synchronize();
    TUTTI_MUST(ncclCommDestroy(rank.comms.front()));
    rank.comms.clear();
    batch.check();
  });
}

TEST(Multicast, NamesADeadPeerAndPoisonsTheOutputWithoutUsingTheSwitch) {
  for (const bool has_windows : {false, true}) {
    for (const Kind kind : {Kind::all_reduce, Kind::all_gather, Kind::broadcast}) {
      play(3, kSums, [&](Team& team) {
        if (has_windows) team.register_arenas();
        const Caller on(team);
        const Traffic before = Traffic::in();
        team.settle();
        if (on.rank == 2) team.worker().die();
        call_collective({kind, kCount}, on.input.data, on.output.data, ncclSum, on.comm, on.stream);
        on.expect_release(ncclRemoteError, "rank 2 (");
        on.expect_output(kCount, 0xFF);
        EXPECT_EQ(Traffic::in().stored + Traffic::in().summed, before.stored + before.summed);
        on.abort();
      });
    }
  }
}

// Rank 2 dies when it has done its part. Rank 1 is slow, so its sums may lack that rank's term. If rank 1
// launches last, the first of the two blocks finishes on all ranks before that, and keeps its results.
void die_before_all_sums(Team& team, int last_to_launch) {
  constexpr std::size_t kOneSlice = 12'288;
  constexpr auto kSum = std::bit_cast<std::uint32_t>(3 * std::bit_cast<float>(0x0101'0101U));
  constexpr std::uint32_t kPoison = 0xFFFF'FFFF;
  const Caller on(team);
  const std::uint64_t before = Traffic::in().summed;
  team.settle();
  if (on.rank == last_to_launch) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  on.all_reduce(kOneSlice, ncclFloat32);
  if (on.rank == 2) {
    eventually([&] { return Traffic::in().summed - before == sizeof(float) * kOneSlice / 3; });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    team.worker().die();
  }
  eventually([&] { return state_of(on.comm) != ncclSuccess; });
  on.wait();
  EXPECT_THAT(ncclGetLastError(on.comm), testing::HasSubstr("rank 2 ("));
  std::vector<std::uint32_t> words(kOneSlice);
  on.self.device.copy_now(words.data(), on.output.data, sizeof(float) * kOneSlice);
  EXPECT_THAT(std::set(words.begin(), words.end()),
              testing::AnyOf(testing::ElementsAre(kPoison), testing::ElementsAre(kSum, kPoison)));
  on.abort();
}

TEST(Multicast, FailsACallIfAPeerDiesBeforeAllSumsAreMade) {
  for (const bool has_windows : {false, true}) {
    for (const int last_to_launch : {1, 2}) {
      play(3, {*kSums.begin(), {"SIMULATED_FAULTS", "late-sums"}}, [&](Team& team) {
        if (has_windows) team.register_arenas();
        die_before_all_sums(team, last_to_launch);
      });
    }
  }
}

TEST(Multicast, NamesAMismatchOfTypesThatOnlyOneRankSumsInTheSwitch) {
  play(3, kSums, [](Team& team) {
    const Caller on(team);
    on.all_reduce(kCount, on.rank == 1 ? ncclFloat32 : ncclInt32);
    on.expect_release(ncclInvalidUsage, "float32");
    on.expect_output(kCount, 0xFF);
    on.abort();
  });
}

}  // namespace
}  // namespace tutti::test
