// The smallest calls spend their time on instructions, not on memory. So when a launch holds only such
// calls, the host marks it, and its blocks first try a few straight lines of code.
//
// A shortcut speaks the same protocol as the full algorithm, and changes no state until an exchange has
// succeeded. If it meets anything unusual, a long wait included, the full one starts that exchange afresh.
// Sending the same words twice does no harm.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/link.hpp"
#include "kernels/program.hpp"
#include "kernels/reduce.hpp"
#include "kernels/relay.hpp"

namespace tutti::kernels {

// One shot for up to `Ranks` ranks. A thread carries one line of each rank, in registers.
template <int Ranks>
class ShortShot {
 public:
  TUTTI_INLINE ShortShot(const Threads& threads, const ShotProgram& program, const Work& work, int channel)
      : threads_(threads),
        program_(program),
        work_(work),
        channel_(channel),
        begin_(lane_of(channel, work.first_channel, program.part.channels) *
               static_cast<std::uint32_t>(work_.share_bytes)),
        end_(least(begin_ + static_cast<std::uint32_t>(work_.share_bytes),
                   static_cast<std::uint32_t>(work_.bytes))) {}

  TUTTI_INLINE bool run(ChannelState& state) {
    epoch_ = state.epoch;
    hash_ = mix(state.hash, work_.signature);
    Line lines[kLinesPerThread];
    each_line([&](int i, std::uint32_t at) { load(lines[i], at); }, /*all=*/TUTTI_ON_GPU);
    if (state.status != 0 || is_wipe_due(epoch_, 2)) return false;

    each_line([&](int i, std::uint32_t at) { push(lines[i], at); });
    one_each_at_most(ranks() - 1, [&](int i) {
      post(mailbox(i + 1).headers[epoch_ % 2][rank()], {hash_, 0, 0, 0}, epoch_);
    });
    const bool arrived = soon(threads_, [&] {
      bool all = true;
      one_each_at_most(ranks() - 1, [&](int i) {
        all &= load_word(mailbox(0).headers[epoch_ % 2][peer_at(i + 1)].words) == flagged(hash_, epoch_);
      });
      // A processor that reads a cache line takes it from the peer that is still filling it.
      if (!TUTTI_ON_GPU && !all) return false;
      each_line([&](int i, std::uint32_t at) { all &= collect(lines[i], at); });
      return all;
    });
    if (!arrived) return false;

    if (gets_result(rank())) each_line([&](int i, std::uint32_t at) { finish(lines[i], at); });
    ++state.calls;
    state.hash = hash_;
    ++state.epoch;
    return true;
  }

 private:
  static constexpr int kLinesPerThread = TUTTI_ON_GPU ? 1 : kShortShotBytes / kLineData;

  // First by distance, what goes to each rank. Then by rank, what has come.
  struct Line {
    std::uint64_t data[Ranks];
    std::uint64_t own;
  };

  [[nodiscard]] TUTTI_INLINE int rank() const { return program_.part.rank; }
  [[nodiscard]] TUTTI_INLINE int ranks() const { return Ranks == 2 ? 2 : program_.part.ranks; }
  [[nodiscard]] TUTTI_INLINE int peer_at(int distance) const {
    return rank() + distance - (rank() + distance < ranks() ? 0 : ranks());
  }
  [[nodiscard]] TUTTI_INLINE bool is(Collective collective) const { return work_.collective == collective; }
  [[nodiscard]] TUTTI_INLINE bool gives(int sender) const {
    return !is(Collective::broadcast) || sender == work_.root;
  }
  [[nodiscard]] TUTTI_INLINE bool gets_result(int receiver) const {
    return !is(Collective::reduce) || receiver == work_.root;
  }
  [[nodiscard]] TUTTI_INLINE Mailbox& mailbox(int distance) const {
    return *reinterpret_cast<Mailbox*>(
        program_.arenas[distance] + std::size_t{channel_ * static_cast<std::uint32_t>(program_.area_bytes)});
  }
  [[nodiscard]] TUTTI_INLINE WordPair* line_at(int distance, int sender, std::uint32_t at) const {
    const std::uint32_t place =
        (is(Collective::broadcast) ? 0 : sender * static_cast<std::uint32_t>(work_.share_bytes)) + at -
        begin_;
    return reinterpret_cast<WordPair*>(mailbox(distance).inbox[epoch_ % 2] +
                                       std::size_t{place * (kLineBytes / kLineData)});
  }

