// A command is the host's part of consecutive one-sided calls on a stream: first puts and signals, and then
// waits. By the time that it runs, a GPU's stream has copied the data of those puts that are not staged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/immovable.hpp"
#include "comm/monitor/timing/timed_call.hpp"
#include "comm/one_sided/call.hpp"

namespace tutti::comm {

class Chores;
class Observer;
struct Resources;

using Command = std::vector<OneSidedCall>;

// One run of a command. It never blocks, so one thread can take turns at those of several ranks.
class CommandRun : Immovable {
 public:
  // `replay` counts the runs of a captured command from 1, and is 0 for any other. `enqueued` is 0 unless the
  // command has waited in a stream. `chores` is null unless a kernel holds that stream.
  CommandRun(Resources& rank, Observer& observer, Command& command, std::uint32_t replay,
             Nanoseconds enqueued, const Chores* chores);
  ~CommandRun();

  // Returns whether the command has ended. After a failure it sends no more signals, and ends when kernels
  // would.
  bool advance() noexcept;
  // Tells the watchdog what it waits for. Call it after each `advance` of a long wait.
  void report() noexcept;
  // It changes whenever the command has moved data or signals.
  [[nodiscard]] std::uint64_t progress() const;

 private:
  bool send();
  bool begin(const OneSidedCall& put);
  void fetch(const OneSidedCall& put);
  void check_window(const OneSidedCall& put) const;
  bool confirm();
  bool wait();
  bool take_signals();
  bool land();
  void end_landing();
  void note_poll(bool has_ended) noexcept;

  Resources& rank_;
  Observer& observer_;
  Command& command_;
  const Chores* const chores_;
  CallTimes times_;         // with no start, unless the command is timed
  Nanoseconds polled_ = 0;  // when it last polled in vain

  std::size_t sent_ = 0;                  // the calls that have left
  std::size_t confirmed_ = 0;             // and those of them that have arrived
  transport::Origin::Data unsent_;        // of the next
  std::span<const std::byte> unfetched_;  // the rest of its data, on the GPU
  std::vector<std::uint32_t> to_come_;    // signals, for each wait, once all puts are confirmed
  std::uintptr_t landed_up_to_ = 0;       // an address, once all signals have come
  std::uint64_t chores_begun_ = 0;
  bool has_begun_ = false;  // the next
  bool has_signals_ = false;
  bool is_landing_ = false;
  bool is_broken_ = false;
  bool has_reported_ = false;
};

}  // namespace tutti::comm
