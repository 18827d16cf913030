// Has the peers map this rank's regions, and tells kernels where they have them.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>

#include "abi/state.hpp"
#include "transport/context.hpp"
#include "transport/registration/messages.hpp"
#include "transport/registration/target.hpp"

namespace tutti::transport {

// It is for the registry's thread, except where a method says otherwise or waits.
class Exports final : public RegistrationTarget {
 public:
  // `table` is the device address of the rows.
  Exports(const Context& context, WindowRow* table);

  void attach(Attachment attachment, std::function<void(bool)> done) override;
  void bar(std::size_t row) override;
  void detach(Serial serial, bool may_be_in_use) override;

  // Tells kernels the multicast address of a region that they can use already. Any thread may call it.
  void publish_multicast(std::size_t row, UserBuffer region, std::uint64_t place,
                         const std::byte* address) const;

  void on_message(int peer, const MappingMessage& message);
  void on_departure(int peer);

  // Waits until the peers have unmapped all that is detached. A peer that has outlasted one deadline is not
  // waited for again until it has caught up.
  void await_unmapping(std::chrono::steady_clock::time_point deadline);

 private:
  // A bit for each rank.
  using Ranks = std::uint32_t;

  struct Export {
    Attachment attachment;
    std::function<void(bool)> done;
    std::size_t allocations_sent = 0;
    std::size_t answers_due = 0;
    WindowRow offsets{};
  };

  // A region that the peers have been asked to unmap.
  struct Detached {
    Attachment attachment;
    Ranks mapping = 0;  // those that may still have it mapped
    Ranks silent = 0;   // those of them that have not answered
  };

  void advance();
  // Returns whether all peers have mapped the region.
  bool advance(Export& pending);
  void send_allocation(Export& pending);
  void publish(const Export& mapped);
  void refuse(Serial serial);
  void on_mapped(int peer, const MappingMessage& message);
  void on_unmapping(int peer, const MappingMessage& message);
  void drop_unmapped();

  const Context& context_;
  WindowRow* table_;
  const int rank_;
  Ranks importers_ = 0;  // the peers in other processes

  std::map<Serial, Export> pending_;
  std::map<Serial, Export> published_;
  std::array<int, kernels::kMaxPeers> unanswered_{};  // allocations, by peer

  // Only the registry's thread changes `detached_` and `departed_`.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Serial, Detached> detached_;
  Ranks departed_ = 0;
  Ranks overdue_ = 0;
};

}  // namespace tutti::transport
