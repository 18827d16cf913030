#include "transport/net/socket/workers.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <span>
#include <system_error>

#include "base/backoff.hpp"
#include "base/thread.hpp"

namespace tutti::transport::socket {
namespace {

// A thread that has not begun a call by then has lost its core, and would be back only after milliseconds.
constexpr std::chrono::microseconds kLongestOffer{30};

}  // namespace

std::size_t SocketCall::size() const {
  std::size_t total = 0;
  for (const iovec& piece : std::span(pieces).first(piece_count)) total += piece.iov_len;
  return total;
}

void SocketCall::run() {
  msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = piece_count};
  try {
    bytes = sealed_writer != nullptr   ? sealed_writer->send(socket, std::span(pieces).first(piece_count))
            : sealed_reader != nullptr ? sealed_reader->receive(socket)
            : writes                   ? ::sendmsg(socket, &message, MSG_NOSIGNAL)
                                       : ::recvmsg(socket, &message, 0);
    cause = bytes < 0 ? errno : 0;
  } catch (const std::bad_alloc&) {
    bytes = -1;
    cause = ENOMEM;
  }
}

SocketWorkers::~SocketWorkers() {
  for (Worker& worker : workers_) {
    worker.state = State::stopping;
    worker.state.notify_one();
    if (worker.thread.joinable()) worker.thread.join();
  }
}

bool SocketWorkers::take(const SocketCall& call) {
  for (Worker& worker : workers_) {
    if (worker.state != State::ready) continue;
    worker.call = call;
    worker.offered_at = Clock::now();
    if (!worker.move(State::ready, State::offered)) continue;
    ++busy_;
    return true;
  }
  const auto sleeper =
      std::ranges::find(workers_, State::asleep, [](Worker& each) { return each.state.load(); });
  if (sleeper == workers_.end()) return false;
  try {
    // It inherits the proxy's place near the device.
    if (!sleeper->thread.joinable())
      sleeper->thread = start_thread("tutti-socket", [worker = &*sleeper] { worker->serve(); });
  } catch (const std::system_error&) {
    return false;  // the proxy manages alone
  }
  sleeper->state = State::ready;
  sleeper->state.notify_one();
  return false;
}

void SocketWorkers::discard_call_of(const Connection& connection) {
  for (Worker& worker : workers_) {
    const State now = worker.state;
    const bool has_call = now == State::offered || now == State::calling || now == State::done;
    if (!has_call || worker.call.connection != &connection) continue;
    for (Backoff backoff;
         !worker.move(State::offered, State::ready) && !worker.move(State::done, State::ready);)
      backoff.wait();
    --busy_;
  }
}

void SocketWorkers::await_calls() const noexcept {
  for (const Worker& worker : workers_) {
    for (Backoff backoff; worker.state == State::offered || worker.state == State::calling;) backoff.wait();
  }
}

void SocketWorkers::Worker::serve() {
  Backoff backoff;
  for (State now = state; now != State::stopping; now = state) {
    if (now == State::offered && move(State::offered, State::calling)) {
      call.run();
      move(State::calling, State::done);
      backoff.reset();
    } else if (now == State::late) {
      move(State::late, State::ready);
    } else if (now == State::asleep) {
      state.wait(State::asleep);
      backoff.reset();
    } else if (!backoff.is_long() || !move(State::ready, State::asleep)) {
      backoff.wait();
    }
  }
}

bool SocketWorkers::Worker::hand_back() {
  const State now = state;
  if (now == State::done) return move(State::done, State::ready);
  if (now != State::offered || Clock::now() - offered_at < kLongestOffer ||
      !move(State::offered, State::late))
    return false;
  call.run();
  return true;
}

}  // namespace tutti::transport::socket
