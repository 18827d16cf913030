#include "transport/p2p/arena.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "abi/program.hpp"
#include "base/fallback.hpp"
#include "bootstrap/plain.hpp"
#include "memory/device_memory.hpp"
#include "memory/reaper.hpp"
#include "transport/exchange.hpp"
#include "transport/first_error.hpp"

namespace tutti::transport {
namespace {

using Shared = std::shared_ptr<gpu::Memory>;

// By mesh and rank.
using ArenaExchange = Exchange<std::pair<std::uint64_t, int>, gpu::Memory>;

// Tells a peer how to map this rank's arena. If it has no bytes, the arena cannot be shared. Within a process
// it only says that the arena is ready.
struct Offer {
  std::uint64_t bytes = 0;
  std::array<std::byte, 64> opaque{};
  std::uint64_t is_legacy = 0;  // if so, the message's descriptor is a lease
};
static_assert(sizeof(Offer) == 80);

// Memory must not be freed while a peer has its legacy IPC handle open, and Destroy waits for no peer. So
// each importer holds a lease, the writing end of a pipe, and the memory stays until all have closed that or
// died.
struct Exported : Immovable {
  ~Exported() {
    if (!leases) return;
    memory::release_later(std::move(memory), [leases = std::make_shared<Descriptor>(std::move(leases))] {
      pollfd pipe = {.fd = leases->get()};
      return ::poll(&pipe, 1, 0) > 0;
    });
  }

  Shared memory;
  Descriptor leases;  // the reading end
};

struct Imported {
  Descriptor lease;
  Shared memory;  // is closed first
};

// What the ranks of a host learn of each other. Bit i stands for the host's i-th rank.
using Neighbours = std::uint32_t;

class Setup {
 public:
  Setup(bootstrap::Mesh& mesh, const PeerTable& peer_table, gpu::Device& device, std::size_t bytes)
      : mesh_(mesh),
        peer_table_(peer_table),
        device_(device),
        bytes_(bytes),
        neighbours_(peer_table.neighbours(mesh.rank())) {}

  Shared create() {
    exported_->memory = memory::allocate(device_, bytes_ + Arenas::kProbeBytes, gpu::MemoryKind::fine_grain,
                                         "a communicator's arena");
    own_ = Shared(exported_, exported_->memory.get());
    const std::uint64_t own_token = token();
    device_.copy_now(probe_word(*own_, mesh_.rank()), &own_token, sizeof own_token);
    ArenaExchange::get().put({mesh_.key(), mesh_.rank()}, own_);
    return own_;
  }

  void offer(int peer) {
    bootstrap::Message message;
    Offer offer{own_->size()};
    if (!peer_table_.same_process(mesh_.rank(), peer)) {
      try {
        gpu::MemoryHandle handle = own_->share();
        offer.opaque = handle.opaque;
        offer.is_legacy = handle.descriptor ? 0 : 1;
        message.descriptors.push_back(handle.descriptor ? std::move(handle.descriptor) : new_lease());
      } catch (const Error& error) {
        report_refusal(peer, error.what());
        offer.bytes = 0;
      }
    }
    message.bytes = bootstrap::to_bytes(offer);
    mesh_.send(peer, bootstrap::Topic::arena, std::move(message));
  }

  // Maps the peer's arena. Null if that fails.
  Shared accept(int peer) {
    bootstrap::Message message = mesh_.receive(peer, bootstrap::Topic::arena);
    const auto offer = bootstrap::from_bytes<Offer>(message.bytes, peer);
    try {
      if (offer.bytes != own_->size()) fail(Status::remote_error, "rank {} cannot share its memory", peer);
      if (!device_.may_write_to(peer_table_.info(peer).pci()))
        fail(Status::device_error, "this process does not see that GPU, and so cannot flush its writes");
      Descriptor descriptor =
          message.descriptors.empty() ? Descriptor() : std::move(message.descriptors.front());
      Shared arena =
          peer_table_.same_process(mesh_.rank(), peer) ? borrow(peer) : open(offer, std::move(descriptor));
      if (!arena) return nullptr;
      const kernels::WordMove echo = {probe_word(*arena, mesh_.rank()), probe_word(*arena, peer)};
      if (device_.info().vendor == gpu::Vendor::cpu || peer_table_.same_device(mesh_.rank(), peer)) {
        device_.copy_now(echo.to, echo.from, sizeof *echo.to);
      } else {
        echoes_.push_back(echo);
      }
      return arena;
    } catch (const Error& error) {
      report_refusal(peer, error.what());
      return nullptr;
    }
  }

  // Reads each peer's token from its arena, and writes it back there in this rank's place. A kernel does
  // that, since a host whose ACS or IOMMU is set wrongly may pass copies and yet drop a kernel's accesses.
  void echo() {
    if (!echoes_.empty()) device_.move_words_now(echoes_);
  }

  // Returns the ranks that have written this rank's token back, which proves that their kernels can read and
  // write here.
  [[nodiscard]] Neighbours heard() const {
    if (!own_) return 0;
    std::array<std::uint64_t, kernels::kMaxPeers> tokens{};
    device_.copy_now(tokens.data(), own_->data() + bytes_, sizeof tokens);
    Neighbours heard = 0;
    for (const int peer : neighbours_) heard |= tokens[place_of(peer)] == token() ? bit_of(peer) : 0;
    return heard & ~bit_of(mesh_.rank());
  }

  [[nodiscard]] Neighbours bit_of(int rank) const { return 1U << place_of(rank); }

