// A rank's links to its peers: the path that each takes, and the table through which kernels find them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "abi/state.hpp"
#include "base/immovable.hpp"
#include "memory/pinned_pool.hpp"
#include "topology/machine.hpp"
#include "transport/context.hpp"
#include "transport/dimensions.hpp"
#include "transport/doorbells.hpp"
#include "transport/end.hpp"
#include "transport/link.hpp"
#include "transport/net/speed.hpp"
#include "transport/net/zero_copy.hpp"
#include "transport/p2p/arena.hpp"

namespace tutti::transport {

class Proxy;
class SharedMemory;
class Net;

class Links : Immovable {
 public:
  // Collective. Chooses the paths, and makes and maps the arenas. `step_peers` has the peer of each link for
  // steps, by kernels::schedule_link, or -1.
  Links(Context context, const Dimensions& dimensions, std::vector<int> step_peers);
  ~Links();

  // Whether every rank maps every other's arena.
  [[nodiscard]] bool joins_all() const { return arenas_.join_all(); }
  [[nodiscard]] std::byte* arena(int rank) const { return arenas_.of(rank); }
  [[nodiscard]] Path path(int peer) const { return paths_[peer]; }
  [[nodiscard]] const Doorbells& doorbells() const { return doorbells_; }
  // Empty if the job needs no network.
  [[nodiscard]] std::optional<NetSpeed> net_speed() const;
  // What this rank's network, if it has one, can use in place of slots.
  [[nodiscard]] BufferAccess buffer_access() const;
  [[nodiscard]] Net& net() const { return *net_; }
  // Whether this rank's streams wait on its doorbell.
  [[nodiscard]] bool waits_in_stream() const { return waits_in_stream_; }

  // How many links a transfer with the peer can use in each direction, and what they are like.
  [[nodiscard]] int stripes(int peer) const { return layout_of(peer).stripes; }
  [[nodiscard]] int stripes_for(int peer, std::uint64_t bytes) const {
    return layout_of(peer).stripes_for(bytes);
  }
  [[nodiscard]] LinkShape shape(const LinkId& link) const { return layout_of(link.peer).of(link); }

  [[nodiscard]] std::size_t table_size() const { return first_transfer_link_.back(); }
  [[nodiscard]] std::uint32_t index_of(const LinkId& link) const;
  // The inverse. Any thread may ask.
  [[nodiscard]] LinkId link_at(std::uint32_t index) const;
  // The device address of the table's entries.
  [[nodiscard]] const kernels::LinkEntry* directory() const {
    return reinterpret_cast<kernels::LinkEntry*>(directory_.device());
  }
  // The links that are connected so far, as a kernel would copy them.
  [[nodiscard]] std::vector<kernels::LinkState> initial_states() const;

  // Starts to connect the link, unless it is connected already. It never waits: the kernel that needs the
  // link does.
  void open(const LinkId& link);

  // The proxy must not pin memory while kernels wait for it. So a GPU's links in shared memory are connected
  // at init, and those on the network start out in ordinary memory, which the caller pins.
  [[nodiscard]] bool connects_at_init(int peer) const;
  // Call it between opening links and the launch that needs them. Kernels see a network link only afterwards.
  void pin_ahead() {
    if (!unpinned_.empty()) pin_network_links();
  }
  // Whether each sending end that was opened at init is connected.
  [[nodiscard]] bool has_connected();

  // The order of the rank's launches. It wakes the proxy for them, if links need that.
  [[nodiscard]] gpu::Order& order() const;

  [[nodiscard]] bool moves_without_proxy() const { return plain_order_ != nullptr; }
  [[nodiscard]] bool lacks_core_for_proxy() const;
  // Does the proxy's work once on this thread, and returns whether there was any.
  bool help();
  // Gives the work back to the proxy's thread. Call it before a launch whose caller will not `help`.
  void stop_helping();

  // Waits, for some seconds at most, until what finished calls have sent needs no more of this rank.
  void drain();
  // Whether that is so already. Any thread may ask.
  [[nodiscard]] bool is_drained() const;
  // Whether a destroy should give its destructor time to run.
  [[nodiscard]] bool needs_closing() const;
  // How often traffic to a peer has been moved off a network path that failed. Any thread may ask.
  [[nodiscard]] std::uint64_t failovers() const;

  // An allocation on the device, and the parts of it that hold state even while no slot is full.
  struct Allocation {
    gpu::Memory* memory;
    std::vector<std::span<std::byte>> state;
  };
  [[nodiscard]] std::vector<Allocation> allocations() const;

  // No rank may have a call in flight. Stops the proxy and lets go of all that refers to `allocations` or to
  // those of peers. If every link of the job is `drained`, CPU ranks also give back the pages of their slots.
  // It may be repeated.
  void suspend(bool drained);
  // Collective, once every rank's allocations have pages again. The ranks stay in step even if it throws.
  void reattach();
  // Once every rank has reattached.
  void resume();

 private:
  [[nodiscard]] std::vector<std::span<std::byte>> arena_state() const;
  void pin_network_links();
  void on_connected(const LinkId& link, const End& end);
  [[nodiscard]] const PathLayout& layout_of(int peer) const {
    return layouts_[static_cast<std::size_t>(path(peer))];
  }
  [[nodiscard]] bool takes(Path path) const;
  [[nodiscard]] bool is_one_domain() const;
  [[nodiscard]] std::vector<int> arena_candidates(const std::vector<Path>& preferred) const;
  void choose_paths();
  void start_proxy(const topology::Machine& machine, int numa_node);
  void open_in_arenas(const LinkId& link);
  std::unique_ptr<End> open_end(const LinkId& link);
  void announce(const LinkId& link, std::string_view route) const;
  [[nodiscard]] std::span<const int> step_peers(int channel, bool sending) const;
  [[nodiscard]] int place_of(const LinkId& link) const;
  void exchange_places();
  [[nodiscard]] std::size_t arena_offset(const LinkId& link, bool in_own_arena) const;
  [[nodiscard]] kernels::LinkEntry& entry(std::uint32_t index) const {
    return reinterpret_cast<kernels::LinkEntry*>(directory_.host())[index];
  }
  [[nodiscard]] bool is_connected(std::uint32_t index) const;
  void connect(const LinkId& link, const kernels::LinkEnd& end);
  void create_doorbells();

  Context context_;
  Dimensions dimensions_;
  std::vector<int> step_peers_;  // by index
  std::vector<int> neighbours_;
  Arenas arenas_;
  std::vector<Path> paths_;  // by peer
  std::array<PathLayout, kPaths> layouts_;
  Doorbells doorbells_;
  bool waits_in_stream_ = false;
  std::vector<std::uint32_t> first_transfer_link_;  // by peer, and then the end of the table
  // For each peer that maps this rank's arena: by channel, the places of its receiving and its sending end.
  std::map<int, bootstrap::Bytes> peers_places_;
  std::vector<bool> opened_;      // by index
  std::vector<LinkId> awaited_;   // sending ends of init, perhaps not connected yet
  std::vector<LinkId> unpinned_;  // network links that were opened since the last pin_ahead

  // A network link is entered in the table by whichever comes last: its connection, or its pinning.
  std::mutex entering_;
  std::set<LinkId> pinned_;
  std::map<LinkId, const End*> connected_;

  memory::PinnedBuffer directory_;
  std::unique_ptr<Net> net_;
  std::unique_ptr<SharedMemory> shared_memory_;
  std::unique_ptr<gpu::Order> plain_order_;  // unless links need the proxy to move
  std::unique_ptr<Proxy> proxy_;             // it uses all the rest, so it stops first
};

}  // namespace tutti::transport
