// A target is whatever must be prepared before calls can use a region of the application's memory in place.
//
// The peers of a host are one: they map the region. A rank's NICs are another, and make keys for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "abi/state.hpp"
#include "base/immovable.hpp"
#include "transport/registration/region.hpp"

namespace tutti::transport {

// Names a registration. It is never used again.
using Serial = std::uint64_t;

// A row of kernels::Tables::windows.
using WindowRow = std::array<std::uint64_t, kernels::kWindowWords>;
// In a rank's own word of a row, this makes kernels stage.
inline constexpr std::uint64_t kBarredWindow = 1;

struct Attachment {
  Serial serial = 0;
  // The row of the target's table through which kernels find the region.
  std::size_t row = 0;
  std::shared_ptr<const Region> region;
  // Set if nobody has asked for the registration. The region counts against the cap while this lives.
  std::shared_ptr<void> automatic_charge;
  // Whether a graph names the row already, so that a replay may read it while it is written.
  bool is_in_graph = false;
};

// Only the registry's thread calls it.
class RegistrationTarget : Immovable {
 public:
  virtual ~RegistrationTarget() = default;

  // Starts to prepare the region, and calls `done` on the same thread with whether that worked, unless the
  // region is detached first. The target keeps the attachment for as long as it holds any of the memory.
  virtual void attach(Attachment attachment, std::function<void(bool)> done) = 0;
  // Makes the kernels that start from now on stage in place of using the row.
  virtual void bar(std::size_t row) = 0;
  // Starts to undo `attach`. This rank's launches have finished with the region. If one of them has failed,
  // those of peers may not have, and `may_be_in_use` is set.
  virtual void detach(Serial serial, bool may_be_in_use) = 0;
};

}  // namespace tutti::transport
