// A stand-in for libibverbs, whose devices and cables a test describes and breaks. Requests are carried out
// at once if their path works, and else when it comes back. It holds its user to keys, addresses and depths.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace stand_in {

struct Gid {
  std::array<std::uint8_t, 16> bytes{};
  int index = 0;
  bool is_foreign = false;  // of another network namespace, so nothing can be sent from it
};

// It has one port.
struct Device {
  std::string name;
  int network = 0;  // ports reach only those of their network
  bool ethernet = false;
  std::uint16_t lid = 0;
  std::vector<Gid> gids{};
  std::uint8_t speed = 128;  // with four lanes
  std::uint32_t extended_speed = 0;
  std::string sysfs_path{};
  bool has_reliable_connections = true;
  bool refuses_gid_table = false;
  int max_qp = 1 << 17;
  std::function<bool(const void*)> refuses_memory{};

  bool is_up = true;
  bool is_cut = false;                  // beyond the port, which notices nothing
  bool loses_acknowledgements = false;  // those that come to it
  bool has_failed = false;

  std::uint64_t bytes_sent = 0;
  const void* last_source = nullptr;  // of those bytes
  std::uint64_t reads = 0;
  std::uint64_t registered_bytes = 0;
};

// Nothing may be open.
void set_devices(std::vector<Device> devices);
// Raises the events that the change calls for, and carries out what was held up.
void change(const std::string& name, const std::function<void(Device&)>& edit);
Device look_at(const std::string& name);
// Every request that is held up runs out of tries.
void exhaust_retries();
int open_queue_pairs();

}  // namespace stand_in
