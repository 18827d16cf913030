// The fast path for a lone call of one shot. A thread carries a packet of each rank in registers, from the
// input to the output, and all else that it needs is a constant of the launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "abi/shares.hpp"
#include "kernels/fast_paths/threads.hpp"
#include "kernels/primitives/ll.hpp"
#include "kernels/primitives/reduce_copy.hpp"
#include "kernels/tally.hpp"

namespace tutti::kernels {

// The block of the part's first channel also serves the channels that have none.
TUTTI_INLINE void advance_idle_tallies(Tally before, const Threads& threads, const Part& part, int channel) {
  if (channel == part.first_channel)
    one_each(threads, part.channels, [&](int other) { advance_idle_tally(before, part, other); });
}

// Calls job(i) for each of the ranks, which are more than half of `Ranks`.
template <int Ranks, class Job>
TUTTI_INLINE void each_of(int ranks, Job job) {
  TUTTI_UNROLL
  for (int i = 0; i < Ranks; ++i) {
    if (i <= Ranks / 2 || i < ranks) job(i);
  }
}

// A choice would become an index, which takes the data out of the registers.
template <int Ranks>
TUTTI_INLINE std::uint64_t data_from(int sender, const std::uint64_t (&data)[Ranks], int ranks) {
  std::uint64_t chosen = 0;
  each_of<Ranks>(ranks, [&](int rank) { chosen |= data[rank] & (rank == sender ? ~std::uint64_t{0} : 0); });
  return chosen;
}

template <class Format, int Ranks>
TUTTI_INLINE std::uint64_t sum_packets_as(const std::uint64_t (&data)[Ranks], int ranks, Operator op) {
  using Bits = typename Format::Bits;
  constexpr int kElements = kPacketData / sizeof(Bits);
  const auto each = [](auto job) {
    TUTTI_UNROLL
    for (int i = 0; i < kElements; ++i) job(i, 8 * sizeof(Bits) * i);
  };
  typename Format::Value totals[kElements];
  each([&](int i, unsigned /*shift*/) { totals[i] = Format::kNothing; });
  each_of<Ranks>(ranks, [&](int sender) {
    each([&](int i, unsigned shift) {
      totals[i] = Format::add(totals[i], Format::widen(static_cast<Bits>(data[sender] >> shift)));
    });
  });
  if constexpr (std::is_floating_point_v<typename Format::Value>) {
    if (op == Operator::avg)
      each([&](int i, unsigned /*shift*/) { totals[i] = Format::divide(totals[i], ranks, 0); });
  }
  std::uint64_t result = 0;
  each([&](int i, unsigned shift) { result |= std::uint64_t{Format::narrow(totals[i])} << shift; });
  return result;
}

// Calls job(bound) with the least bound on the ranks that the fast paths are compiled for.
template <class Job>
TUTTI_INLINE bool with_ranks(const ShotProgram& program, Job job) {
  return program.part.ranks == 2   ? job(std::integral_constant<int, 2>{})
         : program.part.ranks <= 4 ? job(std::integral_constant<int, 4>{})
                                   : job(std::integral_constant<int, kFastPathRanks>{});
}

TUTTI_INLINE Mailbox& mailbox_at(const ShotProgram& program, int distance, std::uint32_t channel) {
  return *reinterpret_cast<Mailbox*>(program.arenas[distance] + std::size_t{channel * program.area_bytes});
}

template <int Ranks>
class LLSingle {
 public:
  TUTTI_INLINE LLSingle(const Threads& threads, const ShotProgram& program, int stripe)
      : threads_(threads),
        program_(program),
        work_(*reinterpret_cast<const Work*>(&program + 1)),
        channel_(program.part.first_channel + stripe),
        begin_(stripe * static_cast<std::uint32_t>(work_.share_bytes)),
        end_(least(begin_ + static_cast<std::uint32_t>(work_.share_bytes),
                   static_cast<std::uint32_t>(work_.bytes))) {}

  TUTTI_INLINE bool run() {
    ChannelState& stored = program_.part.state->channels[channel_];
    const ChannelState state = stored;
    epoch_ = state.epoch;
    const Sequence sequence = program_.part.state->sequences[channel_];
    hash_ = sequence.tally.hash + work_.signature;
    Packet packets[kPacketsPerThread];
    each_packet([&](int i, std::uint32_t at) { load(packets[i], at); }, /*all=*/TUTTI_ON_GPU);
    // The threads may differ in this, but a vote of its own would hold up the packets. So all go on to the
    // next.
    const bool is_usual = (state.status | sequence.has_failed) == 0 && !is_wipe_due(epoch_, 2);
    if (is_usual) {
      each_packet([&](int i, std::uint32_t at) { push(packets[i], at); });
      one_each(threads_, ranks() - 1, [&](int i) {
        post(mailbox(i + 1).headers[epoch_ % 2][rank()], ShotHeader{hash_, 0, 0, 0}, epoch_);
      });
    }
    // This fills the wait, and doing it again does no harm.
    advance_idle_tallies(sequence.tally, threads_, program_.part, static_cast<int>(channel_));
    const bool arrived = try_wait(threads_, [&] {
      if (!is_usual) return false;
      bool all = true;
      one_each(threads_, ranks() - 1, [&](int i) {
        all &= load_word(mailbox(0).headers[epoch_ % 2][peer_at(i + 1)].words) == flagged(hash_, epoch_);
      });
      // A processor that reads a cache line takes it from the peer that is still filling it.
      if (!TUTTI_ON_GPU && !all) return false;
      each_packet([&](int i, std::uint32_t at) { all &= collect(packets[i], at); });
      return all;
    });
    if (!arrived) return false;
    allow_next_kernel();

    if (needs_result(work_, rank())) each_packet([&](int i, std::uint32_t at) { finish(packets[i], at); });
    // Only after the barrier, by which every thread has read the state.
    if (threads_.index() == 0) {
      stored.calls = state.calls + 1;
      stored.epoch = epoch_ + 1;
      advance_own_tally(sequence.tally, program_.part, static_cast<int>(channel_));
    }
    return true;
  }

