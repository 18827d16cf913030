// The streams of CPU ranks.
#pragma once

#include <span>

#include "comm/communicator.hpp"

namespace tutti::api {

// comm::launch, which also lets tuttiStreamQuery know of the calls.
void launch_and_mark(std::span<const comm::Request> requests);

}  // namespace tutti::api
