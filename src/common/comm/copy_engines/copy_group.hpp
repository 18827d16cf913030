// Puts a group on its streams if the copy engines run some of its calls.
//
// A stream runs copies one after another, so the group needs an order in which no call waits for a later one.
// Sends go first, since pipes can spill and so let them end. Collectives and kernels keep the program's
// order, and receives go last. A call that shares a buffer with an earlier one still follows it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "comm/active_rank.hpp"
#include "comm/communicator.hpp"
#include "comm/copy_engines/joined_streams.hpp"

namespace tutti::comm {

class CopyGroup {
 public:
  using LaunchKernels = void (*)(std::span<const Request> calls);

  static bool is_needed(std::span<const Request> group) { return std::ranges::any_of(group, is_copied); }

  // Throws if the calls cannot run.
  explicit CopyGroup(std::span<const Request> group);

  void launch(LaunchKernels launch_kernels);

 private:
  // In the order in which calls go, among those that follow no other.
  enum class Urgency : std::uint8_t { send, in_order, last };

  struct Node {
    std::vector<std::size_t> followers;
    // If this thread drives peers: a receive's send, or the same collective on the other ranks.
    std::vector<std::size_t> partners;
    std::size_t unlaunched = 0;  // of the calls that it follows
    std::uint64_t allowance = 0;
    Urgency urgency = Urgency::in_order;
    bool is_launched = false;

    [[nodiscard]] bool is_ready() const { return !is_launched && unlaunched == 0; }
  };

  static const std::shared_ptr<ActiveRank>& rank_of(const Request& request) {
    return request.communicator->resources_;
  }
  // It depends on nothing that is the rank's own, such as its grouping, so all ranks decide alike.
  static bool is_copied(const Request& request) {
    return rank_of(request)->staging && !reduces(request.call.collective) && !request.call.takes_kernel;
  }

  void check_own_transfers() const;
  void link(std::size_t earlier, std::size_t later);
  void link_strands(bool links_communicators);
  void link_by_buffers();
  void find_urgencies();
  void find_partners();
  void allow_spills();
  [[nodiscard]] bool is_early(std::size_t index) const;
  [[nodiscard]] std::vector<std::size_t> take_wave();
  void take_partners(std::size_t index, std::vector<std::size_t>& wave);
  void take_more_kernels(std::vector<std::size_t>& wave);
  void take(std::size_t index, std::vector<std::size_t>& wave);
  void launch_copies(std::span<const std::size_t> wave) const;

  std::vector<Request> group_;
  const JoinedStreams streams_{group_};
  std::vector<Node> nodes_;         // by request
  std::set<std::size_t> ready_;     // at most one of each strand
  std::size_t first_pressing_ = 0;  // no copied call before it is both unlaunched and urgent
};

}  // namespace tutti::comm
