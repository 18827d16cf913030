#include "transport/links.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/log.hpp"

namespace tutti::transport {
namespace {

// A link's place in an arena has the credit of the owner's sending end, then the buffer of its receiving end.
constexpr std::size_t kCreditBytes = 512;

std::size_t place_bytes(const LinkShape& shape) { return kCreditBytes + shape.buffer_bytes(); }

std::size_t schedule_bytes(const Dimensions& dimensions) {
  return place_bytes(dimensions.step) * dimensions.channels * std::popcount(dimensions.roles);
}

int schedule_links(int channels) { return kernels::schedule_link(channels, 0, false); }

}  // namespace

std::vector<int> arena_candidates(const Context& context) {
  const int rank = context.mesh.rank();
  std::vector<int> peers = context.roster.neighbours(rank);
  // Arenas would grow with the square of the host's ranks.
  if (context.settings.p2p_disable || peers.size() > kernels::kMaxPeers) return {};
  const Card& mine = context.roster.card(rank);
  std::erase_if(peers, [&](int peer) {
    const Card& theirs = context.roster.card(peer);
    return peer == rank || !context.mesh.is_local(peer) || mine.vendor != theirs.vendor ||
           mine.polls_own_memory == 0 || theirs.polls_own_memory == 0;
  });
  return peers;
}

Links::Links(Context context, const Dimensions& dimensions)
    : context_(std::move(context)),
      dimensions_(dimensions),
      neighbours_(context_.roster.neighbours(context_.mesh.rank())),
      arenas_(context_.mesh, context_.roster, context_.device, arena_candidates(context_),
              dimensions.direct_bytes + schedule_bytes(dimensions) +
                  place_bytes(dimensions.transfer) * dimensions.channels * (neighbours_.size() - 1)),
      schedule_peers_(schedule_links(dimensions.channels)) {
  first_transfer_link_.push_back(schedule_peers_.size());
  for (int peer = 0; peer < context_.mesh.size(); ++peer) {
    first_transfer_link_.push_back(first_transfer_link_.back() +
                                   (path(peer) == Path::self ? 0 : 2 * lanes(peer)));
  }
  opened_.resize(table_size());
  directory_ = memory::PinnedPool::of(context_.device, context_.settings)
                   .allocate(table_size() * sizeof(kernels::LinkEntry), "a table of links");
  hang_bells();
  for (const int peer : neighbours_) {
    if (path(peer) != Path::peer_access) continue;
    for (int lane = 0; lane < lanes(peer); ++lane) {
      for (const bool sending : {false, true}) open({peer, sending, LinkId::kTransfers, lane});
    }
  }
}

Path Links::path(int peer) const {
  if (peer == context_.mesh.rank()) return Path::self;
  if (arenas_.of(peer) != nullptr) return Path::peer_access;
  return context_.mesh.is_local(peer) && !context_.settings.shm_disable ? Path::shared_memory : Path::network;
}

int Links::lanes(int peer) const { return path(peer) <= Path::peer_access ? dimensions_.channels : 1; }

LinkShape Links::shape(const LinkId& link) const {
  return link.role == LinkId::kTransfers ? dimensions_.transfer : dimensions_.step;
}

std::uint32_t Links::index_of(const LinkId& link) const {
  if (link.role != LinkId::kTransfers) return kernels::schedule_link(link.lane, link.role, link.sending);
  return first_transfer_link_[link.peer] + (link.sending ? lanes(link.peer) : 0) + link.lane;
}

LinkId Links::link_at(std::uint32_t index) const {
  if (index < schedule_peers_.size()) {
    const int end = static_cast<int>(index) / kernels::kLinkRoles;
    return {schedule_peers_[index].load(), end % 2 != 0, static_cast<int>(index) % kernels::kLinkRoles,
            end / 2};
  }
  const int peer =
      static_cast<int>(std::ranges::upper_bound(first_transfer_link_, index) - first_transfer_link_.begin()) -
      1;
  const int nth = static_cast<int>(index - first_transfer_link_[peer]);
  return {peer, nth >= lanes(peer), LinkId::kTransfers, nth % lanes(peer)};
}

std::vector<kernels::LinkState> Links::initial_states() const {
  std::vector<kernels::LinkState> states(table_size());
  for (std::uint32_t index = 0; index < states.size(); ++index) {
    const kernels::LinkEntry& known = entry(index);
    if (__atomic_load_n(&known.connected, __ATOMIC_ACQUIRE) != 0)
      states[index] = {known.end, known.end.first_step};
  }
  return states;
}

void Links::open(const LinkId& link) {
  const std::uint32_t index = index_of(link);
  if (opened_[index]) return;
  if (path(link.peer) != Path::peer_access) {
    fail(Status::system_error, "rank {} cannot map the memory of rank {}, and has no other way to reach it",
         context_.mesh.rank(), link.peer);
  }
  opened_[index] = true;
  if (link.role != LinkId::kTransfers) schedule_peers_[index] = link.peer;

  const int rank = context_.mesh.rank();
  std::byte* own = arena(rank) + arena_offset(link, rank, link.peer);
  std::byte* theirs = arena(link.peer) + arena_offset(link, link.peer, rank);
  const auto first_step = static_cast<std::uint32_t>(context_.settings.first_flag);
  connect(link, shape(link).end((link.sending ? theirs : own) + kCreditBytes, link.sending ? own : theirs,
                                first_step));
  if (link.sending && (link.role != LinkId::kTransfers || link.lane == 0)) {
    log::info(log::Subsystem::init, "Channel {:02} : {} -> {} via P2P/{}", link.lane, rank, link.peer,
              context_.roster.same_process(rank, link.peer) ? "direct pointer" : "IPC");
  }
}

// Where the link's place is in the arena of `owner`, one of its two ranks.
std::size_t Links::arena_offset(const LinkId& link, int owner, int other) const {
  const std::size_t channels = dimensions_.channels;
  if (link.role != LinkId::kTransfers) {
    const std::size_t nth = std::popcount(dimensions_.roles & ((1U << link.role) - 1));
    return dimensions_.direct_bytes + (nth * channels + link.lane) * place_bytes(dimensions_.step);
  }
  const std::size_t nth =
      std::ranges::lower_bound(neighbours_, other) - neighbours_.begin() - (other > owner ? 1 : 0);
  return dimensions_.direct_bytes + schedule_bytes(dimensions_) +
         (nth * channels + link.lane) * place_bytes(dimensions_.transfer);
}

void Links::connect(const LinkId& link, const kernels::LinkEnd& end) {
  kernels::LinkEntry& known = entry(index_of(link));
  known.end = end;
  __atomic_store_n(&known.connected, 1, __ATOMIC_RELEASE);  // pairs with the acquire in kernels::connect
}

void Links::hang_bells() {
  const Roster& roster = context_.roster;
  const WaitChoice choice = context_.settings.wait;
  if (choice == WaitChoice::spin || roster.size() == 1 || !joins_all()) return;
  const auto waits = [&](int rank) {
    const auto takes_turns_with = [&](int other) {
      return roster.same_device(rank, other) && !roster.same_process(rank, other);
    };
    const bool takes_turns =
        roster.card(rank).vendor != gpu::Vendor::cpu && std::ranges::any_of(neighbours_, takes_turns_with);
    return roster.card(rank).stream_waits != 0 && (takes_turns || choice == WaitChoice::stream);
  };
  if (std::ranges::none_of(neighbours_, waits)) return;
  bells_ = Bells(context_.mesh, context_.device);
  waits_in_stream_ = waits(context_.mesh.rank());
}

}  // namespace tutti::transport
