// TCP. All links to a peer share a few connections, each written only by the rank that opened it.
//
// Linux resets a connection whose owner exits with bytes unread, and drops what it had yet to send. Nothing
// ever comes in on a connection that a rank writes, so what its socket has accepted will arrive.
//
// Credit needs a connection the other way. A rank that is called opens one, and the caller writes nothing
// before that has come. If the call back fails, the caller may have finished already, so it is left to judge.
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <map>
#include <utility>

#include "bootstrap/plain.hpp"
#include "memory/pinned_pool.hpp"
#include "transport/inbox.hpp"
#include "transport/net.hpp"
#include "transport/socket/frames.hpp"

namespace tutti::transport {
namespace socket {
namespace {

// Several connections pass a network's limit per flow. A large job has many peers instead.
constexpr int kSocketsPerPeer = 4;
constexpr int kSocketsPerRank = 64;

struct Greeting {
  std::int32_t caller;
  std::uint32_t index;  // among its connections to this peer
};
static_assert(sizeof(Greeting) == 8);

// An answered call of either rank.
struct Call {
  int peer;
  bootstrap::Bytes greeting;
  Descriptor socket;
};

struct Connection {
  int peer = 0;
  Descriptor socket;
  std::unique_ptr<FrameReader> reader;  // if the peer writes
  FrameWriter writer;
  bool has_data = false;  // and not only credit
  bool called = false;
  bool unreachable = false;
  bool closed = false;
  bool listed = false;  // among those to write
  bool full = false;
};

struct Peer {
  std::vector<Connection> outgoing;
  std::list<Connection> incoming;
  std::uint32_t senders = 0;
};

bool is_retry(int cause) { return cause == EAGAIN || cause == EINTR; }
bool means_gone(int cause) { return cause == ECONNRESET || cause == EPIPE; }

std::size_t size_of(std::span<const iovec> pieces) {
  std::size_t bytes = 0;
  for (const iovec& piece : pieces) bytes += piece.iov_len;
  return bytes;
}

class SocketNet;

class SocketEnd final : public NetEnd {
 public:
  SocketEnd(SocketNet& net, const NetLink& link, NetEvents& events, std::uint32_t number,
            Connection& connection, memory::PinnedBuffer slots)
      : net_(net),
        link_(link),
        events_(events),
        number_(number),
        connection_(connection),
        slots_(std::move(slots)) {}

  [[nodiscard]] std::byte* slots() const override { return slots_.device(); }
  [[nodiscard]] std::string route() const override { return "Socket"; }
  [[nodiscard]] bootstrap::Bytes address() const override { return bootstrap::bytes_of(number_); }
  void connect(std::span<const std::byte> address) override {
    other_ = bootstrap::from_bytes<std::uint32_t>(address, peer());
  }

  void send(std::uint32_t step, const kernels::Notice& notice) override {
    post({{other_, step, notice}, slot_of(step).first(notice.form), number_});
  }

  void give_credit(std::uint32_t next_step) override {
    freed_ = next_step;
    post({{other_, next_step, {}}, {}, number_});
  }

  [[nodiscard]] int peer() const { return link_.id.peer; }
  [[nodiscard]] bool is_sending() const { return link_.id.sending; }

  void on_written(const Frame& frame) {
    if (is_sending()) events_.departed(frame.step + 1);
  }

  // Null if the frame is wrong.
  std::byte* place_for(const Frame& frame) const {
    const bool fits = link_.id.sending ? frame.notice.form == 0
                                       : frame.step == expected_ && frame.step - freed_ < link_.slot_count &&
                                             frame.notice.form <= link_.slot_bytes;
    return fits ? slot_of(frame.step).data() : nullptr;
  }

  void on_read(const Frame& frame) {
    if (link_.id.sending) return events_.credited(frame.step);
    ++expected_;
    events_.arrived(frame.step, frame.notice);
  }

 private:
  [[nodiscard]] std::span<std::byte> slot_of(std::uint32_t step) const {
    return {slots_.host() + std::size_t{step % link_.slot_count} * link_.slot_bytes, link_.slot_bytes};
  }
  void post(const FrameWriter::Item& item);

