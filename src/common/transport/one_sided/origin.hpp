// A rank as the origin of puts and signals. No method waits for a peer, so the caller repeats it until it has
// succeeded.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/one_sided/messages.hpp"
#include "transport/registration/windows.hpp"

namespace tutti::transport {

// A window of some rank, as this one sees it.
struct PeerWindow : Immovable {
  // After the messages `closed` and `revoked`.
  enum class State { open, closing, revoked };

  ~PeerWindow();

  WindowNumber number = 0;
  std::size_t bytes = 0;
  // Where this rank's device can write it. If that is null, its data travels in messages.
  std::byte* address = nullptr;
  std::shared_ptr<std::byte> mapping;  // keeps that address valid, whatever becomes of the peer
  std::atomic<State> state = State::open;
};

struct OpenWindow {
  std::shared_ptr<PeerWindow> window;
  // While this lives, the peer waits before it lets its program have the memory back.
  std::shared_ptr<void> lease;
};

// Thread-safe.
class Origin : Immovable {
 public:
  // `windows` is null where peers map nothing.
  Origin(const Context& context, Windows* windows, bool may_stage)
      : context_(context), mapped_(windows), may_stage_(may_stage) {}

  // Returns nothing until the peer has said that it has the window. Throws if that is deregistered, or is
  // out of this rank's reach.
  std::optional<OpenWindow> open(int peer, WindowNumber number);

  struct Data {
    std::span<const std::byte> bytes;
    WindowNumber window = 0;
    std::size_t offset = 0;
  };
  // Sends what it can of the data, which it removes, and then the signal. Returns whether all has left.
  // Data may go without a signal.
  //
  // A peer that has departed needs no signal. Data for it stays undelivered, and the watchdog then fails the
  // communicator.
  bool send(int peer, Data& data, Signal signal);
  // Whether the peer has all that has left for it.
  [[nodiscard]] bool has_delivered(int peer);

  void on_message(int peer, const OneSidedMessage& message);

 private:
  using Kind = OneSidedMessage::Kind;

  struct Opening {
    bool is_asked = false;
    std::optional<OneSidedMessage> answer;
    OpenWindow open;
  };

  struct Receiver {
    std::shared_ptr<SignalCounters> counters;
    int undelivered = 0;  // messages
    int needed = 0;       // those of them up to the last that has data
  };

  [[nodiscard]] std::shared_ptr<void> lease_of(int peer, WindowNumber number) const;
  void map(int peer, const OneSidedMessage& opened, PeerWindow& window) const;
  // These need the mutex.
  bool send_messages(int peer, Data& data, Signal signal);
  bool count_signal(int peer, Signal signal);

  const Context& context_;
  Windows* const mapped_;
  const bool may_stage_;

  std::mutex mutex_;
  std::map<std::pair<int, WindowNumber>, Opening> windows_;
  std::map<std::pair<int, WindowNumber>, std::weak_ptr<PeerWindow>> closing_;
  std::map<int, Receiver> receivers_;
};

}  // namespace tutti::transport
