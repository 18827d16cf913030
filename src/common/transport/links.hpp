// A rank's links to its peers: the path that each takes, and the table through which kernels find them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/immovable.hpp"
#include "kernels/state.hpp"
#include "memory/pinned_pool.hpp"
#include "transport/arena.hpp"
#include "transport/bells.hpp"
#include "transport/context.hpp"
#include "transport/link.hpp"

namespace tutti::transport {

// The same on every rank.
struct Dimensions {
  int channels = 1;
  std::size_t direct_bytes = 0;  // at the start of each arena, for the direct algorithms
  std::uint8_t roles = 0;        // a bit for each role that schedules use
  LinkShape step;                // of their links
  LinkShape transfer;            // of the other links, where they lie in arenas
};

// The peers whose arenas a rank would map, if the hardware lets it.
std::vector<int> arena_candidates(const Context& context);

class Links : Immovable {
 public:
  // Collective. Makes and maps the arenas.
  Links(Context context, const Dimensions& dimensions);

  // Whether every rank maps every other's arena.
  [[nodiscard]] bool joins_all() const { return arenas_.join_all(); }
  [[nodiscard]] std::byte* arena(int rank) const { return arenas_.of(rank); }
  [[nodiscard]] Path path(int peer) const;
  [[nodiscard]] const Bells& bells() const { return bells_; }
  // Whether this rank's streams wait on its bell.
  [[nodiscard]] bool waits_in_stream() const { return waits_in_stream_; }

  // How many links a transfer with the peer can use in each direction, and what they are like.
  [[nodiscard]] int lanes(int peer) const;
  [[nodiscard]] LinkShape shape(const LinkId& link) const;

  [[nodiscard]] std::size_t table_size() const { return first_transfer_link_.back(); }
  [[nodiscard]] std::uint32_t index_of(const LinkId& link) const;
  // The inverse, for a link that has been opened. Any thread may ask.
  [[nodiscard]] LinkId link_at(std::uint32_t index) const;
  // The device address of the table's entries.
  [[nodiscard]] const kernels::LinkEntry* directory() const {
    return reinterpret_cast<kernels::LinkEntry*>(directory_.device());
  }
  // The links that are connected so far, as a kernel would copy them.
  [[nodiscard]] std::vector<kernels::LinkState> initial_states() const;

  // Has the link connected, unless it already is. It never waits: kernels do.
  void open(const LinkId& link);

 private:
  [[nodiscard]] std::size_t arena_offset(const LinkId& link, int owner, int other) const;
  [[nodiscard]] kernels::LinkEntry& entry(std::uint32_t index) const {
    return reinterpret_cast<kernels::LinkEntry*>(directory_.host())[index];
  }
  void connect(const LinkId& link, const kernels::LinkEnd& end);
  void hang_bells();

  Context context_;
  Dimensions dimensions_;
  std::vector<int> neighbours_;
  Arenas arenas_;
  Bells bells_;
  bool waits_in_stream_ = false;
  std::vector<std::uint32_t> first_transfer_link_;  // by peer, and then the end of the table
  std::vector<std::atomic<int>> schedule_peers_;    // by index
  std::vector<bool> opened_;                        // by index
  memory::PinnedBuffer directory_;
};

}  // namespace tutti::transport
