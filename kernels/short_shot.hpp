// The shortcut for shots among a few ranks. A thread carries its lines of all ranks in registers, from the
// input to the output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/one_shot.hpp"

namespace tutti::kernels {

// The slices of a call that takes one shot. They follow from its arguments in a few instructions.
class LoneSlices {
 public:
  TUTTI_INLINE LoneSlices(const Work& work, int lane)
      : work_(work),
        begin_(lane * static_cast<int>(work.share_bytes)),
        bytes_(least(static_cast<int>(work.share_bytes), static_cast<int>(work.bytes) - begin_)) {}

  [[nodiscard]] TUTTI_INLINE Collective collective() const { return work_.collective; }
  [[nodiscard]] TUTTI_INLINE static bool passes_results() { return false; }
  [[nodiscard]] TUTTI_INLINE static bool opens_bundle() { return false; }
  [[nodiscard]] TUTTI_INLINE int longest() const { return bytes_; }
  [[nodiscard]] TUTTI_INLINE int bytes(int /*chunk*/) const { return bytes_; }
  [[nodiscard]] TUTTI_INLINE const std::byte* input(int chunk, int at) const {
    return work_.input + offset(collective() == Collective::reduce_scatter ? chunk : 0, at);
  }
  [[nodiscard]] TUTTI_INLINE std::byte* output(int chunk, int at) const {
    return work_.output + offset(collective() == Collective::all_gather ? chunk : 0, at);
  }

 private:
  [[nodiscard]] TUTTI_INLINE std::uint32_t offset(int chunk, int at) const {
    return chunk * static_cast<std::uint32_t>(work_.bytes) + begin_ + at;
  }

  const Work& work_;
  int begin_;
  int bytes_;
};

// The slices of any shot, which some threads work out for all.
class ListedSlices {
 public:
  // It ends with a barrier. The shot before must have had another `list`.
  TUTTI_INLINE ListedSlices(const Threads& threads, const Work& work, const Shot& shot, int ranks,
                            Range* list)
      : list_(list),
        longest_(static_cast<int>(work.share_bytes)),
        collective_(shot.collective()),
        passes_results_(shot.passes_results()),
        opens_bundle_(shot.opens_bundle()) {
    one_each(threads, ranks, [&](int chunk) {
      const Range slice = shot.slice(chunk);
      list[chunk] = {reinterpret_cast<std::uintptr_t>(work.input) + slice.input,
                     reinterpret_cast<std::uintptr_t>(work.output) + slice.output, slice.bytes};
    });
    threads.sync();
  }

  [[nodiscard]] TUTTI_INLINE Collective collective() const { return collective_; }
  [[nodiscard]] TUTTI_INLINE bool passes_results() const { return passes_results_; }
  [[nodiscard]] TUTTI_INLINE bool opens_bundle() const { return opens_bundle_; }
  [[nodiscard]] TUTTI_INLINE int longest() const { return longest_; }
  [[nodiscard]] TUTTI_INLINE int bytes(int chunk) const { return static_cast<int>(list_[chunk].bytes); }
  [[nodiscard]] TUTTI_INLINE const std::byte* input(int chunk, int at) const {
    return as_pointer(list_[chunk].input + at);
  }
  [[nodiscard]] TUTTI_INLINE std::byte* output(int chunk, int at) const {
    return as_pointer(list_[chunk].output + at);
  }

 private:
  const Range* list_;
  int longest_;
  Collective collective_;
  bool passes_results_;
  bool opens_bundle_;
};

enum class ShotEnd : std::uint8_t { done, tangled, given_up };

// For up to `Ranks` ranks, and slices of up to `Bytes`.
template <int Ranks, std::uint32_t Bytes, class Slices>
class ShortShot {
 public:
  static constexpr int kLines = TUTTI_ON_GPU ? Bytes / kShortShotBytes : Bytes / kLineData;
  // This rank's own data, or after a reduction the result, which the second of two split shots passes on.
  using Own = std::uint64_t[kLines];

  TUTTI_INLINE ShortShot(const Threads& threads, const ShotProgram& program, const Work& work,
                         const Slices& slices, int channel, Own& own)
      : threads_(threads), program_(program), work_(work), slices_(slices), channel_(channel), own_(own) {}

