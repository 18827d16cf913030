// What the processes of a job share: one mapping and a few inherited descriptors.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/descriptor.hpp"
#include "support/job.hpp"

namespace tutti::test {

// The numbers under which a child finds its descriptors.
enum Inherited { kBoardDescriptor = 3, kQueueInput, kQueueOutput, kInheritedEnd };

// Starts as zeros.
struct Board {
  static constexpr int kSeats = 256;

  struct Seat {
    std::atomic<std::uint64_t> barriers;  // how many it has reached
    std::atomic<bool> left;               // barriers no longer wait for it
    std::atomic<bool> dying;              // on purpose
    std::atomic<bool> exited;
    std::array<char, 512> activity;
  };

  std::array<Seat, kSeats> seats;
  std::array<std::byte, Worker::kMessageBytes> message;
};

// Whether this process is one of a job's.
bool is_child();

std::shared_ptr<Board> map_board(int descriptor);

// All that has been written to a file.
std::string contents_of(int descriptor);

// Runs the workers that belong to one process of the job.
void run_workers(const Job& job, const Body& body, Board& board, int process);

constexpr int worker_count(const Job& job) { return job.mode == Mode::one_thread ? 1 : job.ranks; }

}  // namespace tutti::test
