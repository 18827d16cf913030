// A rank's memory that an NVSwitch reaches: slots for staged calls, and the application's windows.
#pragma once

#include <cstddef>
#include <memory>

#include "abi/program.hpp"
#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/multicast/group.hpp"
#include "transport/registration/windows.hpp"

namespace tutti::transport {

// One thread at a time may use it.
class Multicast : Immovable {
 public:
  // Whether every rank has a GPU of its own that says that it can multicast.
  static bool is_offered(const PeerTable& peer_table);

  // Collective. Binds slots of so many bytes, and tries on them what `use` needs. Unless that works on every
  // rank, all throw a bootstrap::AgreedError.
  Multicast(Context context, std::size_t slot_bytes, kernels::Multicast use);

  [[nodiscard]] std::byte* all_slots() const { return group_->data(); }
  [[nodiscard]] gpu::Memory& own_slots() const { return *slots_; }
  // The slots are unbound while they have no pages.
  void unbind_slots() { binding_.reset(); }
  void bind_slots() { binding_ = group_->bind(0, {slots_}); }

  // Collective, in a job of one host. Gives a window a multicast address if all ranks can, and else leaves it
  // as it is. A rank that has no part in it gives no registration.
  void bind_window(Windows& windows, const Serial* registration, const Region* region);

 private:
  void try_stores();
  void try_sums();

  const Context context_;
  std::shared_ptr<gpu::Memory> slots_;
  const std::shared_ptr<MulticastGroup> group_;
  std::shared_ptr<void> binding_;
  // A switch has few groups, so all windows share one. It is made for the first.
  std::shared_ptr<MulticastGroup> window_group_;
};

}  // namespace tutti::transport
