// Made-up snapshots, for tests of the watchdog's reasoning.
#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "comm/watch/cycles.hpp"
#include "comm/watch/diagnosis.hpp"
#include "comm/watch/recorder.hpp"

namespace tutti::comm::made_up {

using World = std::vector<Snapshot>;

inline std::string name(int rank) { return fmt::format("rank {} (h)", rank); }

inline Signature sum(std::uint64_t count) { return {count, 0, Collective::all_reduce, DataType::float32}; }
inline Signature gather(int root) { return {5, root, Collective::gather}; }

inline Wait receives(int peer, std::uint16_t channel = 0) {
  return {.call = {1, peer, Collective::receive}, .peer = peer, .channel = channel};
}
inline Wait sends(int peer) {
  return {.call = {1, peer, Collective::send}, .peer = peer, .need = Wait::credit};
}
inline Wait reduces_with(int peer, std::uint32_t number = 1) {
  return {.call = sum(9), .peer = peer, .number = number};
}

inline World world_of(const std::vector<std::vector<Wait>>& waits) {
  World world;
  for (const auto& own : waits) world.push_back({static_cast<int>(world.size()), own});
  return world;
}

inline Peers answers(const World& world, int rank) {
  Peers peers;
  for (const int peer : awaited_ranks(world[rank])) peers[peer] = world[peer];
  return peers;
}

struct Search {
  std::vector<Probe> cycles;
  int messages = 0;
};

inline Search search(const World& world) {
  Search search;
  for (const Snapshot& origin : world) {
    for (const Probe& first : start_probes(origin, answers(world, origin.rank))) {
      for (std::optional<Probe> probe = first; probe; ++search.messages) {
        const int rank = probe->path.back().wait.peer;
        Followed followed = follow(*probe, world[rank], answers(world, rank), static_cast<int>(world.size()));
        if (followed.is_back) search.cycles.push_back(*probe);
        probe = std::move(followed.onward);
      }
    }
  }
  return search;
}

inline Snapshot after(int rank, const std::vector<std::vector<Signature>>& groups) {
  Recorder recorder;
  for (const auto& group : groups) {
    for (const Signature& call : group) recorder.add(call);
    recorder.end_group();
  }
  return {.rank = rank,
          .enqueued = recorder.last_calls(),
          .tallies = recorder.tallies(),
          .collectives = recorder.collectives(),
          .is_idle = true};
}

}  // namespace tutti::comm::made_up
