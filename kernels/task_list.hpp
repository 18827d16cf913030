// Runs a task list, which abi/program.hpp describes.
//
// A block sweeps over its strands. It gives a turn to each task that may run, and the task keeps the block
// until it ends or has to wait. All that the block remembers between sweeps is in the list's words.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/program_runner.hpp"

namespace tutti::kernels {

// Where a block is in a sweep. It has no padding, which clang would copy through an AMD GPU's scratch memory.
struct TaskCursor {
  TaskWords words;
  std::uint32_t strand;
  std::uint32_t word;  // that holds the strand's progress
  std::uint32_t progress;
  std::uint32_t idle_sweeps;  // that have ended since a task last moved
  std::uint32_t has_moved;
  std::uint32_t has_finished;
};

class TaskList {
 public:
  TUTTI_INLINE TaskList(const std::byte* program, int block, TaskCursor& at)
      : list_(*reinterpret_cast<const TaskListProgram*>(program)), block_(block), at_(at) {}

  TUTTI_INLINE void begin_sweep() {
    at_.words = {list_.words, load_word(list_.words + block_) + 1};
    at_.strand = list_.first_strands[block_];
    at_.has_moved = 0;
    at_.has_finished = 1;
  }

  // Finds the next task of the sweep that may run, and returns the size of its program in words, or 0 at the
  // end. A `quiet` task does not report its waits.
  [[nodiscard]] TUTTI_INLINE int find(Turn& turn, bool quiet) {
    TUTTI_NO_UNROLL
    for (; at_.strand < list_.first_strands[block_ + 1]; ++at_.strand) {
      const Strand strand = list_.strands[at_.strand];
      at_.word = strand.word;
      at_.progress = static_cast<std::uint32_t>(at_.words.look_up(at_.word));
      if (at_.progress / 2 == strand.tasks) continue;
      const Task task = list_.tasks[strand.first_task + at_.progress / 2];
      const bool has_begun = at_.progress % 2 != 0;
      // Written as a second condition, the test of the waits makes clang 22 return another task's size.
      const bool is_free = has_waited(task.first_wait, has_begun ? 0 : task.waits);
      if (is_free && (at_.has_finished != 0 || !strand.is_last)) {
        turn = {task.program, {strand.block}, {.resumes = true, .quiet = quiet, .is_task = true},
                &at_.words,   list_.weight,   has_begun};
        return task.words;
      }
      at_.has_finished = 0;
    }
    return 0;
  }

  // Takes the outcome of that task's turn. A strand keeps the block until one of its tasks has to wait.
  TUTTI_INLINE void note(Progress progress) {
    const bool finished = progress == Progress::finished;
    if (finished) release_fence();  // pairs with look_up
    on_one_lane([&] {
      store_word(at_.words.words + at_.word, at_.words.stamped((at_.progress | 1) + (finished ? 1 : 0)));
    });
    warp_sync();
    at_.has_moved |= progress != Progress::none ? 1 : 0;
    at_.has_finished &= finished ? 1 : 0;
    at_.strand += finished ? 0 : 1;
  }

  [[nodiscard]] TUTTI_INLINE Progress end_sweep() {
    at_.idle_sweeps = at_.has_moved != 0 ? 0 : least(at_.idle_sweeps + 1, 1U << 30);
    if (at_.has_finished != 0) on_one_lane([&] { store_word(at_.words.words + block_, at_.words.run); });
    return at_.has_finished != 0 ? Progress::finished : at_.has_moved != 0 ? Progress::some : Progress::none;
  }

  // A whole sweep, for a host that reads the programs where they lie.
  TUTTI_INLINE Progress sweep(CopyQueue& queue, bool quiet) {
    begin_sweep();
    for (Turn turn{}; find(turn, quiet) != 0;) note(take_turn<Kernel::general>(queue, turn));
    return end_sweep();
  }

 private:
  [[nodiscard]] TUTTI_INLINE bool has_waited(std::uint32_t first, std::uint32_t count) const {
    const auto is_early = [&](int lane) {
      bool early = false;
      TUTTI_NO_UNROLL
      for (std::uint32_t i = lane; i < count; i += kLanes) {
        const TaskWait wait = list_.waits[first + i];
        early |= at_.words.look_up(wait.word) < wait.progress;
      }
      return early;
    };
    return lanes_where(first_lanes(static_cast<int>(least<std::uint32_t>(count, kLanes))), is_early) == 0;
  }

  const TaskListProgram& list_;
  int block_;
  TaskCursor& at_;
};

}  // namespace tutti::kernels
