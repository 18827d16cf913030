// The device on which a benchmark runs.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "base/settings.hpp"
#include "gpu/loader.hpp"

namespace tutti {

inline gpu::Device& benchmark_device(const Settings& settings) {
  constexpr std::array<std::optional<gpu::Vendor>, 4> kDemanded{std::nullopt, gpu::Vendor::cpu,
                                                                gpu::Vendor::cuda, gpu::Vendor::hip};
  return gpu::choose_backend(kDemanded.at(static_cast<std::size_t>(settings.backend))).current_device();
}

}  // namespace tutti
