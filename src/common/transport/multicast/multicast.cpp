#include "transport/multicast/multicast.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "base/fallback.hpp"
#include "bootstrap/together.hpp"
#include "memory/device_memory.hpp"

namespace tutti::transport {
namespace {

// These are only addresses, for about as much as a GPU can hold.
constexpr std::size_t kWindowGroupBytes = std::size_t{128} << 30;

// The start of the slots, during the trial.
struct Trial {
  std::array<std::uint64_t, kernels::kMaxPeers> tokens;  // of each rank of the host
  alignas(16) std::array<float, 4> terms;
  std::uint64_t own_token;
  std::array<float, 2> sums;
};

Trial& trial_at(std::byte* slots) { return *reinterpret_cast<Trial*>(slots); }
std::uint64_t* as_word(void* address) { return static_cast<std::uint64_t*>(address); }
std::uint64_t token_of(const bootstrap::Mesh& mesh, int rank) { return (mesh.key() + rank) | 1ULL << 63; }

}  // namespace

bool Multicast::is_offered(const PeerTable& peer_table) {
  return std::ranges::all_of(peer_table.hosts(), [&](const std::vector<int>& host) {
    std::set<gpu::Uuid> gpus;
    for (const int rank : host) {
      if (peer_table.info(rank).multicasts != 0) gpus.insert(peer_table.info(rank).uuid);
    }
    return gpus.size() == host.size() && host.size() <= kernels::kMaxPeers;
  });
}

Multicast::Multicast(Context context, std::size_t slot_bytes, kernels::Multicast use)
    : context_(std::move(context)), group_(std::make_shared<MulticastGroup>(context_, slot_bytes)) {
  bootstrap::together(context_.mesh, "bind its slots for multicast", [&] {
    slots_ = memory::allocate(context_.device, kernels::round_up(slot_bytes, group_->page_bytes()),
                              gpu::MemoryKind::fine_grain, "a communicator's multicast slots");
    bind_slots();
  });
  try_stores();
  if (use == kernels::Multicast::sums) try_sums();
}

// Each rank multicasts a token from a kernel, and must then find those of all.
void Multicast::try_stores() {
  bootstrap::Mesh& mesh = context_.mesh;
  const std::vector<int> members = context_.peer_table.neighbours(mesh.rank());
  Trial& own = trial_at(slots_->data());
  bootstrap::together(mesh, "multicast", [&] {
    const std::uint64_t token = token_of(mesh, mesh.rank());
    context_.device.copy_now(&own.own_token, &token, sizeof token);
    const std::size_t place = std::ranges::find(members, mesh.rank()) - members.begin();
    const kernels::WordMove store = {&trial_at(all_slots()).tokens.at(place), &own.own_token,
                                     kernels::Multicast::results};
    context_.device.move_words_now({&store, 1});
  });
  bootstrap::together(mesh, "receive by multicast", [&] {
    decltype(Trial::tokens) tokens{};
    context_.device.copy_now(&tokens, &own.tokens, sizeof tokens);
    for (std::size_t place = 0; place < members.size(); ++place) {
      if (tokens.at(place) != token_of(mesh, members[place]))
        fail(Status::device_error, "a test store of rank {} did not arrive", members[place]);
    }
  });
}

// The sums are exact in any order, and show a rank that is left out.
void Multicast::try_sums() {
  bootstrap::Mesh& mesh = context_.mesh;
  Trial& own = trial_at(slots_->data());
  bootstrap::together(mesh, "prepare a sum in the switch", [&] {
    const decltype(Trial::terms) terms = {1, static_cast<float>(mesh.rank())};
    context_.device.copy_now(&own.terms, &terms, sizeof terms);
  });
  bootstrap::together(mesh, "sum in the switch", [&] {
    const kernels::WordMove load = {as_word(&own.sums), as_word(&trial_at(all_slots()).terms),
                                    kernels::Multicast::sums};
    context_.device.move_words_now({&load, 1});
    decltype(Trial::sums) sums{};
    context_.device.copy_now(&sums, &own.sums, sizeof sums);
    const auto ranks = static_cast<float>(mesh.size());
    if (sums != std::array{ranks, ranks * (ranks - 1) / 2})
      fail(Status::device_error, "a test sum was wrong");
  });
}

void Multicast::bind_window(Windows& windows, const Serial* registration, const Region* region) {
  std::size_t bytes = 0;
  if (registration != nullptr && region != nullptr && windows.lacks_multicast(*registration)) {
    for (const auto& allocation : region->allocations()) bytes += allocation->footprint();
  }
  try {
    if (!window_group_) window_group_ = std::make_shared<MulticastGroup>(context_, kWindowGroupBytes);
    const std::optional<std::size_t> place = window_group_->find_place(context_.mesh, bytes);
    if (!place && bytes != 0)
      log::fallback(
          "A window has no multicast address: the group is full, or a peer has nothing new to bind");
    if (!place || bytes == 0) return;
    std::shared_ptr<void> binding;
    bootstrap::together(context_.mesh, "bind it",
                        [&] { binding = window_group_->bind(*place, region->allocations()); });
    windows.add_multicast(*registration, region->bytes(), std::move(binding), *place,
                          window_group_->data() + *place);
    log::info(log::Subsystem::reg, "{} bytes at {} have a multicast address", region->bytes().size(),
              static_cast<const void*>(region->bytes().data()));
  } catch (const bootstrap::AgreedError& error) {
    log::fallback("A window has no multicast address: {}", error.what());
  }
}

}  // namespace tutti::transport
