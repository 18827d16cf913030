// Places helper threads near a device.
#pragma once

#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "base/thread.hpp"
#include "topology/machine.hpp"

namespace tutti::topology {

// Empty where the machine does not tell.
std::vector<int> cpus_near(const Machine& machine, std::string_view id);

// Narrows this thread's CPU set to `cpus`. It never widens the set, and leaves it alone if it has none of
// them. For the library's own threads only.
void narrow_cpu_set(const std::vector<int>& cpus);

// As start_thread. The thread binds itself before `body` runs, so its first touch of memory is local too.
template <class Body>
std::thread start_thread_near(const Machine& machine, std::string_view id, std::string name, Body body) {
  return start_thread(std::move(name), [cpus = cpus_near(machine, id), body = std::move(body)]() mutable {
    narrow_cpu_set(cpus);
    body();
  });
}

}  // namespace tutti::topology