  SocketNet& net_;
  NetLink link_;
  NetEvents& events_;
  std::uint32_t number_;
  std::uint32_t other_ = 0;
  Connection& connection_;
  memory::PinnedBuffer slots_;
  std::uint32_t expected_ = link_.first_step;
  std::uint32_t freed_ = link_.first_step;
};

class SocketNet final : public Net, FrameSink {
 public:
  explicit SocketNet(const Context& context)
      : context_(context),
        sockets_per_peer_(context.settings.sockets_per_peer > 0
                              ? context.settings.sockets_per_peer
                              : std::clamp(kSocketsPerRank / context.mesh.size(), 1, kSocketsPerPeer)),
        epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
    if (!epoll_) fail_errno("cannot make a descriptor that waits for sockets (see ulimit -n)");
    watch(EPOLL_CTL_ADD, calls_->descriptor(), EPOLLIN, nullptr);
    // The mesh outlives the network.
    context.mesh.on_stream(
        [weak = std::weak_ptr(calls_)](int peer, bootstrap::Bytes greeting, Descriptor socket) {
          if (const auto calls = weak.lock()) calls->put({peer, std::move(greeting), std::move(socket)});
        });
  }

  std::unique_ptr<NetEnd> open(const NetLink& link, NetEvents& events) override {
    Peer& peer = peer_at(link.id.peer);
    Connection& connection = peer.outgoing[link.id.sending ? peer.senders++ % sockets_per_peer_ : 0];
    auto end = std::make_unique<SocketEnd>(
        *this, link, events, static_cast<std::uint32_t>(ends_.size()), connection,
        memory::PinnedPool::of(context_.device, context_.settings)
            .allocate(std::size_t{link.slot_count} * link.slot_bytes, "a link's slots"));
    ends_.push_back(end.get());
    return end;
  }

  bool poll() override {
    bool moved = !writable_.empty();
    writing_.swap(writable_);
    for (Connection* connection : writing_) write(*connection);
    writing_.clear();

    std::array<epoll_event, 32> events;
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    if (count < 0 && errno != EINTR) fail_errno("cannot poll the sockets");
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      moved = true;
      auto* connection = static_cast<Connection*>(event.data.ptr);
      if (connection == nullptr) {
        for (Call& call : calls_->take()) admit(std::move(call));
      } else if (connection->reader) {
        read(*connection);
      } else {
        // The peer gives up on calling back, or has gone without doing so.
        if ((event.events & EPOLLRDHUP) != 0 && peer_at(connection->peer).incoming.empty())
          fail_to_reach(connection->peer);
        connection->full = false;
        schedule(*connection);
      }
    }
    return moved;
  }

  void arm() override {}
  [[nodiscard]] int descriptor() const override { return epoll_.get(); }

  void post(Connection& connection, const FrameWriter::Item& item) {
    connection.has_data = connection.has_data || ends_[item.source]->is_sending();
    if (connection.unreachable && connection.has_data) fail_to_reach(connection.peer);
    if (connection.closed) return;
    connection.writer.push(item);
    call(connection);
    schedule(connection);
  }

 private:
  Peer& peer_at(int rank) {
    Peer& peer = peers_[rank];
    if (peer.outgoing.empty()) {
      peer.outgoing = std::vector<Connection>(sockets_per_peer_);
      for (Connection& connection : peer.outgoing) connection.peer = rank;
    }
    return peer;
  }

  [[nodiscard]] std::string name_of(int rank) const { return name_rank(rank, context_.mesh.member(rank)); }

  void watch(int operation, int descriptor, std::uint32_t events, Connection* connection) const {
    epoll_event event = {events, {.ptr = connection}};
    if (::epoll_ctl(epoll_.get(), operation, descriptor, &event) != 0) fail_errno("cannot watch a socket");
  }

  void call(Connection& connection) {
    if (std::exchange(connection.called, true)) return;
    const auto index = static_cast<std::uint32_t>(&connection - peer_at(connection.peer).outgoing.data());
    context_.mesh.open_stream(connection.peer, bootstrap::bytes_of(Greeting{context_.mesh.rank(), index}));
  }

