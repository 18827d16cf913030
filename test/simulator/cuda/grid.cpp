// Does for the host build what kernels/kernel.cu does on a GPU. There a block spins while it waits. Here it
// returns, and goes on in the next pass.
#include "kernels/fast_paths/fast_paths.hpp"
#include "kernels/task_list.hpp"
#include "simulator/cuda/host_kernel.hpp"

namespace tutti::simulator {
namespace {

using namespace kernels;

struct alignas(64) BlockMemory {
  FastPathMemory fast_path;
  CopyRing ring;
  Lap lap;
  Start start;
  bool has_finished;
};

kernels::Progress run_general_path(BlockMemory& block, const std::byte* program, bool has_begun,
                                   bool is_quiet) {
  const Preamble& preamble = *reinterpret_cast<const Preamble*>(program);
  CopyQueue queue(block.ring, /*has_warps=*/false);
  TaskCursor at{};
  if (preamble.is_task_list) return TaskList(program, block.start.block, at).sweep(queue, is_quiet);
  Pass pass = preamble.pass;
  pass.resumes = pass.resumes || has_begun;
  pass.quiet = !pass.may_yield && is_quiet;
  const Turn turn = {program, block.start, pass};
  const kernels::Progress progress = preamble.kernel() == Kernel::direct
                                         ? take_turn<Kernel::direct>(queue, turn)
                                         : take_turn<Kernel::general>(queue, turn);
  return pass.may_yield ? kernels::Progress::finished : progress;
}

}  // namespace

std::size_t Grid::bytes_per_block() { return sizeof(BlockMemory); }

Progress Grid::pass(bool is_quiet) {
  const Preamble& preamble = *reinterpret_cast<const Preamble*>(program);
  const bool has_fast_path = preamble.fast_path != FastPath::none;
  bool has_moved = false;
  bool has_finished = true;
  for (int index = 0; index < blocks; ++index) {
    BlockMemory& block = reinterpret_cast<BlockMemory*>(memory)[index];
    if (!has_begun) {
      block.start = {index};
      begin_lap(Threads(), preamble, index, block.lap);
      block.has_finished = has_fast_path && try_fast_path(Threads(), block.fast_path, program, block.start,
                                                          [&] { return program; });
    }
    if (block.has_finished && !has_begun) end_lap(Threads(), preamble, index, block.lap);
    if (block.has_finished) continue;
    const kernels::Progress progress = run_general_path(block, program, has_begun, is_quiet);
    block.has_finished = progress == kernels::Progress::finished;
    if (block.has_finished) end_lap(Threads(), preamble, index, block.lap);
    has_moved = has_moved || progress != kernels::Progress::none;
    has_finished = has_finished && block.has_finished;
  }
  has_begun = true;
  return has_finished ? Progress::finished : has_moved ? Progress::some : Progress::none;
}

}  // namespace tutti::simulator
