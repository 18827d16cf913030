#include "transport/net/verbs/verbs_end.hpp"

#include <utility>

#include "bootstrap/plain.hpp"
#include "transport/net/verbs/words.hpp"

namespace tutti::transport::verbs {
namespace {

constexpr std::size_t kLongestReason = 4096;

std::string fabric_of(int roce_version) {
  return roce_version == 0 ? "InfiniBand" : fmt::format("RoCE v{}", roce_version);
}

}  // namespace

bootstrap::Bytes encode(const Note& note) {
  bootstrap::Writer writer;
  writer.put(note.head).put_text(std::string_view(note.reason).substr(0, kLongestReason));
  writer.put(note.address.port).put(note.address.slots).put(note.address.small_slots);
  for (const QueuePairAddress& pair : note.address.pairs) writer.put(pair);
  return writer.take();
}

Note decode_note(bootstrap::ByteView bytes) {
  bootstrap::Reader reader(bytes);
  Note note{reader.get<Note::Head>()};
  note.reason = reader.get_text(kLongestReason);
  note.address = {reader.get<PortAddress>(), reader.get<Place>(), reader.get<Place>()};
  while (!reader.rest().empty()) note.address.pairs.push_back(reader.get<QueuePairAddress>());
  return note;
}

bootstrap::Bytes VerbsEnd::address() const {
  return bootstrap::to_bytes(
      EndAddress{parts_.number, parts_.link.slot_count, parts_.link.slot_bytes, parts_.link.small_bytes});
}

void VerbsEnd::connect(std::span<const std::byte> address) {
  const auto other = bootstrap::from_bytes<EndAddress>(address, peer());
  if (other.slot_count != parts_.link.slot_count || other.slot_bytes != parts_.link.slot_bytes ||
      other.small_bytes != parts_.link.small_bytes)
    reject("an address for slots of another shape");
  other_ = other.number;
  start_if_ready();
}

void VerbsEnd::take_slots(Piece slots, bool reaches_buffers) {
  if (const std::size_t bytes = parts_.link.small_bytes; bytes > 0)
    small_slots_ = parts_.commons.host.cut(bytes * parts_.link.slot_count);
  slots_ = slots;
  reaches_buffers_ = reaches_buffers;
  start_if_ready();
}

void VerbsEnd::start_if_ready() {
  if (!is_ready()) return;
  on_ready();
  for (Note& note : std::exchange(early_, {})) on_note(std::move(note));
}

void VerbsEnd::hear(Note note) {
  if (!is_revoked_) is_ready() ? on_note(std::move(note)) : early_.push_back(std::move(note));
}

void VerbsEnd::tell(Note note) const {
  note.head.end = other_.value_or(0);
  parts_.commons.mesh.send(peer(), bootstrap::Topic::path, {encode(note)});
}

void VerbsEnd::connect_path(Path& path, PathAddress peer, std::int64_t traffic_class) const {
  if (peer.pairs.size() != path.pair_count() || peer.port.mtu < IBV_MTU_256) reject("a malformed address");
  const int version = path.rail().source.roce_version;
  if (peer.port.roce_version != version) {
    fail(Status::invalid_usage,
         "NET/IB: {} is on {}, but {} is on {}; choose ports with NCCL_IB_HCA, or TCP with NCCL_IB_DISABLE=1",
         path.nic().name(), fabric_of(version), peer_name(), fabric_of(peer.port.roce_version));
  }
  const Note::Head done{.end = parts_.number, .path = path.serial(), .kind = Note::Kind::connected};
  path.start_connecting(std::move(peer), traffic_class,
                        [inbox = parts_.commons.inbox, done] { inbox->put_or_spoil({.own = done}); });
}

Path::Parts VerbsEnd::parts_of_path(std::uint32_t serial, Route route, Nic& nic, Rail rail,
                                    std::size_t pairs) const {
  const std::uint32_t slots = parts_.link.slot_count;
  return {serial, route,        nic,   std::move(rail), parts_.commons.host,
          slots_, small_slots_, slots, pairs,           slots};
}

std::string VerbsEnd::peer_name() const { return name_rank(peer(), parts_.commons.mesh.member(peer())); }

Error VerbsEnd::error_of(const Path& path, const ibv_wc& completion, std::string_view work) const {
  return completion_error(path.nic().name(), fmt::format("{} {}", work, peer_name()), completion);
}

void VerbsEnd::reject(std::string_view what) const {
  fail(Status::remote_error, "NET/IB: {} sent {}", peer_name(), what);
}

}  // namespace tutti::transport::verbs