  // `hash` includes this call.
  TUTTI_INLINE ShotEnd run(const ChannelState& state, std::uint32_t hash) {
    epoch_ = state.epoch;
    Line lines[kLines];
    each_line([&](int i, int at) { load(lines[i], own_[i], at); }, /*all=*/TUTTI_ON_GPU);
    if (state.status != 0 || is_wipe_due(epoch_, 2)) return ShotEnd::given_up;

    if (gives_data(work_, rank())) each_line([&](int i, int at) { push(lines[i], at); });
    bool tangled = slices_.opens_bundle() && work_.is_tangled;
    each_peer([&](int distance) {
      post(mailbox(distance).headers[epoch_ % 2][rank()], {hash, tangled ? 1U : 0U, 0, 0}, epoch_);
    });
    const bool arrived = soon(threads_, [&] {
      bool all = true;
      each_peer([&](int distance) {
        const WordPair header = load_words(
            reinterpret_cast<const WordPair*>(mailbox(0).headers[epoch_ % 2][peer_at(distance)].words));
        all &= header.first == flagged(hash, epoch_) && has_flag(header.second, epoch_);
        tangled |= header.second == flagged(1, epoch_);
      });
      // A processor that reads a cache line takes it from the peer that is still filling it.
      if (!TUTTI_ON_GPU && !all) return false;
      return (!gets_result(work_, rank()) || collect(lines)) && all;
    });
    if (!arrived) return ShotEnd::given_up;
    if (slices_.opens_bundle() && threads_.any(tangled)) return ShotEnd::tangled;

    if (gets_result(work_, rank())) each_line([&](int i, int at) { finish(lines[i], own_[i], at); });
    return ShotEnd::done;
  }

 private:
  // First by distance, what goes to each rank. Then by rank, what has come.
  struct Line {
    std::uint64_t data[Ranks];
  };

  [[nodiscard]] TUTTI_INLINE int rank() const { return program_.part.rank; }
  [[nodiscard]] TUTTI_INLINE int ranks() const { return Ranks == 2 ? 2 : program_.part.ranks; }
  [[nodiscard]] TUTTI_INLINE int peer_at(int distance) const {
    return rank() + distance - (rank() + distance < ranks() ? 0 : ranks());
  }
  [[nodiscard]] TUTTI_INLINE bool is(Collective collective) const {
    return slices_.collective() == collective;
  }
  [[nodiscard]] TUTTI_INLINE bool travels(int sender, int receiver, int at) const {
    return at < slices_.bytes(is(Collective::reduce_scatter) ? receiver : sender);
  }
  [[nodiscard]] TUTTI_INLINE Mailbox& mailbox(int distance) const {
    return *reinterpret_cast<Mailbox*>(program_.arenas[distance] +
                                       std::size_t{channel_ * program_.area_bytes});
  }
  [[nodiscard]] TUTTI_INLINE WordPair* line_at(int distance, int sender, int at) const {
    const std::uint32_t place = sender * shot_slice_bytes(Ranks) + at;
    return reinterpret_cast<WordPair*>(mailbox(distance).inbox[epoch_ % 2] +
                                       std::size_t{place * (kLineBytes / kLineData)});
  }

  // Calls job(distance) for each peer, on one thread.
  template <class Job>
  TUTTI_INLINE void each_peer(Job job) const {
    if constexpr (TUTTI_ON_GPU) {
      if (threads_.count() - threads_.index() < ranks()) job(threads_.count() - threads_.index());
    } else {
      one_each(threads_, ranks() - 1, [&](int i) { job(i + 1); });
    }
  }

  // Calls job(i, offset in the slice) for this thread's i-th line. A GPU's thread that has any takes all,
  // since their loads overlap only in straight code, and with `all` so does one that has none.
  template <class Job>
  TUTTI_INLINE void each_line(Job job, bool all = false) const {
    TUTTI_UNROLL
    for (int i = 0; i < kLines; ++i) {
      const int at = (i * threads_.count() + threads_.index()) * int{kLineData};
      if (TUTTI_ON_GPU ? i == 0 && !all && at >= slices_.longest()
                       : at >= least<int>(slices_.longest(), Bytes))
        return;
      job(i, at);
    }
  }

