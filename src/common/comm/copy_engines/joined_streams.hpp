// Gives all calls of a group that are tied by a communicator or a stream one stream, as their kernels would
// have. It waits for the other streams, which then wait for it.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/enqueue/entering.hpp"

namespace tutti::comm {

class JoinedStreams {
 public:
  explicit JoinedStreams(std::span<Request> group) {
    std::map<const Communicator*, Stream> firsts;
    for (const Request& request : group) {
      const Stream own = carrier_of(stream_of(request));
      const Stream other = carrier_of(firsts.try_emplace(request.communicator, own).first->second);
      // The null stream of CPU ranks must be the carrier, since waiting in it blocks the caller.
      if (own != other) own.second == nullptr ? joined_.emplace(other, own) : joined_.emplace(own, other);
    }
    for (Request& request : group) request.call.stream = carrier_of(stream_of(request)).second;
  }

  // Call these before and after the launches.
  void join() const {
    for (const auto& [stream, parent] : joined_)
      chain(*stream.first, stream.second, carrier_of(parent).second);
  }
  void part() const {
    for (const auto& [stream, parent] : joined_)
      chain(*stream.first, carrier_of(parent).second, stream.second);
  }

 private:
  using Stream = std::pair<gpu::Device*, gpu::StreamHandle>;

  static Stream stream_of(const Request& request) {
    return {&request.communicator->device(), request.call.stream};
  }

  [[nodiscard]] Stream carrier_of(Stream stream) const {
    while (joined_.contains(stream)) stream = joined_.at(stream);
    return stream;
  }

  std::map<Stream, Stream> joined_;  // each to one that is nearer to its carrier
};

}  // namespace tutti::comm