  template <class Job>
  TUTTI_INLINE void one_each_at_most(int jobs, Job job) const {
    if constexpr (TUTTI_ON_GPU) {
      if (threads_.count() - 1 - threads_.index() < jobs) job(threads_.count() - 1 - threads_.index());
    } else {
      one_each(threads_, jobs, job);
    }
  }

  // Calls job(i, offset in the count) for this thread's i-th line. With `all`, also for one past the share.
  template <class Job>
  TUTTI_INLINE void each_line(Job job, bool all = false) const {
    TUTTI_UNROLL
    for (int i = 0; i < kLinesPerThread; ++i) {
      const std::uint32_t at = begin_ + (i * threads_.count() + threads_.index()) * kLineData;
      if (at >= end_ && !all) return;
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

  [[nodiscard]] TUTTI_INLINE std::uint64_t read_input(std::uint32_t chunk, std::uint32_t at) const {
    return load_line_data(work_.input + (chunk * static_cast<std::uint32_t>(work_.bytes) + at),
                          static_cast<int>(end_ - at));
  }

  TUTTI_INLINE void write_output(std::uint32_t chunk, std::uint32_t at, std::uint64_t data) const {
    store_line_data(work_.output + (chunk * static_cast<std::uint32_t>(work_.bytes) + at), data,
                    static_cast<int>(end_ - at));
  }

  TUTTI_INLINE void load(Line& line, std::uint32_t at) const {
    line = {};
    if (at >= end_ || !gives(rank())) return;
    if (is(Collective::reduce_scatter)) {
      each_rank([&](int distance) { line.data[distance] = read_input(peer_at(distance), at); });
    } else {
      const std::uint64_t data = read_input(0, at);
      each_rank([&](int distance) { line.data[distance] = data; });
    }
    line.own = line.data[0];
  }

  TUTTI_INLINE void push(const Line& line, std::uint32_t at) const {
    if (!gives(rank())) return;
    each_rank([&](int distance) {
      if (distance == 0 || !gets_result(peer_at(distance))) return;
      store_words(line_at(distance, rank(), at), to_line(line.data[distance], epoch_));
    });
  }

  TUTTI_INLINE bool collect(Line& line, std::uint32_t at) const {
    if (!gets_result(rank())) return true;
    const WordPair own = to_line(line.own, epoch_);
    WordPair loaded[Ranks];
    each_rank([&](int sender) {
      loaded[sender] = sender != rank() && gives(sender) ? load_words(line_at(0, sender, at)) : own;
    });
    bool all = true;
    each_rank([&](int sender) {
      all &= has_flags(loaded[sender], epoch_);
      line.data[sender] = data_of(loaded[sender]);
    });
    return all;
  }

  TUTTI_INLINE void finish(const Line& line, std::uint32_t at) const {
    if (is(Collective::all_gather))
      return each_rank([&](int sender) { write_output(sender, at, line.data[sender]); });
    std::uint64_t result = 0;
    if (is(Collective::broadcast)) {
      // A choice would become an index, which takes the line out of the registers.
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
    write_output(0, at, result);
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
  std::uint32_t channel_;
  std::uint32_t begin_;
  std::uint32_t end_;
  std::uint32_t epoch_ = 0;
  std::uint32_t hash_ = 0;
};

TUTTI_INLINE bool run_shot(const Threads& threads, const ShotProgram& program, const Work& work, int channel,
                           ChannelState& state) {
  const int ranks = program.part.ranks;
  const bool done = ranks == 2   ? ShortShot<2>(threads, program, work, channel).run(state)
                    : ranks <= 4 ? ShortShot<4>(threads, program, work, channel).run(state)
                                 : ShortShot<kShortShotRanks>(threads, program, work, channel).run(state);
  // Only after the shot's barrier, by which every thread has read the state.
  if (done && threads.index() == 0) {
    ChannelState& stored = program.part.state->channels[channel];
    stored.calls = state.calls;
    stored.hash = state.hash;
    stored.epoch = state.epoch;
  }
  return done;
}

TUTTI_INLINE bool run_shots(const Threads& threads, const ShotProgram& program, int channel,
                            ChannelState state, Start& start) {
  const auto* works = reinterpret_cast<const Work*>(&program + 1);
  TUTTI_NO_UNROLL
  for (std::uint64_t items = reinterpret_cast<const std::uint64_t*>(works + program.part.calls)[channel];
       items != 0; items &= items - 1) {
    const auto low = static_cast<std::uint32_t>(items);
    start.item = low != 0 ? lowest_bit(low) : 32 + lowest_bit(items >> 32);
    const bool done = run_shot(threads, program, works[start.item], channel, state);
    threads.sync();
    if (!done) return false;
  }
  return true;
}

// At most one send and one receive, each of which fits a slot's lines.
TUTTI_INLINE bool run_errand(const Threads& threads, const ErrandProgram& program, const Errand& errand) {
  constexpr int kDepth = 2;
  const Team team = whole(threads);
  const Errand::Half& out = errand.send;
  const Errand::Half& in = errand.receive;
  const std::uint8_t status = program.part.state->channels[errand.channel].status;
  if (errand.is_local) {
    if (status == 0) copy_short(team, in.data, out.data, in.bytes);
    return status == 0;
  }

  const LinkState sender = program.links[out.link];
  const LinkState receiver = program.links[in.link];
  const auto is_usual = [](const Errand::Half& half, const LinkState& link) {
    return half.bytes == 0 || (fits_lines(link, half.bytes) && !is_wipe_due(link.step, link.end.slot_count));
  };
  if (status != 0 || !is_usual(out, sender) || !is_usual(in, receiver)) return false;

  const bool is_last = team.index == team.count - 1;
  bool sent = out.bytes == 0;
  const bool done = soon(threads, [&] {
    if (!sent && has_credit(sender)) {
      send_lines<kDepth>(team, lines_of(sender), out.data, static_cast<int>(out.bytes), sender.step);
      if (is_last) post(header_of(sender), {out.tag, out.bytes, out.whole_bytes, 0}, sender.step);
      sent = true;
    }
    if (in.bytes == 0) return sent;
    bool announced = true;
    if (is_last) {
      Notice notice;
      announced = read<false>(header_of(receiver), notice, receiver.step) && notice.hash == in.tag &&
                  notice.form == in.bytes && notice.first == in.whole_bytes;
    }
    return receive_lines<kDepth>(team, in.data, lines_of(receiver), static_cast<int>(in.bytes),
                                 receiver.step) &&
           announced && sent;
  });
  if (!done || !is_last) return done;
  if (out.bytes > 0) program.links[out.link].step = sender.step + 1;
  if (in.bytes > 0) {
    store_word(receiver.end.credit, credit_for(receiver.step + 1));
    program.links[in.link].step = receiver.step + 1;
  }
  return true;
}

// Returns whether the block has finished. If not, `start` is for run_block, which also explains `fetch`.
template <class Fetch>
TUTTI_INLINE bool try_shortcut(const Threads& threads, const std::byte* program, Start& start, Fetch fetch) {
  const Shortcut shortcut = reinterpret_cast<const Preamble*>(program)->shortcut;
  if (shortcut == Shortcut::shots) {
    const auto& shot = *reinterpret_cast<const ShotProgram*>(program);
    const int channel = shot.part.first_channel + start.block;
    ChannelState state = shot.part.state->channels[channel];
    if (shot.part.calls == 1)
      return run_shot(threads, shot, *reinterpret_cast<const Work*>(&shot + 1), channel, state);
    const std::byte* nearby = fetch();
    threads.sync();
    return run_shots(threads, *reinterpret_cast<const ShotProgram*>(nearby), channel, state, start);
  }
  // The vote publishes the state that the relay leaves. It also shows nvcc that the threads are together
  // again, without which all that follows needs more registers.
  if (shortcut == Shortcut::relay)
    return threads.all(run_relay(threads, *reinterpret_cast<const RelayProgram*>(program), start.block));
  if (shortcut != Shortcut::errands) return false;
  const auto& errands = *reinterpret_cast<const ErrandProgram*>(program);
  const Errand& errand = reinterpret_cast<const Errand*>(&errands + 1)[start.block];
  start.block = errand.channel - errands.part.first_channel;
  return run_errand(threads, errands, errand);
}

}  // namespace tutti::kernels
