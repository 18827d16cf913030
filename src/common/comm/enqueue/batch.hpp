// The calls of one group on one communicator, planned but not yet launched.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "abi/program.hpp"
#include "comm/active_rank.hpp"
#include "comm/call.hpp"
#include "comm/enqueue/planned.hpp"

namespace tutti::comm {

// What the batches of one group share.
class GroupState {
 public:
  void reset(std::span<const Request> requests) {
    requests_ = requests;
    positions_ = 0;
    is_captured_.reset();
  }

  std::uint32_t next_position() { return ++positions_; }
  // Whether any of its streams is being captured, which draws the others of a launch into the graph too.
  bool is_captured();

 private:
  std::span<const Request> requests_;
  std::uint32_t positions_ = 0;
  std::optional<bool> is_captured_;
};

class Batch {
 public:
  // Starts afresh, keeping only the capacity of its vectors.
  void reset(const std::shared_ptr<ActiveRank>& resources, GroupState& group);
  void add(const Call& call);
  // Throws if the calls cannot run. Otherwise it has their links connected.
  void finish();
  // The windows that the calls use stay mapped until this, and then until the stream has run the calls. There
  // is no stream if they were not launched. A second call does nothing.
  void release_windows(std::optional<gpu::StreamHandle> stream) const;

  [[nodiscard]] ActiveRank& resources() const { return **owner_; }
  [[nodiscard]] const std::shared_ptr<ActiveRank>& owner() const { return *owner_; }
  [[nodiscard]] const std::vector<gpu::StreamHandle>& streams() const { return streams_; }
  [[nodiscard]] std::span<PlannedWork> works() { return works_; }
  [[nodiscard]] std::span<const PlannedWork> works() const { return works_; }
  // Those of one queue follow each other, in order.
  [[nodiscard]] std::span<PlannedTransfer> transfers() { return transfers_; }
  [[nodiscard]] std::span<const PlannedTransfer> transfers() const { return transfers_; }
  // Of all its calls.
  [[nodiscard]] const Tallies& tallies() const { return tallies_; }
  // Whether its plans depend on what is registered or mapped now.
  [[nodiscard]] bool may_offer() const { return may_offer_; }

 private:
  void add_collective(const Call& call, std::uint32_t signature);
  void add_biased(const Call& call, std::uint32_t signature);
  PlannedWork& add_work(const Call& call, const schedule::Plan& plan, std::uint32_t signature);
  void add_exchanges(const Call& call, std::uint32_t signature);
  void add_own_transfer(const Call& call);
  kernels::Transfer& add_transfer(kernels::Direction direction, int peer, const void* data,
                                  std::uint64_t label);
  void add_local(void* to, const void* from, std::uint64_t bytes);
  [[nodiscard]] kernels::Reach reach_for_all(const void* buffer, std::uint64_t bytes) const;
  [[nodiscard]] kernels::Reach reach_for(int peer, const void* buffer, std::uint64_t label) const;
  void show_to_network(PlannedWork& planned);
  [[nodiscard]] kernels::Reach reach_for_network(const void* buffer, std::uint64_t bytes);
  [[nodiscard]] kernels::Reach window_of(const void* buffer, std::uint64_t bytes, bool may_register) const;

  const std::shared_ptr<ActiveRank>* owner_ = nullptr;
  GroupState* group_ = nullptr;
  std::vector<gpu::StreamHandle> streams_;
  std::vector<PlannedWork> works_;
  std::vector<PlannedTransfer> transfers_;
  std::vector<Call> own_sends_;
  std::vector<Call> own_receives_;
  Tallies tallies_;
  bool may_offer_ = false;
};

}  // namespace tutti::comm
