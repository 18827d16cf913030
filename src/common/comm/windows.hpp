// A window is an allocation that all peers have mapped, so that calls on it can be zero copy.
//
// Opening one is not collective: a helper thread in each peer maps it. A rank offers a buffer only once all
// have, and the kernels' handshake settles whether all ranks offer.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/immovable.hpp"
#include "bootstrap/mesh.hpp"
#include "gpu/device.hpp"
#include "kernels/state.hpp"

namespace tutti::comm {

struct Resources;

// Thread-safe.
class Windows : Immovable {
 public:
  using Row = std::array<std::uint64_t, kernels::kMaxPeers>;
  static constexpr std::size_t kRows = 1024;

  // `table` is the device address of Tables::windows.
  Windows(Resources& rank, Row* table);
  ~Windows();

  // Waits briefly for the peers' processes, but not for a call of theirs. They unmap the allocation once no
  // result for it lives and no launch needs it.
  std::shared_ptr<void> open(std::shared_ptr<gpu::Memory> allocation);

  [[nodiscard]] kernels::Reach reach(const void* buffer, std::uint64_t bytes);

 private:
  struct Window {
    std::shared_ptr<gpu::Memory> allocation;
    std::size_t row = 0;
    Row offsets{};
    std::uint32_t awaited = 0;  // a bit for each peer that has yet to answer
    int opens = 1;
    bool refused = false;
    bool usable = false;
    bool used = false;
  };

  // The mesh's handler may outlive this object.
  struct Shared {
    std::mutex mutex;
    Windows* owner = nullptr;
  };

  struct Note;

  // Returns the serial, or 0 if the table is full.
  std::uint64_t add(std::shared_ptr<gpu::Memory> allocation);
  void close(std::uint64_t serial);
  void invite_peers(std::uint64_t serial, Window& window);
  void wake_helper();
  void serve();
  void handle(int peer, bootstrap::Message& message);
  void map_for(int peer, const Note& note, bootstrap::Message& message);
  void note_answer(int peer, const Note& note);
  void publish(std::uint64_t serial, const Window& copy);
  void retire_closed();

  Resources& rank_;
  Row* table_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::atomic<bool> any_open_ = false;

  // Under the shared mutex.
  std::condition_variable changed_;
  std::map<std::uint64_t, Window> windows_;  // by serial
  // Descending, so that lower_bound finds the window that starts at or before an address.
  std::map<const std::byte*, std::uint64_t, std::greater<>> open_serials_;
  std::vector<std::uint64_t> closed_;
  std::vector<bool> taken_rows_ = std::vector<bool>(kRows);
  std::uint64_t last_serial_ = 0;
  std::deque<std::pair<int, bootstrap::Message>> inbox_;
  std::thread helper_;

  // The helper's own: the peers' windows, by peer and serial.
  std::map<int, std::map<std::uint64_t, std::unique_ptr<gpu::Memory>>> mapped_;
};

}  // namespace tutti::comm
