// The kernels for NVIDIA's and AMD's GPUs. The back ends find them by name, and load them all at init.
#include "abi/entry.hpp"
#include "kernels/fast_paths/fast_paths.hpp"
#include "kernels/task_list.hpp"

namespace tutti::kernels {

// Copies a program to shared memory, with all of a thread's loads in flight together. Reading it piece by
// piece would miss a cache each time.
template <int Depth>
TUTTI_INLINE const std::byte* fetch(Team team, GpuProgram& nearby, const std::byte* program, int words) {
  TUTTI_NO_UNROLL
  for (int first = team.index; first < words; first += Depth * team.count) {
    std::uint64_t loaded[Depth];
    unrolled<Depth>(
        [&](int i) { loaded[i] = load_aligned_word(program, least(first + i * team.count, words - 1)); });
    unrolled<Depth>([&](int i) {
      if (first + i * team.count < words) store_aligned_word(nearby.bytes, first + i * team.count, loaded[i]);
    });
  }
  return nearby.bytes;
}

// Brings what the control warp reads first into the cache, a sector for each thread, while the program is on
// its way.
TUTTI_INLINE void prefetch_state(const Part& part) {
  constexpr int kSector = 32;
  constexpr int kTableSectors = divide_up<int>(sizeof(Tables), kSector);
  const int channel = (part.first_channel + block_index()) % kMaxChannels;
  const int sector = thread_index() - 3;
  std::size_t offset = offsetof(RankState, tables) + sector * kSector;
  if (sector == -1) offset = offsetof(RankState, channels) + channel * sizeof(ChannelState);
  if (sector == -2) offset = offsetof(RankState, sequences) + channel * sizeof(Sequence);
  if (sector == -3) offset = offsetof(RankState, exchanges) + channel * sizeof(ExchangeState);
  if (sector < kTableSectors) warm_cache(reinterpret_cast<const std::byte*>(part.state) + offset);
}

// A task's waits are short, so it reports them to the host only after this many sweeps in which none moved.
constexpr std::uint32_t kQuietSweeps = 32;

// Programs and tasks share one call of take_turn, which is much of the kernel's code. It needs every
// register, so a list's cursor waits in shared memory meanwhile.
TUTTI_INLINE void run_program_or_tasks(CopyQueue& queue, const std::byte* program, GpuProgram& nearby) {
  __shared__ TaskCursor parked;
  const Preamble& preamble = *reinterpret_cast<const Preamble*>(program);
  Progress progress = Progress::none;
  for (bool is_first = true;; is_first = false) {
    Turn turn = {nearby.bytes, {block_index()}, preamble.pass};
    if (preamble.is_task_list) [[unlikely]] {
      TaskCursor at = is_first ? TaskCursor{} : parked;
      TaskList tasks(program, block_index(), at);
      is_first ? tasks.begin_sweep() : tasks.note(progress);
      int words = 0;
      while ((words = tasks.find(turn, at.idle_sweeps < kQuietSweeps)) == 0) {
        if (tasks.end_sweep() == Progress::finished) return;
        if (at.idle_sweeps > 0) relax();
        tasks.begin_sweep();
      }
      turn.program = fetch<8>(own_warp(), nearby, turn.program, words);
      warp_sync();
      on_one_lane([&] { parked = at; });
      warp_sync();
    }
    turn.task_words = &parked.words;
    progress = take_turn<Kernel::general>(queue, turn);
    if (!preamble.is_task_list) [[likely]]
      return;
  }
}

// For small calls. All threads run a fast path together, and the general path takes over if that gives up.
extern "C" TUTTI_KERNEL(kNarrowBlockThreads) void tutti_latency_kernel(TUTTI_BY_VALUE GpuProgram argument) {
  const std::byte* program = in_place(argument).bytes;
  const Preamble& preamble = *reinterpret_cast<const Preamble*>(program);
  __shared__ FastPathMemory fast_path_memory;
  __shared__ CopyRing ring;
  __shared__ GpuProgram nearby;
  __shared__ Lap lap;
  const Threads threads;
  await_previous_kernel();
  begin_lap(threads, preamble, block_index(), lap);
  const auto fetch_program = [&] {
    return fetch<2>(whole(threads), nearby, generic(program), preamble.words);
  };
  Start start = {block_index()};
  if (!try_fast_path(threads, fast_path_memory, program, start, fetch_program)) [[unlikely]] {
    fetch_program();
    ring.init(threads);
    run_roles<Kernel::latency>(threads, ring, [&](CopyQueue& queue) TUTTI_INLINE_LAMBDA {
      take_turn<Kernel::latency>(queue, {nearby.bytes, start, preamble.pass});
    });
  }
  end_lap(threads, preamble, block_index(), lap);
}

// The other kernels have no fast path. control(queue, nearby) runs on the control warp.
template <Kernel K, class Control>
TUTTI_INLINE void run_block(const std::byte* program, Control control) {
  const Preamble& preamble = *reinterpret_cast<const Preamble*>(program);
  __shared__ CopyRing ring;
  __shared__ GpuProgram nearby;
  __shared__ Lap lap;
  const Threads threads = {block_threads(preamble)};
  // The first warps wait for the rank's state, and the others for the program.
  constexpr int kFirstFetcher = 64;
  if (threads.index() >= kFirstFetcher)
    fetch<3>({threads.index() - kFirstFetcher, threads.count() - kFirstFetcher}, nearby, generic(program),
             preamble.words);
  ring.init(threads);
  await_previous_kernel();
  begin_lap(threads, preamble, block_index(), lap);
  if (K == Kernel::direct || !preamble.is_task_list)
    prefetch_state(*reinterpret_cast<const Part*>(&preamble + 1));
  run_roles<K>(threads, ring, [&](CopyQueue& queue) TUTTI_INLINE_LAMBDA { control(queue, nearby); });
  end_lap(threads, preamble, block_index(), lap);
}

extern "C" TUTTI_KERNEL(kWideBlockThreads) void tutti_direct_kernel(TUTTI_BY_VALUE GpuProgram argument) {
  const std::byte* program = in_place(argument).bytes;
  run_block<Kernel::direct>(program, [&](CopyQueue& queue, GpuProgram& nearby) TUTTI_INLINE_LAMBDA {
    Pass pass = reinterpret_cast<const Preamble*>(program)->pass;
    pass.is_task = false;  // as a constant, it leaves out the code for tasks
    take_turn<Kernel::direct>(queue, {nearby.bytes, {block_index()}, pass});
  });
}

extern "C" TUTTI_KERNEL(kWideBlockThreads) void tutti_general_kernel(TUTTI_BY_VALUE GpuProgram argument) {
  const std::byte* program = in_place(argument).bytes;
  run_block<Kernel::general>(program, [&](CopyQueue& queue, GpuProgram& nearby) TUTTI_INLINE_LAMBDA {
    run_program_or_tasks(queue, program, nearby);
  });
}

}  // namespace tutti::kernels
