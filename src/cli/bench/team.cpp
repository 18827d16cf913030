#include "cli/bench/team.hpp"

#include <chrono>
#include <set>
#include <thread>

namespace tutti::cli {

// The atomics are sequentially consistent, so it publishes all that ranks have put on the board before.
void LocalTeam::barrier() {
  const unsigned round = board_.round;
  if (++board_.arrivals == board_.ranks) {
    board_.arrivals = 0;
    ++board_.round;
    return;
  }
  // Ranks must leave together, and a sleeper wakes late. Waits before a batch are short.
  const auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(20);
  while (board_.round == round) {
    if (std::chrono::steady_clock::now() < patience) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

Sample LocalTeam::pool(const Sample& own) {
  board_.offers.at(rank_) = own;
  barrier();
  Sample all;
  for (int rank = 0; rank < board_.ranks; ++rank) all.include(board_.offers.at(rank));
  barrier();
  return all;
}

LaunchedTeam::LaunchedTeam(gpu::Device& device, gpu::StreamHandle stream, const Caller& caller, int rank,
                           int ranks)
    : device_(device),
      stream_(stream),
      caller_(caller),
      rank_(rank),
      ranks_(ranks),
      samples_(device.allocate(ranks * sizeof(Sample), gpu::MemoryKind::device)) {}

template <class Value>
std::vector<Value> LaunchedTeam::gather(const Value& own) {
  static_assert(sizeof(Value) <= sizeof(Sample));
  const Cell cell{.work = Work::all_gather, .type = DataType::uint8, .ranks = ranks_, .count = sizeof own};
  std::byte* place = samples_->data() + rank_ * sizeof own;
  std::vector<Value> values(ranks_);
  device_.synchronize(stream_);
  device_.copy_now(place, &own, sizeof own);
  caller_.enqueue(cell, {{.input = place, .output = samples_->data()}});
  device_.synchronize(stream_);
  caller_.check_health();
  device_.copy_now(values.data(), samples_->data(), cell.bytes());
  return values;
}

Sample LaunchedTeam::pool(const Sample& own) {
  Sample all;
  for (const Sample& sample : gather(own)) all.include(sample);
  return all;
}

int LaunchedTeam::count_hosts(std::uint64_t own) {
  const std::vector<std::uint64_t> hosts = gather(own);
  return static_cast<int>(std::set(hosts.begin(), hosts.end()).size());
}

}  // namespace tutti::cli
