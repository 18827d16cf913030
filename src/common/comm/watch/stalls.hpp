// Reads the reports of a rank's blocks.
//
// A report alone may be old: its block may not have run since the peer served it. So each look clears the
// stall words. A block that writes the same word again has polled meanwhile, and in vain.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/watch/snapshot.hpp"
#include "kernels/state.hpp"

namespace tutti::comm {

struct Resources;

class Stalls {
 public:
  explicit Stalls(Resources& rank);

  // Once per tick. Returns whether any block has stalled, however briefly.
  bool look();
  // The peers that the last look found awaited.
  [[nodiscard]] std::vector<int> awaited() const;

  // The waits that several looks have found, the last one included.
  [[nodiscard]] std::vector<Wait> steady() const;
  // The ticks since a channel's block last moved.
  [[nodiscard]] int age(int channel) const { return channels_[channel].age; }
  // By channel, oldest first.
  [[nodiscard]] std::vector<Begun> begun() const;

 private:
  struct Channel {
    std::uint64_t word = 0;
    std::vector<Wait> waits;
    int age = 0;
    int sightings = 0;  // of these very waits
    bool is_current = false;
  };

  [[nodiscard]] std::vector<Wait> read_waits(int channel, std::uint64_t word) const;
  void describe_transfer(const kernels::WaitRecord& record, Wait& wait) const;

  Resources& rank_;
  std::vector<Channel> channels_;
};

}  // namespace tutti::comm
