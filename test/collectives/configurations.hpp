// The jobs in which the suite runs.
#pragma once

#include <string>
#include <vector>

#include "gpu/device.hpp"
#include "support/job.hpp"

namespace tutti::test {

enum class Fold { in_rank_order, in_any_order };

enum class Site {
  this_host,
  // A network namespace for each letter of Configuration::hosts.
  ipv4_hosts,
  ipv6_hosts,
  // Containers with a /dev/shm of 64 MiB.
  one_container,
  one_container_full,
  a_container_each,
};

// What holds all the buffers of a job.
enum class Buffers { plain, windows, registered, pinned };

struct Configuration {
  std::string name;
  int ranks;
  Mode mode;
  Environment environment;
  Fold fold = Fold::in_rank_order;
  std::vector<std::string> logged;  // each is in some rank's log at NCCL_DEBUG=INFO
  std::string hosts;                // a letter for each rank names its host
  Site site = Site::this_host;
  std::vector<Environment> rank_environments;  // by rank, or empty
  std::vector<gpu::Vendor> vendors;            // by rank
  Buffers buffers = Buffers::plain;
};

// Each name starts with a back end's, or with "mixed".
std::vector<Configuration> configurations();

}  // namespace tutti::test
