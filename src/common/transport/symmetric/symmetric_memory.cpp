#include "transport/symmetric/symmetric_memory.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/backoff.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "bootstrap/net/loop.hpp"
#include "bootstrap/together.hpp"
#include "bootstrap/wire/codec.hpp"
#include "memory/device_memory.hpp"

namespace tutti::transport {
namespace {

std::optional<std::string_view> obstacle_to_symmetry(const PeerTable& peers, bool peers_map) {
  for (int rank = 0; rank < peers.size(); ++rank) {
    const PeerInfo& info = peers.info(rank);
    if (info.vendor != gpu::Vendor::cuda) return "the device API needs an NVIDIA GPU for every rank";
    if (info.aliases_memory == 0) return "the device API needs a driver that can share virtual memory";
    if (info.polls_own_memory == 0) return "the device API cannot work with TUTTI_FINE_GRAIN=0";
  }
  if (peers_map || peers.size() == 1) return std::nullopt;
  return "the device API needs all GPUs on one host, with peer access and zero copy";
}

// Freeing plain memory waits for them, and unlike synchronising the device it spoils no other thread's
// capture.
void wait_for_kernels(gpu::Device& device) {
  try {
    device.allocate(1, gpu::MemoryKind::device).reset();
  } catch (const Error&) {
    device.synchronize_all();  // The GPU is full.
  }
}

}  // namespace

// What a rank tells the others of its part.
struct SymmetricMemory::Offer {
  enum class State : std::uint64_t { ready, pending, unfit, unmapped };

  struct Facts {
    State state = State::ready;
    std::uint64_t bytes = 0;
    // The rest is for a part that is ready and not empty.
    std::uint64_t offset = 0;  // in its region
    std::uint64_t region_address = 0;
    std::uint64_t region_bytes = 0;
    Serial serial = 0;
  };
  static_assert(sizeof(Facts) == 48);

  Facts facts;
  std::vector<std::uint64_t> allocation_bytes;

  [[nodiscard]] bootstrap::Bytes encode() const {
    return bootstrap::Writer().put(facts).put_raw(std::as_bytes(std::span(allocation_bytes))).take();
  }

