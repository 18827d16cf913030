#include "support/team.hpp"

#include <gtest/gtest.h>

#include "gpu/loader.hpp"

namespace tutti::test {
namespace {

gpu::Device& device_of(gpu::Vendor vendor, int rank) {
  gpu::Backend& backend = gpu::load_backend(vendor);
  return backend.device(rank % backend.device_count());
}

ncclUniqueId new_id() {
  ncclUniqueId id{};
  TUTTI_MUST(ncclGetUniqueId(&id));
  return id;
}

}  // namespace

void must_succeed(ncclResult_t result, const char* call, const char* file, int line) {
  if (result == ncclSuccess) return;
  ADD_FAILURE_AT(file, line) << call << " gave error " << result << ": " << ncclGetLastError(nullptr);
}

void in_group(const std::function<void()>& calls) {
  TUTTI_MUST(ncclGroupStart());
  calls();
  TUTTI_MUST(ncclGroupEnd());
}

Rank::Rank(int rank, gpu::Device& its_device, std::size_t arena_bytes)
    : index(rank),
      device(its_device),
      arena(device, arena_bytes),
      streams{device.create_stream(), device.create_stream()} {}

gpu::StreamHandle Rank::stream(Lane lane) const {
  return lane == Lane::null_stream ? nullptr : streams.at(static_cast<std::size_t>(lane))->handle();
}

Team::Team(Worker& worker, gpu::Vendor vendor) : worker_(worker), vendor_(vendor) {
  worker_.note("making streams and buffers");
  for (int rank = worker_.rank(); rank < worker_.rank() + worker_.rank_count(); ++rank) {
    ranks_.emplace_back(rank, device_of(vendor_, rank), kArenaBytes);
  }
  ranks_.front().device.select();
  connect();
}

Team::~Team() {
  worker_.note("destroying the communicators");
  settle();
  for (const Rank& rank : ranks_) {
    for (ncclComm_t comm : rank.comms) {
      if (comm != nullptr) TUTTI_MUST(ncclCommDestroy(comm));
    }
  }
}

void Team::connect() {
  worker_.note("making a communicator");
  settle();
  const Job& job = worker_.job();
  if (job.mode != Mode::processes && !job.rank_environments.empty()) {
    connect_in_turn();
  } else if (job.mode == Mode::one_thread) {
    connect_all_at_once();
  } else {
    connect_each();
  }
  worker_.barrier();
}

void Team::connect_each() {
  Rank& rank = ranks_.front();
  const ncclUniqueId id = worker_.broadcast(rank.index == 0 ? new_id() : ncclUniqueId{});
  TUTTI_MUST(ncclCommInitRank(&rank.comms.emplace_back(), size(), id, rank.index));
}

void Team::connect_all_at_once() {
  std::vector<int> ordinals;
  for (const Rank& rank : ranks_) ordinals.push_back(rank.device.info().ordinal);
  std::vector<ncclComm_t> comms(ranks_.size());
  TUTTI_MUST(ncclCommInitAll(comms.data(), size(), ordinals.data()));
  for (Rank& rank : ranks_) rank.comms.push_back(comms.at(rank.index));
}

// A process has one environment, so one thread makes each rank's call, with that rank's variables set. Every
// rank must therefore set the same names.
void Team::connect_in_turn() {
  std::vector<ncclComm_t> comms(size());
  if (worker_.rank() == 0) {
    const ncclUniqueId id = new_id();
    in_group([&] {
      for (int rank = 0; rank < size(); ++rank) {
        set_variables(worker_.job().rank_environments.at(rank));
        device_of(vendor_, rank).select();
        TUTTI_MUST(ncclCommInitRank(&comms.at(rank), size(), id, rank));
      }
    });
    ranks_.front().device.select();
  }
  const ncclComm_t* made = worker_.broadcast(comms.data());
  for (Rank& rank : ranks_) rank.comms.push_back(made[rank.index]);
  worker_.barrier();
}

ncclWindow_t Team::register_arenas() {
  std::vector<ncclWindow_t> windows(ranks_.size());
  together([&](Rank& rank) {
    const std::span<std::byte> bytes =
        rank.arena.move_to(rank.device.allocate(kArenaBytes, gpu::MemoryKind::fine_grain));
    TUTTI_MUST(ncclCommWindowRegister(rank.comms.front(), bytes.data(), bytes.size(),
                                      &windows.at(rank.index - worker_.rank()), NCCL_WIN_COLL_SYMMETRIC));
  });
  return windows.front();
}

void Team::together(const std::function<void(Rank&)>& enqueue) {
  if (ranks_.size() == 1) return enqueue(ranks_.front());
  in_group([&] {
    for (Rank& rank : ranks_) enqueue(rank);
  });
}

void Team::synchronize() {
  for (const Rank& rank : ranks_) {
    for (const auto& stream : rank.streams) rank.device.synchronize(stream->handle());
    for (ncclComm_t comm : rank.comms) {
      if (comm == nullptr) continue;
      ncclResult_t state = ncclSuccess;
      TUTTI_MUST(ncclCommGetAsyncError(comm, &state));
      EXPECT_EQ(state, ncclSuccess) << "rank " << rank.index << ": " << ncclGetLastError(comm);
    }
  }
}

void Team::settle() {
  synchronize();
  worker_.barrier();
}

}  // namespace tutti::test
