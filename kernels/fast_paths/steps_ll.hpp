// A fast path for a small call on a ring, a tree or between hosts, which is a chain of hops and takes as long
// as their instructions. A hop's data never leaves the registers: a thread polls its packets on each link in
// turn, adds, and stores those of the next hops. Each end of a link also has a thread that looks after it.
//
// It speaks the same protocol and gives the same bits as Steps, which goes on from the hop at which a wait
// has become long.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/steps.hpp"
#include "kernels/fast_paths/threads.hpp"

namespace tutti::kernels {

// In shared memory, by end. Only the thread that looks after an end uses its link.
struct StepsLLMemory {
  struct alignas(16) Place {
    WordPair* packets;
    std::uint32_t step;
  };

  static constexpr int kTurns = 3;

  LinkState links[kLanes];
  // Hops take these in turn. The next hop's are written while a slow thread may still read the last one's, so
  // a hop needs only one barrier.
  Place places[kTurns][kLanes];
};

// `Format` is that of the sum. A copy takes any 16 bytes for four float32.
template <class Format>
class StepsLL {
 public:
  TUTTI_INLINE StepsLL(const Threads& threads, StepsLLMemory& shared, const StepsLLProgram& program,
                       int stripe)
      : threads_(threads),
        shared_(shared),
        program_(program),
        work_(*reinterpret_cast<const Work*>(&program + 1)),
        schedule_(schedule_of(work_)),
        stripe_(stripe) {}

  TUTTI_INLINE bool run() {
    RankState& memory = *program_.part.state;
    ChannelState& stored = memory.channels[channel()];
    const Sequence sequence = memory.sequences[channel()];
    const std::uint8_t status = stored.status;
    const int route = route_of(schedule_, channel());
    const int first_link = schedule_link(channel(), 0, false);
    // On a GPU the receiving and the sending ends are in different warps, which are not in lockstep.
    one_each(threads_, kLanes + kLinkRoles, [&](int job) {
      if (job < kLinkRoles || job >= kLanes)
        own_ends_ |= program_.ends[route] & lane_bit(job < kLanes ? job : job - kLinkRoles);
    });
    bool is_usual = true;
    each_own(own_ends_, [&](int end) {
      LinkState& link = shared_.links[end] = program_.links[first_link + end];
      if (link.end.slot_count == 0) [[unlikely]]
        connect(link, memory.tables.directory[first_link + end]);
      is_usual &= fits_ll(link, program_.longest_slice);
      publish(end, 0, link.step);
    });
    if (!threads_.all(is_usual && (status | sequence.has_failed) == 0)) return false;
    hash_ = sequence.tally.hash + work_.signature;
    StepCursor at(0);
    const bool done = walk(route, at) && (program_.has_proxy == 0 || await_departures());

    each_own(own_ends_, [&](int end) { program_.links[first_link + end] = shared_.links[end]; });
    if (threads_.index() == 0) {
      ++stored.calls;
      // A rank that receives nothing may finish before a peer finds that their calls differ.
      if (stripe_ == 0 && has_root(work_.collective))
        record_call(memory, channel(), work_, stored.calls, hash_);
      stored.cursor = at.packed();
      stored.phase = done ? kBeforeSteps : kInSteps;
    }
    return done;
  }

 private:
  using Place = StepsLLMemory::Place;

  // Four elements, which fill one packet or two.
  struct Quad {
    std::uint64_t low;
    std::uint64_t high;
  };

  // How a slice travels.
  struct Wire {
    int width;  // of a quad
    int bytes;

    [[nodiscard]] TUTTI_INLINE bool has_high(int quad) const { return width == 16 && quad * 16 + 8 < bytes; }
    [[nodiscard]] TUTTI_INLINE WordPair* packets(Place place, int quad) const {
      return place.packets + quad * (width / 8);
    }
  };

  static constexpr int kWidth = 4 * sizeof(typename Format::Bits);
  static constexpr int kQuadsPerThread = TUTTI_ON_GPU ? 1 : kStepsLLElements / 4;

  // What a thread has of a hop so far. A quad is four float32: the sums, or the bits of a copy.
  struct Hop {
    LaneMask sources;  // the links whose packets it has yet to take
    LaneMask unready;  // those of its own ends that lack their header or credit
    Quad totals[kQuadsPerThread];
  };

  [[nodiscard]] TUTTI_INLINE int channel() const { return program_.part.first_channel + stripe_; }

  template <class Job>
  TUTTI_INLINE void each_own(LaneMask ends, Job job) const {
    if (!TUTTI_ON_GPU) return each_bit(ends & own_ends_, job);
    if ((ends & own_ends_) != 0) job(lowest_bit(own_ends_));
  }

  TUTTI_INLINE void publish(int end, int turn, std::uint32_t step) const {
    shared_.places[turn][end] = {reinterpret_cast<WordPair*>(packets_of({shared_.links[end].end, step})),
                                 step};
  }