 private:
  void report_refusal(int peer, std::string_view cause) const {
    const bool is_hip_ipc =
        device_.info().vendor == gpu::Vendor::hip && !peer_table_.same_process(mesh_.rank(), peer);
    log::fallback("Ranks {} and {} use host memory instead of peer access: {}{}", mesh_.rank(), peer, cause,
                  is_hip_ipc ? ". Check that HSA_ENABLE_IPC_MODE_LEGACY suits the driver" : "");
  }

  Descriptor new_lease() {
    if (!lease_) {
      std::array<int, 2> ends{};
      if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot make a pipe");
      exported_->leases = Descriptor(ends[0]);
      lease_ = Descriptor(ends[1]);
    }
    return lease_.duplicate();
  }

  Shared open(const Offer& offer, Descriptor descriptor) {
    if (offer.is_legacy == 0) return device_.import({offer.bytes, offer.opaque, std::move(descriptor)});
    const auto imported = std::make_shared<Imported>(
        Imported{std::move(descriptor), device_.import({offer.bytes, offer.opaque})});
    return {imported, imported->memory.get()};
  }

  Shared borrow(int peer) {
    if (!device_.enable_peer(peer_table_.info(peer).ordinal))
      fail(Status::device_error, "the driver offers none between their GPUs");
    Shared arena = ArenaExchange::get().find({mesh_.key(), peer});
    if (arena && !peer_table_.same_device(mesh_.rank(), peer)) arena->grant(device_.info().ordinal);
    return arena;
  }

  [[nodiscard]] std::size_t place_of(int rank) const {
    return std::ranges::lower_bound(neighbours_, rank) - neighbours_.begin();
  }
  [[nodiscard]] std::uint64_t token() const { return (mesh_.key() + mesh_.rank()) | 1ULL << 63; }
  [[nodiscard]] std::uint64_t* probe_word(const gpu::Memory& arena, int rank) const {
    return reinterpret_cast<std::uint64_t*>(arena.data() + bytes_) + place_of(rank);
  }

  bootstrap::Mesh& mesh_;
  const PeerTable& peer_table_;
  gpu::Device& device_;
  std::size_t bytes_;
  std::vector<int> neighbours_;
  std::shared_ptr<Exported> exported_ = std::make_shared<Exported>();
  Descriptor lease_;
  Shared own_;
  std::vector<kernels::WordMove> echoes_;
};

}  // namespace

Arenas::Arenas(bootstrap::Mesh& mesh, const PeerTable& peer_table, gpu::Device& device,
               const std::vector<int>& candidates, std::size_t bytes)
    : rank_(mesh.rank()) {
  Setup setup(mesh, peer_table, device, bytes);
  if (!candidates.empty()) arenas_[mesh.rank()] = setup.create();
  for (const int peer : candidates) setup.offer(peer);
  Neighbours mapped = 0;
  for (const int peer : candidates) {
    arenas_[peer] = setup.accept(peer);
    if (arenas_[peer]) mapped |= setup.bit_of(peer);
  }
  setup.echo();
  const std::vector<Neighbours> all_mapped = bootstrap::all_gather(mesh, mapped);
  const Neighbours heard = setup.heard();
  const std::vector<Neighbours> all_heard = bootstrap::all_gather(mesh, heard);

  bool warned = false;
  for (const int peer : candidates) {
    const Neighbours me = setup.bit_of(mesh.rank());
    const bool arrives = (heard & setup.bit_of(peer)) != 0;
    if (!arrives && (all_mapped[peer] & me) != 0 && !std::exchange(warned, true)) {
      const std::string warning = fmt::format(
          "The driver offers rank {} access to rank {}'s GPU, but a test read and write failed. They use "
          "host memory instead.",
          peer, mesh.rank());
      // A job that loses its direct paths makes its arenas again.
      if (log::first_time(warning)) log::write_alert(warning);
    }
    if (!arrives || (all_heard[peer] & me) == 0) {
      arenas_.erase(peer);
    } else if (!peer_table.same_process(rank_, peer) && own()->is_releasable()) {
      importers_.push_back(peer);
    }
  }
  join_all_ = std::ranges::all_of(
      all_heard, [&](Neighbours others) { return std::popcount(others) == mesh.size() - 1; });
}

gpu::Memory* Arenas::own() const {
  const auto found = arenas_.find(rank_);
  return found == arenas_.end() ? nullptr : found->second.get();
}

void Arenas::release_imports() {
  for (const int peer : importers_) arenas_.at(peer)->release();
}

// Ranks that map each other are of one back end, so either all of their arenas have moved or none has.
void Arenas::reimport(bootstrap::Mesh& mesh) {
  FirstError first;
  for (const int peer : importers_) {
    bootstrap::Message message;
    first.attempt([&] { message.descriptors.push_back(own()->share().descriptor); });
    mesh.send(peer, bootstrap::Topic::arena, std::move(message));
  }
  for (const int peer : importers_) {
    first.attempt([&] {
      bootstrap::Message message = mesh.receive(peer, bootstrap::Topic::arena);
      if (message.descriptors.empty()) fail(Status::remote_error, "rank {} cannot share its memory", peer);
      arenas_.at(peer)->reimport(
          {.bytes = own()->size(), .descriptor = std::move(message.descriptors.front())});
    });
  }
  first.rethrow();
}

std::byte* Arenas::of(int rank) const {
  const auto found = arenas_.find(rank);
  return found == arenas_.end() ? nullptr : found->second->data();
}

}  // namespace tutti::transport
