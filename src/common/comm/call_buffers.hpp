// The application's memory that a call uses.
#pragma once

#include <array>
#include <cstddef>

#include "comm/communicator.hpp"

namespace tutti::comm {

// Those that the call lacks on this rank are empty.
struct CallBuffers {
  explicit CallBuffers(const Request& request) {
    const auto& [communicator, call] = request;
    const Extent extent = extent_of(call.collective, call.root == communicator->rank(), communicator->size());
    const std::size_t part = call.count * size_of(call.type);
    const auto at = [](const void* start, std::size_t bytes) {
      return transport::UserBuffer(static_cast<const std::byte*>(start), start != nullptr ? bytes : 0);
    };
    output = at(call.output, extent.output * part);
    inputs = {at(call.input, extent.input * part), at(call.bias, part),
              at(call.reduction.scalar_address, size_of(call.type))};
  }

  transport::UserBuffer output;
  std::array<transport::UserBuffer, 3> inputs;
};

}  // namespace tutti::comm
