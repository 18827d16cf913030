// A window is symmetric when every rank has all ranks' parts of it at evenly spaced addresses. The
// application's own kernels can then load from and store to any of them.
//
// The registration service brings each part into the peers' processes. The ranks then meet, tell each other
// where their parts are, and map those pages a second time in their flat spaces. Those mappings keep the
// pages, so no kernel faults when a peer deregisters or dies.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/multicast/multicast.hpp"
#include "transport/registration/windows.hpp"
#include "transport/symmetric/barrier_watch.hpp"
#include "transport/symmetric/flat_space.hpp"
#include "transport/symmetric/window_table.hpp"

namespace tutti::transport {

// Thread-safe, but a rank is in one collective method at a time. A window's handle is the device address of
// its record.
class SymmetricMemory : Immovable {
 public:
  // One rank's share of a window.
  struct Part {
    UserBuffer bytes;
    std::shared_ptr<const Region> region;  // from Region::of_exportable
    std::shared_ptr<Serial> registration;  // from Windows::open
  };

  // A window in memory of the library's, which holds a device communicator's barriers and buffers.
  struct Resources {
    WindowRecord* window = nullptr;
    std::byte* base = nullptr;
    std::size_t stride = 0;
    const void* table = nullptr;  // of all windows
  };

  // `windows` is null where peers map nothing, and `multicast` where there is none.
  SymmetricMemory(Context context, Windows* windows, Multicast* multicast);
  // If windows are left, it waits for the device.
  ~SymmetricMemory();

  // Why the communicator has no symmetric memory, if so. All ranks get the same answer. The methods that add
  // a window are only for one that has it.
  [[nodiscard]] std::optional<std::string_view> obstacle() const { return obstacle_; }

  // Collective. Returns null for an empty part. If some part is of memory that cannot be symmetric, all ranks
  // get a window whose record is zeros.
  WindowRecord* add(const Part& part);
  // Collective. The memory is zeroed. The ranks must give the same `call`, which starts with "nccl".
  Resources add_resources(std::string_view call, std::size_t bytes, std::span<const Barriers> barriers);
  // They return whether the handle was of that kind. None of the rank's kernels may still use the window.
  bool remove(void* handle) { return remove(handle, false); }
  bool remove_resources(void* handle) { return remove(handle, true); }

  // Where this rank's kernels find a byte of a rank's part. Throws with the reason if they cannot.
  [[nodiscard]] std::byte* address_in(void* handle, int rank, std::size_t offset);
  [[nodiscard]] std::size_t footprint();

  void note_departure(int peer) { barrier_watch_.note_departure(peer); }

 private:
  struct Offer;

  struct Window {
    std::string why_not;  // if it has no place
    std::shared_ptr<FlatSpace::Place> place;
    std::size_t offset = 0;          // of each part in its place
    std::vector<std::size_t> sizes;  // of the parts
    // Set if the library owns the memory, so that it is not unmapped while the first kernels spin.
    std::shared_ptr<const Region> resources;
  };

  void check_same_call(std::string_view call) const;
  [[nodiscard]] Offer offer_of(const Part& part) const;
  [[nodiscard]] std::vector<Offer> exchange_offers(const Part& part) const;
  [[nodiscard]] std::string find_flaw(std::span<const Offer> offers) const;
  // Collective.
  WindowRecord* add_window(const Part& part, bool holds_resources);
  void map_together(Window& window, std::span<const Offer> offers);
  void map(Window& window, std::span<const Offer> offers);
  void map_part(FlatSpace::Place& place, int rank, const Offer& offer) const;
  [[nodiscard]] WindowRecord record_of(const Window& window) const;
  bool remove(void* handle, bool holds_resources);

  const Context context_;
  Windows* const registrations_;
  Multicast* const multicast_;
  const std::optional<std::string_view> obstacle_;
  FlatSpace space_;

  std::mutex mutex_;
  WindowTable table_;
  std::map<void*, Window> windows_;

  BarrierWatch barrier_watch_{context_};
};

}  // namespace tutti::transport