  void admit(Call answered) {
    const auto greeting = bootstrap::from_bytes<Greeting>(answered.greeting, answered.peer);
    Peer& peer = peer_at(answered.peer);
    const bool is_own = greeting.caller == context_.mesh.rank();
    if (greeting.index >= sockets_per_peer_ || (!is_own && peer.incoming.size() == sockets_per_peer_))
      fail(Status::remote_error, "{} opened too many TCP connections", name_of(answered.peer));
    Connection& connection = is_own ? peer.outgoing[greeting.index] : peer.incoming.emplace_back();
    connection.peer = answered.peer;
    connection.socket = std::move(answered.socket);
    if (!connection.socket) {
      if (!is_own || connection.has_data) fail_to_reach(answered.peer);
      connection.unreachable = connection.closed = true;
    } else if (is_own) {
      watch(EPOLL_CTL_ADD, connection.socket.get(), EPOLLOUT | EPOLLRDHUP | EPOLLET, &connection);
    } else {
      connection.reader = std::make_unique<FrameReader>();
      watch(EPOLL_CTL_ADD, connection.socket.get(), EPOLLIN, &connection);
      call(peer.outgoing.front());
    }
    for (Connection& outgoing : peer.outgoing) schedule(outgoing);
    if (!peer.outgoing.front().unreachable) return;
    for (const Connection& incoming : peer.incoming) ::shutdown(incoming.socket.get(), SHUT_WR);
  }

  [[noreturn]] void fail_to_reach(int peer) const {
    fail(Status::remote_error,
         "rank {} cannot connect to {} over TCP: it has gone, or one of the two is out of descriptors (see "
         "ulimit -n)",
         context_.mesh.rank(), name_of(peer));
  }

  void schedule(Connection& connection) {
    if (connection.listed || connection.full || !connection.socket || connection.writer.empty() ||
        peer_at(connection.peer).incoming.empty())
      return;
    connection.listed = true;
    writable_.push_back(&connection);
  }

  void write(Connection& connection) {
    connection.listed = false;
    std::array<iovec, 64> room;
    const std::span<iovec> pieces = connection.writer.next(room);
    const msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
    const ssize_t bytes = ::sendmsg(connection.socket.get(), &message, MSG_NOSIGNAL);
    if (bytes < 0 && !is_retry(errno)) return close(connection, errno);
    connection.writer.drop(std::max<ssize_t>(bytes, 0), [&](const FrameWriter::Item& item) {
      ends_[item.source]->on_written(item.frame);
    });
    connection.full = bytes < 0 || static_cast<std::size_t>(bytes) < size_of(pieces);
    schedule(connection);
  }

  void read(Connection& connection) {
    reading_from_ = connection.peer;
    // A few reads at most, so that the other connections and the kernels get their turn.
    for (int reads = 0; reads < 4; ++reads) {
      std::array<iovec, 2> room = connection.reader->room();
      msghdr message = {.msg_iov = room.data(), .msg_iovlen = room.size()};
      const ssize_t bytes = ::recvmsg(connection.socket.get(), &message, 0);
      if (bytes < 0 && is_retry(errno)) return;
      if (bytes <= 0) return close(connection, bytes == 0 ? ECONNRESET : errno);
      connection.reader->fill(bytes, *this);
      if (static_cast<std::size_t>(bytes) < size_of(room)) return;
    }
  }

  void close(Connection& connection, int cause) const {
    if (!means_gone(cause)) {
      fail(Status::remote_error, "the TCP connection between rank {} and {} has failed: {}",
           context_.mesh.rank(), name_of(connection.peer), std::generic_category().message(cause));
    }
    // A forked child's copy of the socket would keep it in the set.
    watch(EPOLL_CTL_DEL, connection.socket.get(), 0, nullptr);
    connection.socket = {};
    connection.closed = true;
  }

  std::span<std::byte> begin(const Frame& frame) override {
    const bool is_theirs = frame.end < ends_.size() && ends_[frame.end]->peer() == reading_from_;
    std::byte* place = is_theirs ? ends_[frame.end]->place_for(frame) : nullptr;
    if (place == nullptr) {
      fail(Status::remote_error, "{} sent a malformed frame: {} bytes for step {} of link {}",
           name_of(reading_from_), frame.notice.form, frame.step, frame.end);
    }
    return {place, frame.notice.form};
  }

  void finish(const Frame& frame) override { ends_[frame.end]->on_read(frame); }

  const Context context_;
  const std::size_t sockets_per_peer_;
  Descriptor epoll_;
  std::shared_ptr<Inbox<Call>> calls_ = std::make_shared<Inbox<Call>>();
  std::map<int, Peer> peers_;
  std::vector<SocketEnd*> ends_;
  std::vector<Connection*> writable_;
  std::vector<Connection*> writing_;
  int reading_from_ = 0;
};

void SocketEnd::post(const FrameWriter::Item& item) { net_.post(connection_, item); }

}  // namespace
}  // namespace socket

std::unique_ptr<Net> make_socket_net(const Context& context) {
  return std::make_unique<socket::SocketNet>(context);
}

}  // namespace tutti::transport
