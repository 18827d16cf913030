// Links whose buffer lies in host memory that both ranks map.
//
// A kernel reads or writes that buffer itself, unless its side uses the copy engines. It then has slots of
// its own on the GPU, and the proxy copies between the two.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "transport/bells.hpp"
#include "transport/context.hpp"
#include "transport/end.hpp"
#include "transport/link.hpp"

namespace tutti::transport {

bool uses_copy_engines(const Settings& settings, bool sending);

class SharedMemory : Immovable {
 public:
  // All that one direction's copy engines will ever need. It is taken at init, since clearing device memory
  // later could queue behind a kernel that waits for the link.
  struct Staging {
    std::size_t bytes = 0;
    std::uint32_t most_slots = 0;  // of one link
  };

  SharedMemory(const Context& context, const Bells& bells, Traffic& traffic, int numa_node, Staging staging);

  std::unique_ptr<End> open(const LinkId& link, const LinkShape& shape);

 private:
  class DirectEnd;
  class CopyingEnd;

  struct Engine {
    std::unique_ptr<gpu::Memory> slots;
    std::size_t taken = 0;
    std::vector<std::unique_ptr<gpu::Stream>> streams;  // by slot; they finish before the slots go
  };

  Engine make_engine(Staging staging);

  const Context& context_;
  const Bells& bells_;
  Traffic& traffic_;
  int numa_node_;
  Engine outward_;
  Engine inward_;
};

}  // namespace tutti::transport
