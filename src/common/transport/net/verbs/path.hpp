// One end of a link's reliable connections over one route, and the small messages that they carry.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "abi/wire.hpp"
#include "transport/net/verbs/queue_pair.hpp"
#include "transport/net/verbs/routes.hpp"
#include "transport/net/verbs/slabs.hpp"
#include "transport/net/zero_copy.hpp"

namespace tutti::transport::verbs {

// From the sender.
struct Message {
  std::uint32_t step;
  std::uint16_t parts;         // how many Messages the step has; 0 in a greeting
  std::uint16_t is_in_buffer;  // that the receiver has offered
  kernels::SlotHeader header;
};
static_assert(sizeof(Message) == 32);

// From the receiver. Each has all its news, so a later one makes up for one that is lost.
struct Reply {
  // Each is the first step that is not so yet.
  std::uint32_t freed;
  std::uint32_t arrived;
  BufferOffer offer;  // with the key of the path's NIC
};
static_assert(sizeof(Reply) == 40);

// Registered memory.
struct Place {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::uint32_t unused = 0;

  [[nodiscard]] Place plus(std::uint64_t bytes) const { return {address + bytes, key}; }
};
static_assert(sizeof(Place) == 16);

// A request's id holds its kind, since a failed completion has no opcode, and an index.
enum class Work : std::uint32_t { receive, write, message, probe, flush };
inline std::uint64_t id_of(Work work, std::uint32_t index = 0) {
  return std::uint64_t{index} << 32 | static_cast<std::uint32_t>(work);
}
inline Work work_of(const ibv_wc& completion) { return static_cast<Work>(completion.wr_id & 0xffff'ffff); }
inline std::uint32_t index_of(const ibv_wc& completion) { return completion.wr_id >> 32; }

// What the other end needs to connect.
struct PathAddress {
  PortAddress port;
  Place slots;
  Place small_slots;
  std::vector<QueuePairAddress> pairs;
};

class Path : protected Listener, Immovable {
 public:
  struct Parts {
    std::uint32_t serial;  // among the link's paths, past ones included
    Route route;
    Nic& nic;
    Rail rail;  // as the port was a moment ago
    HostSlabs& host;
    Piece slots;
    Piece small_slots;  // if the link has any
    std::uint32_t slot_count;
    std::size_t pairs;
    std::uint32_t sends;  // the most requests under way on each
  };

  explicit Path(Parts parts);
  virtual ~Path();

  [[nodiscard]] std::uint32_t serial() const { return parts_.serial; }
  [[nodiscard]] Route route() const { return parts_.route; }
  [[nodiscard]] Nic& nic() const { return parts_.nic; }
  [[nodiscard]] const Rail& rail() const { return parts_.rail; }
  [[nodiscard]] std::size_t pair_count() const { return pairs_.size(); }
  [[nodiscard]] PathAddress address() const;

  // On RoCE the kernel waits for the peer's Ethernet address, for seconds if there is no way to it. So
  // another thread may connect, and calls `on_done`. Until finish_connecting the path must be left alone.
  void start_connecting(PathAddress peer, std::int64_t traffic_class, std::function<void()> on_done);
  // Gives the reason if it has failed.
  std::optional<std::string> finish_connecting();

  // Takes the new registration of its slots.
  void renew_region() { slots_region_ = &parts_.slots.slab->region(nic()); }

 protected:
  // A queue pair that is connected to itself, along with the others.
  void add_loopback();
  [[nodiscard]] QueuePair* loopback() { return loopback_ ? &*loopback_ : nullptr; }
  // Where a read of a few bytes can go.
  [[nodiscard]] ibv_sge scratch() const;

  [[nodiscard]] QueuePair& pair(std::size_t turn) { return pairs_[turn % pairs_.size()]; }
  // With the keys for this NIC's own requests, or else those for the peer's.
  [[nodiscard]] Place slots(bool for_peer) const { return place_of(parts_.slots, slots_region_, for_peer); }
  [[nodiscard]] Place small_slots(bool for_peer) const {
    return place_of(parts_.small_slots, small_region_, for_peer);
  }

  // The outbox has a place for each slot, and a last one. A place stays as it is until its send completes.
  template <class Contents>
  void fill(std::uint32_t place, const Contents& contents) {
    std::memcpy(at(place), &contents, sizeof contents);
  }
  // Sends so many bytes of a place, after the requests that are linked from `first` to `request`.
  void post_message(QueuePair& pair, std::uint32_t place, std::uint32_t bytes, std::uint64_t id,
                    ibv_send_wr& request, ibv_send_wr& first);
  // Takes what a receive has brought, and posts it again. Nothing if it has the wrong size.
  template <class Contents>
  std::optional<Contents> take(const ibv_wc& completion) {
    if (completion.byte_len != sizeof(Contents)) return std::nullopt;
    Contents contents{};
    std::memcpy(&contents, at(index_of(completion)), sizeof contents);
    post_receive(index_of(completion));
    return contents;
  }

 private:
  static constexpr std::uint32_t kPlaceBytes = 64;

  static Place place_of(const Piece& piece, const ibv_mr* region, bool for_peer) {
    return {reinterpret_cast<std::uintptr_t>(piece.for_nic), region == nullptr ? 0
                                                             : for_peer        ? region->rkey
                                                                               : region->lkey};
  }
  [[nodiscard]] std::uint32_t box_places() const { return parts_.slot_count + 1; }
  // The outbox, an inbox of the same size for each queue pair, and the scratch place.
  [[nodiscard]] std::byte* at(std::uint32_t place) const {
    return messages_.piece().for_nic + std::size_t{place} * kPlaceBytes;
  }
  [[nodiscard]] std::uint32_t scratch_place() const {
    return static_cast<std::uint32_t>(1 + parts_.pairs) * box_places();
  }
  [[nodiscard]] ibv_sge buffer_at(std::uint32_t place) const;
  void post_receive(std::uint32_t place);

  Parts parts_;
  const ibv_mr* slots_region_ = nullptr;
  const ibv_mr* small_region_ = nullptr;
  HostSlabs::Loan messages_;  // outlasts the queue pairs
  std::uint32_t messages_key_ = 0;
  std::deque<QueuePair> pairs_;
  std::optional<QueuePair> loopback_;
  std::optional<std::string> connection_failure_;
  std::thread connector_;
};

}  // namespace tutti::transport::verbs
