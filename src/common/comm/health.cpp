#include "comm/health.hpp"

#include "base/log.hpp"
#include "base/unshared.hpp"
#include "comm/last_error.hpp"
#include "transport/preferences.hpp"

namespace tutti::comm {

Health::Health(gpu::Device& device, const Settings& settings, int channels)
    : memory_(transport::pool_near(device, settings)
                  .allocate(kernels::Control::bytes(channels), "the kernels' reports")) {}

std::optional<Error> Health::failure() const {
  return has_failed() ? std::optional(unshared(*failure_)) : std::nullopt;
}

bool Health::fail(const Error& why, Aloud aloud) {
  const std::lock_guard lock(mutex_);
  if (failure_) return false;
  failure_ = why;
  if (aloud == Aloud::yes) {
    try {
      log::write_alert(why.what());
      set_last_error(why.what());
    } catch (const std::bad_alloc&) {
      // The communicator keeps the text.
    }
  }
  // The failure shows before any stream is released.
  failed_.store(true, std::memory_order_release);
  __atomic_store_n(&reinterpret_cast<kernels::Control*>(memory_.host())->abort, 1, __ATOMIC_RELEASE);
  return true;
}

void Health::suspect(const Error& why) {
  const std::lock_guard lock(mutex_);
  if (!suspicion_) suspicion_ = why;
}

std::optional<Error> Health::suspicion() const {
  const std::lock_guard lock(mutex_);
  return suspicion_;
}

}  // namespace tutti::comm
