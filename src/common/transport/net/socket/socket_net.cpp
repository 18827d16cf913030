// TCP. All links to a peer share a few connections, each written only by the rank that opened it.
//
// Linux resets a connection whose owner exits with bytes unread, and drops what it had yet to send. Nothing
// ever comes in on a connection that a rank writes, so what its socket has accepted will arrive.
//
// Credit needs a connection the other way. A rank that is called opens one, and the caller writes nothing
// before that has come. If the call back fails, the caller may have finished already, so it is left to judge.
#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <utility>

#include "bootstrap/plain.hpp"
#include "memory/pinned_pool.hpp"
#include "transport/net/net.hpp"
#include "transport/net/socket/outlet.hpp"
#include "transport/net/socket/socket_end.hpp"
#include "transport/preferences.hpp"
#include "transport/proxy/inbox.hpp"

namespace tutti::transport {
namespace socket {
namespace {

// One for each direction of a peer's connections.
constexpr int kMostWorkers = 8;
// A call whose path failed in its handshake leaves a connection behind, until its flow is retired.
constexpr std::size_t kMostIncoming = std::size_t{4} * kMostFlows;

// An answered call of either rank.
struct Call {
  int peer;
  bootstrap::Stream stream;
};

struct Peer {
  Peer(OutletParts& parts, int rank) : outlet(parts, rank) {}

  Outlet outlet;
  std::list<Connection> incoming;
  std::map<std::uint32_t, std::uint32_t> retired;  // by flow, the last generation

  [[nodiscard]] bool has_retired(const Connection& connection) const {
    const auto last = retired.find(connection.flow);
    return last != retired.end() && connection.generation <= last->second;
  }
};

int worker_count(const Context& context) {
  if (context.settings.socket_threads >= 0) return static_cast<int>(context.settings.socket_threads);
  // The caller and the proxy have a core each.
  return std::clamp(cores_of_rank(context) - 2, 0, kMostWorkers);
}

class SocketNet final : public Net, SocketEvents, FrameSink {
 public:
  explicit SocketNet(const Context& context) : context_(context), poller_(*this, worker_count(context)) {
    poller_.watch(calls_->descriptor());
    poller_.watch(parts_.ticker.descriptor());
    // The mesh outlives the network.
    context.mesh.on_stream([weak = std::weak_ptr(calls_)](int peer, bootstrap::Stream stream) {
      if (const auto calls = weak.lock()) calls->put_or_spoil({peer, std::move(stream)});
    });
  }

  std::unique_ptr<NetEnd> open(const NetLink& link, NetEvents& events) override {
    slots_.push_back(
        memory::PinnedPool::of(context_.device, context_.settings)
            .allocate_unpinned(std::size_t{link.slot_count} * link.slot_bytes, "a link's slots"));
    Outlet& outlet = peer_at(link.id.peer).outlet;
    auto end = std::make_unique<SocketEnd>(outlet, link, events, static_cast<std::uint32_t>(ends_.size()),
                                           slots_.back());
    ends_.push_back(end.get());
    outlet.add(*end);
    return end;
  }

  bool poll() override {
    const bool moved = poller_.poll();
    if (std::exchange(has_closed_incoming_, false)) {
      for (auto& [rank, peer] : peers_)
        peer.incoming.remove_if([](const Connection& connection) { return !connection.socket; });
    }
    return moved;
  }

  // A GPU has the pages locked.
  void suspend(bool drained) override {
    if (!drained || context_.device.info().vendor != gpu::Vendor::cpu) return;
    for (const memory::PinnedBuffer& slots : slots_) memory::discard_pages({slots.host(), slots.size()});
  }

  [[nodiscard]] BufferAccess buffer_access() const override { return BufferAccess::host_memory; }

  void arm() override { poller_.arm(); }
  [[nodiscard]] int descriptor() const override { return poller_.descriptor(); }

  [[nodiscard]] bool is_drained() override {
    return std::ranges::all_of(peers_, [](const auto& entry) { return entry.second.outlet.is_drained(); });
  }
  [[nodiscard]] std::uint64_t failovers() const override { return parts_.failovers.count(); }

 private:
  Peer& peer_at(int rank) { return peers_.try_emplace(rank, parts_, rank).first->second; }
  [[nodiscard]] std::string name_of(int rank) const { return name_rank(rank, context_.mesh.member(rank)); }

  void signalled() override {
    for (Call& call : calls_->take()) admit(std::move(call));
    if (!parts_.ticker.take()) return;
    parts_.carriers.clear();
    for (Outlet* outlet : std::exchange(parts_.awaiting_tick, {})) outlet->on_tick();
  }

