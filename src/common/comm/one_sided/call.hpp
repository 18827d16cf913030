// A put, a signal or a wait for one peer's signals, as the user made it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/types.hpp"
#include "comm/monitor/snapshot.hpp"
#include "gpu/device.hpp"
#include "transport/one_sided/origin.hpp"

namespace tutti::comm {

struct OneSidedCall {
  int peer = 0;
  transport::Signal signal = 0;
  gpu::StreamHandle stream = nullptr;
  std::uint32_t awaited = 0;  // the number of signals, in a wait

  // These are for a put.
  const std::byte* input = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
  transport::OpenWindow to{};
  std::size_t offset = 0;

  [[nodiscard]] bool waits() const { return awaited > 0; }
  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }
  // Null unless it has data for a window that is mapped.
  [[nodiscard]] std::byte* output() const {
    return count > 0 && to.window->address != nullptr ? to.window->address + offset : nullptr;
  }
  // Whether it has data that travels in messages.
  [[nodiscard]] bool is_staged() const { return count > 0 && output() == nullptr; }
  [[nodiscard]] Signature signature() const {
    return {waits() ? awaited : count,
            peer,
            waits() ? Collective::receive : Collective::send,
            type,
            Operator::sum,
            Signature::kOneSided};
  }
};

class Communicator;

struct OneSidedRequest {
  Communicator* communicator;  // must live until `launch` returns
  OneSidedCall call;           // with checked arguments
};

}  // namespace tutti::comm
