// Runs every scenario in every configuration on every back end. Starting a job on a GPU costs more than most
// scenarios do, so one job runs them all, and a failure names the scenario.
//
// SUITE_SCENARIO=text runs only the scenarios whose names hold the text, with the calls that they make in a
// full run. SUITE_SEED=text draws other calls, and SUITE_EFFORT=factor fewer or more.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <tuple>

#include "collectives/suite.hpp"
#include "support/backends.hpp"

namespace tutti::test {
namespace {

enum class Fold { in_rank_order, in_any_order };

struct Configuration {
  std::string name;
  int ranks;
  Mode mode;
  Environment environment;
  Fold fold = Fold::in_rank_order;
  std::vector<std::string> logged;             // each is in some rank's log at NCCL_DEBUG=INFO
  std::vector<Environment> rank_environments;  // by rank
};

void PrintTo(const Configuration& configuration, std::ostream* out) { *out << configuration.name; }

// Every locality, copy mode and protocol.
void add_shared_memory(std::vector<Configuration>& all) {
  constexpr std::array kSides = {"direct/direct", "CE/direct", "direct/CE", "CE/CE"};
  for (const int locality : {1, 2}) {
    for (std::size_t mode = 0; mode < kSides.size(); ++mode) {
      for (const char* protocol : {"LL", "Simple"}) {
        Environment environment = {{"NCCL_P2P_DISABLE", "1"},
                                   {"NCCL_SHM_LOCALITY", std::to_string(locality)},
                                   {"NCCL_SHM_USE_CUDA_MEMCPY", mode > 0 ? "1" : "0"},
                                   {"NCCL_SHM_MEMCPY_MODE", std::to_string(std::max<std::size_t>(mode, 1))},
                                   {"NCCL_PROTO", protocol}};
        all.push_back({fmt::format("2_threads_shm_locality_{}_copy_mode_{}_{}", locality, mode, protocol),
                       2,
                       Mode::threads,
                       std::move(environment),
                       Fold::in_any_order,
                       {fmt::format("0 -> 1 via SHM/{}", kSides.at(mode))}});
      }
    }
  }
}

// A letter for each rank names its host.
std::vector<Environment> on_hosts(std::string_view letters) {
  std::vector<Environment> environments;
  for (const char letter : letters) environments.push_back({{"NCCL_HOSTID", std::string(1, letter)}});
  return environments;
}

// With the devices of scripts/soft-roce. A CPU rank counts as far from its NIC, so SYS has it flush as a GPU
// would.
void add_verbs(std::vector<Configuration>& all) {
  if (std::getenv("SOFT_ROCE") == nullptr) return;
  using enum Mode;
  using enum Fold;
  const Environment::value_type ib{"NCCL_NET", "IB"};
  const auto host_with = [](const char* device) {
    return Environment{{"NCCL_HOSTID", device}, {"NCCL_IB_HCA", device}};
  };
  // clang-format off
  all.insert(all.end(), {
      {"2_threads_verbs_one_device", 2, threads, {ib, {"NCCL_IB_HCA", "=rxe0"}}, in_any_order, {"0 -> 1 via NET/IB/rxe0"}, on_hosts("ab")},
      {"2_threads_verbs_striped_over_two_devices_gpu_direct", 2, threads, {ib, {"NCCL_MIN_NCHANNELS", "2"}, {"NCCL_NET_GDR_LEVEL", "SYS"}, {"TUTTI_GDR_BYTES", "16M"}}, in_any_order, {"via NET/IB/rxe0:1/GDRDMA", "via NET/IB/rxe1:1/GDRDMA"}, on_hosts("ab")},
      {"3_processes_verbs_across_the_switch", 3, processes, {{"NCCL_IB_QPS_PER_CONNECTION", "2"}}, in_any_order, {"via NET/IB/rxe0", "via NET/IB/rxe1"}, {host_with("rxe0"), host_with("rxe1"), host_with("rxe0")}},
  });
  // clang-format on
}

std::vector<Configuration> configurations() {
  using enum Mode;
  using enum Fold;
  const Environment::value_type ring{"TUTTI_ALGO", "ring"};
  const Environment::value_type tree{"TUTTI_ALGO", "tree"};
  const Environment::value_type staged{"TUTTI_ZERO_COPY", "0"};
  const auto flags_start_below = [](int power) {
    return Environment::value_type{"TUTTI_FIRST_FLAG", std::to_string((std::int64_t{1} << power) - 40)};
  };
  const Environment::value_type no_p2p{"NCCL_P2P_DISABLE", "1"};
  const Environment::value_type no_shm{"NCCL_SHM_DISABLE", "1"};
  const Environment::value_type tcp{"NCCL_NET", "Socket"};
  const Environment::value_type copying{"NCCL_SHM_USE_CUDA_MEMCPY", "1"};
  // clang-format off
  std::vector<Configuration> all = {
      {"1_thread", 1, threads},
      {"2_threads", 2, threads},
      {"3_threads", 3, threads},
      {"4_threads", 4, threads},
      {"5_threads", 5, threads},
      {"8_threads", 8, threads},
      {"2_processes", 2, processes},
      {"4_processes", 4, processes},
      {"3_ranks_on_one_thread", 3, one_thread},
      {"4_threads_staged", 4, threads, {staged}},
      {"2_processes_spinning", 2, processes, {{"TUTTI_WAIT", "spin"}}},
      {"3_processes_waiting_in_stream_ring", 3, processes, {{"TUTTI_WAIT", "stream"}, ring}, in_any_order},
      {"3_threads_low_latency", 3, threads, {{"NCCL_PROTO", "LL"}}},
      {"3_threads_simple_3_channels", 3, threads, {{"NCCL_PROTO", "Simple"}, {"NCCL_MIN_NCHANNELS", "3"}}},
      {"3_threads_1_channel_flags_pass_2_to_31", 3, threads, {{"NCCL_MAX_NCHANNELS", "1"}, flags_start_below(31)}},
      {"2_threads_staged_flags_pass_2_to_32", 2, threads, {staged, flags_start_below(32)}},
      {"5_threads_ring", 5, threads, {ring}, in_any_order},
      {"2_threads_tree", 2, threads, {tree}},
      {"6_threads_tree_2_channels", 6, threads, {tree, {"NCCL_MIN_NCHANNELS", "2"}}, in_any_order},
      {"3_threads_ring_reproducible", 3, threads, {ring, {"TUTTI_REPRODUCIBLE", "1"}}},
      {"3_threads_ring_low_latency_flags_pass_2_to_32", 3, threads, {ring, {"NCCL_PROTO", "LL"}, flags_start_below(32)}, in_any_order},
      {"2_threads_ring_simple_3_channels_flags_pass_2_to_31", 2, threads, {ring, {"NCCL_PROTO", "Simple"}, {"NCCL_MIN_NCHANNELS", "3"}, flags_start_below(31)}, in_any_order},
      {"4_processes_shm", 4, processes, {no_p2p}, in_any_order, {"via SHM/direct/direct"}},
      {"3_ranks_on_one_thread_shm_3_channels", 3, one_thread, {no_p2p, {"NCCL_MIN_NCHANNELS", "3"}}, in_any_order, {"Channel 02 : 2 -> 0 via SHM"}},
      {"3_threads_without_fine_grain", 3, threads, {{"TUTTI_FINE_GRAIN", "0"}}, in_any_order, {"0 -> 1 via"}},
      {"3_processes_shm_copying_waiting_in_stream_flags_pass_2_to_32", 3, processes, {no_p2p, copying, {"NCCL_SHM_MEMCPY_MODE", "3"}, {"TUTTI_WAIT", "stream"}, flags_start_below(32)}, in_any_order, {"via SHM/CE/CE", "waiting in the stream"}},
      {"2_threads_tcp_low_latency", 2, threads, {tcp, {"NCCL_PROTO", "LL"}}, in_any_order, {"0 -> 1 via NET/Socket"}, on_hosts("ab")},
      {"3_processes_tcp_simple_3_channels_flags_pass_2_to_32", 3, processes, {tcp, no_p2p, no_shm, {"NCCL_PROTO", "Simple"}, {"NCCL_MIN_NCHANNELS", "3"}, flags_start_below(32)}, in_any_order, {"Channel 02 : 2 -> 0 via NET/Socket"}},
      {"5_threads_tcp_ragged_hosts", 5, threads, {tcp}, in_any_order, {"via NET/Socket", "via P2P"}, on_hosts("abaca")},
      {"4_ranks_on_one_thread_tcp_and_shm_reproducible", 4, one_thread, {tcp, no_p2p, {"TUTTI_REPRODUCIBLE", "1"}}, in_rank_order, {"via NET/Socket", "via SHM"}, on_hosts("aabb")},
  };
  // clang-format on
  add_shared_memory(all);
  add_verbs(all);
  return all;
}

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

// Keeps every job to a few seconds, on two cores or on one GPU.
double effort_of(gpu::Vendor vendor, const Configuration& configuration) {
  double effort = std::min(1.0, 3.0 / configuration.ranks);
  if (!configuration.environment.empty()) effort /= 3;
  // Those that prove a path are many, and differ only in how slots travel.
  if (!configuration.logged.empty()) effort /= 5;
  if (kSanitized) effort /= 10;
  // Processes take turns on a GPU.
  if (vendor != gpu::Vendor::cpu && configuration.mode == Mode::processes) effort /= 10;
  return effort * std::stod(variable("SUITE_EFFORT", "1"));
}

void run_scenarios(Team& team, const Plan& plan, const std::string& wanted) {
  int count = 0;
  for (const auto scenarios : {result_scenarios(), ordering_scenarios()}) {
    for (const Scenario& scenario : scenarios) {
      if (std::string_view(scenario.name).find(wanted) == std::string_view::npos) continue;
      const auto start = std::chrono::steady_clock::now();
      Suite suite(team, plan, scenario.name);
      scenario.body(suite);
      team.settle();
      ++count;
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      if (team.worker().rank() == 0) fmt::print(stderr, "{:6.2f} s  {}\n", time.count(), scenario.name);
    }
  }
  EXPECT_GT(count, 0) << "no scenario's name holds " << wanted;
}

class Collectives : public testing::TestWithParam<std::tuple<gpu::Vendor, Configuration>> {
 protected:
  void SetUp() override { skip_without(std::get<gpu::Vendor>(GetParam())); }
};

TEST_P(Collectives, MatchTheReference) {
  const gpu::Vendor vendor = std::get<gpu::Vendor>(GetParam());
  const auto& configuration = std::get<Configuration>(GetParam());
  Job job{configuration.ranks, configuration.mode, configuration.environment,
          configuration.rank_environments};
  if (!configuration.logged.empty()) job.environment["NCCL_DEBUG"] = "INFO";
  const std::string seed = configuration.name + variable("SUITE_SEED", "");
  const Plan plan{.in_rank_order = configuration.fold == Fold::in_rank_order,
                  .effort = effort_of(vendor, configuration),
                  .seed = hash_of(std::as_bytes(std::span(seed)))};
  const std::string wanted = variable("SUITE_SCENARIO", "");

  const Outcome outcome = run(on_backend(vendor, job), [&](Worker& worker) {
    Team team(worker, vendor);
    run_scenarios(team, plan, wanted);
  });
  for (const std::string& text : configuration.logged) EXPECT_TRUE(outcome.logged(text)) << text;
}

INSTANTIATE_TEST_SUITE_P(, Collectives,
                         testing::Combine(testing::ValuesIn(kVendors), testing::ValuesIn(configurations())),
                         [](const auto& test) {
                           return fmt::format("{}_{}", gpu::name_of(std::get<gpu::Vendor>(test.param)),
                                              std::get<Configuration>(test.param).name);
                         });

class HugeCounts : public BackendTest {};

constexpr std::size_t kHugeCount = (std::size_t{1} << 32) + 4098;

// A buffer of zeros but for a few marks: at its ends, and where 31 and 32 bits run out.
class Marked {
 public:
  explicit Marked(gpu::Device& device)
      : device_(device), memory_(device.allocate(kHugeCount + 1, gpu::MemoryKind::device)) {}

