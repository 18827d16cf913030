#include "transport/net/verbs/path.hpp"

#include "base/thread.hpp"

namespace tutti::transport::verbs {

Path::Path(Parts parts)
    : parts_(std::move(parts)),
      messages_(parts_.host, std::size_t{scratch_place() + 1} * kPlaceBytes),
      messages_key_(messages_.piece().slab->region(nic()).lkey) {
  renew_region();
  if (Slab* slab = parts_.small_slots.slab) small_region_ = &slab->region(nic());
  const QueuePair::Depths depths{parts_.sends, box_places(),
                                 nic().settings().ib_use_inline ? std::uint32_t{sizeof(Reply)} : 0};
  while (pairs_.size() < parts_.pairs) pairs_.emplace_back(nic(), depths, static_cast<Listener&>(*this));
  for (std::uint32_t place = box_places(); place < scratch_place(); ++place) post_receive(place);
}

Path::~Path() {
  if (connector_.joinable()) connector_.join();
}

void Path::add_loopback() {
  loopback_.emplace(nic(), QueuePair::Depths{.sends = 1, .receives = 1}, static_cast<Listener&>(*this));
}

PathAddress Path::address() const {
  PathAddress address{address_of(rail()), slots(true), small_slots(true)};
  for (const QueuePair& each : pairs_) address.pairs.push_back(each.address());
  return address;
}

void Path::start_connecting(PathAddress peer, std::int64_t traffic_class, std::function<void()> on_done) {
  // It is there already, since a lack of memory could not be told of.
  connection_failure_ = "out of host memory";
  auto connect = [this, peer = std::move(peer), traffic_class, on_done = std::move(on_done)] {
    try {
      try {
        for (std::size_t i = 0; i < pairs_.size(); ++i)
          pairs_[i].connect(rail(), peer.port, peer.pairs[i], static_cast<int>(traffic_class));
        if (loopback_)
          loopback_->connect(rail(), address_of(rail()), QueuePairAddress(loopback_->address()), 0);
        connection_failure_.reset();
      } catch (const Error& error) {
        connection_failure_ = error.what();
      }
    } catch (const std::bad_alloc&) {
      // The reason stands.
    }
    on_done();
  };
  if (rail().port.ethernet) {
    connector_ = start_thread("tutti-connect", std::move(connect));
  } else {
    connect();
  }
}

std::optional<std::string> Path::finish_connecting() {
  if (connector_.joinable()) connector_.join();
  return connection_failure_;
}

ibv_sge Path::buffer_at(std::uint32_t place) const {
  return {reinterpret_cast<std::uintptr_t>(at(place)), kPlaceBytes, messages_key_};
}

ibv_sge Path::scratch() const {
  ibv_sge word = buffer_at(scratch_place());
  word.length = sizeof(std::uint32_t);
  return word;
}

void Path::post_receive(std::uint32_t place) {
  pairs_[place / box_places() - 1].post_receive(id_of(Work::receive, place), buffer_at(place));
}

void Path::post_message(QueuePair& pair, std::uint32_t place, std::uint32_t bytes, std::uint64_t id,
                        ibv_send_wr& request, ibv_send_wr& first) {
  ibv_sge buffer = buffer_at(place);
  buffer.length = bytes;
  request = {
      .wr_id = id, .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  if (pair.inline_bytes() >= bytes) request.send_flags |= IBV_SEND_INLINE;
  pair.post(first);
  request.sg_list = nullptr;
}

}  // namespace tutti::transport::verbs
