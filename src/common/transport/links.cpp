#include "transport/links.hpp"

#include <algorithm>
#include <utility>

#include "base/fallback.hpp"
#include "transport/first_error.hpp"
#include "transport/net/network.hpp"
#include "transport/preferences.hpp"
#include "transport/proxy/proxy.hpp"
#include "transport/shm/shared_memory.hpp"

namespace tutti::transport {
namespace {

// Pinned at init, so that the first calls over a network need not wait for the vendor's runtime.
constexpr std::size_t kSparePinnedBytes = 40 << 20;

// A place in an arena holds the credit for one of the owner's sending ends, and then the buffer of one of its
// receiving ends.
std::size_t place_bytes(const LinkShape& shape) { return kCreditBytes + shape.buffer_bytes(); }

std::size_t schedule_bytes(const Dimensions& dimensions) {
  return place_bytes(dimensions.step) * dimensions.channels * dimensions.host_links;
}

}  // namespace

Links::Links(Context context, const Dimensions& dimensions, std::vector<int> step_peers)
    : context_(std::move(context)),
      dimensions_(dimensions),
      step_peers_(std::move(step_peers)),
      neighbours_(context_.peer_table.neighbours(context_.mesh.rank())) {
  const topology::Machine machine = own_surroundings(context_.device, context_.settings);
  const int numa_node = numa_node_of(machine, context_.device.info().pci_id);
  choose_paths();
  exchange_places();
  const PathLayout in_arenas = {dimensions.step, dimensions.transfer, dimensions.channels};
  layouts_ = {in_arenas, in_arenas,
              shared_memory_layout(dimensions, static_cast<int>(neighbours_.size()) - 1,
                                   context_.settings.shm_use_memcpy),
              network_layout(dimensions, context_.mesh.size() - 1)};
  first_transfer_link_.push_back(step_peers_.size());
  for (int peer = 0; peer < context_.mesh.size(); ++peer) {
    first_transfer_link_.push_back(first_transfer_link_.back() +
                                   (path(peer) == Path::self ? 0 : 2 * stripes(peer)));
  }
  opened_.resize(table_size());
  directory_ = memory::PinnedPool::of(context_.device, context_.settings)
                   .allocate(table_size() * sizeof(kernels::LinkEntry), "a table of links");
  create_doorbells();
  for (const int peer : neighbours_) {
    if (path(peer) != Path::peer_access) continue;
    for (int stripe = 0; stripe < stripes(peer); ++stripe) {
      for (const bool sending : {false, true}) open({peer, sending, LinkUse::transfers, stripe});
    }
  }
  if (takes(Path::shared_memory) || takes(Path::network)) start_proxy(machine, numa_node);
  if (!takes(Path::network) && !(takes(Path::shared_memory) && context_.settings.shm_use_memcpy))
    plain_order_ = context_.device.create_order(context_.settings.graph_mixing);
}

Links::~Links() = default;

bool Links::takes(Path path) const { return std::ranges::find(paths_, path) != paths_.end(); }

// Whether all ranks can share memory. Each gets the same answer.
bool Links::is_one_domain() const {
  return std::ssize(neighbours_) == context_.mesh.size() &&
         std::ranges::all_of(neighbours_, [&](int peer) { return context_.mesh.is_local(peer); });
}

// The peers whose arenas this rank maps, if the hardware lets it.
std::vector<int> Links::arena_candidates(const std::vector<Path>& preferred) const {
  const int rank = context_.mesh.rank();
  // Arenas would grow with the square of the host's ranks.
  if (context_.settings.p2p_disable || neighbours_.size() > kernels::kMaxPeers) return {};
  const PeerInfo& mine = context_.peer_table.info(rank);
  std::vector<int> peers = neighbours_;
  std::erase_if(peers, [&](int peer) {
    const PeerInfo& theirs = context_.peer_table.info(peer);
    const bool has_better =
        preferred[peer] != Path::peer_access &&
        (!context_.settings.shm_disable || context_.settings.p2p_level != PeerLevel::automatic);
    return peer == rank || has_better || !context_.mesh.is_local(peer) || mine.vendor != theirs.vendor ||
           mine.polls_own_memory == 0 || theirs.polls_own_memory == 0;
  });
  return peers;
}

// Collective. Each decision to communicate depends only on what all ranks know, so they stay in step.
void Links::choose_paths() {
  bootstrap::Mesh& mesh = context_.mesh;
  const bool shm_disable = context_.settings.shm_disable;
  if (!is_one_domain()) net_ = agree_on_net(context_);
  const std::vector<Path> preferred =
      preferred_paths(context_, net_ ? net_->gpu_direct_nics() : std::vector<topology::Nic>());
  arenas_ = Arenas(mesh, context_.peer_table, context_.device, arena_candidates(preferred),
                   dimensions_.direct_bytes + schedule_bytes(dimensions_) +
                       place_bytes(dimensions_.transfer) * dimensions_.channels * (neighbours_.size() - 1));
  if (!net_ && shm_disable && !joins_all()) net_ = agree_on_net(context_);
  if (net_) {
    std::vector<int> mapped = neighbours_;
    std::erase_if(mapped, [&](int peer) { return peer == mesh.rank() || arenas_.of(peer) == nullptr; });
    net_->trust_neighbours(mapped);
  }
  net_ ? net_->meet_peers() : check_demanded_net(context_);

  for (int peer = 0; peer < mesh.size(); ++peer) {
    const bool shares = mesh.is_local(peer) && !shm_disable && (preferred[peer] != Path::network || !net_);
    paths_.push_back(peer == mesh.rank()           ? Path::self
                     : arenas_.of(peer) != nullptr ? Path::peer_access
                     : shares                      ? Path::shared_memory
                                                   : Path::network);
    if (context_.peer_table.same_host(mesh.rank(), peer) && !mesh.is_local(peer) && !shm_disable) {
      log::fallback(
          "Ranks {} and {} use the network although they share a host, since no Unix socket joins them: they "
          "are in different network namespaces",
          mesh.rank(), peer);
    }
  }
  const auto log_path = [&](log::Subsystem subsystem, Path path, const char* name) {
    log::info(subsystem, "Rank {} reaches {} of its {} peers by {}", mesh.rank(),
              std::ranges::count(paths_, path), mesh.size() - 1, name);
  };
  log_path(log::Subsystem::p2p, Path::peer_access, "peer access");
  log_path(log::Subsystem::shm, Path::shared_memory, "shared memory");
  log_path(log::Subsystem::net, Path::network, "network");
  log::info(log::Subsystem::proxy, "Rank {} needs {} proxy", mesh.rank(),
            takes(Path::shared_memory) || takes(Path::network) ? "a" : "no");
}

void Links::start_proxy(const topology::Machine& machine, int numa_node) {
  std::size_t staging = 0;
  if (takes(Path::shared_memory) && context_.settings.shm_use_memcpy) {
    const PathLayout& layout = layouts_[static_cast<std::size_t>(Path::shared_memory)];
    staging =
        layout.step.slots_bytes() * dimensions_.channels * dimensions_.host_links +
        layout.transfer.slots_bytes() * layout.stripes * std::ranges::count(paths_, Path::shared_memory);
  }
  shared_memory_ = std::make_unique<SharedMemory>(context_, doorbells_, numa_node, staging);

  if (takes(Path::network) && context_.device.info().vendor != gpu::Vendor::cpu)
    memory::PinnedPool::of(context_.device, context_.settings).keep_free(kSparePinnedBytes);

  proxy_ = std::make_unique<Proxy>(
      context_, machine, net_.get(),
      Proxy::Client{[this](const LinkId& link) { return open_end(link); },
                    [this](const LinkId& link, const End& end) { on_connected(link, end); }});
}

std::span<const int> Links::step_peers(int channel, bool sending) const {
  return std::span(step_peers_).subspan(kernels::schedule_link(channel, 0, sending), kernels::kLinkRoles);
}

std::uint32_t Links::index_of(const LinkId& link) const {
  if (link.use == LinkUse::transfers)
    return first_transfer_link_[link.peer] + (link.sending ? stripes(link.peer) : 0) + link.stripe;
  const std::span<const int> peers = step_peers(link.stripe, link.sending);
  return kernels::schedule_link(
      link.stripe, static_cast<int>(std::ranges::find(peers, link.peer) - peers.begin()), link.sending);
}

LinkId Links::link_at(std::uint32_t index) const {
  if (index < step_peers_.size()) {
    const int end = static_cast<int>(index) / kernels::kLinkRoles;
    return {step_peers_[index], end % 2 != 0, LinkUse::steps, end / 2};
  }
  const int peer =
      static_cast<int>(std::ranges::upper_bound(first_transfer_link_, index) - first_transfer_link_.begin()) -
      1;
  const int nth = static_cast<int>(index - first_transfer_link_[peer]);
  return {peer, nth >= stripes(peer), LinkUse::transfers, nth % stripes(peer)};
}

std::vector<kernels::LinkState> Links::initial_states() const {
  std::vector<kernels::LinkState> states(table_size());
  for (std::uint32_t index = 0; index < states.size(); ++index) {
    if (is_connected(index)) states[index] = {entry(index).end, entry(index).end.first_step};
  }
  return states;
}

void Links::open(const LinkId& link) {
  const std::uint32_t index = index_of(link);
  if (opened_[index]) return;
  if (path(link.peer) == Path::peer_access) {
    open_in_arenas(link);
  } else if (path(link.peer) == Path::network) {
    unpinned_.push_back(link);
    proxy_->make_end(link);
  } else if (link.sending) {
    if (connects_at_init(link.peer)) awaited_.push_back(link);
    proxy_->request(link);
  }
  opened_[index] = true;
}

bool Links::connects_at_init(int peer) const {
  const auto is_gpu = [&](int rank) { return context_.peer_table.info(rank).vendor != gpu::Vendor::cpu; };
  return path(peer) == Path::shared_memory && (is_gpu(peer) || is_gpu(context_.mesh.rank()));
}

void Links::pin_network_links() {
  proxy_->await_slots();
  try {
    memory::PinnedPool::of(context_.device, context_.settings).pin_all();
  } catch (const Error& error) {
    // The peers may be waiting for these links already.
    return context_.fail(error);
  }
  const std::lock_guard lock(entering_);
  for (const LinkId& link : unpinned_) {
    if (const auto known = connected_.extract(link)) {
      connect(link, known.mapped()->for_kernels());
    } else {
      pinned_.insert(link);
    }
  }
  unpinned_.clear();
}

void Links::on_connected(const LinkId& link, const End& end) {
  announce(link, end.route());
  const std::lock_guard lock(entering_);
  if (path(link.peer) == Path::network && pinned_.erase(link) == 0) {
    connected_[link] = &end;
    return;
  }
  connect(link, end.for_kernels());
  doorbells_.ring();
}

bool Links::has_connected() {
  std::erase_if(awaited_, [&](const LinkId& link) { return is_connected(index_of(link)); });
  return awaited_.empty();
}

std::vector<Links::Allocation> Links::allocations() const {
  std::vector<Allocation> all;
  if (gpu::Memory* own = arenas_.own()) all.push_back({own, arena_state()});
  if (shared_memory_) {
    for (gpu::Memory* slots : shared_memory_->device_memory()) all.push_back({slots});
  }
  if (net_) {
    for (gpu::Memory* slots : net_->device_memory()) all.push_back({slots});
  }
  return all;
}

// Each channel's mailbox, and each link's credit, headers and lines.
std::vector<std::span<std::byte>> Links::arena_state() const {
  std::vector<std::span<std::byte>> parts;
  std::byte* next = arenas_.own()->data();
  const auto add = [&](std::size_t count, std::size_t state_bytes, std::size_t stride) {
    for (std::size_t i = 0; i < count; ++i, next += stride) parts.emplace_back(next, state_bytes);
  };
  const auto add_links = [&](std::size_t count, const LinkShape& shape) {
    add(count, kCreditBytes + shape.slots_offset(), place_bytes(shape));
  };
  const std::size_t channels = dimensions_.channels;
  if (dimensions_.direct_bytes > 0)
    add(channels, sizeof(kernels::Mailbox), dimensions_.direct_bytes / channels);
  add_links(channels * dimensions_.host_links, dimensions_.step);
  add_links(channels * (neighbours_.size() - 1), dimensions_.transfer);
  return parts;
}

void Links::suspend(bool drained) {
  arenas_.release_imports();
  if (!proxy_) return;
  proxy_->drain();
  proxy_->pause();
  for (const auto& [link, end] : proxy_->connected_ends()) end->suspend(drained);
  if (net_) net_->suspend(drained);
}

void Links::reattach() {
  FirstError first;
  first.attempt([&] { arenas_.reimport(context_.mesh); });
  if (net_) first.attempt([&] { net_->resume(); });
  first.rethrow();
  if (!proxy_) return;
  for (const auto& [link, end] : proxy_->connected_ends()) end->resume();
}

void Links::resume() {
  if (proxy_) proxy_->unpause();
}

gpu::Order& Links::order() const { return plain_order_ ? *plain_order_ : proxy_->order(); }

bool Links::lacks_core_for_proxy() const { return proxy_ && proxy_->lacks_core(); }

bool Links::help() { return !moves_without_proxy() && proxy_->help(); }

void Links::stop_helping() {
  if (!moves_without_proxy()) proxy_->resume();
}

void Links::drain() {
  if (proxy_) proxy_->drain_to_leave();
}

bool Links::is_drained() const { return !proxy_ || !net_ || proxy_->is_drained(); }
bool Links::needs_closing() const { return net_ && net_->needs_closing(); }

std::optional<NetSpeed> Links::net_speed() const {
  return net_ ? std::optional(net_->speed()) : std::nullopt;
}

BufferAccess Links::buffer_access() const { return net_ ? net_->buffer_access() : BufferAccess::none; }

std::uint64_t Links::failovers() const { return net_ ? net_->failovers() : 0; }

void Links::open_in_arenas(const LinkId& link) {
  const int rank = context_.mesh.rank();
  std::byte* own = arena(rank) + arena_offset(link, true);
  std::byte* theirs = arena(link.peer) + arena_offset(link, false);
  const auto first_step = static_cast<std::uint32_t>(context_.settings.first_flag);
  connect(link, shape(link).end((link.sending ? theirs : own) + kCreditBytes, link.sending ? own : theirs,
                                first_step));
  if (link.sending && (link.use != LinkUse::transfers || link.stripe == 0))
    announce(link, context_.peer_table.same_process(rank, link.peer) ? "P2P/direct pointer" : "P2P/IPC");
}

// For a receiving end the link's id comes from a peer, so it is checked.
std::unique_ptr<End> Links::open_end(const LinkId& link) {
  const bool for_transfers = link.use == LinkUse::transfers;
  const bool exists =
      link.stripe >= 0 &&
      (for_transfers ? link.stripe < stripes(link.peer)
                     : link.use == LinkUse::steps && link.stripe < dimensions_.channels &&
                           std::ranges::count(step_peers(link.stripe, link.sending), link.peer) != 0);
  if (path(link.peer) <= Path::peer_access || !exists || is_connected(index_of(link))) {
    fail(Status::remote_error, "rank {} asked for a link that rank {} cannot have: use {}, stripe {}",
         link.peer, context_.mesh.rank(), static_cast<int>(link.use), link.stripe);
  }
  const LinkShape own = shape(link);
  if (path(link.peer) == Path::shared_memory) return shared_memory_->open(link, own);
  // Credit for the slots that a link has to spare is returned in one message.
  const std::uint32_t needed = (for_transfers ? dimensions_.transfer : dimensions_.step).slot_count;
  return open_network_end(context_, *net_, link, own, own.slot_count > needed ? own.slot_count - needed : 1);
}

void Links::announce(const LinkId& link, std::string_view route) const {
  const int rank = context_.mesh.rank();
  const Path taken = path(link.peer);
  const log::Subsystem own = taken == Path::network         ? log::Subsystem::net
                             : taken == Path::shared_memory ? log::Subsystem::shm
                                                            : log::Subsystem::p2p;
  log::info(log::enabled(log::Level::info, own) ? own : log::Subsystem::init,
            "Channel {:02} : {} -> {} via {}", link.stripe, link.sending ? rank : link.peer,
            link.sending ? link.peer : rank, route);
}

// A channel's links for steps within the host take its places in the order of their roles.
int Links::place_of(const LinkId& link) const {
  const std::span<const int> peers = step_peers(link.stripe, link.sending);
  const auto found = std::ranges::find(peers, link.peer);
  if (found == peers.end()) return 0;
  return static_cast<int>(std::count_if(
      peers.begin(), found, [&](int peer) { return std::ranges::binary_search(neighbours_, peer); }));
}

// Collective.
void Links::exchange_places() {
  if (dimensions_.host_links == 0) return;
  std::vector<int> peers = neighbours_;
  std::erase_if(peers, [&](int peer) { return path(peer) != Path::peer_access; });
  for (const int peer : peers) {
    bootstrap::Bytes places;
    for (int channel = 0; channel < dimensions_.channels; ++channel) {
      for (const bool sending : {false, true})
        places.push_back(static_cast<std::byte>(place_of({peer, sending, LinkUse::steps, channel})));
    }
    context_.mesh.send(peer, bootstrap::Topic::arena, {std::move(places)});
  }
  for (const int peer : peers) {
    const bootstrap::Bytes& places = peers_places_[peer] =
        context_.mesh.receive(peer, bootstrap::Topic::arena).bytes;
    if (std::ssize(places) != 2L * dimensions_.channels ||
        std::to_integer<int>(std::ranges::max(places)) >= dimensions_.host_links)
      fail(Status::remote_error, "rank {} sent a malformed list of the places in its arena", peer);
  }
}

// Where the place of this end is in this rank's arena, or that of the other end in the peer's.
std::size_t Links::arena_offset(const LinkId& link, bool in_own_arena) const {
  const std::size_t channels = dimensions_.channels;
  if (link.use == LinkUse::steps) {
    const std::size_t nth = in_own_arena ? place_of(link)
                                         : std::to_integer<std::size_t>(peers_places_.at(
                                               link.peer)[2 * link.stripe + (link.sending ? 0 : 1)]);
    return dimensions_.direct_bytes + (nth * channels + link.stripe) * place_bytes(dimensions_.step);
  }
  const int owner = in_own_arena ? context_.mesh.rank() : link.peer;
  const int other = in_own_arena ? link.peer : context_.mesh.rank();
  const std::size_t nth =
      std::ranges::lower_bound(neighbours_, other) - neighbours_.begin() - (other > owner ? 1 : 0);
  return dimensions_.direct_bytes + schedule_bytes(dimensions_) +
         (nth * channels + link.stripe) * place_bytes(dimensions_.transfer);
}

bool Links::is_connected(std::uint32_t index) const {
  return __atomic_load_n(&entry(index).connected, __ATOMIC_ACQUIRE) != 0;  // pairs with connect
}

void Links::connect(const LinkId& link, const kernels::LinkEnd& end) {
  kernels::LinkEntry& known = entry(index_of(link));
  known.end = end;
  __atomic_store_n(&known.connected, 1, __ATOMIC_RELEASE);  // pairs with the acquire in kernels::connect
}

void Links::create_doorbells() {
  const PeerTable& peer_table = context_.peer_table;
  const WaitChoice choice = context_.settings.wait;
  if (choice == WaitChoice::spin || peer_table.size() == 1 || net_) return;
  const auto waits = [&](int rank) {
    const auto takes_turns_with = [&](int other) {
      return peer_table.same_device(rank, other) && !peer_table.same_process(rank, other);
    };
    const bool takes_turns = peer_table.info(rank).vendor != gpu::Vendor::cpu &&
                             std::ranges::any_of(neighbours_, takes_turns_with);
    return peer_table.info(rank).stream_waits != 0 && (takes_turns || choice == WaitChoice::stream);
  };
  if (std::ranges::none_of(neighbours_, waits)) return;
  doorbells_ = Doorbells(context_.mesh, context_.device);
  waits_in_stream_ = waits(context_.mesh.rank());
}

}  // namespace tutti::transport
