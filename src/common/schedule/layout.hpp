// The facts that all ranks agree on at init. Plans depend on nothing else but the call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "abi/program.hpp"
#include "base/settings.hpp"
#include "schedule/tuning.hpp"

namespace tutti::schedule {

// The ranks of a ring, in order.
using Order = std::vector<int>;

// The order's size if it lacks the rank.
inline int position_of(const Order& order, int rank) {
  return static_cast<int>(std::find(order.begin(), order.end(), rank) - order.begin());
}

// What collectives can get from the job's slowest links in one direction, in MB/s. 0 is unknown.
struct LinkSpeeds {
  std::uint32_t inside = 0;  // from a GPU to all others of its host
  std::uint32_t rail = 0;    // from a rank to the network
  std::uint32_t host = 0;    // from all ranks of a host to the network
  bool over_sockets = false;
};

struct CommLayout {
  int ranks = 1;
  int channels = 1;
  int min_channels = 1;  // of a collective
  // Each host's ranks, in the order of each route. Every host has as many routes.
  std::vector<std::vector<Order>> hosts;

  bool direct = false;  // every rank maps every other's arena
  bool on_cpus = false;
  bool one_process = true;  // else only buffers in windows can be zero copy
  bool zero_copy = true;
  bool reproducible = false;
  // All channels take the same tree, so the order of a tree's sum depends on neither count nor position.
  bool has_one_tree = false;
  Hint<AlgorithmChoice> algorithm;
  Hint<ProtocolChoice> protocol;
  std::int64_t one_shot_bytes = -1;
  Tuning tuning;
  LinkSpeeds speeds;

  // The two-shot algorithm's slots for each pair of ranks, and those of the links that schedules use.
  std::uint32_t slot_bytes = 0;
  std::uint32_t slot_count = 2;
  std::uint32_t step_slot_bytes = 0;
  // The blocks of two such communicators fit the GPUs even if each takes a whole multiprocessor.
  bool has_wide_blocks = false;
  // The most that a call may have the switch do. It is known only once the ranks have tried that.
  kernels::Multicast multicast = kernels::Multicast::none;

  // What each channel takes of an arena for the direct algorithms.
  [[nodiscard]] std::uint32_t area_bytes() const {
    if (!direct) return 0;
    return sizeof(kernels::Mailbox) + slot_count * ranks * slot_bytes +
           (on_cpus ? 2 * kernels::kOutboxBytes : 0);
  }
  // Whether NVLink or xGMI joins the GPUs of every host.
  [[nodiscard]] bool has_fast_hosts() const { return speeds.inside >= 100'000; }
  [[nodiscard]] int routes() const { return static_cast<int>(hosts.front().size()); }
  [[nodiscard]] int largest_host() const {
    std::size_t largest = 1;
    for (const std::vector<Order>& host : hosts) largest = std::max(largest, host.front().size());
    return static_cast<int>(largest);
  }
  [[nodiscard]] int smallest_host() const {
    auto smallest = static_cast<std::size_t>(ranks);
    for (const std::vector<Order>& host : hosts) smallest = std::min(smallest, host.front().size());
    return static_cast<int>(smallest);
  }
  [[nodiscard]] int size_of_host(int host) const { return static_cast<int>(hosts[host].front().size()); }
};

// A rank's place is its position on its host's first route.
struct Member {
  Member(const CommLayout& layout, int own_rank) : rank(own_rank) {
    while (std::ranges::count(layout.hosts.at(host).front(), rank) == 0) ++host;
    place = position_of(layout.hosts[host].front(), rank);
  }

  int rank;
  int host = 0;
  int place = 0;
};

// What one call's configuration asks for, within the communicator's own limits. 0 asks for nothing, and a
// wish that cannot be met is dropped.
struct Limits {
  ChoiceSet algorithms = 0;
  std::uint8_t min_channels = 0;
  std::uint8_t max_channels = 0;

  [[nodiscard]] constexpr std::uint32_t bits() const {
    return algorithms | min_channels << 8U | max_channels << 16U;
  }
  bool operator==(const Limits&) const = default;
};

// What a plan needs to know of a call.
struct Shape {
  Collective collective = Collective::all_reduce;
  DataType type = DataType::uint8;
  Operator op = Operator::sum;
  int root = 0;
  std::uint64_t bytes = 0;  // of the call's count
  Limits limits{};
};

// The slots of each link that schedules use, and how many slices a step moves before the next step's turn.
// A ring in which every rank sends before it receives needs more of the first than of the second.
inline constexpr std::uint32_t kStepSlots = 8;
inline constexpr std::uint32_t kSlicesPerStep = 4;

}  // namespace tutti::schedule
