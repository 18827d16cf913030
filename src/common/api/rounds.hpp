// NCCL 1 has no groups: one thread calls each rank in turn, and no call may wait for the next. Ranks that
// share a device cannot run like that, so their calls queue until each rank has one, and go as one group.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/communicator.hpp"

namespace tutti::api {

class Rank;

// Thread-safe. Once a thread other than its maker calls, each rank is taken to have a thread, which may use
// its result straight away. From then on a call returns only when its round has been launched.
class Rounds : Immovable {
 public:
  explicit Rounds(int ranks) : queues_(ranks) {}

  void submit(std::shared_ptr<Rank> rank, const comm::Request& request);
  // A rank is gone, so no round can be completed. Drops the queued calls and wakes their callers.
  void close();

 private:
  struct Queued {
    std::shared_ptr<Rank> rank;  // owns the request's communicator
    comm::Request request;
  };

  // These need `mutex_`.
  void launch_if_complete();
  void wait_for(std::uint64_t round, std::unique_lock<std::mutex>& lock);
  void drop_all(const Error& why);

  const std::thread::id maker_ = std::this_thread::get_id();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<Queued>> queues_;
  std::uint64_t launched_ = 0;
  bool thread_per_rank_ = false;
  std::optional<Error> failure_;
};

}  // namespace tutti::api
