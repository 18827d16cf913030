// Memory from a vendor's runtime, and the choice of its kind.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "base/settings.hpp"
#include "gpu/device.hpp"

namespace tutti::memory {

// Zeroed. `purpose` completes "memory for ..." in the text of a failure.
std::unique_ptr<gpu::Memory> allocate(gpu::Device& device, std::size_t bytes, gpu::MemoryKind kind,
                                      std::string_view purpose);

// The kind for memory that a peer or a NIC writes while a kernel polls it. With none, use host memory:
// a running kernel might never see such a write to ordinary device memory.
std::optional<gpu::MemoryKind> polled_kind(const gpu::Device& device, const Settings& settings);

}  // namespace tutti::memory