  [[nodiscard]] std::byte* data() const { return memory_->data(); }

  void mark(int base) {
    for (std::size_t i = 0; i < kMarks.size(); ++i) {
      const auto value = static_cast<std::uint8_t>(base + i);
      device_.copy_now(data() + kMarks[i], &value, 1);
    }
  }

  void expect(const char* call, const std::function<std::size_t(std::size_t mark, std::size_t at)>& value) {
    for (std::size_t i = 0; i < kMarks.size(); ++i) {
      EXPECT_EQ(read(kMarks[i]), value(i, kMarks[i])) << call << ", element " << kMarks[i];
    }
    EXPECT_EQ(read(kHugeCount), 0) << call << " wrote past the end";
  }

 private:
  static constexpr std::array<std::size_t, 6> kMarks = {0,           0x7fff'ffff,   0x8000'0000,
                                                        0xffff'ffff, 0x1'0000'0000, kHugeCount - 1};

  std::size_t read(std::size_t at) {
    std::uint8_t value = 0;
    device_.copy_now(&value, data() + at, 1);
    return value;
  }

  gpu::Device& device_;
  std::unique_ptr<gpu::Memory> memory_;
};

void make_huge_calls(Team& team) {
  const Rank& rank = team.ranks().front();
  ncclComm_t comm = rank.comms.front();
  Marked buffer(rank.device);
  const auto make = [&](const std::function<ncclResult_t(std::byte*)>& call) {
    buffer.mark(10 + 30 * rank.index);
    team.settle();
    TUTTI_MUST(call(buffer.data()));
    team.settle();
  };

  make([&](std::byte* at) {
    return ncclAllReduce(at, at, kHugeCount, ncclUint8, ncclSum, comm, rank.api_stream());
  });
  buffer.expect("AllReduce", [](std::size_t mark, std::size_t) { return 50 + 2 * mark; });

  make([&](std::byte* at) {
    return rank.index == 0 ? ncclSend(at, kHugeCount, ncclUint8, 1, comm, rank.api_stream())
                           : ncclRecv(at, kHugeCount, ncclUint8, 0, comm, rank.api_stream());
  });
  buffer.expect("Send", [](std::size_t mark, std::size_t) { return 10 + mark; });

  constexpr std::size_t kHalf = kHugeCount / 2;
  make([&](std::byte* at) {
    return ncclAllGather(at + rank.index * kHalf, at, kHalf, ncclUint8, comm, rank.api_stream());
  });
  buffer.expect("AllGather", [](std::size_t mark, std::size_t at) { return (at < kHalf ? 10 : 40) + mark; });
  team.settle();
}

TEST_P(HugeCounts, PassTwoToThe32) {
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  const auto memory = static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  if (GetParam() == gpu::Vendor::cpu && memory < 3 * kHugeCount) GTEST_SKIP() << "needs 12 GiB of memory";
  run(on_backend(GetParam(), {.ranks = 2}), [](Worker& worker) {
    Team team(worker, GetParam());
    make_huge_calls(team);
  });
}

TUTTI_ON_EVERY_BACKEND(HugeCounts);

}  // namespace
}  // namespace tutti::test
