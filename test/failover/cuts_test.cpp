// Random links are cut and restored under load. Every result must be right, and no call may fail, since one
// rail is always whole.
//
// Run r has the same hosts, calls and cuts on every machine. FAILOVER_FIRST and FAILOVER_RUNS choose the
// runs.
#include <atomic>
#include <map>
#include <optional>
#include <thread>

#include "failover/cabling.hpp"
#include "failover/load.hpp"

namespace tutti::test {
namespace {

// Rank 0 does this beside its calls.
class Cutter {
 public:
  Cutter(Random random, int hosts, int rails) : random_(random), hosts_(hosts), rails_(rails) {}

  // Some cuts are restored before anything notices, and others only once the job has got past them.
  void play(const std::atomic<int>& rounds) {
    for (int cuts = 1 + random_.below(3); cuts > 0; --cuts) {
      std::this_thread::sleep_for(std::chrono::microseconds(random_.below(30'000)));
      cut_one();
      if (cuts > 1 && random_.one_in(3)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(random_.below(900)));
      } else {
        for (const int before = rounds; rounds < before + 3;) rounds.wait(rounds.load());
      }
      if (random_.one_in(3)) restore(cuts_.begin()->first);
    }
  }

  void cut_one() {
    const int rail = random_.below(rails_);
    if (cuts_.contains(rail)) restore(rail);
    if (std::ssize(cuts_) == rails_ - 1) restore(cuts_.begin()->first);
    const auto [host, cut] = cuts_[rail] = {random_.below(hosts_), static_cast<Cut>(random_.below(3))};
    fmt::print(stderr, "cut {} of rail {} at host {}\n", static_cast<int>(cut), rail, host);
    Cabling::set(host, rail, cut, false);
  }

 private:
  void restore(int rail) {
    fmt::print(stderr, "rail {} restored\n", rail);
    Cabling::set(cuts_.at(rail).first, rail, cuts_.at(rail).second, true);
    cuts_.erase(rail);
  }

  Random random_;
  int hosts_;
  int rails_;
  std::map<int, std::pair<int, Cut>> cuts_;  // by rail, with the host
};

// In half of the runs one more cut comes just before the last calls, after which each rank leaves at once.
void live(Worker& worker, Random random, int hosts, int rails) {
  Load load(worker, random.next());
  load.has_zero_copy = random.one_in(2);
  const bool cuts_at_end = random.one_in(2);
  const bool destroys = random.one_in(2);
  // Else the first cut may come while links connect.
  if (random.one_in(2)) load.make_round(false);
  worker.barrier();
  Cutter cutter(random, hosts, rails);
  std::atomic<int> rounds = 0;
  std::atomic<bool> is_done = worker.rank() != 0;
  std::jthread hand;
  if (!is_done) {
    hand = std::jthread([&] {
      cutter.play(rounds);
      is_done = true;
    });
  }
  load.go_on_until([&] {
    ++rounds;
    rounds.notify_all();
    return is_done.load();
  });
  fmt::print(stderr, "rank {}: {} rounds, {} failovers, longest round {} ms\n", worker.rank(), rounds.load(),
             load.failovers(),
             std::chrono::duration_cast<std::chrono::milliseconds>(load.longest_round).count());
  if (cuts_at_end && worker.rank() == 0) cutter.cut_one();
  for (int calls = 0; calls < 2; ++calls) load.make_call();
  if (destroys) TUTTI_MUST(ncclCommDestroy(load.comm));
}

class Cuts : public testing::TestWithParam<int> {};

TEST_P(Cuts, OverTcp) {
  Random random{static_cast<std::uint64_t>(GetParam())};
  const Cabling::Shape shape = {.hosts = random.one_in(4) ? 3 : 2,
                                .rails = 2 + random.below(3),
                                .has_one_subnet = random.one_in(6),
                                .megabits = 400};
  const bool is_named = !random.one_in(4);
  Job job = {.ranks = shape.hosts + (random.one_in(5) ? 1 : 0),
             .environment = {{"NCCL_NET", "Socket"},
                             {"NCCL_SOCKET_IFNAME", is_named ? "eth" : ""},
                             {"NCCL_SOCKET_NTHREADS", random.one_in(4) ? "2" : "0"},
                             {"TUTTI_CPU_CHANNELS", random.one_in(3) ? "4" : "1"}}};
  if (random.one_in(6)) job.environment["TUTTI_PSK"] = "thirty-two bytes that are no secret";
  std::optional<Cabling> cabling;
  try {
    cabling.emplace(shape);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  SCOPED_TRACE(fmt::format("{} ranks on {} hosts, {} rails, named: {}, one subnet: {}", job.ranks,
                           shape.hosts, shape.rails, is_named, shape.has_one_subnet));
  run(cabling->place(cpu_job(Path::direct, job)),
      [&](Worker& worker) { live(worker, random, shape.hosts, shape.rails); });
}

// The control plane is on loopback there.
TEST_P(Cuts, OverSoftRoce) {
  const int rails = std::getenv("SOFT_ROCE") != nullptr ? setting("SOFT_ROCE_RAILS", 0) : 0;
  if (rails < 2) GTEST_SKIP() << "it runs under scripts/soft-roce with SOFT_ROCE_RAILS=2 or more";
  Random random{static_cast<std::uint64_t>(GetParam())};
  Job job = {.environment = {{"NCCL_NET", "IB"},
                             {"NCCL_IB_TIMEOUT", "18"},
                             {"NCCL_IB_QPS_PER_CONNECTION", random.one_in(3) ? "2" : "1"},
                             {"NCCL_NET_GDR_LEVEL", random.one_in(3) ? "SYS" : "LOC"},
                             {"TUTTI_GDR_BYTES", "16M"}}};
  job = cpu_job(Path::network, job);
  for (int host = 0; host < 2; ++host)
    job.rank_environments[host]["NCCL_IB_HCA"] = fmt::format("host{}_", host);
  run(job, [&](Worker& worker) { live(worker, random, 2, rails); });
  Cabling::mend_guest(rails);
}

INSTANTIATE_TEST_SUITE_P(, Cuts,
                         testing::Range(setting("FAILOVER_FIRST", 0),
                                        setting("FAILOVER_FIRST", 0) + setting("FAILOVER_RUNS", 3)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
