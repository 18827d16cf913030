// One rank of a measurement.
//
// Ranks that are threads on one GPU spin on each other, and allocating, freeing or making a graph can
// wait for the whole device. So barriers fence every stretch in which calls are in flight, and within
// one a rank only launches and waits for its own stream.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "cli/bench/buffers.hpp"
#include "cli/bench/team.hpp"

namespace tutti::cli {

class Rank : Immovable {
 public:
  Rank(Board& board, const Library& library, gpu::Device& device, int rank);

  // Makes the communicator, and returns the time from there to the first checked result.
  double join();
  // The median over the batches of the slowest rank's time for a call.
  Sample measure(const Cell& cell);
  // Returns when every rank is ready to be destroyed.
  void leave();

  [[nodiscard]] Team& team() const { return *team_; }
  [[nodiscard]] bool uses_graphs() const {
    return owned_stream_ && !board_.method.eager && board_.method.after_ms < 0;
  }

 private:
  using Launch = std::function<void()>;

  [[nodiscard]] Launch eager(const Cell& cell, int iterations) const;
  Launch record(const Cell& cell, int iterations);
  int choose_iterations(const Cell& cell);
  double time(const Launch& batch, bool lead_in);
  double time_after_other_work(const Launch& batch);
  std::uint64_t count_wrong(const Cell& cell, const Launch& launch);
  void finish();

  Board& board_;
  const Library& library_;
  gpu::Device& device_;
  int rank_;
  std::unique_ptr<gpu::Stream> owned_stream_;  // CPU ranks use the null stream
  gpu::StreamHandle stream_;
  std::unique_ptr<gpu::Event> start_;
  std::unique_ptr<gpu::Event> stop_;
  std::unique_ptr<gpu::Memory> other_work_;  // the words of a kernel that stands in for computation
  Buffers buffers_;
  std::uint64_t seed_ = 0;
  std::optional<Caller> caller_;
  std::unique_ptr<Team> team_;
  // Kept to the end: NCCL frees a dead graph's memory inside a later call, while peers may be spinning.
  std::vector<std::unique_ptr<gpu::Graph>> graphs_;
};

}  // namespace tutti::cli