  void admit(Call call) {
    const auto greeting = bootstrap::from_bytes<Greeting>(call.stream.greeting, call.peer);
    Peer& peer = peer_at(call.peer);
    if (greeting.caller == context_.mesh.rank()) {
      peer.outlet.on_answer(greeting, std::move(call.stream));
    } else {
      if (greeting.flow >= kMostFlows || peer.incoming.size() == kMostIncoming)
        fail(Status::remote_error, "{} opened too many TCP connections", name_of(call.peer));
      if (!call.stream.socket) peer.outlet.fail_to_reach();
      Connection& connection =
          peer.incoming.emplace_back(Connection{call.peer, greeting.flow, greeting.generation});
      poller_.open(connection, std::move(call.stream), false);
      if (peer.has_retired(connection)) close_incoming(connection);
      peer.outlet.on_call();
    }
    if (!peer.outlet.is_unreachable()) return;
    for (const Connection& incoming : peer.incoming) ::shutdown(incoming.socket.get(), SHUT_WR);
  }

  void close_incoming(Connection& connection) {
    poller_.close(connection);
    for (SocketEnd* end : peer_at(connection.peer).outlet.ends()) end->drop_part_from(connection);
    has_closed_incoming_ = true;
  }

  FrameSink& sink_for(Connection& connection) override {
    reading_ = &connection;
    return *this;
  }

  void written(const FrameWriter::Item& item) override {
    if (item.source != nullptr) item.source->on_written(item.frame);
  }

  void shut_down(Connection& connection) override { peer_at(connection.peer).outlet.on_shut_down(); }

  // It is for the writer to find out whether more is to come, and by which way.
  void broke(Connection& connection, int cause) override {
    if (cause == EBADMSG) {
      fail(Status::remote_error, "the encrypted connection from {} to rank {} was tampered with",
           name_of(connection.peer), context_.mesh.rank());
    }
    if (cause == ENOMEM || cause == EFAULT) {
      fail(Status::system_error, "the TCP connection between rank {} and {} has failed: {}",
           context_.mesh.rank(), name_of(connection.peer), std::generic_category().message(cause));
    }
    connection.reader ? close_incoming(connection)
                      : peer_at(connection.peer).outlet.on_broken(connection, cause);
  }

  std::span<std::byte> begin(const Frame& frame) override {
    Connection& connection = *reading_;
    const std::uint32_t bytes = frame.header.bytes;
    connection.waste = {};
    connection.is_wasting = true;
    if (frame.end == kRetirement && bytes == 0 && frame.header.hash < kMostFlows &&
        (frame.header.hash != connection.flow || frame.step < connection.generation)) {
      retire(peer_at(connection.peer), frame.header.hash, frame.step);
      return {};
    }
    if (frame.end < ends_.size() && ends_[frame.end]->peer() == connection.peer) {
      SocketEnd& end = *ends_[frame.end];
      if (std::byte* place = end.place_for(frame, connection)) {
        connection.is_wasting = false;
        return {place, frame.bytes()};
      }
      if (!peer_at(connection.peer).retired.empty() && end.is_repeat(frame)) {
        connection.waste = std::vector<std::byte>(frame.bytes());
        return connection.waste;
      }
    }
    fail(Status::remote_error, "{} sent a malformed frame: {} bytes for step {} of link {}",
         name_of(connection.peer), bytes, frame.step, frame.end);
  }

  void finish(const Frame& frame) override {
    if (!reading_->is_wasting) ends_[frame.end]->on_read(frame);
  }

  // Bytes that come late on such a connection must not reach a slot, which may have another use by then.
  void retire(Peer& peer, std::uint32_t flow, std::uint32_t generation) {
    peer.retired[flow] = std::max(peer.retired[flow], generation);
    for (Connection& connection : peer.incoming) {
      if (connection.socket && peer.has_retired(connection)) close_incoming(connection);
    }
  }

  const Context context_;
  OutletParts parts_{context_, poller_};
  std::shared_ptr<Inbox<Call>> calls_ = std::make_shared<Inbox<Call>>();
  std::map<int, Peer> peers_;
  std::vector<SocketEnd*> ends_;
  Connection* reading_ = nullptr;
  bool has_closed_incoming_ = false;
  std::deque<memory::PinnedBuffer> slots_;  // here, since a worker's call may outlast the ends
  SocketPoller poller_;                     // its workers use all the rest, so they stop first
};

}  // namespace
}  // namespace socket

std::unique_ptr<Net> make_socket_net(const Context& context) {
  return std::make_unique<socket::SocketNet>(context);
}

}  // namespace tutti::transport
