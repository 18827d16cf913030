#include "cli/bench/job.hpp"

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include "cli/bench/board.hpp"
#include "cli/bench/worker.hpp"
#include "cli/paths.hpp"
#include "cli/process.hpp"

namespace tutti::cli {
namespace {

using Clock = std::chrono::steady_clock;

const char* name_of(Phase phase) {
  constexpr std::array kNames{"init", "a lone call", "graph capture", "the batches", "teardown"};
  return kNames.at(static_cast<std::size_t>(phase));
}

void post(Board& board, const Job& job) {
  board.library.assign(job.library);
  board.method = job.method;
  board.ranks = job.cells.front().ranks;
  if (job.launcher) board.local_rank = job.launcher->local_rank;
  board.cell_count = job.cells.size();
  std::ranges::copy(job.cells, board.cells.begin());
}

std::deque<Process> start_workers(const Job& job, const SharedBoard& board) {
  std::deque<Process> workers;
  const auto start = [&](int first_rank, int threads) {
    const Command command{program_path(), kWorkerCommand, std::to_string(board.descriptor()),
                          std::to_string(first_rank), std::to_string(threads)};
    workers.emplace_back(command, job.environment);
  };
  if (job.launcher) {
    start(job.launcher->rank, 1);
  } else if (job.processes) {
    for (int rank = 0; rank < board->ranks; ++rank) start(rank, 1);
  } else {
    start(0, board->ranks);
  }
  return workers;
}

// Returns why the job failed, or nothing.
std::string watch(const Job& job, const Board& board, std::deque<Process>& workers,
                  const std::function<void(std::size_t)>& progress) {
  std::size_t steps_seen = 0;
  Clock::time_point last_step = Clock::now();
  while (true) {
    std::size_t running = 0;
    for (Process& worker : workers) {
      worker.poll();
      const auto& ending = worker.ending();
      if (ending && ending->status != 0) {
        return fmt::format("a worker {} during {}", ending->text, name_of(board.phase));
      }
      if (!ending) ++running;
    }
    if (running == 0) return board.finished == job.cells.size() ? "" : "the workers left early";
    progress(board.finished);
    const std::size_t steps = board.finished + (board.started ? 1 : 0);
    if (std::exchange(steps_seen, steps) != steps) last_step = Clock::now();
    if (Clock::now() - last_step > std::chrono::duration<double>(job.timeout)) {
      return fmt::format("hung during {}: nothing finished in {} s (--timeout)", name_of(board.phase),
                         job.timeout);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace

Environment worker_environment(Environment settings, std::optional<Launcher>& launcher) {
  // Streams that share a hardware queue run in turn, which ranks on one GPU cannot.
  suggest(settings, "CUDA_DEVICE_MAX_CONNECTIONS", "32");
  if (launcher) {
    settings.merge(launcher->next_meeting());
  } else {
    suggest(settings, "NCCL_SOCKET_IFNAME", "lo");
  }
  return settings;
}

JobOutcome run_job(const Job& job, const std::function<void(std::size_t)>& progress) {
  const SharedBoard board;
  post(*board, job);
  JobOutcome outcome;
  {
    std::deque<Process> workers = start_workers(job, board);
    outcome.failure = watch(job, *board, workers, progress);
  }
  if (*board->failure.get() != '\0') outcome.failure = board->failure.get();
  if (board->started) {
    outcome.start = {board->device.get(),  board->devices,       board->graphs, board->version,
                     board->start_seconds, board->backend.get(), board->hosts};
  }
  outcome.samples.assign(board->results.begin(), board->results.begin() + board->finished.load());
  return outcome;
}

}  // namespace tutti::cli
