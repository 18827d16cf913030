#include "comm/health.hpp"

namespace tutti::comm {

Health::Health(gpu::Device& device, const Settings& settings, int channels)
    : memory_(memory::PinnedPool::of(device, settings)
                  .allocate(kernels::Control::bytes(channels), "the kernels' reports")) {}

std::optional<Error> Health::failure() const { return has_failed() ? failure_ : std::nullopt; }

bool Health::fail(const Error& why) {
  const std::lock_guard lock(mutex_);
  if (failure_) return false;
  failure_ = why;
  // The failure shows before any stream is released.
  failed_.store(true, std::memory_order_release);
  __atomic_store_n(&reinterpret_cast<kernels::Control*>(memory_.host())->abort, 1, __ATOMIC_RELEASE);
  return true;
}

}  // namespace tutti::comm