 private:
  static constexpr int kPacketsPerThread = TUTTI_ON_GPU ? 1 : kSingleShotBytes / kPacketData;

  // First by distance, what goes to each rank. Then by rank, what has come.
  struct Packet {
    std::uint64_t data[Ranks];
    std::uint64_t own;
  };

  [[nodiscard]] TUTTI_INLINE int rank() const { return program_.part.rank; }
  [[nodiscard]] TUTTI_INLINE int ranks() const { return Ranks == 2 ? 2 : program_.part.ranks; }
  [[nodiscard]] TUTTI_INLINE int peer_at(int distance) const {
    return rank() + distance - (rank() + distance < ranks() ? 0 : ranks());
  }
  [[nodiscard]] TUTTI_INLINE bool is(Collective collective) const { return work_.collective == collective; }
  [[nodiscard]] TUTTI_INLINE Mailbox& mailbox(int distance) const {
    return mailbox_at(program_, distance, channel_);
  }
  [[nodiscard]] TUTTI_INLINE WordPair* packet_at(int distance, int sender, std::uint32_t at) const {
    const std::uint32_t place = sender * shot_slice_bytes(Ranks) + at - begin_;
    return reinterpret_cast<WordPair*>(mailbox(distance).inbox[epoch_ % 2] +
                                       std::size_t{place * (kPacketBytes / kPacketData)});
  }

  // Calls job(i, offset in the count) for this thread's i-th packet. With `all`, also for one past the share.
  template <class Job>
  TUTTI_INLINE void each_packet(Job job, bool all = false) const {
    TUTTI_UNROLL
    for (int i = 0; i < kPacketsPerThread; ++i) {
      const std::uint32_t at = begin_ + (i * threads_.count() + threads_.index()) * kPacketData;
      if (at >= end_ && !all) return;
      job(i, at);
    }
  }

  template <class Job>
  TUTTI_INLINE void each_rank(Job job) const {
    each_of<Ranks>(ranks(), job);
  }

  [[nodiscard]] TUTTI_INLINE std::uint64_t read_input(std::uint32_t chunk, std::uint32_t at) const {
    return load_packet_data(work_.input + (chunk * static_cast<std::uint32_t>(work_.bytes) + at),
                            static_cast<int>(end_ - at));
  }

  TUTTI_INLINE void write_output(std::uint32_t chunk, std::uint32_t at, std::uint64_t data) const {
    store_packet_data(work_.output + (chunk * static_cast<std::uint32_t>(work_.bytes) + at), data,
                      static_cast<int>(end_ - at));
  }

  TUTTI_INLINE void load(Packet& packet, std::uint32_t at) const {
    packet = {};
    if (at >= end_ || !has_data(work_, rank())) return;
    if (is(Collective::reduce_scatter)) {
      each_rank([&](int distance) { packet.data[distance] = read_input(peer_at(distance), at); });
    } else {
      const std::uint64_t data = read_input(0, at);
      each_rank([&](int distance) { packet.data[distance] = data; });
    }
    packet.own = packet.data[0];
  }

  TUTTI_INLINE void push(const Packet& packet, std::uint32_t at) const {
    if (!has_data(work_, rank())) return;
    each_rank([&](int distance) {
      if (distance == 0 || !needs_result(work_, peer_at(distance))) return;
      store_words(packet_at(distance, rank(), at), to_packet(packet.data[distance], epoch_));
    });
  }

  TUTTI_INLINE bool collect(Packet& packet, std::uint32_t at) const {
    if (!needs_result(work_, rank())) return true;
    const WordPair own = to_packet(packet.own, epoch_);
    WordPair loaded[Ranks];
    each_rank([&](int sender) {
      loaded[sender] =
          sender != rank() && has_data(work_, sender) ? load_words(packet_at(0, sender, at)) : own;
    });
    bool all = true;
    each_rank([&](int sender) {
      all &= has_flags(loaded[sender], epoch_);
      packet.data[sender] = data_of(loaded[sender]);
    });
    return all;
  }

  TUTTI_INLINE void finish(const Packet& packet, std::uint32_t at) const {
    if (is(Collective::all_gather))
      return each_rank([&](int sender) { write_output(sender, at, packet.data[sender]); });
    std::uint64_t result = 0;
    if (is(Collective::broadcast)) {
      result = data_from(work_.root, packet.data, ranks());
      if (rank() == work_.root && work_.input == work_.output) return;
    } else {
      with_common_format(work_.type, [&](auto format) {
        result = sum_packets_as<decltype(format)>(packet.data, ranks(), work_.op);
      });
    }
    write_output(0, at, result);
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

TUTTI_INLINE bool run_ll_single(const Threads& threads, const ShotProgram& program, int stripe) {
  return with_ranks(
      program, [&](auto ranks) { return LLSingle<decltype(ranks)::value>(threads, program, stripe).run(); });
}

}  // namespace tutti::kernels
