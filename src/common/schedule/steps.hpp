// The vocabulary of schedules. A schedule knows nothing of bytes, devices or sockets.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "kernels/program.hpp"

namespace tutti::schedule {

// What a link is for. Both of its ends know it by the same role, and a channel has at most one sending and
// one receiving end of each.
enum class Role : std::uint8_t { ring, chain };

using Roles = std::uint8_t;  // a bit for each

constexpr Roles bit_of(Role role) { return static_cast<Roles>(1U << static_cast<unsigned>(role)); }

// `count` chunks, from the one at position `first` backwards.
struct Chunks {
  int first = 0;
  int count = 1;
};

// One rank's steps on one route. A result that is `received` and `sent` is final, one that is `reduced` is
// not.
class Steps {
 public:
  // Later steps work on slices that are this many rounds old, which pipelines them behind the earlier ones.
  void lag_by(int rounds) { lag_ = rounds; }

  void begin_reduction(Chunks chunks, Roles to) { add(0, chunks, to, kInput | kReduces | kPartial); }
  void receive_reduce_send(Roles from, Chunks chunks, Roles to) {
    add(from, chunks, to, kInput | kReduces | kPartial);
  }
  // Completes the reduction, and keeps the result, passes it on, or both.
  void receive_reduce(Roles from, Chunks chunks) { receive_reduce_keep_send(from, chunks, 0); }
  void receive_reduce_keep_send(Roles from, Chunks chunks, Roles to) {
    add(from, chunks, to, kInput | kReduces | kOutput);
  }
  void receive_reduce_deliver(Roles from, Chunks chunks, Roles to) {
    add(from, chunks, to, kInput | kReduces);
  }

  void keep_send(Chunks chunks, Roles to) { add(0, chunks, to, kInput | kOutput); }
  void receive_keep_send(Roles from, Chunks chunks, Roles to) { add(from, chunks, to, kOutput); }
  void receive(Roles from, Chunks chunks) { receive_keep_send(from, chunks, 0); }
  void forward(Roles from, Chunks chunks, Roles to) { add(from, chunks, to, 0); }

  [[nodiscard]] const std::vector<kernels::Step>& list() const { return steps_; }

 private:
  static constexpr unsigned kInput = kernels::Step::reads_input;
  static constexpr unsigned kOutput = kernels::Step::writes_output;
  static constexpr unsigned kReduces = kernels::Step::reduces;
  static constexpr unsigned kPartial = kernels::Step::partial;

  void add(Roles from, Chunks chunks, Roles to, unsigned flags) {
    if (chunks.count <= 0) return;
    steps_.push_back({from, to, static_cast<std::uint8_t>(flags), static_cast<std::uint32_t>(lag_),
                      static_cast<std::uint32_t>(chunks.first), static_cast<std::uint32_t>(chunks.count)});
  }

  std::vector<kernels::Step> steps_;
  int lag_ = 0;
};

}  // namespace tutti::schedule
