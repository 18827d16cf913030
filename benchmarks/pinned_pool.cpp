// Times the warm pinned pool against the runtime's own pinned allocation, on mixed sizes from 8 threads.
// TUTTI_BACKEND chooses the back end.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <future>
#include <memory>
#include <random>
#include <vector>

#include "benchmarks/device.hpp"
#include "memory/pinned_pool.hpp"

namespace tutti {
namespace {

constexpr int kThreads = 8;
constexpr int kLivePerThread = 16;
constexpr int kRuns = 5;
// Enough that starting the threads takes a small part of a run.
constexpr int kRuntimeRounds = 200;
constexpr int kPoolRounds = 20'000;

// From 512 bytes to 4 MiB, each doubling as likely as the next.
std::size_t mixed_size(std::minstd_rand& random) {
  const std::size_t least = std::size_t{512} << (random() % 13);
  return least + random() % least;
}

// The wall time for one allocation and its free. Each thread replaces its live pieces in random order.
template <class Allocate>
double microseconds_per_pair(int rounds, const Allocate& allocate) {
  const auto work = [&](int seed) {
    std::minstd_rand random(seed);
    std::array<decltype(allocate(0)), kLivePerThread> live;
    for (int round = 0; round < rounds; ++round)
      live.at(random() % live.size()) = allocate(mixed_size(random));
  };
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::future<void>> threads;
  for (int seed = 1; seed <= kThreads; ++seed) threads.push_back(std::async(std::launch::async, work, seed));
  for (auto& thread : threads) thread.get();
  const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / (kThreads * rounds);
}

template <class Allocate>
double report_warm_median(const char* name, int rounds, const Allocate& allocate) {
  microseconds_per_pair(rounds, allocate);
  std::array<double, kRuns> times{};
  for (double& time : times) time = microseconds_per_pair(rounds, allocate);
  std::ranges::sort(times);
  fmt::print("{:<14}{:>10.2f} us per allocation and free ({:.2f} to {:.2f})\n", name, times[kRuns / 2],
             times.front(), times.back());
  return times[kRuns / 2];
}

struct FreeRaw {
  void operator()(std::byte* host) const { memory::PinnedPool::free_anywhere(host); }
};

void run() {
  const Settings settings = Settings::read();
  gpu::Device& device = benchmark_device(settings);
  memory::PinnedPool& pool = memory::PinnedPool::of(device, settings);
  fmt::print("{} ({}), {} threads, 512 B to 4 MiB, median of {} runs\n", device.info().name,
             gpu::name_of(device.info().vendor), kThreads, kRuns);

  // The runtime's memory comes zeroed and tuttiHostAlloc's does not, so the pool is timed both ways.
  const double runtime = report_warm_median("runtime", kRuntimeRounds, [&](std::size_t bytes) {
    return device.allocate(bytes, gpu::MemoryKind::pinned);
  });
  const double zeroed = report_warm_median(
      "pool, zeroed", kRuntimeRounds, [&](std::size_t bytes) { return pool.allocate(bytes, "a benchmark"); });
  const double raw = report_warm_median("pool", kPoolRounds, [&](std::size_t bytes) {
    return std::unique_ptr<std::byte, FreeRaw>(pool.allocate_raw(bytes).host);
  });

  const memory::PoolStats stats = pool.stats();
  fmt::print("The pool reserved {} MiB ({} pageable) for a peak of {} MiB.\n", stats.reserved >> 20U,
             stats.pageable >> 20U, stats.peak >> 20U);
  fmt::print("It is {:.0f} times as fast as the runtime, and {:.1f} times when it zeroes too.\n",
             runtime / raw, runtime / zeroed);
}

}  // namespace
}  // namespace tutti

int main() {
  try {
    tutti::run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