  static Offer decode(bootstrap::ByteView bytes) {
    bootstrap::Reader reader(bytes);
    Offer offer = {reader.get<Facts>()};
    while (!reader.rest().empty()) offer.allocation_bytes.push_back(reader.get<std::uint64_t>());
    return offer;
  }
};

SymmetricMemory::SymmetricMemory(Context context, Windows* windows, Multicast* multicast)
    : context_(std::move(context)),
      registrations_(windows),
      multicast_(multicast),
      obstacle_(obstacle_to_symmetry(context_.peer_table, windows != nullptr)),
      space_(context_.device, context_.mesh.size()),
      table_(context_.device) {}

// After an abort the application's kernels may still run, and would fault if their windows went away.
SymmetricMemory::~SymmetricMemory() {
  if (std::ranges::none_of(windows_, [](const auto& entry) { return entry.second.place != nullptr; })) return;
  try {
    wait_for_kernels(context_.device);
  } catch (const std::exception&) {
    // A device that has faulted runs no more kernels.
  }
}

WindowRecord* SymmetricMemory::add(const Part& part) {
  check_same_call("ncclCommWindowRegister");
  return add_window(part, false);
}

SymmetricMemory::Resources SymmetricMemory::add_resources(std::string_view call, std::size_t bytes,
                                                          std::span<const Barriers> barriers) {
  check_same_call(call);
  Part part;
  bootstrap::together(context_.mesh, "make a device communicator", [&] {
    const std::shared_ptr<gpu::Memory> memory =
        memory::allocate(context_.device, bytes, gpu::MemoryKind::fine_grain, "a device communicator");
    part = {{memory->data(), bytes}, std::make_shared<Region>(Region::Allocations{memory}, true)};
    if (!context_.peer_table.is_one_process()) part.registration = registrations_->open(part.region);
  });
  WindowRecord* const handle = add_window(part, true);
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<FlatSpace::Place>& place = windows_.at(handle).place;
  for (const Barriers& set : barriers) barrier_watch_.add(place, set);
  return {handle, place->start_of(0), place->stride(), table_.first_block()};
}

// Any meeting on the mesh would take this all-gather for its own, so nothing is done before it has shown
// that the ranks are in the same one.
void SymmetricMemory::check_same_call(std::string_view call) const {
  bootstrap::Mesh& mesh = context_.mesh;
  const std::vector<bootstrap::Bytes> calls = mesh.all_gather(bootstrap::bytes_of_text(call));
  const auto other = std::ranges::find_if(calls, [&](const auto& theirs) { return theirs != calls.front(); });
  if (other == calls.end()) return;
  const auto describe = [&](int rank) {
    const std::string_view text(reinterpret_cast<const char*>(calls[rank].data()), calls[rank].size());
    return fmt::format("{} called {}", bootstrap::name_rank(rank, mesh.member(rank)),
                       text.starts_with("nccl") ? text::printable(text) : "another function");
  };
  throw bootstrap::AgreedError(
      Status::invalid_usage,
      fmt::format("{}, but {}", describe(static_cast<int>(other - calls.begin())), describe(0)));
}

SymmetricMemory::Offer SymmetricMemory::offer_of(const Part& part) const {
  using State = Offer::State;
  if (part.bytes.empty()) return {};
  if (!part.region) return {{State::unfit}};
  if (!context_.peer_table.is_one_process()) {
    const std::optional<bool> mapped = part.registration ? registrations_->demand(*part.registration) : false;
    if (mapped != true) return {{mapped ? State::unmapped : State::pending}};
  }
  const UserBuffer region = part.region->bytes();
  Offer offer = {{.bytes = part.bytes.size(),
                  .offset = static_cast<std::uint64_t>(part.bytes.data() - region.data()),
                  .region_address = reinterpret_cast<std::uintptr_t>(region.data()),
                  .region_bytes = region.size(),
                  .serial = part.registration ? *part.registration : 0}};
  for (const auto& allocation : part.region->allocations())
    offer.allocation_bytes.push_back(allocation->size());
  return offer;
}

// The ranks wait in the mesh for a registration that is under way, since that notices a peer's end.
std::vector<SymmetricMemory::Offer> SymmetricMemory::exchange_offers(const Part& part) const {
  const auto deadline =
      std::chrono::steady_clock::now() + bootstrap::to_timeout(context_.settings.peer_timeout);
  for (Backoff backoff;; backoff.wait()) {
    Offer own = offer_of(part);
    if (own.facts.state == Offer::State::pending && std::chrono::steady_clock::now() > deadline)
      own.facts.state = Offer::State::unmapped;
    std::vector<Offer> offers;
    for (const bootstrap::Bytes& bytes : context_.mesh.all_gather(own.encode()))
      offers.push_back(Offer::decode(bytes));
    const auto is_pending = [](const Offer& offer) { return offer.facts.state == Offer::State::pending; };
    if (std::ranges::none_of(offers, is_pending)) return offers;
  }
}

// Returns why the parts make no symmetric window, or nothing. Only whole allocations can be mapped, so the
// parts are evenly spaced only if they start equally far into theirs.
std::string SymmetricMemory::find_flaw(std::span<const Offer> offers) const {
  const auto name = [this](int rank) { return bootstrap::name_rank(rank, context_.mesh.member(rank)); };
  std::optional<int> first;
  for (int rank = 0; rank < context_.mesh.size(); ++rank) {
    const Offer::Facts& facts = offers[rank].facts;
    if (facts.state == Offer::State::unfit)
      return fmt::format("{} gave memory that is not from ncclMemAlloc or exportable", name(rank));
    if (facts.state != Offer::State::ready)
      return fmt::format("the peers of {} could not map its memory", name(rank));
    if (facts.bytes == 0) continue;
    if (!first) first = rank;
    if (const std::uint64_t offset = offers[*first].facts.offset; facts.offset != offset) {
      return fmt::format("it starts {} bytes into its allocation on {}, but {} on {}", facts.offset,
                         name(rank), offset, name(*first));
    }
  }
  return first ? "" : "it is empty";
}

WindowRecord* SymmetricMemory::add_window(const Part& part, bool holds_resources) {
  const std::vector<Offer> offers = exchange_offers(part);
  Window window = {.why_not = find_flaw(offers), .resources = holds_resources ? part.region : nullptr};
  if (window.why_not.empty()) map_together(window, offers);
  if (!window.why_not.empty() && holds_resources)
    throw bootstrap::AgreedError(Status::system_error,
                                 "cannot make a device communicator: " + window.why_not);
  if (!window.why_not.empty())
    log::info(log::Subsystem::reg, "The application's kernels cannot use a window: {}", window.why_not);
  if (window.why_not.empty() && !holds_resources && multicast_ != nullptr)
    multicast_->bind_window(*registrations_, part.registration.get(), part.region.get());

  WindowRecord* handle = nullptr;
  try {
    // No rank returns, and launches a kernel that spins, while another on its GPU still copies.
    bootstrap::together(context_.mesh, "record a window", [&] {
      if (part.bytes.empty()) return;
      const std::lock_guard lock(mutex_);
      handle = table_.take();
      const Window& kept = windows_[handle] = std::move(window);
      if (kept.place) table_.write(handle, record_of(kept), part.bytes);
    });
  } catch (...) {
    remove(handle, holds_resources);
    throw;
  }
  return handle;
}

// A window that some rank cannot map still serves collectives.
void SymmetricMemory::map_together(Window& window, std::span<const Offer> offers) {
  try {
    bootstrap::together(context_.mesh, "map it", [&] {
      if (offers[context_.mesh.rank()].facts.bytes != 0) map(window, offers);
    });
  } catch (const bootstrap::AgreedError& error) {
    window.place.reset();
    window.why_not = error.what();
  }
}

void SymmetricMemory::map(Window& window, std::span<const Offer> offers) {
  std::uint64_t largest = 0;
  for (const Offer& offer : offers) {
    largest = std::max(largest, offer.facts.region_bytes);
    window.sizes.push_back(offer.facts.bytes);
  }
  window.offset = offers[context_.mesh.rank()].facts.offset;
  window.place = space_.take(largest);
  for (int rank = 0; rank < context_.mesh.size(); ++rank) map_part(*window.place, rank, offers[rank]);
}

// The part's owner is in the meeting too, so its own mapping stays for as long as this needs it.
void SymmetricMemory::map_part(FlatSpace::Place& place, int rank, const Offer& offer) const {
  const Offer::Facts& facts = offer.facts;
  if (facts.bytes == 0) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* region = reinterpret_cast<const std::byte*>(facts.region_address);
  std::shared_ptr<std::byte> imported;
  if (!context_.peer_table.same_process(context_.mesh.rank(), rank)) {
    imported = registrations_->hold(rank, facts.serial, {region, facts.region_bytes});
    if (!imported) fail(Status::remote_error, "rank {} has withdrawn its memory", rank);
    region = imported.get();
  }
  std::size_t offset = 0;
  for (const std::uint64_t bytes : offer.allocation_bytes) {
    if (bytes > facts.region_bytes - offset)
      fail(Status::remote_error, "rank {} named an allocation that does not fit its region", rank);
    place.alias(rank, offset, region + offset, bytes);
    offset += bytes;
  }
}

WindowRecord SymmetricMemory::record_of(const Window& window) const {
  WindowRecord record = {
      .base = window.place->start_of(0) + window.offset,
      .rank_in_team = context_.mesh.rank(),
      .rank = context_.mesh.rank(),
      .stride = static_cast<std::uint32_t>(window.place->stride() / FlatSpace::kStrideUnit)};
  for (int rank = 0; rank < context_.mesh.size(); ++rank)
    record.distances.at(rank) = rank * static_cast<std::int32_t>(record.stride);
  return record;
}

bool SymmetricMemory::remove(void* handle, bool holds_resources) {
  const std::lock_guard lock(mutex_);
  const auto found = windows_.find(handle);
  if (found == windows_.end() || (found->second.resources != nullptr) != holds_resources) return false;
  windows_.erase(found);
  try {
    table_.give_back(static_cast<WindowRecord*>(handle));
  } catch (const Error&) {
    // Deregistering must succeed on a device that has faulted, where no kernel reads the record again.
  }
  return true;
}

std::byte* SymmetricMemory::address_in(void* handle, int rank, std::size_t offset) {
  if (obstacle_) fail(Status::invalid_usage, "{}", *obstacle_);
  const std::lock_guard lock(mutex_);
  const auto found = windows_.find(handle);
  if (found == windows_.end()) fail(Status::invalid_argument, "window {} is not registered", handle);
  const Window& window = found->second;
  if (!window.place) fail(Status::invalid_usage, "window {} is not symmetric: {}", handle, window.why_not);
  if (offset >= window.sizes.at(rank)) {
    fail(Status::invalid_argument, "offset is {}, but the window of rank {} has {} bytes", offset, rank,
         window.sizes[rank]);
  }
  return window.place->start_of(rank) + window.offset + offset;
}

std::size_t SymmetricMemory::footprint() {
  const std::lock_guard lock(mutex_);
  return table_.footprint();
}

}  // namespace tutti::transport
