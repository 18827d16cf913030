// The pipeline inside a block. Its warps have three roles, and meet at no barrier:
// - The control warp runs the algorithm: it polls the peers, and submits a task once its operands are ready.
// - The data warps do the tasks' copies and reductions.
// - The signal warp fences after each task, and then sends the signals that came with it.
//
// So data keeps moving during every fence and every poll. A CPU rank's one thread does a task as it submits
// it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/primitives/reduce_copy.hpp"

namespace tutti::kernels {

// A store that tells a peer of a finished task.
struct Signal {
  enum Kind : std::uint32_t { one_word, two_words, header };

  void* address;
  HeaderData data;
  std::uint32_t sequence;  // of a header
  Kind kind;

  TUTTI_INLINE static Signal of(std::uint64_t* word, std::uint64_t value) {
    return {word, {{value}}, 0, one_word};
  }
  TUTTI_INLINE static Signal of(WordPair* pair, WordPair value) {
    return {pair, {{value.first, value.second}}, 0, two_words};
  }
  template <class Contents>
  TUTTI_INLINE static Signal of(Header& to, const Contents& contents, std::uint32_t sequence) {
    return {&to, bit_cast<HeaderData>(contents), sequence, header};
  }

  TUTTI_INLINE void send() const {
    if (kind == one_word) store_word(static_cast<std::uint64_t*>(address), data.words[0]);
    if (kind == two_words) store_words(static_cast<WordPair*>(address), {data.words[0], data.words[1]});
    if (kind == header) post(*static_cast<Header*>(address), data, sequence);
  }
};

// What a task does as a whole.
struct alignas(16) CopyShape {
  ReduceCopyArgs args{};
  std::uint64_t longest = 0;  // no span has more bytes
  LaneMask signals = 0;
  int spans = 1;
  // The signals announce data in plain memory. Those that only free a slot need no fence, since a task's
  // loads have returned when it ends.
  alignas(4) bool fences = false;
  // That data is written by one address and read by another, of which one is a multicast address.
  alignas(4) bool is_aliased = false;
  alignas(4) bool is_last = false;  // of the launch
};

// Some independent calls of reduce_copy, its spans, with the same arguments. Their operands lie one span
// after the other.
struct CopyTask {
  static constexpr int kMaxSources = 48;
  static constexpr int kMaxDestinations = 64;

  Operand sources[kMaxSources];
  Operand destinations[kMaxDestinations];
  std::uint64_t bytes[kLanes];  // by span
  std::uint64_t scalars[kLanes];
  Signal signals[kLanes];  // by lane
  // Shared memory can have no initial values.
  alignas(CopyShape) std::byte shape_bytes[sizeof(CopyShape)];

  [[nodiscard]] TUTTI_INLINE const CopyShape& shape() const {
    return *reinterpret_cast<const CopyShape*>(shape_bytes);
  }
};

// A ring of tasks in a block's shared memory. Each place has three barriers, whose phase is the lap.
struct CopyRing {
  static constexpr int kDepth = 6;
  static constexpr int kOtherWarps = 2;  // than data warps

  struct Cursor {
    int place = 0;
    std::uint32_t lap = 0;

    TUTTI_INLINE void advance() {
      place = place + 1 < kDepth ? place + 1 : 0;
      lap += place == 0 ? 1 : 0;
    }
  };

  CopyTask tasks[kDepth];
  PhaseBarrier submitted[kDepth];
  PhaseBarrier moved[kDepth];
  PhaseBarrier signalled[kDepth];
  PacketRun packet_runs[kLanes];  // for lacking_packets

  TUTTI_INLINE static int data_warps(const Threads& threads) {
    return threads.count() / kWarpThreads - kOtherWarps;
  }

