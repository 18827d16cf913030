// One rank of a communicator.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/error.hpp"
#include "base/immovable.hpp"
#include "base/settings.hpp"
#include "bootstrap/mesh.hpp"
#include "comm/call.hpp"
#include "comm/monitor/counters.hpp"
#include "comm/one_sided/call.hpp"
#include "comm/suspension.hpp"
#include "gpu/device.hpp"
#include "transport/registration/region.hpp"

namespace tutti::transport {
class SymmetricMemory;
}

namespace tutti::comm {

class CopyGroup;
class Launcher;
class Meetings;
struct ActiveRank;

class Communicator : Immovable {
 public:
  // Collective over the mesh: agrees on the settings, makes the arena and maps the node's peers.
  // `name` is for messages, and may be empty.
  Communicator(std::unique_ptr<bootstrap::Mesh> mesh, gpu::Device& device, const Settings& settings,
               std::string name);
  // Waits for no call. Launched work goes on, and memory is freed once no kernel, graph or peer uses it.
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] gpu::Device& device() const;
  [[nodiscard]] const Settings& settings() const;
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] bootstrap::Mesh& mesh() const;
  [[nodiscard]] Meetings& meetings() const;
  // Holds a meeting of all ranks in `gather`. An error that they have not agreed on leaves them out of step,
  // and so fails the communicator.
  void meet(std::string call, const std::function<void()>& gather) const;

  // Replaces TUTTI_TIMEOUT on this rank, for calls that already wait too. Any thread may call it.
  void set_timeout(double seconds);

  // The first failure, which stays. Cheap, and any thread may ask.
  [[nodiscard]] std::optional<Error> failure() const;
  // Whether all launched work has finished.
  [[nodiscard]] bool idle() const;
  // Says that this rank makes no more calls. A peer that waits for one then gets an error.
  void finalize();
  // After `finalize`: whether all work has finished, and the peers have found no mismatch in it.
  [[nodiscard]] bool is_settled() const;
  // Returns once all launched work has finished or failed. While the process exits, the wait is bounded.
  void await_calls() const;
  // Fails the communicator on all ranks, for a fault of this one.
  void fail(const Error& why);
  // Fails the communicator with `why`, from any thread: releases its streams and blocked callers, and tells
  // the peers. Returns within a second. The mesh stays usable.
  void abort(const Error& why);

  // See Suspension. They throw the communicator's failure, and `suspend` first waits for all launched work.
  void suspend();
  void resume();
  [[nodiscard]] bool is_suspended() const { return suspension_.is_suspended(); }
  [[nodiscard]] Footprint footprint() const { return suspension_.footprint(); }

  // Lets calls on the region be zero copy, if the peers can map it. It stays mapped for as long as the
  // result lives, which may be null and must not outlive the communicator.
  [[nodiscard]] std::shared_ptr<transport::Serial> open_window(
      std::shared_ptr<const transport::Region> region);
  // Opens the bytes to puts. `registration` is from `open_window`, or null. Dropping the result waits briefly
  // for the puts that peers have enqueued.
  [[nodiscard]] std::shared_ptr<void> open_for_puts(transport::WindowNumber number,
                                                    std::span<std::byte> bytes,
                                                    std::shared_ptr<transport::Serial> registration);
  // Lets the peers unmap the windows that have been dropped, so that their memory may be freed. It gives up
  // on a peer that is stopped, and on calls that wait for a late one.
  void await_unmapping() const;

  [[nodiscard]] transport::SymmetricMemory& symmetric_memory() const;
  // The device address of a word that is set once the rank has failed and its kernels must stop waiting.
  [[nodiscard]] const void* abort_word() const;

  // Whether peers may put into any of the bytes.
  [[nodiscard]] bool has_window_in(transport::UserBuffer bytes) const;
  // Waits until the target of the put has registered the window, as NCCL's registration would have.
  [[nodiscard]] transport::OpenWindow open_peer_window(const OneSidedCall& put,
                                                       transport::WindowNumber number);

  [[nodiscard]] Counters counters() const;
  // What the cost model expects the call to take.
  [[nodiscard]] double estimate_seconds(const Call& call) const;

 private:
  friend class CopyGroup;
  friend class Launcher;
  friend void launch(std::span<OneSidedRequest> group);

  void await_kernels() const;

  std::shared_ptr<ActiveRank> resources_;
  Suspension suspension_{*resources_};
  std::atomic<bool> is_aborted_ = false;
};

// Makes the peers unmap an allocation that calls have registered automatically, so that freeing it gives its
// memory back at once. It gives up as `await_unmapping` does.
void prepare_to_free(const gpu::Memory& allocation);

// Puts a group's calls on their streams, so that all of them make progress together. Calls of CPU ranks on
// the null stream have finished when it returns. Throws a communicator's failure; a group that is refused
// for any other reason has launched nothing.
void launch(std::span<const Request> group);
// The same for one-sided calls. It takes their windows over, so that each is let go once its put has ended.
void launch(std::span<OneSidedRequest> group);

}  // namespace tutti::comm
