// How much more host memory this process can take without meeting the out-of-memory killer.
#pragma once

#include <cstddef>
#include <string>

namespace tutti::memory {

// The least of what the kernel estimates and what each enclosing cgroup (v1 or v2) has left, counting file
// cache as free. SIZE_MAX if nothing tells. `root` is prefixed to /proc and /sys.
std::size_t available_host_memory(const std::string& root = {});

}  // namespace tutti::memory
