#include "api/handles.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <mutex>

#include "base/error.hpp"
#include "memory/process.hpp"

namespace tutti::api {
namespace {

struct Handle {
  std::uint16_t index;
  std::uint16_t process;  // the fork generation
  std::uint32_t serial;   // counts the uses of the place at `index`, from 1
};

Handle decode(ncclComm_t handle) { return std::bit_cast<Handle>(handle); }

std::uint16_t this_process() { return static_cast<std::uint16_t>(memory::fork_generation()); }

// Two lines, since processors fetch them in pairs.
struct alignas(128) Place {
  std::mutex mutex;
  // Of the handle that names `rank`, or of the next to do so. It changes under the mutex. Without that it
  // leads to no other data, so relaxed order will do.
  std::atomic<std::uint32_t> serial = 1;
  std::shared_ptr<Rank> rank;

  [[nodiscard]] bool has(Handle handle) const {
    return handle.serial == serial.load(std::memory_order_relaxed);
  }
};

// Places never move or go away, so finding one takes no shared lock.
class Table {
 public:
  Handle add(std::shared_ptr<Rank> rank) {
    const std::scoped_lock lock(adding_);
    for (std::size_t index = 0; index < kPages * kPlacesPerPage; ++index) {
      // The release pairs with the acquire in place_at.
      if (place_at(index) == nullptr)
        pages_[index / kPlacesPerPage].store(new Page, std::memory_order_release);
      Place& place = *place_at(index);
      const std::scoped_lock place_lock(place.mutex);
      if (place.rank) continue;
      place.rank = std::move(rank);
      return {static_cast<std::uint16_t>(index), this_process(), place.serial};
    }
    fail(Status::system_error, "this process has {} communicators already", kPages * kPlacesPerPage);
  }

  // Returns use(the handle's place), or null if the handle is stale or foreign.
  template <class Use>
  std::shared_ptr<Rank> with(Handle handle, Use use) {
    Place* place = place_of(handle);
    if (place == nullptr) return nullptr;
    const std::scoped_lock lock(place->mutex);
    return place->has(handle) ? use(*place) : nullptr;
  }

  bool has(Handle handle) {
    const Place* place = place_of(handle);
    return place != nullptr && place->has(handle);
  }

 private:
  static constexpr std::size_t kPages = 256;
  static constexpr std::size_t kPlacesPerPage = 256;
  using Page = std::array<Place, kPlacesPerPage>;

  Place* place_at(std::size_t index) {
    Page* page = pages_[index / kPlacesPerPage].load(std::memory_order_acquire);
    return page != nullptr ? &(*page)[index % kPlacesPerPage] : nullptr;
  }

  Place* place_of(Handle handle) {
    return handle.process == this_process() ? place_at(handle.index) : nullptr;
  }

  std::mutex adding_;
  std::array<std::atomic<Page*>, kPages> pages_{};
};

Table& table() { return memory::process_wide<Table>(); }

}  // namespace

ncclComm_t add_handle(std::shared_ptr<Rank> rank) {
  return std::bit_cast<ncclComm_t>(table().add(std::move(rank)));
}

std::shared_ptr<Rank> try_find(ncclComm_t handle) {
  return table().with(decode(handle), [](const Place& place) { return place.rank; });
}

std::shared_ptr<Rank> find(ncclComm_t handle) {
  auto rank = try_find(handle);
  if (!rank) refuse_handle(handle);
  return rank;
}

void refuse_handle(ncclComm_t handle) {
  if (handle == nullptr) fail(Status::invalid_argument, "comm is null");
  fail(Status::invalid_argument, "comm {} {}", static_cast<void*>(handle),
       is_inherited(handle) ? "belongs to the process that this one was forked from"
                            : "was destroyed, or is not one of Tutti's communicators");
}

bool is_live(ncclComm_t handle) { return table().has(decode(handle)); }

std::shared_ptr<Rank> remove_handle(ncclComm_t handle) {
  return table().with(decode(handle), [](Place& place) {
    // Never 0, so that no handle is null.
    place.serial = std::max(place.serial + 1, 1U);
    return std::move(place.rank);
  });
}

bool is_inherited(ncclComm_t handle) { return handle != nullptr && decode(handle).process < this_process(); }

}  // namespace tutti::api
