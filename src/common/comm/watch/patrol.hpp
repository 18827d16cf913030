// Work that a helper thread repeats for as long as its owner lives.
#pragma once

#include <chrono>
#include <functional>

#include "base/immovable.hpp"
#include "gpu/device.hpp"

namespace tutti::comm {

inline constexpr std::chrono::milliseconds kTick{100};
// For this long, what a duty has seen counts as current.
inline constexpr std::chrono::milliseconds kFresh = 2 * kTick;

// A process has one thread for each beat that has duties.
enum class Beat {
  watchdog,
  // A call to a GPU's runtime can block behind a thread that waits for a stalled kernel, which only the
  // watchdog can release. So such calls have a thread of their own.
  devices,
};

class Duty : Immovable {
 public:
  // `work` runs once per tick, until the process exits at the latest.
  Duty(Beat beat, std::function<void()> work);
  // Waits for a running `work`.
  ~Duty();

  void run() const { work_(); }

 private:
  Beat beat_;
  std::function<void()> work_;
};

// Call once the vendor's runtime is up and has made an event. At exit, duties then end before the back end
// refuses their queries, which they would take for a fault of the device.
void end_duties_before_unload(gpu::Vendor vendor);

}  // namespace tutti::comm