  // The first warp calls it before run_roles.
  TUTTI_INLINE void init(const Threads& threads) {
    if (data_warps(threads) <= 0 || threads.index() >= kWarpThreads) return;
    each_lane(first_lanes(kDepth), [&](int place) {
      submitted[place].init(1);
      moved[place].init(data_warps(threads));
      signalled[place].init(1);
    });
  }
};

TUTTI_INLINE void arrive_as_warp(PhaseBarrier& barrier) {
  warp_sync();
  on_one_lane([&] { barrier.arrive(); });
}

template <Kernel K>
TUTTI_INLINE void move_span(Team team, const CopyTask& task, int span) {
  // They are read anew for each span, or the compiler would prepare the loops of all types ahead of the
  // spans.
  const ReduceCopyArgs args = task.shape().args;
  const std::uint64_t bytes = task.bytes[span];
  if (bytes == 0) return;
  reduce_copy<K>(
      team, {task.sources + span * args.sources, task.destinations + span * args.destinations, task.scalars},
      args, bytes);
}

TUTTI_INLINE void send_signals(const CopyTask& task) {
  each_lane(task.shape().signals, [&](int lane) { task.signals[lane].send(); });
}

// The life of data warp `warp` of `warps`. They take the tiles in turn, across spans and tasks, so small
// tasks keep all of them busy too.
template <Kernel K>
TUTTI_INLINE void run_data_warp(CopyRing& ring, std::uint32_t warp, std::uint32_t warps) {
  std::uint32_t tile = warp;
  for (CopyRing::Cursor at;; at.advance()) {
    ring.submitted[at.place].wait(at.lap);
    const CopyTask& task = ring.tasks[at.place];
    const CopyShape shape = task.shape();
    if (shape.is_last) return;
    const int shift = log2_of_warp_tile<K>(shape.args);
    // Beyond this many tiles it no longer matters who takes the first.
    const auto tiles = static_cast<std::uint32_t>(
        least<std::uint64_t>((shape.longest + (1 << shift) - 1) >> shift, 1 << 20));
    while (tile < tiles * shape.spans) {
      const std::uint32_t span = tile < tiles ? 0 : tile / tiles;
      const std::uint32_t first = tile - span * tiles;
      const Team team = {static_cast<int>(first) * kWarpThreads + lane_index(),
                         static_cast<int>(least(warps, tiles)) * kWarpThreads};
      move_span<K>(team, task, static_cast<int>(span));
      tile += tiles - first <= warps ? warps : round_up(tiles - first, warps);
    }
    tile -= tiles * shape.spans;
    arrive_as_warp(ring.moved[at.place]);
  }
}

// The life of the signal warp. One fence serves all tasks that have ended by then.
TUTTI_INLINE void run_signal_warp(CopyRing& ring) {
  for (CopyRing::Cursor at;;) {
    ring.submitted[at.place].wait(at.lap);
    if (ring.tasks[at.place].shape().is_last) return;
    ring.moved[at.place].wait(at.lap);
    int ended = 0;
    bool fences = false;
    bool is_aliased = false;
    CopyRing::Cursor ahead = at;
    do {
      fences |= ring.tasks[ahead.place].shape().fences;
      is_aliased |= kHasMulticast && ring.tasks[ahead.place].shape().is_aliased;
      ahead.advance();
    } while (++ended < CopyRing::kDepth && lanes_where(first_lanes(kWarpThreads), [&](int /*lane*/) {
                                             return !ring.moved[ahead.place].has_ended(ahead.lap);
                                           }) == 0);
    if (is_aliased) alias_fence();
    if (fences) release_fence();  // pairs with the acquire of the peer that polls the signal
    for (; ended > 0; --ended, at.advance()) {
      send_signals(ring.tasks[at.place]);
      arrive_as_warp(ring.signalled[at.place]);
    }
  }
}

// The control warp's end of the ring. Tasks are signalled in order, but one may start before those ahead of
// it have ended.
class CopyQueue {
 public:
  TUTTI_INLINE CopyQueue(CopyRing& ring, bool has_warps) : ring_(ring), has_warps_(has_warps) {}

  // The task to fill in next.
  [[nodiscard]] TUTTI_INLINE CopyTask& claim() const {
    await(next_.place);
    return ring_.tasks[next_.place];
  }

  // Completes the task that was claimed last, without handing it over yet.
  TUTTI_INLINE void describe(const CopyShape& shape) const {
    on_one_lane([&] { *reinterpret_cast<CopyShape*>(ring_.tasks[next_.place].shape_bytes) = shape; });
  }

  TUTTI_INLINE void submit() {
    if (is_inline()) {
      const CopyTask& task = ring_.tasks[next_.place];
      for (int span = 0; span < task.shape().spans && task.shape().longest > 0; ++span)
        move_span<Kernel::general>({0, 1}, task, span);
      return send_signals(task);
    }
    arrive_as_warp(ring_.submitted[next_.place]);
    next_.advance();
  }

  TUTTI_INLINE void submit(const CopyShape& shape) {
    describe(shape);
    submit();
  }

  // Lets the other warps end, unless it has done so. The queue must be drained.
  TUTTI_INLINE void close() {
    if (is_inline() || one_lane_finds([&] { return ring_.submitted[next_.place].has_ended(next_.lap); }))
      return;
    on_one_lane([&] { reinterpret_cast<CopyShape*>(ring_.tasks[next_.place].shape_bytes)->is_last = true; });
    arrive_as_warp(ring_.submitted[next_.place]);
  }

  [[nodiscard]] TUTTI_INLINE int next_place() const { return next_.place; }
  [[nodiscard]] TUTTI_INLINE PacketRun* packet_runs() const { return ring_.packet_runs; }

  // Waits until the latest task in a place has ended and sent its signals. That never depends on a peer.
  TUTTI_INLINE void await(int place) const {
    if (!is_inline()) ring_.signalled[place].wait(latest_lap(place));
  }
  TUTTI_INLINE void drain() const { await(last_place()); }
  [[nodiscard]] TUTTI_INLINE bool is_drained() const {
    return is_inline() || lanes_where(first_lanes(kWarpThreads), [&](int /*lane*/) {
                            return !ring_.signalled[last_place()].has_ended(latest_lap(last_place()));
                          }) == 0;
  }
  [[nodiscard]] TUTTI_INLINE bool is_inline() const { return !TUTTI_ON_GPU && !has_warps_; }

 private:
  [[nodiscard]] TUTTI_INLINE int last_place() const {
    return (next_.place > 0 ? next_.place : CopyRing::kDepth) - 1;
  }
  [[nodiscard]] TUTTI_INLINE std::uint32_t latest_lap(int place) const {
    return place < next_.place ? next_.lap : next_.lap - 1;
  }

  CopyRing& ring_;
  CopyRing::Cursor next_;
  bool has_warps_;
};

// Gives each of the block's warps its role, and calls control(queue) on the first.
template <Kernel K, class Control>
TUTTI_INLINE void run_roles(const Threads& threads, CopyRing& ring, Control control) {
  const int warp = uniform(threads.index() / kWarpThreads);
  const int data_warps = CopyRing::data_warps(threads);
  threads.sync();
  if (warp == 0) {
    CopyQueue queue(ring, data_warps > 0);
    control(queue);
    queue.close();
  } else if (data_warps > 0) {
    warp == 1 ? run_signal_warp(ring) : run_data_warp<K>(ring, warp - CopyRing::kOtherWarps, data_warps);
  }
}

}  // namespace tutti::kernels
