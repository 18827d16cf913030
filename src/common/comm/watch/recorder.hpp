// The flight recorder: a rank's last calls, as its host enqueued them.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

#include "comm/call.hpp"
#include "comm/watch/snapshot.hpp"
#include "transport/roster.hpp"

namespace tutti::comm {

constexpr Signature signature_of(const Call& call) {
  return {call.count, has_root(call.collective) || is_transfer(call.collective) ? call.root : 0,
          call.collective, call.type, reduces(call.collective) ? call.reduction.op : Operator::sum};
}

// One thread at a time writes, with plain stores. Any thread may read.
class Recorder {
 public:
  static constexpr std::size_t kCapacity = 64;

  void begin_group() { ++group_; }

  void add(const Signature& call) {
    const Words words = std::bit_cast<Words>(Enqueued{call, next_number_, group_});
    if (call.count > 0 && !is_transfer(call.collective)) ++next_number_;
    const std::uint64_t calls = calls_.load(std::memory_order_relaxed);
    // All pair with the acquires in `last_calls`.
    for (std::size_t i = 0; i < words.size(); ++i)
      ring_[calls % kCapacity][i].store(words[i], std::memory_order_release);
    calls_.store(calls + 1, std::memory_order_release);
  }

  void add_bytes(transport::Path path, std::uint64_t bytes) {
    sent_[static_cast<std::size_t>(path)].store(sent(path) + bytes, std::memory_order_relaxed);
  }

  void note_capture() { has_graphs_.store(true, std::memory_order_relaxed); }

  [[nodiscard]] std::uint64_t calls() const { return calls_.load(std::memory_order_acquire); }
  [[nodiscard]] std::uint64_t sent(transport::Path path) const {
    return sent_[static_cast<std::size_t>(path)].load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool has_graphs() const { return has_graphs_.load(std::memory_order_relaxed); }

  // Oldest first.
  [[nodiscard]] std::vector<Enqueued> last_calls() const {
    std::vector<Enqueued> last;
    for (std::uint64_t end = calls(); end > 0; --end) {
      Words words;
      for (std::size_t i = 0; i < words.size(); ++i)
        words[i] = ring_[(end - 1) % kCapacity][i].load(std::memory_order_acquire);
      if (calls() - end >= kCapacity - 1) break;  // the writer may have reached this entry again
      last.push_back(std::bit_cast<Enqueued>(words));
    }
    return {last.rbegin(), last.rend()};
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(Enqueued) / 8>;

  std::atomic<std::uint64_t> calls_ = 0;
  std::uint32_t next_number_ = 1;
  std::uint32_t group_ = 0;
  std::array<std::atomic<std::uint64_t>, static_cast<std::size_t>(transport::Path::network) + 1> sent_{};
  std::atomic<bool> has_graphs_ = false;
  std::array<std::array<std::atomic<std::uint64_t>, sizeof(Words) / 8>, kCapacity> ring_{};
};

}  // namespace tutti::comm
