// The calls of one group on one communicator, planned but not yet launched.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/bundles.hpp"
#include "comm/call.hpp"
#include "comm/planned.hpp"
#include "comm/resources.hpp"
#include "kernels/program.hpp"

namespace tutti::comm {

class Batch {
 public:
  // Starts afresh, keeping only the capacity of its vectors.
  void reset(const std::shared_ptr<Resources>& resources);
  void add(const Call& call);
  // Throws if the calls cannot run. Otherwise it has their links connected.
  void finish();

  [[nodiscard]] Resources& resources() const { return **owner_; }
  [[nodiscard]] const std::shared_ptr<Resources>& owner() const { return *owner_; }
  [[nodiscard]] const std::vector<gpu::StreamHandle>& streams() const { return streams_; }
  [[nodiscard]] const std::vector<PlannedWork>& works() const { return works_; }
  // Whether its plans depend on what is registered or mapped now.
  [[nodiscard]] bool may_offer() const { return may_offer_; }
  // By stage.
  [[nodiscard]] const std::vector<PlannedTransfer>& transfers() const { return transfers_; }

 private:
  // How many transfers a peer has had so far.
  struct Counts {
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
  };

  void add_collective(const Call& call, std::uint64_t bytes);
  void add_exchanges(const Call& call, std::uint64_t bytes);
  PlannedTransfer& add_transfer(kernels::Direction direction, int peer, const void* data, std::uint64_t bytes,
                                std::uint32_t tag);
  void add_local(void* to, const void* from, std::uint64_t bytes);
  void pair_own_transfers();
  void spread_collectives();
  [[nodiscard]] kernels::Reach reach_for_all(const void* buffer, std::uint64_t bytes) const;
  [[nodiscard]] kernels::Reach reach_for(int peer, const void* buffer, std::uint64_t bytes) const;

  const std::shared_ptr<Resources>* owner_ = nullptr;
  std::vector<gpu::StreamHandle> streams_;
  std::vector<PlannedWork> works_;
  std::vector<PlannedTransfer> transfers_;
  std::vector<Counts> counts_;  // by peer
  std::vector<Call> own_sends_;
  std::vector<Call> own_receives_;
  bool may_offer_ = false;
  Bundler bundler_;
};

// A transfer's tag: 0 for a plain send, or else the collective that it is part of.
constexpr std::uint32_t tag_of(Collective collective, DataType type, int root) {
  if (is_transfer(collective)) return 0;
  return static_cast<std::uint32_t>(collective) | static_cast<std::uint32_t>(type) << 4 |
         static_cast<std::uint32_t>(root) << 8;
}

}  // namespace tutti::comm
