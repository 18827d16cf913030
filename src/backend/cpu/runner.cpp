#include "backend/cpu/runner.hpp"

#include <algorithm>
#include <array>
#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "base/backoff.hpp"
#include "base/immovable.hpp"
#include "base/thread.hpp"
#include "kernels/kernel.hpp"
#include "kernels/shortcuts.hpp"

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

void run_blocks(const kernels::Launch& launch, const kernels::Threads& threads, kernels::Scratch& scratch,
                const std::function<bool()>& meanwhile) {
  const DefaultArithmetic arithmetic;
  const auto& preamble = *reinterpret_cast<const kernels::Preamble*>(launch.program);
  kernels::Pass pass = preamble.pass;
  const auto fetch = [&] { return launch.program; };
  // The blocks that a shortcut has not finished. Only programs of one rank have shortcuts.
  const bool has_shortcut = preamble.shortcut != kernels::Shortcut::none;
  std::array<kernels::Start, kernels::kMaxChannels> starts;
  int blocks = has_shortcut ? 0 : launch.blocks;
  for (int block = 0; has_shortcut && block < launch.blocks; ++block) {
    starts[blocks] = {block};
    if (!kernels::try_shortcut(threads, scratch, launch.program, starts[blocks], fetch)) ++blocks;
  }
  if (blocks == 0) return;
  int idle_passes = 0;
  for (Backoff backoff;; pass.resumes = true) {
    pass.quiet = !pass.may_yield && !threads.any(backoff.is_long());
    bool finished = true;
    bool moved = false;
    for (int block = 0; block < blocks; ++block) {
      const kernels::Start start = has_shortcut ? starts[block] : kernels::Start{block};
      const kernels::Progress progress =
          kernels::run_block(threads, scratch, launch.program, start, pass, fetch);
      finished = finished && progress.finished;
      moved = moved || progress.moved;
    }
    if (finished || pass.may_yield) return;
    if (meanwhile && !backoff.is_long()) moved = meanwhile() || moved;
    idle_passes = moved ? 0 : std::min(idle_passes + 1, kSpinningPasses);
    moved || (idle_passes < kSpinningPasses && !Crowding::is_likely()) ? backoff.reset()
                                                                       : Crowding::wait(backoff);
  }
}

}  // namespace

void run(const kernels::Launch& launch, const std::function<bool()>& meanwhile) {
  kernels::Scratch scratch;
  const int count = launch.host_threads;
  if (count == 1) {
    // Only the full algorithms give up the core.
    const bool hurries =
        Crowding::is_likely() &&
        reinterpret_cast<const kernels::Preamble*>(launch.program)->shortcut == kernels::Shortcut::errands;
    return run_blocks(launch, hurries ? kernels::Threads::hurried() : kernels::Threads(), scratch, meanwhile);
  }

  kernels::Quorum quorum(count);
  std::vector<std::thread> others;
  for (int index = 1; index < count; ++index) {
    others.push_back(start_thread("tutti block", [&, index] {
      run_blocks(launch, {index, count, quorum}, scratch, {});
    }));
  }
  run_blocks(launch, {0, count, quorum}, scratch, meanwhile);
  for (std::thread& other : others) other.join();
}

}  // namespace tutti::cpu
