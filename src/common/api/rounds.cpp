#include "api/rounds.hpp"

#include <algorithm>
#include <chrono>

#include "api/errors.hpp"
#include "api/streams.hpp"
#include "base/log.hpp"

namespace tutti::api {

void Rounds::submit(std::shared_ptr<Rank> rank, const comm::Request& request) {
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  if (std::this_thread::get_id() != maker_) thread_per_rank_ = true;
  auto& queue = queues_[request.communicator->rank()];
  const std::uint64_t round = launched_ + queue.size();
  queue.push_back({std::move(rank), request});
  launch_if_complete();
  if (thread_per_rank_) wait_for(round, lock);
}

void Rounds::close() {
  const std::scoped_lock lock(mutex_);
  if (!std::ranges::all_of(queues_, &std::deque<Queued>::empty)) {
    log::alert("a communicator was destroyed while calls waited for the other ranks; they will not run");
  }
  drop_all(Error(Status::remote_error, "another rank of this communicator was destroyed"));
}

// A complete round needs no other caller, so it may hold the lock, which keeps the rounds in order.
void Rounds::launch_if_complete() {
  if (std::ranges::any_of(queues_, &std::deque<Queued>::empty)) return;
  try {
    std::vector<comm::Request> round;
    round.reserve(queues_.size());
    for (const auto& queue : queues_) round.push_back(queue.front().request);
    launch_and_mark(round);
    for (auto& queue : queues_) queue.pop_front();
  } catch (...) {
    drop_all(current_error());
    throw;
  }
  ++launched_;
  changed_.notify_all();
}

void Rounds::wait_for(std::uint64_t round, std::unique_lock<std::mutex>& lock) {
  const auto over = [&] { return launched_ > round || failure_; };
  if (!changed_.wait_for(lock, std::chrono::minutes(1), over)) {
    log::alert(
        "a call has waited a minute for the other ranks. A thread that calls several ranks in turn must be "
        "the one that called ncclCommInitAll");
    changed_.wait(lock, over);
  }
  if (launched_ <= round) throw Error(*failure_);
}

void Rounds::drop_all(const Error& why) {
  if (!failure_) failure_ = why;
  for (auto& queue : queues_) queue.clear();
  changed_.notify_all();
}

}  // namespace tutti::api