  template <class Job>
  TUTTI_INLINE void each_rank(Job job) const {
    TUTTI_UNROLL
    for (int i = 0; i < Ranks; ++i) {
      if (i <= Ranks / 2 || i < ranks()) job(i);
    }
  }

  [[nodiscard]] TUTTI_INLINE std::uint64_t read_input(int chunk, int at) const {
    const int left = slices_.bytes(chunk) - at;
    return left > 0 ? load_line_data(slices_.input(chunk, at), left) : 0;
  }

  TUTTI_INLINE void write_output(int chunk, int at, std::uint64_t data) const {
    const int left = slices_.bytes(chunk) - at;
    if (left > 0) store_line_data<true>(slices_.output(chunk, at), data, left);
  }

  TUTTI_INLINE void load(Line& line, std::uint64_t& own, int at) const {
    line = {};
    if (is(Collective::reduce_scatter)) {
      each_rank([&](int distance) { line.data[distance] = read_input(peer_at(distance), at); });
    } else {
      const std::uint64_t data = slices_.passes_results()    ? own
                                 : gives_data(work_, rank()) ? read_input(rank(), at)
                                                             : 0;
      each_rank([&](int distance) { line.data[distance] = data; });
    }
    own = line.data[0];
  }

  TUTTI_INLINE void push(const Line& line, int at) const {
    each_rank([&](int distance) {
      if (distance == 0 || !gets_result(work_, peer_at(distance)) || !travels(rank(), peer_at(distance), at))
        return;
      store_words(line_at(distance, rank(), at), to_line(line.data[distance], epoch_));
    });
  }

  TUTTI_INLINE bool collect(Line (&lines)[kLines]) const {
    WordPair loaded[kLines][Ranks];
    // A register that enters a loop unset counts as taken from the start of the kernel.
    each_line(
        [&](int i, int /*at*/) {
          each_rank([&](int sender) { loaded[i][sender] = to_line(own_[i], epoch_); });
        },
        /*all=*/TUTTI_ON_GPU);
    each_line([&](int i, int at) {
      each_rank([&](int sender) {
        if (sender != rank() && gives_data(work_, sender) && travels(sender, rank(), at))
          loaded[i][sender] = load_words(line_at(0, sender, at));
      });
    });
    bool all = true;
    each_line([&](int i, int /*at*/) {
      each_rank([&](int sender) {
        all &= has_flags(loaded[i][sender], epoch_);
        lines[i].data[sender] = data_of(loaded[i][sender]);
      });
    });
    return all;
  }

  TUTTI_INLINE void finish(const Line& line, std::uint64_t& result, int at) const {
    if (is(Collective::all_gather))
      return each_rank([&](int sender) { write_output(sender, at, line.data[sender]); });
    if (at >= slices_.bytes(rank())) return;
    if (is(Collective::broadcast)) {
      // A choice would become an index, which takes the line out of the registers.
      result = 0;
      each_rank(
          [&](int sender) { result |= line.data[sender] & (sender == work_.root ? ~std::uint64_t{0} : 0); });
      if (rank() == work_.root && work_.input == work_.output) return;
    } else if (work_.type == DataType::float32) {
      result = sum<Float32>(line);
    } else if (work_.type == DataType::bfloat16) {
      result = sum<BFloat16>(line);
    } else if (work_.type == DataType::float16) {
      result = sum<Float16>(line);
    } else {
      result =
          size_of(work_.type) == 4 ? sum<Integer<std::uint32_t>>(line) : sum<Integer<std::uint64_t>>(line);
    }
    write_output(rank(), at, result);
  }

  template <class Format>
  [[nodiscard]] TUTTI_INLINE std::uint64_t sum(const Line& line) const {
    using Bits = typename Format::Bits;
    std::uint64_t result = 0;
    TUTTI_UNROLL
    for (unsigned shift = 0; shift < 64; shift += 8 * sizeof(Bits)) {
      typename Format::Value total = Format::kNothing;
      each_rank([&](int sender) {
        total = Format::add(total, Format::widen(static_cast<Bits>(line.data[sender] >> shift)));
      });
      if constexpr (std::is_floating_point_v<typename Format::Value>) {
        if (work_.op == Operator::avg) total = Format::divide(total, ranks(), 0);
      }
      result |= std::uint64_t{Format::narrow(total)} << shift;
    }
    return result;
  }

