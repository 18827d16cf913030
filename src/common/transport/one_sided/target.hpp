// A rank as the target of one-sided calls: its windows, and the signals that it has received.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/one_sided/messages.hpp"
#include "transport/one_sided/parked_data.hpp"
#include "transport/registration/windows.hpp"

namespace tutti::transport {

// Thread-safe.
class Target : Immovable {
 public:
  // `windows` is null where peers map nothing.
  Target(const Context& context, Windows* windows, bool may_stage)
      : context_(context), mapped_(windows), may_stage_(may_stage) {}

  // The numbers ascend, and one that is left out counts as closed. `registration` is from Windows::open, or
  // null.
  void add(WindowNumber number, std::span<std::byte> bytes, std::shared_ptr<Serial> registration);
  // Waits until the puts that peers have enqueued on the window have ended. A peer that has outlasted the
  // patience once is not waited for again until it has caught up. Returns a peer whose puts may
  // still come, if there is one.
  std::optional<int> close(WindowNumber number, std::chrono::milliseconds patience);
  [[nodiscard]] bool has_window_in(UserBuffer bytes);

  // Uses up to `most` of the signals that have come from the peer, and returns how many that was.
  std::uint32_t take(int peer, Signal signal, std::uint32_t most);
  // A signal is counted only once the data before it is in its window, or here.
  [[nodiscard]] ParkedData& parked() { return parked_; }

  void on_message(int peer, const OneSidedMessage& message, std::span<const std::byte> data,
                  std::vector<Descriptor>& descriptors);

 private:
  using Kind = OneSidedMessage::Kind;

  struct Window {
    std::span<std::byte> bytes;
    std::shared_ptr<Serial> registration;
    std::set<int> origins{};  // those that have opened it
    bool is_closing = false;
  };

  struct Received {
    std::uint64_t in_messages = 0;
    std::uint64_t taken = 0;
  };

  struct Sender {
    std::shared_ptr<SignalCounters> counters;
    std::map<Signal, Received> signals;
  };

  // These need the mutex.
  OneSidedMessage open(int peer, WindowNumber number);
  void deliver(int peer, const OneSidedMessage& put, std::span<const std::byte> data);

  const Context& context_;
  Windows* const mapped_;
  const bool may_stage_;
  ParkedData parked_;

  std::mutex mutex_;
  std::map<WindowNumber, Window> windows_;
  WindowNumber next_number_ = 0;
  std::map<int, Sender> senders_;
  std::set<int> overdue_;
};

}  // namespace tutti::transport
