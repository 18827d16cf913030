// How cells are measured, and what comes of it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tutti::cli {

struct Method {
  bool eager = false;       // no graph, even on a GPU
  bool registered = false;  // buffers come from ncclMemAlloc and go to ncclCommRegister
  bool windows = false;     // they come from there and go to ncclCommWindowRegister
  bool bind = false;        // each rank's thread stays on one CPU
  std::size_t offset = 0;   // bytes from an aligned address to each buffer
  int group = 1;            // calls in a group, each with buffers of its own
  int iterations = 0;       // groups in a batch; 0 goes by size and speed
  int batches = 5;
  int after_ms = -1;  // for which the stream is held before each call, as computation would; -1 is not at all
  int hosts = 1;      // among which the ranks divide in order, as if they were real
};

struct Sample {
  double seconds = 0;
  std::uint64_t wrong = 0;  // elements

  // A team is as slow as its slowest rank, and as wrong as all together.
  void include(const Sample& other) {
    if (other.seconds > seconds) seconds = other.seconds;
    wrong += other.wrong;
  }
};

}  // namespace tutti::cli
