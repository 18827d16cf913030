// What ranks settle at init, before any memory is made.
#pragma once

#include "base/settings.hpp"
#include "bootstrap/mesh.hpp"
#include "gpu/device.hpp"
#include "transport/roster.hpp"

namespace tutti::comm {

// Collective. Ranks introduce their devices, and `settings` takes rank 0's value wherever one shapes a plan.
transport::Roster agree(bootstrap::Mesh& mesh, const gpu::Device& device, Settings& settings);

}  // namespace tutti::comm
