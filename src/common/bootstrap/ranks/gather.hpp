// Bruck's all-gather. In the round of distance d a rank has the blocks of the d ranks up to itself, and
// passes them d ranks on. A rank that cannot go on tells those that wait for it why, so all name the same
// culprit.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "bootstrap/wire/codec.hpp"

namespace tutti::bootstrap {

class Gather {
 public:
  struct Channel {
    int rank = 0;
    int size = 1;
    std::function<void(int peer, Bytes bytes)> send;
    std::function<Bytes(int peer)> receive;
  };

  std::vector<Bytes> run(const Channel& channel, ByteView mine);

 private:
  std::mutex mutex_;
  std::optional<Error> failure_;  // it stays, since the ranks are out of step afterwards
};

}  // namespace tutti::bootstrap