  TUTTI_INLINE bool walk(int route, StepCursor& at) {
    const auto whole = static_cast<std::uint32_t>(work_.bytes);
    const auto share = static_cast<std::uint32_t>(work_.share_bytes);
    TUTTI_NO_UNROLL
    for (; at.step < schedule_.steps; ++at.step) {
      const Step step =
          schedule_.stored != nullptr ? schedule_.stored[at.step] : steps_of(schedule_, route)[at.step];
      TUTTI_NO_UNROLL
      for (at.repeat = 0; at.repeat < step.repeat; ++at.repeat) {
        const std::uint32_t chunk = chunk_of(schedule_, route, step, at.repeat);
        std::uint32_t begin = chunk * program_.count_stride + stripe_ * share;
        const std::uint32_t end = least(begin + share, whole);
        TUTTI_NO_UNROLL
        for (at.slice = 0; begin < end; ++at.slice, begin += schedule_.slice_bytes) {
          if (!hop(step, chunk * program_.input_stride + begin, chunk * program_.output_stride + begin,
                   static_cast<int>(least(end - begin, schedule_.slice_bytes))))
            return false;
        }
      }
    }
    return true;
  }

  // The process may exit as soon as the call has finished.
  [[nodiscard]] TUTTI_INLINE bool await_departures() const {
    return try_wait(threads_, [&] {
      bool all = true;
      each_own(~first_lanes(kLinkRoles), [&](int end) { all &= has_departed(shared_.links[end]); });
      return all;
    });
  }

  // Changes nothing unless it returns true.
  TUTTI_INLINE bool hop(Step step, std::uint32_t input, std::uint32_t output, int bytes) {
    const auto has = [&](Step::Flag flag) { return (step.flags & flag) != 0; };
    const auto wire = [&](bool partial) {
      return kWidth < 16 && schedule_.wide && partial ? Wire{16, 2 * bytes} : Wire{kWidth, bytes};
    };
    const Wire from = wire(has(Step::reduces));
    const Wire to = wire(has(Step::partial));
    const auto nothing = std::uint64_t{bit_cast<std::uint32_t>(float{Float32::kNothing})} * 0x1'0000'0001;
    Hop state;
    state.sources = 0;
    state.unready = 0;
    // A register that enters a loop unset counts as taken from the start of the kernel.
    state.totals[0] = {};
    const int next_turn = turn_ + 1 < StepsLLMemory::kTurns ? turn_ + 1 : 0;
    each_own(own_ends_, [&](int end) {
      const std::uint32_t is_used = ends_of(step) >> end & 1;
      publish(end, next_turn, shared_.links[end].step + is_used);
      state.unready |= end < kLinkRoles || shared_.links[end].cached_credit == 0 ? is_used << end : 0;
    });
    each_quad(bytes, [&](int i, int quad) {
      state.sources = step.receives;
      state.totals[i] = {nothing, nothing};
      if (!has(Step::reads_input)) return;
      const Quad own = load(work_.input + (input + quad * kWidth), bytes - quad * kWidth);
      state.totals[i] = has(Step::reduces) && kWidth < 16 ? sum(state.totals[i], own, kWidth) : own;
    });
    if (!try_wait(threads_, [&] { return poll(state, has(Step::reduces), from, bytes); })) return false;

    each_quad(bytes, [&](int i, int quad) {
      const Quad result = has(Step::reduces) ? narrow(state.totals[i], to.width) : state.totals[i];
      each_bit(sending_ends(step), [&](int end) {
        const Place place = shared_.places[turn_][end];
        store_words(to.packets(place, quad), to_packet(result.low, place.step));
        if (to.has_high(quad)) store_words(to.packets(place, quad) + 1, to_packet(result.high, place.step));
      });
      if (has(Step::writes_output))
        store(work_.output + (output + quad * kWidth), result, bytes - quad * kWidth);
    });
    each_own(ends_of(step), [&](int end) {
      LinkState& link = shared_.links[end];
      end < kLinkRoles
          ? free_slot(link)
          : post(header_of(link), SlotHeader{hash_, static_cast<std::uint32_t>(to.bytes), 0, 0}, link.step);
      ++link.step;
      link.cached_credit -= end < kLinkRoles ? 0 : 1;
    });
    turn_ = next_turn;
    return true;
  }

