#include "backend/cpu/runner.hpp"

#include <algorithm>
#include <array>
#include <cfenv>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "base/backoff.hpp"
#include "base/immovable.hpp"
#include "base/thread.hpp"
#include "kernels/fast_paths/fast_paths.hpp"
#include "kernels/task_list.hpp"

namespace tutti::cpu {
namespace {

// A few microseconds, in which a peer that has a core usually answers. Giving up the core costs about as
// much.
constexpr int kSpinningPasses = 64;

// Whether other threads wanted this one's core when it last gave it up. Spinning would then only keep the
// peers from running. A yield that nobody takes up returns sooner than two switches of thread could.
class Crowding {
 public:
  [[nodiscard]] static bool is_likely() { return credit_ > 0; }

  static void wait(Backoff& backoff) {
    const auto start = std::chrono::steady_clock::now();
    backoff.give_way();
    if (backoff.is_long()) return;
    credit_ = std::chrono::steady_clock::now() - start > kTwoSwitches ? kMemory : std::max(credit_ - 1, 0);
  }

 private:
  static constexpr std::chrono::nanoseconds kTwoSwitches{1500};
  // In yields, since the scheduler passes over many even on a crowded core.
  static constexpr int kMemory = 16;
  static inline thread_local int credit_ = 0;
};

// Rounds to nearest, keeps denormals and raises no trap, whatever the caller has chosen.
class DefaultArithmetic : Immovable {
 public:
#if defined(__x86_64__)
  // The standard's way also saves the x87 unit, which takes longer than a small collective.
  DefaultArithmetic() { _mm_setcsr(kDefault | (saved_ & kRaised)); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kDefault = 0x1F80;
  static constexpr unsigned kRaised = 0x3F;
  unsigned saved_ = _mm_getcsr();
#else
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

// Between two passes over a launch's blocks or tasks.
class Pacing {
 public:
  Pacing(const std::function<bool()>& meanwhile, kernels::Stopwatch* stopwatch)
      : meanwhile_(meanwhile), stopwatch_(stopwatch) {}

  // Whether the wait is still too short to be a stall.
  [[nodiscard]] bool is_quiet() const { return !backoff_.is_long(); }

  void rest(bool moved) {
    if (meanwhile_ && !backoff_.is_long()) moved = meanwhile_() || moved;
    idle_passes_ = moved ? 0 : std::min(idle_passes_ + 1, kSpinningPasses);
    if (moved || (idle_passes_ < kSpinningPasses && !Crowding::is_likely())) {
      is_waiting_ = false;
      return backoff_.reset();
    }
    // One thread runs all blocks, so its waits count as those of channel 0.
    if (stopwatch_ != nullptr && !std::exchange(is_waiting_, true))
      kernels::note_waiting(*stopwatch_, 0, true);
    Crowding::wait(backoff_);
    if (stopwatch_ != nullptr) kernels::note_waiting(*stopwatch_, 0, false);
  }

 private:
  const std::function<bool()>& meanwhile_;
  kernels::Stopwatch* stopwatch_;
  bool is_waiting_ = false;
  Backoff backoff_;
  int idle_passes_ = 0;
};

// What a GPU's block has in shared memory.
struct SharedMemory {
  kernels::FastPathMemory fast_path;
  kernels::CopyRing ring;
};

using kernels::Progress;

// The list has one block.
void run_tasks(kernels::CopyQueue& queue, const std::byte* program, Pacing& pacing) {
  kernels::TaskCursor at{};
  kernels::TaskList tasks(program, 0, at);
  for (Progress progress; (progress = tasks.sweep(queue, pacing.is_quiet())) != Progress::finished;)
    pacing.rest(progress == Progress::some);
}

// Gives the blocks turns until all have finished. start_of(i) says where the i-th begins.
template <class StartOf>
void take_turns(kernels::CopyQueue& queue, const kernels::Launch& launch, int blocks, StartOf start_of,
                Pacing& pacing) {
  for (kernels::Pass pass = launch.preamble().pass;; pass.resumes = true) {
    pass.quiet = !pass.may_yield && pacing.is_quiet();
    bool finished = true;
    bool moved = false;
    for (int block = 0; block < blocks; ++block) {
      const Progress progress =
          kernels::take_turn<kernels::Kernel::general>(queue, {launch.program, start_of(block), pass});
      finished = finished && progress == Progress::finished;
      moved = moved || progress == Progress::some;
    }
    if (finished || pass.may_yield) return;
    pacing.rest(moved);
  }
}

void run_blocks(const kernels::Launch& launch, const kernels::Threads& threads, SharedMemory& shared,
                const std::function<bool()>& meanwhile) {
  const DefaultArithmetic arithmetic;
  const kernels::Preamble& preamble = launch.preamble();
  // The blocks that a fast path has not finished. Only programs of one rank have fast paths.
  const bool has_fast_path = preamble.fast_path != kernels::FastPath::none;
  std::array<kernels::Start, kernels::kMaxChannels> starts;
  int blocks = has_fast_path ? 0 : launch.blocks;
  for (int block = 0; has_fast_path && block < launch.blocks; ++block) {
    starts[blocks] = {block};
    if (!kernels::try_fast_path(threads, shared.fast_path, launch.program, starts[blocks],
                                [&] { return launch.program; }))
      ++blocks;
  }
  if (blocks == 0) return;
  shared.ring.init(threads);
  kernels::run_roles<kernels::Kernel::general>(threads, shared.ring, [&](kernels::CopyQueue& queue) {
    Pacing pacing(meanwhile, preamble.timing.stopwatch);
    if (preamble.is_task_list) return run_tasks(queue, launch.program, pacing);
    take_turns(
        queue, launch, blocks,
        [&](int block) { return has_fast_path ? starts[block] : kernels::Start{block}; }, pacing);
  });
}

void run_on_threads(const kernels::Launch& launch, const std::function<bool()>& meanwhile) {
  SharedMemory shared;
  const int count = launch.host_threads;
  if (count == 1) {
    // Only the general path gives up the core.
    const bool hurries = Crowding::is_likely() && launch.preamble().fast_path == kernels::FastPath::p2p_fast;
    return run_blocks(launch, hurries ? kernels::Threads::hurried() : kernels::Threads(), shared, meanwhile);
  }

  kernels::Quorum quorum(count);
  std::vector<std::thread> others;
  for (int index = 1; index < count; ++index)
    others.push_back(start_thread("tutti block", [&, index] {
      run_blocks(launch, {index, count, quorum}, shared, {});
    }));
  run_blocks(launch, {0, count, quorum}, shared, meanwhile);
  for (std::thread& other : others) other.join();
}

}  // namespace

void run(const kernels::Launch& launch, const std::function<bool()>& meanwhile) {
  kernels::Lap lap{};
  kernels::begin_lap({}, launch.preamble(), 0, lap);
  run_on_threads(launch, meanwhile);
  kernels::end_lap({}, launch.preamble(), 0, lap);
}

}  // namespace tutti::cpu
