// The ways in which the ranks of a test reach each other.
#pragma once

#include <array>
#include <cstdlib>
#include <string>

#include "support/job.hpp"

namespace tutti::test {

// The last two span hosts.
enum class Path { direct, ring, tree, shared_memory, copy_engines, network, two_per_host };

inline constexpr std::array kPaths = {Path::direct,        Path::ring,         Path::tree,
                                      Path::shared_memory, Path::copy_engines, Path::network,
                                      Path::two_per_host};

inline const char* name_of(Path path) {
  return std::array{"direct", "ring", "tree", "shared_memory", "copy_engines", "network", "two_per_host"}.at(
      static_cast<std::size_t>(path));
}

inline Job over(Path path, Job job) {
  if (path == Path::ring || path == Path::tree) job.environment["TUTTI_ALGO"] = name_of(path);
  if (path == Path::shared_memory || path == Path::copy_engines) job.environment["NCCL_P2P_DISABLE"] = "1";
  if (path == Path::copy_engines)
    job.environment.insert({{"NCCL_SHM_USE_CUDA_MEMCPY", "1"}, {"NCCL_SHM_MEMCPY_MODE", "3"}});
  for (int rank = 0; path >= Path::network && rank < job.ranks; ++rank) {
    const int host = path == Path::network ? rank : (rank + 1) / 2;
    job.rank_environments.push_back({{"NCCL_HOSTID", "host" + std::to_string(host)}});
  }
  return job;
}

// A variable that chooses a longer version of a test.
inline int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : usual;
}

}  // namespace tutti::test
