// What the two ends of a link have in common.
//
// The sender writes a step's bytes straight into the receiver's slot by RDMA, and then sends a Message on the
// same queue pair. Its completion tells the receiver that the bytes have landed, in whatever order adaptive
// routing and relaxed PCIe ordering placed them. Credit returns in Replies, and bounds every queue, so
// none overflows.
//
// Small steps take slots of their own in host memory, which need no flush. With zero copy, a large step may
// leave from a registered buffer, and go to one that the last Reply on its path has offered.
//
// A link has a path for each route that it uses. The sender opens and retires paths, by notes that travel
// through the mesh. To retire one, the receiver destroys its queue pairs, so that no late write can land, and
// says which steps it has. The sender sends the others again from their slots, which it keeps until their
// credit returns.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "transport/net/net.hpp"
#include "transport/net/verbs/path.hpp"
#include "transport/net/verbs/user_regions.hpp"
#include "transport/proxy/inbox.hpp"

namespace tutti::transport::verbs {

struct EndAddress {
  std::uint32_t number = 0;  // among its rank's ends
  std::uint32_t slot_count = 0;
  std::uint32_t slot_bytes = 0;
  std::uint32_t small_bytes = 0;
};
static_assert(sizeof(EndAddress) == 16);

struct Note {
  enum class Kind : std::uint8_t {
    open,       // from the sender, with its address
    accept,     // from the receiver, with its address
    broken,     // from the receiver, with the reason: it cannot open the path, or no longer use it
    retire,     // from the sender
    retired,    // from the receiver, with `arrived` and `freed`
    connected,  // from a path of the end itself
  };

  struct Head {
    std::uint32_t end = 0;  // as the rank that reads the note numbers its ends
    std::uint32_t path = 0;
    // Each is the first step that is not so yet.
    std::uint32_t arrived = 0;
    std::uint32_t freed = 0;
    Kind kind = Kind::open;
    std::uint8_t is_home = 0;
    Route route;
  };
  static_assert(sizeof(Head) == 20);

  Head head;
  PathAddress address{};
  std::string reason{};
};

bootstrap::Bytes encode(const Note& note);
Note decode_note(bootstrap::ByteView bytes);

// A peer's encoded note, or else news of the rank's own.
struct Mail {
  static constexpr int kOwn = -1;

  int peer = kOwn;
  bootstrap::Bytes bytes{};
  Note::Head own{};
};

// What a rank's ends share. It outlives them.
struct Commons {
  bootstrap::Mesh& mesh;
  const Settings& settings;
  std::deque<Nic> nics{};  // by rail; they outlive the slabs
  HostSlabs host;
  UserRegions regions;
  std::shared_ptr<Inbox<Mail>> inbox = std::make_shared<Inbox<Mail>>();
};

struct EndParts {
  Commons& commons;
  NetLink link;
  NetEvents& events;
  std::uint32_t number;
  std::string route;  // for the log
};

class VerbsEnd : public NetEnd, protected ZeroCopyEnd {
 public:
  [[nodiscard]] std::byte* slots() const final { return slots_.slab->device_address(slots_); }
  [[nodiscard]] std::byte* small_slot(std::uint32_t step) const final {
    return small_slots_.for_nic + std::size_t{slot_of(step)} * parts_.link.small_bytes;
  }
  [[nodiscard]] ZeroCopyEnd* zero_copy() final { return reaches_buffers_ ? this : nullptr; }
  [[nodiscard]] std::string route() const final { return parts_.route; }
  [[nodiscard]] bootstrap::Bytes address() const final;
  void connect(std::span<const std::byte> address) final;

  [[nodiscard]] const NetLink& link() const { return parts_.link; }
  [[nodiscard]] int peer() const { return parts_.link.id.peer; }
  [[nodiscard]] std::size_t slots_bytes() const {
    return std::size_t{parts_.link.slot_count} * parts_.link.slot_bytes;
  }
  void set_route(std::string route) { parts_.route = std::move(route); }
  // No path opens before the end has its slots and is connected. It `reaches_buffers` if those lie where the
  // application's do.
  void take_slots(Piece slots, bool reaches_buffers);
  void hear(Note note);

  // A port has come up or gone down.
  virtual void on_port_change() = 0;
  // Takes the new registration of its slots.
  virtual void renew_regions() = 0;

 protected:
  explicit VerbsEnd(EndParts parts) : parts_(std::move(parts)) {}

  virtual void on_ready() {}
  virtual void on_note(Note note) = 0;

  void tell(Note note) const;
  // A note of the kind `connected` follows.
  void connect_path(Path& path, PathAddress peer, std::int64_t traffic_class) const;

  [[nodiscard]] bool is_ready() const { return slots_.slab != nullptr && other_; }
  [[nodiscard]] std::uint32_t slot_of(std::uint32_t step) const {
    return step & (parts_.link.slot_count - 1);
  }
  [[nodiscard]] std::uint64_t offset_of(std::uint32_t step) const {
    return std::uint64_t{slot_of(step)} * parts_.link.slot_bytes;
  }
  [[nodiscard]] Path::Parts parts_of_path(std::uint32_t serial, Route route, Nic& nic, Rail rail,
                                          std::size_t pairs) const;
  [[nodiscard]] std::string peer_name() const;
  [[nodiscard]] Error error_of(const Path& path, const ibv_wc& completion, std::string_view work) const;
  [[noreturn]] void reject(std::string_view what) const;

  EndParts parts_;
  Piece slots_;
  Piece small_slots_;
  bool is_revoked_ = false;

 private:
  void start_if_ready();

  bool reaches_buffers_ = false;
  std::optional<std::uint32_t> other_;
  std::vector<Note> early_;
};

}  // namespace tutti::transport::verbs
