// NVSwitch's multicast objects.
#pragma once

#include <cstddef>
#include <string>

#include "abi/types.hpp"
#include "simulator/core/memory.hpp"

namespace tutti::simulator {

bool has_multicast();
// Waits until the object has all its GPUs, if the pages are one.
void await_team(Pages& pages);

// These are a kernel's accesses to a multicast address. They return why its GPU faults, or nothing. A GPU
// that has nothing bound there gets no store, and adds nothing to a sum.
std::string store_to_all(int gpu, std::byte* to, const std::byte* from, std::size_t bytes);
std::string sum_all(int gpu, std::byte* to, const std::byte* from, std::size_t bytes, DataType type);

}  // namespace tutti::simulator
