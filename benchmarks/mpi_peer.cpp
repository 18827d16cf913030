// Times MPI's collectives as `tutti bench` times those of CPU ranks, and checks their results.
//
//   mpirun -n RANKS mpi_peer BYTES...
//
// Each line that it prints is: collective, bytes in a rank's larger buffer, microseconds, wrong elements.
// It needs nothing but mpicxx, so that it can be built where the MPI is.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace {

// The figures of src/cli/bench/rank.cpp.
constexpr double kBatchBytes = 512 << 20;
constexpr double kBatchCalls = 128;
constexpr double kBatchSeconds = 0.05;
constexpr double kFewestIterations = 3;
constexpr int kBatches = 5;

constexpr std::size_t kPage = 4096;
constexpr int kRoot = 0;

struct Collective {
  const char* name;
  bool reduces;
  bool wide_input;  // the buffer holds `count` elements for each rank
  bool wide_output;
  int (*call)(float* input, float* output, int count, int rank);
};

constexpr std::array<Collective, 5> kCollectives{{
    {"all_reduce", true, false, false,
     [](float* in, float* out, int count, int /*rank*/) {
       return MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
     }},
    {"all_gather", false, false, true,
     [](float* in, float* out, int count, int /*rank*/) {
       return MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
     }},
    {"reduce_scatter", true, true, false,
     [](float* in, float* out, int count, int /*rank*/) {
       return MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
     }},
    {"broadcast", false, false, false,
     [](float* in, float* out, int count, int rank) {
       return MPI_Bcast(rank == kRoot ? in : out, count, MPI_FLOAT, kRoot, MPI_COMM_WORLD);
     }},
    {"all_to_all", false, true, true,
     [](float* in, float* out, int count, int /*rank*/) {
       return MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
     }},
}};

using Buffer = std::unique_ptr<float[], void (*)(void*)>;

Buffer allocate(std::size_t bytes) {
  Buffer buffer(static_cast<float*>(std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage)), std::free);
  if (!buffer) {
    std::fprintf(stderr, "mpi_peer: no memory for %zu bytes\n", bytes);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  return buffer;
}

class Rank {
 public:
  explicit Rank(std::size_t largest_bytes) : input_(nullptr, std::free), output_(nullptr, std::free) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    input_ = allocate(std::max(largest_bytes, ranks_ * sizeof(float)));
    output_ = allocate(std::max(largest_bytes, ranks_ * sizeof(float)));
  }

  // Returns whether the results were right.
  bool measure(const Collective& collective, std::size_t size) {
    const std::size_t unit = sizeof(float) * (collective.wide_input || collective.wide_output ? ranks_ : 1);
    collective_ = collective;
    count_ = std::max<std::size_t>(size / unit, 1);
    unsigned long wrong = count_wrong();

    const double calls = std::min(kBatchCalls, kBatchBytes / static_cast<double>(count_ * unit));
    const double affordable = kBatchSeconds / std::max(std::min(time(1), time(1)), 1e-9);
    const int iterations = static_cast<int>(std::max(kFewestIterations, std::min(calls, affordable)));
    time(iterations);
    std::array<double, kBatches> times{};
    for (double& seconds : times) seconds = time(iterations) / iterations;
    std::sort(times.begin(), times.end());

    wrong += count_wrong();
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank_ == 0)
      std::printf("%s %zu %.4f %lu\n", collective.name, count_ * unit, times[kBatches / 2] * 1e6, wrong);
    return wrong == 0;
  }

 private:
  // That of the slowest rank.
  double time(int iterations) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int iteration = 0; iteration < iterations; ++iteration) call();
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
  }

  void call() { collective_.call(input_.get(), output_.get(), static_cast<int>(count_), rank_); }

  // Small integers, whose sums are exact, with a prime period.
  [[nodiscard]] float given(int rank, std::size_t index) const {
    return static_cast<float>((index + seed_ + static_cast<std::size_t>(rank) * 37) % 2039);
  }

  [[nodiscard]] float expected(std::size_t part, std::size_t index) const {
    const std::size_t at = (collective_.wide_input ? rank_ * count_ : 0) + index;
    if (!collective_.reduces) return given(collective_.wide_output ? static_cast<int>(part) : kRoot, at);
    float sum = 0;
    for (int rank = 0; rank < ranks_; ++rank) sum += given(rank, at);
    return sum;
  }

  // Makes one call on new inputs.
  unsigned long count_wrong() {
    ++seed_;
    const std::size_t parts = collective_.wide_output ? ranks_ : 1;
    for (std::size_t i = 0; i < count_ * (collective_.wide_input ? ranks_ : 1); ++i)
      input_[i] = given(rank_, i);
    std::fill_n(output_.get(), count_ * parts, -1.0F);
    call();
    const bool is_source = !collective_.reduces && !collective_.wide_output && rank_ == kRoot;
    const float* result = is_source ? input_.get() : output_.get();
    unsigned long wrong = 0;
    for (std::size_t part = 0; part < parts; ++part) {
      for (std::size_t i = 0; i < count_; ++i) wrong += *result++ != expected(part, i) ? 1 : 0;
    }
    return wrong;
  }

  int rank_ = 0;
  int ranks_ = 1;
  Buffer input_;
  Buffer output_;
  Collective collective_ = kCollectives.front();
  std::size_t count_ = 1;
  std::size_t seed_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::size_t> sizes;
  for (int index = 1; index < argc; ++index) {
    char* end = nullptr;
    const long long size = std::strtoll(argv[index], &end, 10);
    sizes.push_back(*end == '\0' && size > 0 && size <= INT_MAX ? size : 0);
  }
  std::sort(sizes.begin(), sizes.end());
  if (sizes.empty() || sizes.front() == 0) {
    std::fprintf(stderr, "usage: mpi_peer BYTES..., each a number from 1 to %d\n", INT_MAX);
    return 2;
  }

  MPI_Init(&argc, &argv);
  Rank rank(sizes.back());
  bool right = true;
  for (const Collective& collective : kCollectives) {
    for (const std::size_t size : sizes) right = rank.measure(collective, size) && right;
  }
  MPI_Finalize();
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
