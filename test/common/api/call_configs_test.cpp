// The options of one call, as the log of its plan shows them, and what each subsystem logs.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

#include "api/call_config.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "common/api/ranks.hpp"

namespace tutti::test {
namespace {

constexpr int kConfigRanks = 3;
constexpr std::size_t kConfigCount = 60'000;

// Rank r gives r + 1 in every element.
struct ConfiguredCall {
  std::string name;
  std::function<ncclResult_t(const int*, int*, ncclComm_t, const ncclCollConfig_t*)> make;
  std::array<int, kConfigRanks> parts;  // of rank 0's output
};

std::vector<ConfiguredCall> configured_calls() {
  constexpr std::size_t kN = kConfigCount;
  const auto reducing = [](auto* call) {
    return [call](const int* in, int* out, ncclComm_t comm, const ncclCollConfig_t* config) {
      return call(in, out, kN, ncclInt, ncclSum, comm, nullptr, config);
    };
  };
  const auto moving = [](auto* call, auto... root) {
    return [=](const int* in, int* out, ncclComm_t comm, const ncclCollConfig_t* config) {
      return call(in, out, kN, ncclInt, root..., comm, nullptr, config);
    };
  };
  const auto reduce = [](const int* in, int* out, ncclComm_t comm, const ncclCollConfig_t* config) {
    return ncclReduceConfig(in, out, kN, ncclInt, ncclSum, 0, comm, nullptr, config);
  };
  return {{"AllReduce", reducing(ncclAllReduceConfig), {6, 0, 0}},
          {"ReduceScatter", reducing(ncclReduceScatterConfig), {6, 0, 0}},
          {"Reduce", reduce, {6, 0, 0}},
          {"AllGather", moving(ncclAllGatherConfig), {1, 2, 3}},
          {"Broadcast", moving(ncclBroadcastConfig, 1), {2, 0, 0}},
          {"AlltoAll", moving(ncclAlltoAllConfig), {1, 2, 3}},
          {"Gather", moving(ncclGatherConfig, 0), {1, 2, 3}},
          {"Scatter", moving(ncclScatterConfig, 2), {3, 0, 0}}};
}

// Checks the result, and gives what the call has logged.
std::string log_of(const ConfiguredCall& call, const World& world, const ncclCollConfig_t* config) {
  const std::size_t before = Worker::log().size();
  std::array<std::vector<int>, kConfigRanks> inputs;
  std::array<std::vector<int>, kConfigRanks> outputs;
  EXPECT_OK(grouped(kConfigRanks, [&](int rank) {
    inputs.at(rank).assign(kConfigRanks * kConfigCount, rank + 1);
    outputs.at(rank).assign(kConfigRanks * kConfigCount, 0);
    EXPECT_OK(call.make(inputs.at(rank).data(), outputs.at(rank).data(), world[rank], config));
  }));
  std::vector<int> expected;
  for (const int part : call.parts) expected.insert(expected.end(), kConfigCount, part);
  EXPECT_TRUE(outputs[0] == expected) << call.name;
  return Worker::log().substr(before);
}

void with_plans_logged(Environment environment, const std::function<void(const World&)>& body) {
  environment.insert({{"TUTTI_BACKEND", "cpu"},
                      {"TUTTI_CPU_CHANNELS", "4"},
                      {"NCCL_DEBUG", "INFO"},
                      {"NCCL_DEBUG_SUBSYS", "TUNING"}});
  run({.ranks = 1, .environment = environment}, [&](Worker& /*worker*/) { body(World(kConfigRanks)); });
}

TEST(CallConfigs, BoundTheChannelsOfOneCall) {
  with_plans_logged({}, [](const World& world) {
    for (const ConfiguredCall& call : configured_calls()) {
      const std::string plain = log_of(call, world, nullptr);
      for (const int blocks : {1, 2, 1000}) {
        ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
        config.minCTAs = config.maxCTAs = blocks;
        const std::string log = log_of(call, world, &config);
        // The calls that are made of transfers have no plan.
        if (plain.empty()) continue;
        EXPECT_THAT(log, testing::HasSubstr(fmt::format("={{0..{}}}", std::min(blocks, 4) - 1))) << call.name;
      }
      EXPECT_EQ(log_of(call, world, nullptr), plain);
    }
  });
}

TEST(CallConfigs, SelectAmongTheCommunicatorsAlgorithms) {
  for (const Environment& environment :
       {Environment{{"NCCL_P2P_DISABLE", "1"}}, Environment{{"NCCL_ALGO", "Direct,Ring,Tree"}}}) {
    with_plans_logged(environment, [](const World& world) {
      const std::vector<ConfiguredCall> calls = configured_calls();
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.algSelection = "ring";
      for (const ConfiguredCall& call : std::span(calls).first(5))
        EXPECT_THAT(log_of(call, world, &config), testing::HasSubstr("Algo Ring")) << call.name;
      for (const char* selection : {"TREE_SIMPLE", "NVLS,tree", "^ring,^direct,^hierarchical"}) {
        config.algSelection = selection;
        EXPECT_THAT(log_of(calls[0], world, &config), testing::HasSubstr("Algo Tree")) << selection;
      }
      EXPECT_THAT(Worker::log(), testing::Not(testing::HasSubstr("WARN")));
    });
  }
}

TEST(CallConfigs, CountInASimulatedGroup) {
  with_plans_logged({{"NCCL_P2P_DISABLE", "1"}}, [](const World& world) {
    const auto simulate = [&](const char* selection) {
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.algSelection = selection;
      std::vector<int> values(kConfigCount);
      ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
      EXPECT_OK(ncclGroupStart());
      EXPECT_OK(configured_calls().front().make(values.data(), values.data(), world[0], &config));
      EXPECT_OK(ncclGroupSimulateEnd(&info));
      return info.estimatedTime;
    };
    EXPECT_NE(simulate("Ring"), simulate("Tree"));
  });
}

TEST(CallConfigs, SayWhenTheSelectionCannotBeMet) {
  with_plans_logged({}, [](const World& world) {
    const ConfiguredCall all_reduce = configured_calls().front();
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "Ring";
    EXPECT_THAT(log_of(all_reduce, world, &config), testing::HasSubstr("WARN AllReduce takes Direct"));
    config.algSelection = "PAT";
    std::vector<int> values(kConfigCount);
    EXPECT_REFUSED(all_reduce.make(values.data(), values.data(), world[0], &config), "algSelection \"PAT\"");
    config.forceAlgSelection = 0;
    EXPECT_THAT(log_of(all_reduce, world, &config), testing::HasSubstr("Algo Direct"));
  });
}

TEST(CallConfigs, ThatDifferAreAMismatch) {
  with_plans_logged({}, [](const World& world) {
    on_threads(kConfigRanks, [&](int rank) {
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.maxCTAs = rank == 1 ? 1 : 2;
      std::vector<int> values(kConfigCount);
      EXPECT_ERROR(ncclAllReduceConfig(values.data(), values.data(), values.size(), ncclInt, ncclSum,
                                       world[rank], nullptr, &config),
                   ncclInvalidUsage, "ranks disagree on the config");
    });
  });
}

TEST(CallConfigs, OfAnyVersionAreReadByTheirSize) {
  ncclCollConfig_t full = NCCL_COLLCONFIG_INITIALIZER;
  full.maxCTAs = 3;
  full.launchCompletionEvent = reinterpret_cast<decltype(full.launchCompletionEvent)>(&full);
  const auto page = static_cast<std::size_t>(getpagesize());
  auto* pages = static_cast<std::byte*>(
      mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(pages + page, page, PROT_NONE), 0);
  for (full.size = offsetof(ncclCollConfig_t, launchCompletionEvent); full.size <= 256; full.size += 8) {
    std::byte* given = pages + page - full.size;
    std::memset(given, 0x7b, full.size);
    std::memcpy(given, &full, std::min(full.size, sizeof full));
    const auto config =
        api::CallConfig::parse(reinterpret_cast<ncclCollConfig_t*>(given), Collective::all_reduce);
    EXPECT_EQ(config.limits.max_channels, 3);
    EXPECT_EQ(config.event, full.size < sizeof full ? nullptr : &full);
  }
  munmap(pages, 2 * page);
}

// The names come from the table that makes the manual's page.
std::vector<std::string> documented_subsystems() {
  std::vector<std::string> names;
  for (const SettingDescription& setting : describe_settings()) {
    if (setting.names.front() != "TUTTI_DEBUG_SUBSYS") continue;
    for (const std::string_view word : text::split(setting.values, "`, ")) {
      if (word == text::upper(word)) names.emplace_back(word);
    }
  }
  return names;
}

TEST(Subsystems, EachOneLogsSomething) {
  const std::vector<std::string> names = documented_subsystems();
  EXPECT_THAT(names, testing::IsSupersetOf({"INIT", "REG"}));
  for (const std::string& name : names) {
    const Job job = {
        .ranks = 1,
        .environment = {{"TUTTI_BACKEND", "cpu"}, {"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", name}}};
    run(job, [&](Worker& /*worker*/) {
      const World world(2);
      expect_working(world);
      int buffer = 0;
      void* handle = nullptr;
      EXPECT_OK(ncclCommRegister(world[0], &buffer, sizeof buffer, &handle));
      EXPECT_THAT(Worker::log(), testing::HasSubstr("NCCL INFO")) << name;
    });
  }
}

}  // namespace
}  // namespace tutti::test
