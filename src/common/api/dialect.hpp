// The library that a program believes it has loaded, and what follows from that.
#pragma once

#include "base/settings.hpp"
#include "gpu/device.hpp"

namespace tutti::api {

enum class Dialect { nccl, rccl, nccl1 };

// The back end that the settings demand, or else the first that loads, the dialect's own vendor first.
gpu::Backend& backend_for(Dialect dialect, BackendChoice choice);

}  // namespace tutti::api
