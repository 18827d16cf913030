// What no library can beat on one NVIDIA GPU that all ranks share: an empty kernel launched from a thread for
// each rank, and a kernel that only reads and writes the buffers of an all-reduce.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kBufferBytes = 256 << 20;
constexpr int kBatches = 5;

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "bare_kernels: %s\n", cudaGetErrorString(result));
  std::exit(EXIT_FAILURE);
}

__global__ void empty() {}

template <int Ranks>
__global__ void sum(const float4* inputs, float4* outputs) {
  constexpr std::size_t kPacks = kBufferBytes / sizeof(float4);
  const std::size_t at = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float4 total{};
  for (int rank = 0; rank < Ranks; ++rank) {
    const float4 next = inputs[rank * kPacks + at];
    total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
  }
  for (int rank = 0; rank < Ranks; ++rank) outputs[rank * kPacks + at] = total;
}

// The median over the batches of the slowest thread's microseconds for one `launch(stream)`.
template <class Launch>
float time_of(int threads, int iterations, Launch launch) {
  std::vector<std::array<float, kBatches + 1>> times(threads);
  std::barrier together(threads);
  std::vector<std::thread> running;
  for (auto& own : times) {
    running.emplace_back([&] {
      cudaStream_t stream = nullptr;
      std::array<cudaEvent_t, 2> events{};
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
      for (float& milliseconds : own) {
        together.arrive_and_wait();
        check(cudaEventRecord(events[0], stream));
        for (int i = 0; i < iterations; ++i) launch(stream);
        check(cudaEventRecord(events[1], stream));
        check(cudaStreamSynchronize(stream));
        check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
      }
      for (cudaEvent_t event : events) check(cudaEventDestroy(event));
      check(cudaStreamDestroy(stream));
    });
  }
  for (std::thread& thread : running) thread.join();
  // The first batch only warms up.
  std::array<float, kBatches> slowest{};
  for (const auto& own : times) {
    for (int batch = 0; batch < kBatches; ++batch) slowest[batch] = std::max(slowest[batch], own[batch + 1]);
  }
  std::ranges::sort(slowest);
  return slowest[kBatches / 2] * 1000 / iterations;
}

template <int Ranks>
void report() {
  constexpr int kThreads = 256;
  float4* buffers = nullptr;
  check(cudaMalloc(&buffers, 2 * Ranks * kBufferBytes));
  check(cudaMemset(buffers, 1, 2 * Ranks * kBufferBytes));
  const float launching =
      time_of(Ranks, 128, [](cudaStream_t stream) { empty<<<1, kThreads, 0, stream>>>(); });
  const float summing = time_of(1, 3, [&](cudaStream_t stream) {
    constexpr std::size_t kPacks = kBufferBytes / sizeof(float4);
    sum<Ranks><<<kPacks / kThreads, kThreads, 0, stream>>>(buffers, buffers + Ranks * kPacks);
  });
  check(cudaGetLastError());
  std::printf("%d ranks: %.1f us for an empty kernel, %.0f us for 256 MiB\n", Ranks, launching, summing);
  check(cudaFree(buffers));
}

}  // namespace

int main() {
  report<2>();
  report<4>();
  report<8>();
}
