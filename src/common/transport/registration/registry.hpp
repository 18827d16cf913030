// Decides which regions are registered with a target, and for how long.
//
// An explicit registration lasts from ncclCommRegister to ncclCommDeregister. An automatic one starts when a
// call uses exportable memory that is not registered. The application does not say when it frees such memory,
// so automatic registrations follow stricter rules:
// - Each call checks that its buffer still has the allocations that were registered.
// - Captured calls never use them, since a replay could not check that.
// - They are closed once their memory is freed or they are idle, and a process has a cap on their bytes.
//
// A registration is opened, becomes usable once the target has attached it, and is closed when no further
// call may use it. It is retired, which detaches it, when the launches that used it have finished.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/immovable.hpp"
#include "gpu/device.hpp"
#include "transport/registration/launch_counter.hpp"
#include "transport/registration/target.hpp"
#include "transport/registration/task_thread.hpp"

namespace tutti::transport {

// What registration must know of a rank's calls. Any thread may ask.
struct RankActivity {
  const gpu::Order& order;
  std::function<bool()> has_failed;
  std::function<bool()> has_graphs;
};

// Thread-safe.
class Registry : Immovable {
 public:
  using Clock = std::chrono::steady_clock;

  // PyTorch's allocator hook registers every segment, of which calls use few. So explicit registrations leave
  // the spare rows alone until a call needs one of them.
  static constexpr std::size_t kSpareRows = 256;
  static constexpr std::size_t kRows = 1024 + kSpareRows;
  // With the time to notice it, an idle automatic registration is gone within a second.
  static constexpr std::chrono::milliseconds kLongestIdle{750};

  struct Options {
    std::size_t automatic_bytes = 0;       // the cap, for all registries of the process together
    bool automates_foreign_memory = true;  // and not only that of ncclMemAlloc
  };

  // `thread` must run `sweep`.
  Registry(gpu::Device& device, RankActivity rank, RegistrationTarget& target, TaskThread& thread,
           Options options);

  // Registers explicitly, and waits briefly for the target. Each `add` needs its own `remove`.
  Serial add(std::shared_ptr<const Region> region);
  void remove(Serial serial);
  // The same pair, where the result's end removes.
  std::shared_ptr<Serial> hold(std::shared_ptr<const Region> region);
  // Whether the target has attached an explicit registration, or nothing while that is under way.
  std::optional<bool> demand(Serial serial);
  // Whether such a registration has been given something to `keep`.
  bool keeps_anything(Serial serial);
  // Keeps what else a usable registration has been prepared with, until it is retired. Returns its row.
  std::size_t keep(Serial serial, std::shared_ptr<void> preparation);
  // Closes the automatic registrations that overlap the bytes, or all, and returns whether there were any.
  bool close_automatic(std::optional<UserBuffer> bytes);
  // Waits until all that is closed is retired. Calls that have outlasted one deadline are not waited for
  // again.
  void await_retirement(Clock::time_point deadline);

  // What the call that is being planned allows.
  struct Use {
    // It is asked only where it matters, since it calls the driver.
    std::function<bool()> is_captured;
    bool may_register = true;
  };
  // Returns the row of a usable registration that covers the buffer. Otherwise it starts one for later calls,
  // if it may. It never waits for the target. The row stays valid until the launch has finished.
  std::optional<std::size_t> find(UserBuffer buffer, const Use& use);
  // The thread that called `find` must call this once the launch is enqueued, captured or given up. Only an
  // enqueued one has a stream.
  void end_launch(std::optional<gpu::StreamHandle> stream) { launches_.end(stream); }

  // Returns a number up to which all launches have finished. Those that it has counted before a failure are
  // known to have left the peers nothing to do.
  std::uint64_t count_finished();

  TaskThread::Delay sweep();
  // Call it once the thread has stopped, and no launch or graph is left.
  void retire_all();

 private:
  struct Entry {
    enum class State { without_row, queued, attaching, usable, refused };

    std::shared_ptr<const Region> region;
    std::shared_ptr<void> preparation;  // ends before the region does
    State state = State::without_row;
    std::size_t row = 0;
    int handles = 0;  // of an explicit registration
    bool is_automatic = false;
    std::shared_ptr<void> charge;  // until the target takes it
    bool is_open = true;
    bool is_in_graph = false;
    bool is_barred = false;
    bool is_overdue = false;  // closed, and waited for in vain
    std::uint64_t last_launch = 0;
    Clock::time_point last_use;

    [[nodiscard]] bool is_pending() const { return state == State::queued || state == State::attaching; }
  };

  // A buffer that comes back only after its registration has expired would be mapped in vain each time.
  struct RareBuffer {
    int unused_registrations = 0;
    Clock::time_point last_use;
  };

  void open_automatic(UserBuffer buffer, const Use& use);

  // These need the mutex.
  template <class Accept>
  std::optional<Serial> find_open(UserBuffer buffer, Accept accept);
  Serial open(Entry entry);
  void queue(Serial serial, std::size_t rows_to_spare);
  void close(Serial serial);
  bool close_automatic_locked(std::optional<UserBuffer> bytes);
  [[nodiscard]] bool is_too_rare(const Region& region);
  void note_expiry(const Entry& entry);

  // These run on the thread.
  void attach_queued();
  void close_unused();
  void retire_if_finished(Serial serial);
  void retire(Serial serial);

  gpu::Device& device_;
  const RankActivity rank_;
  RegistrationTarget& target_;
  TaskThread& thread_;
  const Options options_;
  LaunchCounter launches_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Serial, Entry> entries_;
  Serial last_serial_ = 0;
  // The order is descending, so lower_bound finds the nearest region that starts at or before an address.
  std::multimap<const std::byte*, Serial, std::greater<>> open_;
  std::size_t largest_bytes_ = 0;  // of any region so far, which bounds that search
  std::size_t open_automatic_ = 0;
  std::vector<Serial> queued_;
  std::vector<Serial> closed_;
  std::vector<std::size_t> free_rows_;
  // A graph may name a row for good, so such a row serves only the address and size that it had.
  std::multimap<std::pair<const std::byte*, std::size_t>, std::size_t> rows_of_graphs_;
  std::map<const std::byte*, RareBuffer> rare_;  // by the start of the region

  std::mutex counting_;
  std::atomic<std::uint64_t> finished_without_failure_ = 0;

  Clock::time_point next_review_;  // belongs to the thread
};

}  // namespace tutti::transport
