// The control plane of one communicator: its ranks find each other and exchange small messages.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"
#include "base/settings.hpp"
#include "bootstrap/limits.hpp"
#include "bootstrap/net/rails.hpp"
#include "bootstrap/wire/cipher.hpp"

namespace tutti::bootstrap {

using UniqueId = std::array<std::byte, 128>;

// A rank whose join is stopped tries for this long to tell the others.
inline constexpr std::chrono::milliseconds kTimeToWithdraw{500};

// What every rank knows of every other.
struct Member {
  std::uint64_t host = 0;     // equal for ranks that claim one host
  std::uint64_t process = 0;  // equal for ranks in one address space
  std::int32_t pid = 0;
  std::string host_name;
  std::uint64_t machine = 0;  // equal for ranks under one kernel, whatever hosts they claim
};

// Keeps the messages of a mesh's users apart.
enum class Topic : std::uint8_t {
  arena,
  multicast,
  link,
  watchdog,
  meeting,
  survey,
  registration,
  plugin,
  path,
  one_sided,
  staging
};

struct Message {
  Bytes bytes;
  std::vector<Descriptor> descriptors;  // only between ranks that are local to each other
};

// One end of a connection for bulk data.
struct Stream {
  Bytes greeting;
  Descriptor socket;               // non-blocking, or empty if the attempt failed
  std::optional<Session> session;  // if the mesh encrypts, its user must do so with these keys
  std::string failure{};           // of the attempt: what each address gave, and the likely cause
};

// A process that exits without destroying its mesh has `died`.
enum class Departure { left, aborted, died, silent, tampered };

// As in "rank 3 (gpu-07)", and "rank 3 (gpu-07) has died".
std::string name_rank(int rank, const Member& member);
std::string describe_departure(int rank, const Member& member, Departure how);

// A mesh outlives the objects that handle its messages. Each shares one of these with its handlers, which do
// nothing unless the object is alive.
struct HandlerGuard {
  explicit HandlerGuard(bool alive) : is_alive(alive) {}

  std::mutex mutex;
  bool is_alive;
};

// All methods are thread-safe. Those that wait throw when the stop token given at creation is triggered,
// when a rank that they need has departed, or after TUTTI_INIT_TIMEOUT.
class Mesh : Immovable {
 public:
  // Handlers run on the process's service thread and must not block. None runs once the mesh is destroyed.
  using MessageHandler = std::function<void(int peer, Message message)>;
  using DepartureHandler = std::function<void(int peer, Departure how)>;
  using StreamHandler = std::function<void(int peer, Stream stream)>;

  // Tells the peers that this rank has left. It waits for no peer's call: only for a running handler, and a
  // fraction of a second at most for messages that are still on their way.
  virtual ~Mesh() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual const Member& member(int rank) const = 0;
  // The same on all ranks, and different for each mesh. It reveals nothing of the secret.
  [[nodiscard]] virtual std::uint64_t key() const = 0;
  // Whether file descriptors can be sent to the peer. Both ranks get the same answer.
  [[nodiscard]] virtual bool is_local(int peer) const = 0;
  // Whether its TCP connections are encrypted.
  [[nodiscard]] virtual bool is_encrypted() const = 0;
  // Throws unless a mesh derived from this one is encrypted as the settings ask.
  virtual void require_psk(const Settings& settings) const = 0;

  // Collective. Gives each rank's bytes, in rank order, after a logarithmic number of rounds, and flushes.
  virtual std::vector<Bytes> all_gather(std::span<const std::byte> mine) = 0;

  // Queues a message, connecting first if need be, and never waits. Messages to one peer keep their order.
  virtual void send(int peer, Topic topic, Message message) = 0;
  virtual Message receive(int peer, Topic topic) = 0;
  // Waits until the peers' processes hold all that was sent, so that this one may exit. It needs no call
  // of theirs.
  virtual void flush() = 0;
  // Delivers the topic's messages, those that have arrived included, to `handler` instead of receive.
  // A descriptor is empty if this process had no room for it.
  virtual void on_message(Topic topic, MessageHandler handler) = 0;
  // Sends to every other rank that lives, through neighbours. The handler's `peer` is the origin.
  virtual void flood(Topic topic, Bytes bytes) = 0;

  // Every rank hears of each departure once, those that came before this call included.
  virtual void on_departure(DepartureHandler handler) = 0;
  [[nodiscard]] virtual bool has_departed(int peer) const = 0;
  // Returns the error if this rank has lost its place in the mesh. It then sees all other ranks as having
  // left.
  [[nodiscard]] virtual std::optional<Error> failure() const = 0;
  // Whether a handler has run out of memory. Each message comes only once, so a call may wait for ever.
  [[nodiscard]] virtual bool has_lost_message() const = 0;
  // Makes the peers see this rank's departure as Departure::aborted.
  virtual void mark_aborted() = 0;
  // Names the peers that this rank waits for outside the mesh, in ascending order. A silent peer departs only
  // once it has been awaited for TUTTI_PEER_TIMEOUT. While a thread waits in the mesh, all peers are.
  virtual void set_awaited(std::vector<int> peers) = 0;
  // Makes the current all-gather, and every later one, throw `why`. The first cause stays.
  virtual void interrupt(const Error& why) = 0;

  // Opens an authenticated TCP connection for bulk data, without waiting. The peer's stream handler gets
  // one end with `greeting`, and this rank's gets the other. The greeting has at most kMaxGreetingBytes.
  // With a rail it takes no other way, and gives up within seconds.
  virtual void open_stream(int peer, Bytes greeting, const std::optional<Rail>& rail) = 0;
  // The ways to the peer by TCP, the best first. None if it is in this network namespace.
  [[nodiscard]] virtual std::vector<Rail> rails_to(int peer) const = 0;
  virtual void on_stream(StreamHandler handler) = 0;

  // A mesh of some of these ranks, in the given order, made without any communication. Each of `ranks` calls
  // it with the same arguments, and `label` differs between the meshes derived from one parent.
  // `init_timeout` replaces the parent's.
  virtual std::unique_ptr<Mesh> derive(std::span<const int> ranks, std::uint64_t label, std::stop_token stop,
                                       std::optional<double> init_timeout) = 0;
};

}  // namespace tutti::bootstrap
