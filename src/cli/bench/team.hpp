// How the ranks of a measurement wait for each other and pool their samples.
#pragma once

#include <memory>

#include "cli/bench/board.hpp"
#include "cli/bench/library.hpp"

namespace tutti::cli {

// One rank's view. Every rank makes the same calls.
class Team : Immovable {
 public:
  virtual ~Team() = default;
  virtual void barrier() = 0;
  // The combination of every rank's sample.
  virtual Sample pool(const Sample& own) = 0;
};

// Ranks that share a board. They meet without the device or the library under test.
class LocalTeam final : public Team {
 public:
  LocalTeam(Board& board, int rank) : board_(board), rank_(rank) {}
  void barrier() override;
  Sample pool(const Sample& own) override;

 private:
  Board& board_;
  int rank_;
};

// A launcher's ranks, which have only the library in common.
class LaunchedTeam final : public Team {
 public:
  LaunchedTeam(gpu::Device& device, gpu::StreamHandle stream, const Caller& caller, int rank, int ranks);
  void barrier() override { pool({}); }
  Sample pool(const Sample& own) override;

 private:
  gpu::Device& device_;
  gpu::StreamHandle stream_;
  const Caller& caller_;
  int rank_;
  int ranks_;
  std::unique_ptr<gpu::Memory> samples_;
};

}  // namespace tutti::cli
