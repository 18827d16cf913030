// Runs every scenario in every configuration on every back end. Starting a job on a GPU costs more than most
// scenarios do, so one job runs them all, and a failure names the scenario.
//
// SUITE_SCENARIO=text runs only the scenarios whose names hold the text, with the calls that they make in a
// full run. SUITE_SEED=text draws other calls, and SUITE_EFFORT=factor fewer or more. Under a sanitizer,
// only a few configurations run unless SUITE_WHOLE is set.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>

#include "collectives/configurations.hpp"
#include "collectives/suite.hpp"
#include "memory/app_allocations.hpp"
#include "support/backends.hpp"
#include "support/namespaces.hpp"

namespace tutti::test {

void PrintTo(const Configuration& configuration, std::ostream* out) { *out << configuration.name; }

namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

// Between them they take each protocol and each path.
constexpr std::array<std::string_view, 12> kUnderSanitizers = {
    "cpu_3_threads",
    "cpu_2_threads_staged_flags_pass_2_to_32",
    "cpu_2_threads_tree",
    "cpu_3_threads_as_gpu_8_channels_ring",
    "cpu_3_threads_low_latency_2_channels",
    "cpu_2_processes_p2p_ring",
    "cpu_3_threads_ring_low_latency_flags_pass_2_to_32",
    "cpu_2_threads_shm_locality_1_copy_mode_3_Simple",
    "cpu_2_threads_plugin_v6_flags_pass_2_to_32",
    "cpu_2_threads_tcp_low_latency",
    "cpu_2_threads_tcp_simple_flags_pass_2_to_31",
    "cpu_4_ranks_on_one_thread_tcp_and_shm_reproducible",
};

// Keeps every job to a few seconds, on two cores or on one GPU.
double effort_of(const Configuration& configuration) {
  double effort = std::min(1.0, 3.0 / configuration.ranks);
  if (!configuration.environment.empty()) effort /= 3;
  // Those that prove a path are many, and differ only in how slots travel.
  if (!configuration.logged.empty()) effort /= 5;
  if (kSanitized) effort /= 10;
  // Processes take turns on a GPU that they share.
  const bool on_cpus = std::ranges::count(configuration.vendors, gpu::Vendor::cpu) == configuration.ranks;
  if (!on_cpus && configuration.mode == Mode::processes && !is_simulated(configuration.vendors.front()))
    effort /= 10;
  return effort * std::stod(variable("SUITE_EFFORT", "1"));
}

// CPU ranks send collectives as LL packets only when told to.
bool has_shots(const Configuration& configuration) {
  const Environment& environment = configuration.environment;
  if (!configuration.logged.empty() || environment.contains("TUTTI_ALGO")) return false;
  const auto protocol = environment.find("NCCL_PROTO");
  return protocol != environment.end() ? protocol->second == "LL"
                                       : configuration.vendors.front() != gpu::Vendor::cpu ||
                                             environment.contains("TUTTI_CPU_CHANNELS");
}

void run_scenarios(Team& team, const Plan& plan, const std::string& wanted) {
  int count = 0;
  for (const auto scenarios : {result_scenarios(), ordering_scenarios(), group_scenarios(),
                               shot_scenarios().first(plan.has_shots ? shot_scenarios().size() : 0)}) {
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

class Collectives : public testing::TestWithParam<Configuration> {
 protected:
  void SetUp() override {
    if (kSanitized && std::ranges::count(kUnderSanitizers, GetParam().name) == 0 &&
        std::getenv("SUITE_WHOLE") == nullptr) {
      GTEST_SKIP() << "slow under a sanitizer: set SUITE_WHOLE=1";
    }
    const Environment& environment = GetParam().environment;
    const auto copying = environment.find("NCCL_SHM_USE_CUDA_MEMCPY");
    if (kSanitizers == "thread" && copying != environment.end() && copying->second == "1") {
      GTEST_SKIP()
          << "each rank maps a link at its own address, so ThreadSanitizer misses the credit for a slot";
    }
    for (const gpu::Vendor vendor : GetParam().vendors) {
      if (!IsSkipped()) skip_without(vendor);
    }
    try {
      if (!IsSkipped()) build_site();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  [[nodiscard]] Job make_job() const {
    const Configuration& row = GetParam();
    Job job = on_backend(row.vendors.front(), {row.ranks, row.mode, row.environment, row.rank_environments});
    // So that the log of a job that hangs says who waits for whom.
    job.environment["TUTTI_STALL_REPORT"] = "5";
    if (!row.logged.empty()) job.environment["NCCL_DEBUG"] = "INFO";
    if (row.mode != Mode::processes && row.hosts.empty()) return job;
    job.rank_environments.resize(row.ranks);
    for (int rank = 0; rank < row.ranks; ++rank) {
      Environment& own = job.rank_environments[rank];
      own["TUTTI_BACKEND"] = gpu::name_of(row.vendors[rank]);
      if (!row.hosts.empty()) own["NCCL_HOSTID"] = row.hosts.substr(rank, 1);
      if (row.site == Site::this_host) continue;
      own.merge(namespaces_.entry_to(!row.hosts.empty()                   ? row.hosts[rank] - 'a'
                                     : row.site == Site::a_container_each ? rank
                                                                          : 0));
    }
    return job;
  }

 private:
  void build_site() {
    const Configuration& row = GetParam();
    if (row.site == Site::this_host) return;
    if (!row.hosts.empty()) {
      return namespaces_.add_hosts(std::ranges::max(row.hosts) - 'a' + 1,
                                   row.site == Site::ipv4_hosts ? Family::ipv4 : Family::ipv6);
    }
    for (int left = row.site == Site::a_container_each ? row.ranks : 1; left > 0; --left)
      namespaces_.add_container(64 << 20, row.site == Site::one_container_full);
  }

  Namespaces namespaces_;
};

void place_buffers(Team& team, Buffers buffers) {
  if (buffers == Buffers::windows) team.register_arenas();
  for (Rank& rank : team.ranks()) {
    if (buffers == Buffers::pinned)
      rank.arena.move_to(rank.device.allocate(Team::kArenaBytes, gpu::MemoryKind::pinned));
    if (buffers != Buffers::registered) continue;
    void* address = nullptr;
    void* handle = nullptr;
    TUTTI_MUST(ncclMemAlloc(&address, Team::kArenaBytes));
    rank.arena.move_to({memory::find_app_allocation(address).get(),
                        [address](gpu::Memory* /*unowned*/) { ncclMemFree(address); }});
    TUTTI_MUST(ncclCommRegister(rank.comms.front(), address, Team::kArenaBytes, &handle));
  }
  // Freeing the old arena waits for the device, on which no peer may spin yet.
  team.settle();
}

TEST_P(Collectives, MatchTheReference) {
  const Configuration& configuration = GetParam();
  // The same calls on every back end.
  const std::string seed =
      configuration.name.substr(configuration.name.find('_') + 1) + variable("SUITE_SEED", "");
  const Plan plan{.in_rank_order = configuration.fold == Fold::in_rank_order,
                  .has_shots = has_shots(configuration),
                  .switch_sums = configuration.environment.contains("NCCL_NVLS_ENABLE"),
                  .effort = effort_of(configuration),
                  .seed = hash_of(std::as_bytes(std::span(seed)))};
  const std::string wanted = variable("SUITE_SCENARIO", "");

  const Outcome outcome = run(make_job(), [&](Worker& worker) {
    Team team(worker, configuration.vendors.at(worker.rank()));
    place_buffers(team, configuration.buffers);
    run_scenarios(team, plan, wanted);
  });
  for (const std::string& text : configuration.logged) EXPECT_TRUE(outcome.logged(text)) << text;
}

INSTANTIATE_TEST_SUITE_P(, Collectives, testing::ValuesIn(configurations()),
                         [](const auto& test) { return test.param.name; });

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
  if (kSanitized || is_simulated(GetParam())) GTEST_SKIP() << "too slow under a sanitizer or in simulation";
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
