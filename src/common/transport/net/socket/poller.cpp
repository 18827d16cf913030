#include "transport/net/socket/poller.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

namespace tutti::transport::socket {
namespace {

// About a round trip, in which the answer to a small message is usually on its way.
constexpr std::chrono::microseconds kLongestLazyWait{50};
// So that the other connections and the kernels get their turn.
constexpr int kMostReadsInTurn = 4;

}  // namespace

SocketPoller::SocketPoller(SocketEvents& events, int workers)
    : events_(events), epoll_(::epoll_create1(EPOLL_CLOEXEC)), workers_(workers) {
  if (!epoll_) fail_errno("cannot make a descriptor that waits for sockets (see ulimit -n)");
}

void SocketPoller::control(int operation, int descriptor, std::uint32_t events,
                           Connection* connection) const {
  epoll_event event = {events, {.ptr = connection}};
  if (::epoll_ctl(epoll_.get(), operation, descriptor, &event) != 0) fail_errno("cannot watch a socket");
}

void SocketPoller::watch(int descriptor) { control(EPOLL_CTL_ADD, descriptor, EPOLLIN, nullptr); }

void SocketPoller::open(Connection& connection, bootstrap::Stream stream, bool writes) {
  if (!writes) connection.reader = std::make_unique<FrameReader>();
  if (stream.session && writes)
    connection.sealed_writer = std::make_unique<SealedWriter>(stream.session->sending);
  if (stream.session && !writes)
    connection.sealed_reader = std::make_unique<SealedReader>(stream.session->receiving);
  control(EPOLL_CTL_ADD, stream.socket.get(), writes ? EPOLLOUT | EPOLLRDHUP | EPOLLET : EPOLLIN,
          &connection);
  connection.socket = std::move(stream.socket);
}

void SocketPoller::close(Connection& connection) {
  if (!connection.socket) return;
  workers_.discard_call_of(connection);
  // A forked child's copy of the socket would keep it in the set.
  control(EPOLL_CTL_DEL, connection.socket.get(), 0, nullptr);
  const linger reset = {.l_onoff = 1, .l_linger = 0};
  ::setsockopt(connection.socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  connection.metering.reset();
  connection.socket = {};
  connection.writer = {};
  connection.sealed_writer.reset();
  connection.busy = connection.full = false;
}

void SocketPoller::write_soon(Connection& connection) {
  if (connection.listed || connection.busy || connection.full || connection.writer.empty()) return;
  listed_.push_back(&connection);
  connection.listed = true;
}

void SocketPoller::write_lazily(Connection& connection) {
  if (lazy_.empty()) lazy_deadline_ = Clock::now() + kLongestLazyWait;
  lazy_.push_back(&connection);
}

bool SocketPoller::poll() {
  const bool armed = std::exchange(armed_, false);
  bool moved = collect_calls();
  if (!lazy_.empty() && (armed || Clock::now() > lazy_deadline_)) {
    for (Connection* connection : lazy_) write_soon(*connection);
    lazy_.clear();
  }
  moved = write_listed() || moved;
  moved = take_events() || moved;
  // What has come may want an answer, and a caller that helps may not poll again.
  if (!listed_.empty()) write_listed();
  // No descriptor tells of a worker's call's end, and that is never far off.
  return moved || (armed && workers_.busy());
}

// This comes before each new call too. Otherwise the workers would idle while this thread makes a whole row.
bool SocketPoller::collect_calls() {
  return workers_.collect([this](const SocketCall& call) { settle(call); });
}

bool SocketPoller::write_listed() {
  writing_.clear();
  writing_.swap(listed_);
  for (Connection* connection : writing_) {
    collect_calls();
    connection->listed = false;
    if (connection->writer.empty() || connection->halted) continue;  // it is empty if it has been closed
    SocketCall call{connection, connection->socket.get(), true};
    call.piece_count = connection->writer.next(call.pieces).size();
    // Already, since the one event that tells of room may come before the call is collected.
    connection->full = true;
    begin(call, connection != writing_.back());
  }
  return !writing_.empty();
}

bool SocketPoller::take_events() {
  std::array<epoll_event, 32> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  if (count < 0 && errno != EINTR) fail_errno("cannot poll the sockets");
  bool moved = false;
  bool is_signalled = false;
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    auto* connection = static_cast<Connection*>(event.data.ptr);
    is_signalled = is_signalled || connection == nullptr;
    if (connection == nullptr || !connection->socket || (connection->reader && connection->busy)) continue;
    moved = true;
    if (connection->reader) {
      read(*connection);
      continue;
    }
    if ((event.events & EPOLLRDHUP) != 0) events_.shut_down(*connection);
    if ((event.events & (EPOLLERR | EPOLLHUP)) != 0) {
      events_.broke(*connection, ECONNRESET);
    } else {
      connection->full = false;
      write_soon(*connection);
    }
  }
  // Last, since it may give a connection another socket, which the events above are not about.
  if (is_signalled) events_.signalled();
  return moved || !listed_.empty();
}

void SocketPoller::read(Connection& connection) {
  for (int reads = 0; reads < kMostReadsInTurn; ++reads) {
    collect_calls();
    if (!connection.socket) return;
    const std::array<iovec, 2> room = connection.reader->room();
    SocketCall call{&connection, connection.socket.get(), false, room.size(), {room[0], room[1]}};
    if (!begin(call, false)) return;
  }
}

// Returns whether all of it has moved already. Even a short write takes microseconds, since it runs the whole
// stack, so those to several peers go side by side.
bool SocketPoller::begin(SocketCall& call, bool others_wait) {
  call.connection->busy = true;
  call.sealed_reader = call.connection->sealed_reader.get();
  call.sealed_writer = call.connection->sealed_writer.get();
  if ((call.size() >= kLargeBytes || others_wait) && workers_.take(call)) return false;
  call.run();
  return settle(call);
}

// Returns whether all of it moved.
bool SocketPoller::settle(const SocketCall& call) {
  Connection& connection = *call.connection;
  connection.busy = false;
  if (call.bytes == 0 || (call.bytes < 0 && call.cause != EAGAIN && call.cause != EINTR)) {
    events_.broke(connection, call.bytes == 0 ? ECONNRESET : call.cause);
    return false;
  }
  const auto bytes = static_cast<std::size_t>(std::max<ssize_t>(call.bytes, 0));
  if (call.writes) {
    connection.writer.drop(bytes, [&](const FrameWriter::Item& item) { events_.written(item); });
    if (bytes == call.size()) connection.full = false;
    write_soon(connection);
  } else if (call.sealed_reader != nullptr) {
    connection.reader->feed(call.sealed_reader->text(), events_.sink_for(connection));
  } else {
    connection.reader->fill(bytes, events_.sink_for(connection));
  }
  return bytes == call.size();
}

}  // namespace tutti::transport::socket
