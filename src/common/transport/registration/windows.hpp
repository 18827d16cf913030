// A window is a region that all peers have mapped, so that calls on it can be zero copy.
//
// Opening one is not collective: a thread in each peer maps it. A rank publishes a buffer to its peers'
// kernels only once they all have, and the kernels stage the call unless every rank has published its own.
//
// This class joins the parts. The registry decides what is registered, the exports have the peers map it, and
// the imports map the peers' regions here. They share one thread.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/registration/exports.hpp"
#include "transport/registration/imports.hpp"
#include "transport/registration/registry.hpp"

namespace tutti::transport {

// Thread-safe.
class Windows : Immovable {
 public:
  static constexpr std::size_t kTableBytes = Registry::kRows * sizeof(WindowRow);

  // `table` is the device address at which kernels find the rows.
  Windows(Context context, const RankActivity& rank, WindowRow* table);
  // No launch or graph may be left.
  ~Windows();

  // Waits briefly for the peers' processes, but not for a call of theirs. They unmap the region once no
  // result for it lives and no launch needs it.
  std::shared_ptr<Serial> open(std::shared_ptr<const Region> region) {
    return registry_.hold(std::move(region));
  }
  // Whether all peers have mapped such a region, or nothing while they are at it.
  std::optional<bool> demand(Serial serial) { return registry_.demand(serial); }
  // Whether a region that all peers have mapped could be bound to a multicast group, and is not yet.
  bool lacks_multicast(Serial serial) { return demand(serial) == true && !registry_.keeps_anything(serial); }
  // Lets calls use such a region by its multicast address. The binding lasts until the last of them has
  // ended.
  void add_multicast(Serial serial, UserBuffer region, std::shared_ptr<void> binding, std::uint64_t place,
                     const std::byte* address) {
    exports_.publish_multicast(registry_.keep(serial, std::move(binding)), region, place, address);
  }
  // Where this process has a buffer in a region of a peer. The result keeps the pages mapped even
  // if the peer frees them, and is null for memory that cannot be kept like that.
  std::shared_ptr<std::byte> hold(int peer, Serial serial, UserBuffer theirs);
  // Call it before an abort, so that the peers can unmap what only finished calls have used.
  void note_finished_calls() { registry_.count_finished(); }
  // Closes the windows that calls have opened by themselves.
  void close_automatic() { registry_.close_automatic(std::nullopt); }
  // Waits until the peers have unmapped all windows that are closed. It gives up on a peer that is stopped,
  // and on calls that wait for a late one.
  void await_unmapping(std::chrono::milliseconds patience);
  // Does both for an allocation that is about to be freed, on every communicator of the process.
  static void close_automatic_everywhere(const gpu::Memory& allocation, std::chrono::milliseconds patience);

  [[nodiscard]] Registry& registry() { return registry_; }

  void note_departure(int peer);

 private:
  void on_message(int peer, bootstrap::Message& message);
  TaskThread::Delay sweep();

  const Context context_;
  // The mesh's handler shares it, since that may outlive this object.
  const std::shared_ptr<TaskThread> thread_ = std::make_shared<TaskThread>([this] { return sweep(); });
  Exports exports_;
  Imports imports_;
  Registry registry_;
};

}  // namespace tutti::transport
