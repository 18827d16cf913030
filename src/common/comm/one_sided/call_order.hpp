// Which of a group's one-sided calls must follow which.
#pragma once

#include <span>

#include "comm/communicator.hpp"
#include "comm/driven_peers.hpp"

namespace tutti::comm {

class CallOrder {
 public:
  explicit CallOrder(std::span<const OneSidedRequest> group) : drives_peers_(drives_peers(group)) {}

  // A stream keeps the order of its calls. But CPU ranks that one thread drives share its null stream, so
  // then a call overtakes those on another handle, unless they may bring its data.
  [[nodiscard]] bool follows(const OneSidedRequest& later, const OneSidedRequest& earlier) const {
    return later.communicator == earlier.communicator ||
           (!drives_peers_ && later.call.stream == earlier.call.stream) ||
           earlier.communicator->has_window_in({later.call.input, later.call.bytes()});
  }

 private:
  bool drives_peers_;
};

}  // namespace tutti::comm
