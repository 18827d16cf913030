// Threads that make the proxy's long system calls for it, since one core cannot copy a fast network's bytes.
//
// They know nothing of links or frames, so all of that stays on the proxy, which alone calls these methods.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

#include "base/immovable.hpp"
#include "transport/net/socket/sealing.hpp"

namespace tutti::transport::socket {

struct Connection;

// One read or write. It never waits for the peer.
struct SocketCall {
  Connection* connection = nullptr;
  int socket = -1;
  bool writes = false;
  std::size_t piece_count = 0;
  std::array<iovec, 32> pieces;
  // On an encrypted connection one of these does the work, and a read leaves the pieces untouched.
  SealedWriter* sealed_writer = nullptr;
  SealedReader* sealed_reader = nullptr;
  // The outcome, as recvmsg and sendmsg give it.
  ssize_t bytes = 0;
  int cause = 0;

  [[nodiscard]] std::size_t size() const;
  void run();
};

class SocketWorkers : Immovable {
 public:
  // A thread starts only once it is needed.
  explicit SocketWorkers(int most) : workers_(most) {}
  ~SocketWorkers();

  // Returns false if no thread is ready. Waking one takes longer than a call, so it gets a later one.
  bool take(const SocketCall& call);
  [[nodiscard]] bool busy() const { return busy_ > 0; }

  // Calls finished(call) for each call that has ended, and returns whether any had.
  template <class Finished>
  bool collect(Finished finished) {
    bool any = false;
    for (auto worker = workers_.begin(); busy() && worker != workers_.end(); ++worker) {
      if (!worker->hand_back()) continue;
      const SocketCall call = worker->call;
      --busy_;
      any = true;
      finished(call);
    }
    return any;
  }

  // Waits for the end of the connection's call, if a worker has one, and forgets it.
  void discard_call_of(const Connection& connection);
  // Waits for the end of all calls, and leaves them to `collect`.
  void await_calls() const noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  // The thread moves from offered through calling to done, from late to ready and from ready to asleep. The
  // proxy makes all other moves.
  enum class State : std::uint32_t { asleep, ready, offered, calling, done, late, stopping };

  struct alignas(64) Worker {
    std::atomic<State> state = State::asleep;
    SocketCall call;
    Clock::time_point offered_at;
    std::thread thread;

    void serve();
    // Returns whether its call has ended, be it on the calling thread.
    bool hand_back();
    bool move(State from, State to) { return state.compare_exchange_strong(from, to); }
  };

  std::vector<Worker> workers_;
  int busy_ = 0;
};

}  // namespace tutti::transport::socket
