// The device on which a benchmark runs.
#pragma once

#include "base/settings.hpp"
#include "gpu/loader.hpp"

namespace tutti {

inline gpu::Device& benchmark_device(const Settings& settings) {
  return gpu::choose_backend(gpu::vendor_of(settings.backend)).current_device();
}

}  // namespace tutti