  // Looks at one source and one of the thread's ends. All loads start before any is looked at, so that takes
  // one trip to memory.
  TUTTI_INLINE bool poll(Hop& state, bool reduces, Wire from, int bytes) const {
    WordPair lows[kQuadsPerThread];
    WordPair highs[kQuadsPerThread];
    lows[0] = highs[0] = {};
    const Place source = state.sources != 0 ? shared_.places[turn_][lowest_bit(state.sources)] : Place{};
    const int expected = state.sources != 0 ? bytes : 0;
    each_quad(expected, [&](int i, int quad) {
      const WordPair* packets = from.packets(source, quad);
      lows[i] = load_words(packets);
      highs[i] = load_words(from.has_high(quad) ? packets + 1 : packets);
    });
    if (state.unready != 0) {
      const int end = lowest_bit(state.unready);
      LinkState& link = shared_.links[end];
      const std::uint64_t word = load_word(end < kLinkRoles ? header_of(link).words : link.end.credit);
      if (end >= kLinkRoles) link.cached_credit = link.end.slot_count - slots_in_use(link, word);
      if (end < kLinkRoles ? word == flagged(hash_, link.step) : link.cached_credit > 0)
        state.unready &= state.unready - 1;
    }
    bool has_come = true;
    each_quad(expected, [&](int i, int /*quad*/) {
      has_come &= has_flags(lows[i], source.step) && has_flags(highs[i], source.step);
    });
    if (has_come) {
      each_quad(expected, [&](int i, int /*quad*/) {
        const Quad arrived = {data_of(lows[i]), data_of(highs[i])};
        state.totals[i] = reduces ? sum(state.totals[i], arrived, from.width) : arrived;
      });
      state.sources &= state.sources - 1;
    }
    return (state.sources | state.unready) == 0;
  }

  // Calls job(i, quad) for this thread's i-th quad of a slice.
  template <class Job>
  TUTTI_INLINE void each_quad(int bytes, Job job) const {
    TUTTI_UNROLL
    for (int i = 0; i < kQuadsPerThread; ++i) {
      const int quad = i * threads_.count() + threads_.index();
      if (quad * kWidth >= bytes) return;
      job(i, quad);
    }
  }

  TUTTI_INLINE static Quad load(const std::byte* from, int left) {
    if (left >= kWidth && low_bits(from) % kPacketData == 0)
      return {load_aligned_word(from, 0), kWidth == 16 ? load_aligned_word(from, 1) : 0};
    Quad quad{};
    TUTTI_NO_UNROLL
    for (int i = least(left, kWidth) - 1; i >= 0; --i)
      quad = {quad.low << 8 | static_cast<std::uint64_t>(from[i]), quad.high << 8 | quad.low >> 56};
    return quad;
  }

  TUTTI_INLINE static void store(std::byte* to, Quad quad, int left) {
    if (left >= kWidth && low_bits(to) % kPacketData == 0) {
      store_aligned_word(to, 0, quad.low);
      if (kWidth == 16) store_aligned_word(to, 1, quad.high);
      return;
    }
    store_packet_data(to, quad.low, left);
    if (kWidth == 16 && left > 8) store_packet_data(to + 8, quad.high, left - 8);
  }

  TUTTI_INLINE static float element(Quad quad, int width, int i) {
    if (kWidth == 16 || width == 16) return Float32::widen((i < 2 ? quad.low : quad.high) >> i % 2 * 32);
    return Format::widen(quad.low >> i * 16);
  }

  TUTTI_INLINE static Quad sum(Quad totals, Quad terms, int width) {
    Quad quad{};
    TUTTI_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float total = element(totals, 16, i) + element(terms, width, i);
      (i < 2 ? quad.low : quad.high) |= std::uint64_t{bit_cast<std::uint32_t>(total)} << i % 2 * 32;
    }
    return quad;
  }

  TUTTI_INLINE static Quad narrow(Quad totals, int width) {
    Quad quad{};
    TUTTI_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float total = element(totals, 16, i);
      if (kWidth == 16 || width == 16) {
        (i < 2 ? quad.low : quad.high) |= std::uint64_t{Float32::narrow(total)} << i % 2 * 32;
      } else {
        quad.low |= std::uint64_t{Format::narrow(total)} << i * 16;
      }
    }
    return quad;
  }

  const Threads& threads_;
  StepsLLMemory& shared_;
  const StepsLLProgram& program_;
  const Work& work_;
  const Schedule& schedule_;
  int stripe_;
  LaneMask own_ends_ = 0;  // those that this thread looks after
  std::uint32_t hash_ = 0;
  int turn_ = 0;
};

TUTTI_INLINE bool run_steps_ll(const Threads& threads, StepsLLMemory& shared, const StepsLLProgram& program,
                               int stripe) {
  const Work& work = *reinterpret_cast<const Work*>(&program + 1);
  if (!reduces(work.collective) || work.type == DataType::float32)
    return StepsLL<Float32>(threads, shared, program, stripe).run();
  return work.type == DataType::bfloat16 ? StepsLL<BFloat16>(threads, shared, program, stripe).run()
                                         : StepsLL<Float16>(threads, shared, program, stripe).run();
}

}  // namespace tutti::kernels
