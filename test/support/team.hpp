// The ranks that one worker drives, each with its device, streams, arena and communicators.
//
// Ranks that are threads on one GPU spin on each other. So while any may have a kernel in flight, none may
// allocate, free, make or destroy a graph, or destroy a stream: do those between two calls of Team::settle.
#pragma once

#include <nccl.h>

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "base/immovable.hpp"
#include "gpu/device.hpp"
#include "support/arena.hpp"
#include "support/job.hpp"

// Ends the job, with the library's message, unless the call succeeds.
#define TUTTI_MUST(call) ::tutti::test::must_succeed(call, #call, __FILE__, __LINE__)

namespace tutti::test {

void must_succeed(ncclResult_t result, const char* call, const char* file, int line);

enum class Lane { first, second, null_stream };

struct Rank : Immovable {
  Rank(int rank, gpu::Device& its_device, std::size_t arena_bytes);

  [[nodiscard]] gpu::StreamHandle stream(Lane lane = Lane::first) const;
  [[nodiscard]] auto api_stream(Lane lane = Lane::first) const {
    return static_cast<tuttiStream_t>(stream(lane));
  }

  int index;
  gpu::Device& device;
  Arena arena;
  std::array<std::unique_ptr<gpu::Stream>, 2> streams;
  // A test that aborts or destroys one sets it to null.
  std::vector<ncclComm_t> comms;
};

class Team : Immovable {
 public:
  static constexpr std::size_t kArenaBytes = std::size_t{kSanitized ? 16 : 64} << 20;

  // Every worker of the job makes one. The ranks start with one communicator.
  Team(Worker& worker, gpu::Vendor vendor);
  ~Team();

  [[nodiscard]] Worker& worker() const { return worker_; }
  [[nodiscard]] gpu::Vendor vendor() const { return vendor_; }
  // Of the whole job.
  [[nodiscard]] int size() const { return worker_.job().ranks; }
  [[nodiscard]] std::deque<Rank>& ranks() { return ranks_; }

  // Collective: gives every rank one more communicator.
  void connect();
  // Collective: makes each arena a window of the first communicator. Returns the first rank's window.
  ncclWindow_t register_arenas();
  // Calls `enqueue` for each rank, in a group if there are several.
  void together(const std::function<void(Rank&)>& enqueue);
  // Waits for this worker's streams, and fails if a communicator has.
  void synchronize();
  // Collective: returns when no rank of the job has work in flight.
  void settle();

 private:
  void connect_all_at_once();
  void connect_in_turn();
  void connect_each();

  Worker& worker_;
  gpu::Vendor vendor_;
  std::deque<Rank> ranks_;
};

// Runs `calls` between ncclGroupStart and ncclGroupEnd.
void in_group(const std::function<void()>& calls);

}  // namespace tutti::test
