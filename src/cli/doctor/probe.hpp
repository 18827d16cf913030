// Moves checked data over a communicator, from one device.
#pragma once

#include <memory>
#include <vector>

#include "cli/bench/pattern.hpp"
#include "comm/communicator.hpp"

namespace tutti::cli::doctor {

// The methods are collective over the communicator, and throw for a failure or a wrong result.
class Probe {
 public:
  using Communicator = std::shared_ptr<comm::Communicator>;

  // Allocating and freeing may wait for the device, so no call may be in flight on it then.
  Probe(gpu::Device& device, std::size_t bytes);

  // Between two ranks. The sender learns the bytes per second, and the receiver checks them.
  double transfer(const Communicator& pair, int sender);
  // At a size for each algorithm.
  void all_reduce(const Communicator& all);

 private:
  void load(const Cell& cell, int rank);
  void run(const Communicator& communicator, comm::Call call);
  void check(const Cell& cell, int source);

  gpu::Device& device_;
  std::unique_ptr<gpu::Stream> owned_stream_;  // CPU ranks use the null stream
  gpu::StreamHandle stream_;
  std::unique_ptr<gpu::Memory> buffer_;
  std::vector<std::byte> staging_;
};

}  // namespace tutti::cli::doctor
