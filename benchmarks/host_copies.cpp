// Times bare copies from the device to pinned host memory and back. Both at once are what a send through
// shared memory does when its two ranks share a GPU. TUTTI_BACKEND chooses the back end.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <memory>

#include "benchmarks/device.hpp"

namespace tutti {
namespace {

constexpr std::size_t kBytes = std::size_t{256} << 20;
constexpr int kRuns = 7;

class Copy {
 public:
  Copy(gpu::Device& device, gpu::MemoryKind from, gpu::MemoryKind to)
      : device_(device),
        from_(device.allocate(kBytes, from)),
        to_(device.allocate(kBytes, to)),
        stream_(device.create_stream()) {}

  void start() const { device_.copy(to_->data(), from_->data(), kBytes, stream_->handle()); }
  void finish() const { device_.synchronize(stream_->handle()); }

 private:
  gpu::Device& device_;
  std::unique_ptr<gpu::Memory> from_;
  std::unique_ptr<gpu::Memory> to_;
  std::unique_ptr<gpu::Stream> stream_;
};

void report(const char* name, std::initializer_list<const Copy*> copies) {
  std::array<double, kRuns> seconds{};
  for (double& time : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (const Copy* copy : copies) copy->start();
    for (const Copy* copy : copies) copy->finish();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  const double median = seconds[kRuns / 2];
  fmt::print("{:<14}{:>10.0f} us{:>8.1f} GB/s each way\n", name, median * 1e6, kBytes / median / 1e9);
}

void run() {
  gpu::Device& device = benchmark_device(Settings::read());
  fmt::print("{} ({}), {} MiB, median of {} runs\n", device.info().name, gpu::name_of(device.info().vendor),
             kBytes >> 20U, kRuns);
  const Copy out(device, gpu::MemoryKind::device, gpu::MemoryKind::pinned);
  const Copy in(device, gpu::MemoryKind::pinned, gpu::MemoryKind::device);
  report("to the host", {&out});
  report("from the host", {&in});
  report("both at once", {&out, &in});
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