  const Threads& threads_;
  const ShotProgram& program_;
  const Work& work_;
  const Slices& slices_;
  std::uint32_t channel_;
  Own& own_;
  std::uint32_t epoch_ = 0;
};

// Calls job(bound) with the least bound on the ranks that the shortcut is compiled for.
template <class Job>
TUTTI_INLINE bool with_ranks(const ShotProgram& program, Job job) {
  return program.part.ranks == 2   ? job(std::integral_constant<int, 2>{})
         : program.part.ranks <= 4 ? job(std::integral_constant<int, 4>{})
                                   : job(std::integral_constant<int, kShortShotRanks>{});
}

// For Shortcut::shot.
TUTTI_INLINE bool run_lone_shot(const Threads& threads, const ShotProgram& program, int lane) {
  const auto& work = *reinterpret_cast<const Work*>(&program + 1);
  const int channel = program.part.first_channel + lane;
  ChannelState& stored = program.part.state->channels[channel];
  const ChannelState state = stored;
  const std::uint32_t hash = mix(state.hash, work.signature);
  const LoneSlices slices(work, lane);
  const bool done = with_ranks(program, [&](auto ranks) {
    using Short = ShortShot<decltype(ranks)::value, kShortShotBytes, LoneSlices>;
    typename Short::Own own;
    return Short(threads, program, work, slices, channel, own).run(state, hash) == ShotEnd::done;
  });
  // Only after the shot's barrier, by which every thread has read the state.
  if (done && threads.index() == 0) {
    stored.calls = state.calls + 1;
    stored.hash = hash;
    stored.epoch = state.epoch + 1;
  }
  return done;
}

// Returns whether the call has finished. If not, `state` is where OneShot goes on.
template <int Ranks>
TUTTI_INLINE bool run_series(const Threads& threads, Scratch& scratch, const ShotProgram& program,
                             const Work& work, int channel, ChannelState& state) {
  using Short = ShortShot<Ranks, shot_slice_bytes(Ranks), ListedSlices>;
  const int lane = lane_of(channel, work.first_channel, program.part.channels);
  typename Short::Own own;
  TUTTI_UNROLL
  for (int i = 0; i < (TUTTI_ON_GPU ? Short::kLines : 0); ++i) own[i] = 0;
  const std::uint32_t hash = mix(state.hash, work.signature);
  for (ShotCursor at{};;) {
    const ListedSlices slices(threads, work, Shot(work, Ranks, lane, at), program.part.ranks,
                              scratch.slices[state.epoch % 2]);
    const ShotEnd end = Short(threads, program, work, slices, channel, own).run(state, hash);
    if (end == ShotEnd::given_up) return false;
    if (state.phase == OneShot::kFresh) ++state.calls;
    state.hash = hash;
    ++state.epoch;
    const bool more =
        Shot(work, Ranks, lane, end == ShotEnd::done ? at : ShotCursor::before_first_piece()).step(at);
    state.cursor = bit_cast<std::uint64_t>(at);
    state.phase = more ? OneShot::kBetween : OneShot::kFresh;
    if (!more) return true;
  }
}

// For Shortcut::shots. `state` is the channel's.
TUTTI_INLINE bool run_shots(const Threads& threads, Scratch& scratch, const ShotProgram& program, int channel,
                            ChannelState state, Start& start) {
  const auto* works = reinterpret_cast<const Work*>(&program + 1);
  const Work& last = works[program.part.calls - 1];
  const auto* masks =
      reinterpret_cast<const std::uint64_t*>(reinterpret_cast<const std::byte*>(&last) + last.size);
  std::uint64_t items = program.part.calls > 1 ? masks[channel]
                        : lane_of(channel, last.first_channel, program.part.channels) < last.channels ? 1
                                                                                                      : 0;
  const bool done = with_ranks(program, [&](auto ranks) {
    TUTTI_NO_UNROLL
    for (; items != 0; items &= items - 1) {
      const auto low = static_cast<std::uint32_t>(items);
      start.item = low != 0 ? lowest_bit(low) : 32 + lowest_bit(items >> 32);
      if (!run_series<decltype(ranks)::value>(threads, scratch, program, works[start.item], channel, state))
        return false;
    }
    return true;
  });
  if (threads.index() == 0) program.part.state->channels[channel] = state;
  return done;
}

}  // namespace tutti::kernels
