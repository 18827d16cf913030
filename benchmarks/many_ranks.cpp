// many_ranks RANKS [RANKS_PER_HOST]: starts CPU ranks as processes of this machine, each within 1,024
// descriptors, and prints what init and all-reduce cost them. Ranks of different hosts use TCP on loopback.
#include <fmt/core.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <new>
#include <string>
#include <thread>
#include <vector>

#include "base/error.hpp"

namespace tutti {
namespace {

constexpr int kMostRanks = 1024;
constexpr rlim_t kDescriptorLimit = 1024;
constexpr std::array<std::size_t, 2> kBytes = {1 << 10, 1 << 20};
constexpr std::chrono::seconds kLateness{1};

struct Costs {
  double init_seconds;
  std::array<double, kBytes.size()> first_seconds;  // which connects the links
  std::array<double, kBytes.size()> later_seconds;
  double waiting_seconds;  // of processor time, in all threads
  double mib;
  double descriptors;
};

struct Shared {
  pthread_barrier_t barrier;
  ncclUniqueId id;
  std::array<Costs, kMostRanks> costs;
};

void check(ncclResult_t result) {
  if (result != ncclSuccess) fail(Status::system_error, "{}", ncclGetLastError(nullptr));
}

// Pages that several ranks map count for each in proportion.
double resident_mib() {
  std::ifstream file("/proc/self/smaps_rollup");
  std::string word;
  while (file >> word && word != "Pss:") continue;
  double kib = 0;
  if (!(file >> kib)) fail(Status::system_error, "the kernel does not tell this process's memory");
  return kib / 1024;
}

void play(Shared& shared, int rank, int ranks) {
  const auto timed = [&](const auto& action) {
    ::pthread_barrier_wait(&shared.barrier);
    const auto start = std::chrono::steady_clock::now();
    check(action());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  Costs& costs = shared.costs.at(rank);
  if (rank == 0) check(ncclGetUniqueId(&shared.id));
  ncclComm_t comm = nullptr;
  costs.init_seconds = timed([&] { return ncclCommInitRank(&comm, ranks, shared.id, rank); });

  for (std::size_t size = 0; size < kBytes.size(); ++size) {
    std::vector<int> values(kBytes.at(size) / sizeof(int));
    for (double* seconds : {&costs.first_seconds.at(size), &costs.later_seconds.at(size)}) {
      std::ranges::fill(values, rank + 1);
      *seconds = timed([&] {
        return ncclAllReduce(values.data(), values.data(), values.size(), ncclInt32, ncclSum, comm, nullptr);
      });
      if (std::ranges::count(values, ranks * (ranks + 1) / 2) != std::ssize(values))
        fail(Status::internal_error, "the sum is wrong");
    }
  }

  ::pthread_barrier_wait(&shared.barrier);
  const std::clock_t before = std::clock();
  if (rank == 0) std::this_thread::sleep_for(kLateness);
  int value = 1;
  check(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr));
  costs.waiting_seconds = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  if (value != ranks) fail(Status::internal_error, "the sum is wrong");

  ::pthread_barrier_wait(&shared.barrier);
  costs.mib = resident_mib();
  // Less the one that lists them.
  costs.descriptors =
      static_cast<double>(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}) - 1);
  ::pthread_barrier_wait(&shared.barrier);
  check(ncclCommDestroy(comm));
}

// NOLINTBEGIN(concurrency-mt-unsafe): a new process has one thread
void become(Shared& shared, int rank, int ranks, int ranks_per_host) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit limit = {kDescriptorLimit, kDescriptorLimit};
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) fail_errno("cannot limit the descriptors");
  ::setenv("TUTTI_BACKEND", "cpu", 1);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  ::setenv("NCCL_HOSTID", fmt::format("host{}", rank / ranks_per_host).c_str(), 1);
  play(shared, rank, ranks);
}
// NOLINTEND(concurrency-mt-unsafe)

void report(const std::vector<Costs>& all) {
  const auto line = [&](const std::string& name, double factor, const auto& of) {
    double sum = 0;
    double most = 0;
    for (const Costs& costs : all) {
      sum += of(costs);
      most = std::max(most, of(costs));
    }
    fmt::print("{:<36}{:>10.1f}{:>10.1f}\n", name, factor * sum / static_cast<double>(all.size()),
               factor * most);
  };
  fmt::print("{:<36}{:>10}{:>10}\n", "Per rank", "mean", "most");
  line("init, ms", 1e3, [](const Costs& costs) { return costs.init_seconds; });
  for (std::size_t size = 0; size < kBytes.size(); ++size) {
    const std::string call = fmt::format("all-reduce of {} KiB, ms", kBytes.at(size) >> 10U);
    line("first " + call, 1e3, [&](const Costs& costs) { return costs.first_seconds.at(size); });
    line("second " + call, 1e3, [&](const Costs& costs) { return costs.later_seconds.at(size); });
  }
  line("processor ms in a wait of 1 s", 1e3, [](const Costs& costs) { return costs.waiting_seconds; });
  line("memory, MiB", 1, [](const Costs& costs) { return costs.mib; });
  line("descriptors", 1, [](const Costs& costs) { return costs.descriptors; });
}

int count_in(const char* text) {
  char* end = nullptr;
  const long count = std::strtol(text, &end, 10);
  if (*end != '\0' || count < 1 || count > kMostRanks)
    fail(Status::invalid_argument, "'{}' is no number from 1 to {}", text, kMostRanks);
  return static_cast<int>(count);
}

void run(int ranks, int ranks_per_host) {
  void* pages = ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail_errno("cannot share memory with the ranks");
  Shared& shared = *new (pages) Shared;
  pthread_barrierattr_t between_processes;
  ::pthread_barrierattr_init(&between_processes);
  ::pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  ::pthread_barrier_init(&shared.barrier, &between_processes, ranks);

  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = ::fork();
    if (child < 0) fail_errno("cannot start rank {}", rank);
    if (child == 0) return become(shared, rank, ranks, ranks_per_host);
  }
  for (int status = 0; ::wait(&status) > 0;) {
    if (status != 0) fail(Status::remote_error, "a rank has failed");
  }
  fmt::print("{} CPU ranks, {} to a host, on {} cores\n", ranks, ranks_per_host,
             ::sysconf(_SC_NPROCESSORS_ONLN));
  report({shared.costs.begin(), shared.costs.begin() + ranks});
}

}  // namespace
}  // namespace tutti

int main(int argc, char** argv) {
  try {
    if (argc != 2 && argc != 3)
      tutti::fail(tutti::Status::invalid_argument, "usage: many_ranks RANKS [RANKS_PER_HOST]");
    tutti::run(tutti::count_in(argv[1]), tutti::count_in(argv[argc - 1]));
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
