// Reads and writes the frames of a rank's TCP connections. Short system calls run on the thread that polls,
// and long ones on the workers.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/descriptor.hpp"
#include "bootstrap/mesh.hpp"
#include "transport/net/socket/frames.hpp"
#include "transport/net/socket/workers.hpp"

namespace tutti::transport::socket {

// Only the rank that opened it writes to it.
struct Connection {
  int peer = 0;
  std::uint32_t flow = 0;        // which of the opener's connections to that peer it is
  std::uint32_t generation = 0;  // counts the times that the flow was opened
  Descriptor socket;
  std::shared_ptr<void> metering;  // ends before the socket does
  FrameWriter writer;
  std::unique_ptr<FrameReader> reader;  // if the peer writes
  std::vector<std::byte> waste;         // takes the data of a step that has come before
  bool is_wasting = false;              // the current frame is for no end
  // One of these, if the connection is encrypted.
  std::unique_ptr<SealedReader> sealed_reader;
  std::unique_ptr<SealedWriter> sealed_writer;
  bool listed = false;  // for a write
  bool busy = false;    // with a system call
  bool full = false;
  bool halted = false;  // nothing more is written, but what the socket has taken still arrives
};

class SocketEvents {
 public:
  // Where the frames of that connection go.
  virtual FrameSink& sink_for(Connection& connection) = 0;
  virtual void written(const FrameWriter::Item& item) = 0;
  // The peer has shut its end of a connection that this rank writes.
  virtual void shut_down(Connection& connection) = 0;
  // The connection is of no more use, and must be closed. `cause` is an errno.
  virtual void broke(Connection& connection, int cause) = 0;
  // One of the descriptors given to `watch` is readable.
  virtual void signalled() = 0;

 protected:
  ~SocketEvents() = default;
};

class SocketPoller : Immovable {
 public:
  SocketPoller(SocketEvents& events, int workers);

  void watch(int descriptor);
  void open(Connection& connection, bootstrap::Stream stream, bool writes);
  // Drops all that is unread or unsent. The connection must stay in place until the next poll has returned.
  void close(Connection& connection);

  // The next poll writes what the connection has queued.
  void write_soon(Connection& connection);
  // That may also wait some microseconds for more, to share a system call with it.
  void write_lazily(Connection& connection);

  // Once it returns, no system call is under way until the next poll.
  void await_calls() const noexcept { workers_.await_calls(); }

  // As in Net.
  bool poll();
  void arm() { armed_ = true; }
  [[nodiscard]] int descriptor() const { return epoll_.get(); }

 private:
  using Clock = std::chrono::steady_clock;

  void control(int operation, int descriptor, std::uint32_t events, Connection* connection) const;
  bool collect_calls();
  bool write_listed();
  bool take_events();
  void read(Connection& connection);
  bool begin(SocketCall& call, bool others_wait);
  bool settle(const SocketCall& call);

  SocketEvents& events_;
  Descriptor epoll_;
  std::vector<Connection*> listed_;
  std::vector<Connection*> writing_;
  std::vector<Connection*> lazy_;
  Clock::time_point lazy_deadline_;
  bool armed_ = false;
  SocketWorkers workers_;
};

}  // namespace tutti::transport::socket
