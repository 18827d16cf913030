// The fast path for any other shots among a few ranks: several calls, long shares, two shots and fused
// all-reduces.
//
// Packets stay in registers, as in ll_single.hpp. A lone warp takes several cycles for each instruction, so a
// few threads work out a call's addresses and sizes once, and a shot is then little more than its loads and
// stores, each under a predicate.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/one_shot.hpp"
#include "kernels/fast_paths/ll_single.hpp"

namespace tutti::kernels {

// A share of a call on its way between this rank and another, or itself.
struct alignas(16) PeerSpan {
  std::uint64_t address;
  std::int32_t bytes;
  std::int32_t travelling;  // the same, or 0 for the rank itself
};

struct PeerSpans {
  PeerSpan out[kFastPathRanks];  // by distance, from the input
  PeerSpan in[kFastPathRanks];   // by rank, to the output
};

template <int Ranks>
class LLBatch {
 public:
  TUTTI_INLINE LLBatch(const Threads& threads, PeerSpans* spans, const ShotProgram& program, const Work& work,
                       int channel)
      : threads_(threads),
        spans_(spans),
        program_(program),
        work_(work),
        channel_(channel),
        rank_(program.part.rank),
        stripe_(stripe_of(channel, work.first_channel, program.part.channels)) {}

  // Returns whether the call has finished. If not, `state` is where OneShot goes on. Its hash is that of the
  // launch's tally.
  TUTTI_INLINE bool run(ChannelState& state) {
    // A register that enters a loop unset counts as taken from the start of the kernel.
    each_packet([&](int i, int /*at*/) { own_[i] = 0; });
    for (std::uint32_t nth = 0;;) {
      if (state.status != 0 || is_wipe_due(state.epoch, 2)) return false;
      if (nth == 0) is_regular_ = find_spans();
      const Shot shot(work_, kSliceBytes, stripe_, nth);
      if (!exchange(shot, state.epoch, state.hash + work_.signature)) return false;

      const bool is_last = shot.is_last();
      state.calls += nth == 0 ? 1 : 0;
      ++state.epoch;
      state.cursor = ++nth;
      state.phase = is_last ? kBeforeShots : kBetweenShots;
      if (is_last) return true;
    }
  }

 private:
  static constexpr std::uint32_t kSliceBytes = shot_slice_bytes(Ranks);
  static constexpr int kPackets = TUTTI_ON_GPU ? kSliceBytes / kSingleShotBytes : kSliceBytes / kPacketData;

  // For each of a thread's packets: by distance what goes to each rank, or by rank what has come.
  using Data = std::uint64_t[kPackets][Ranks];

  // Calls job(i, offset in the slice) for this thread's i-th packet.
  template <class Job>
  TUTTI_INLINE void each_packet(Job job) const {
    TUTTI_UNROLL
    for (int i = 0; i < kPackets; ++i) {
      const int at = first_ + i * threads_.count() * int{kPacketData};
      if (!TUTTI_ON_GPU && at >= static_cast<int>(least<std::uint64_t>(work_.share_bytes, kSliceBytes)))
        return;
      job(i, at);
    }
  }

  // Calls job(span, i, offset in the slice) for each packet of the first `Count` spans.
  template <int Count = Ranks, class Job>
  TUTTI_INLINE void each_span(Job job) const {
    TUTTI_UNROLL
    for (int span = 0; span < Count; ++span) each_packet([&](int i, int at) { job(span, i, at); });
  }

  // Returns whether all packets are whole and aligned. It starts and ends with a barrier.
  TUTTI_INLINE bool find_spans() const {
    threads_.sync();
    const int ranks = program_.part.ranks;
    std::uint32_t odd_bits = 0;
    one_each(threads_, 4 * Ranks, [&](int job) {
      const int index = job % Ranks;
      const bool outward = job / Ranks % 2 == 0;
      const std::uint32_t nth = job / (2 * Ranks);
      const Shot shot(work_, kSliceBytes, stripe_, nth);
      const int sender = outward ? rank_ : index;
      const int receiver = !outward ? rank_ : rank_ + index - (rank_ + index < ranks ? 0 : ranks);
      const Range share = shot.share(shot.collective() == Collective::reduce_scatter ? receiver : sender);
      const bool flows = index < ranks && shot.flows(sender, receiver);
      const std::uint64_t from = reinterpret_cast<std::uintptr_t>(work_.input) + share.input;
      const std::uint64_t to = reinterpret_cast<std::uintptr_t>(work_.output) + share.output;
      const bool is_in_place = !outward && index == rank_ && from == to && !reduces(shot.collective());
      const auto bytes = static_cast<std::int32_t>(flows && !is_in_place ? share.bytes : 0);
      const std::uint64_t address = outward ? from : to;
      (outward ? spans_[nth].out : spans_[nth].in)[index] = {address, bytes, sender != receiver ? bytes : 0};
      odd_bits |= flows ? static_cast<std::uint32_t>(address) | bytes : 0;
    });
    return threads_.all(odd_bits % kPacketData == 0);
  }

  // Returns false if it has given up.
  TUTTI_INLINE bool exchange(const Shot& shot, std::uint32_t epoch, std::uint32_t hash) {
    const PeerSpans& spans = spans_[shot.passes_results() ? 1 : 0];
    const int begin = static_cast<int>(shot.begin());
    const Collective collective = shot.collective();

    Data data;
    if (collective == Collective::reduce_scatter) {
      load<Ranks>(data, spans.out, begin);
    } else {
      // Of a reduce, the span to the root has the input.
      const int distance = collective != Collective::reduce
                               ? 0
                               : work_.root - rank_ + (work_.root < rank_ ? program_.part.ranks : 0);
      if (shot.passes_results()) {
        each_packet([&](int i, int /*at*/) { data[i][0] = own_[i]; });
      } else {
        load<1>(data, spans.out + distance, begin);
      }
      each_span([&](int span, int i, int /*at*/) { data[i][span] = data[i][0]; });
    }

    // While the loads are on their way.
    each_peer([&](int distance) {
      post(mailbox_at(program_, distance, channel_).headers[epoch % 2][rank_],
           ShotHeader{hash, program_.part.proposal, 0, 0}, epoch);
    });
    push(data, spans, begin, epoch);
    each_packet([&](int i, int /*at*/) { own_[i] = data[i][0]; });

    bool agreed = true;
    if (!collect(data, spans, begin, epoch, hash, agreed)) return false;
    if (program_.part.proposal != 0 && channel_ == 0) {
      agreed = threads_.all(agreed);
      if (threads_.index() == 0) program_.part.state->agreed = agreed ? 1 : 0;
    }
    if (!reduces(collective)) {
      store<Ranks>(data, spans.in, begin);
      return true;
    }
    const int ranks = Ranks == 2 ? 2 : program_.part.ranks;
    if (shot.is_reduction()) {
      with_common_format(work_.type, [&, op = work_.op](auto format) {
        each_packet(
            [&](int i, int /*at*/) { data[i][0] = sum_packets_as<decltype(format)>(data[i], ranks, op); });
      });
    } else {
      each_packet([&](int i, int /*at*/) { data[i][0] = data_from(work_.root, data[i], ranks); });
    }
    each_packet([&](int i, int /*at*/) { own_[i] = data[i][0]; });
    store<1>(data, spans.in + (shot.is_reduction() ? rank_ : work_.root), begin);
    return true;
  }

  // Calls job(distance) on one thread for each peer.
  template <class Job>
  TUTTI_INLINE void each_peer(Job job) const {
    one_each(threads_, program_.part.ranks - 1, [&](int i) { job(i + 1); });
  }

  template <int Count>
  TUTTI_INLINE void load(Data& data, const PeerSpan* spans, int begin) const {
    if (is_regular_) {
      return each_span<Count>([&](int span, int i, int at) {
        data[i][span] = begin + at < spans[span].bytes
                            ? load_aligned_word(as_pointer(spans[span].address + (begin + at)), 0)
                            : 0;
      });
    }
    each_span<Count>([&](int span, int i, int at) {
      const int left = spans[span].bytes - begin - at;
      data[i][span] = left > 0 ? load_packet_data(as_pointer(spans[span].address + (begin + at)), left) : 0;
    });
  }

  template <int Count>
  TUTTI_INLINE void store(const Data& data, const PeerSpan* shared_spans, int begin) const {
    // Or the compiler would read them again after each store.
    PeerSpan spans[Count];
    TUTTI_UNROLL
    for (int span = 0; span < Count; ++span) spans[span] = shared_spans[span];
    if (is_regular_) {
      return each_span<Count>([&](int span, int i, int at) {
        if (begin + at < spans[span].bytes)
          store_aligned_word(as_pointer(spans[span].address + (begin + at)), 0, data[i][span]);
      });
    }
    each_span<Count>([&](int span, int i, int at) {
      const int left = spans[span].bytes - begin - at;
      if (left > 0) store_packet_data(as_pointer(spans[span].address + (begin + at)), data[i][span], left);
    });
  }

  // This thread's first packet in an inbox. The others lie at constant distances.
  TUTTI_INLINE WordPair* first_packet(Mailbox& mailbox, std::uint32_t epoch, std::uint32_t sender) const {
    return reinterpret_cast<WordPair*>(
        mailbox.inbox[0] + std::size_t{epoch % 2 * std::uint32_t{sizeof mailbox.inbox[0]} +
                                       (sender * kSliceBytes + first_) * (kPacketBytes / kPacketData)});
  }

  TUTTI_INLINE void push(const Data& data, const PeerSpans& spans, int begin, std::uint32_t epoch) const {
    WordPair* packets[Ranks];
    int left[Ranks];
    TUTTI_UNROLL
    for (int distance = 1; distance < Ranks; ++distance) {
      packets[distance] = first_packet(mailbox_at(program_, distance, channel_), epoch, rank_);
      left[distance] = spans.out[distance].travelling - begin;
    }
    each_span([&](int distance, int i, int at) {
      if (distance > 0)
        store_words_if(at < left[distance], packets[distance] + i * threads_.count(),
                       to_packet(data[i][distance], epoch));
    });
  }

  // Ends with a barrier.
  TUTTI_INLINE bool collect(Data& data, const PeerSpans& spans, int begin, std::uint32_t epoch,
                            std::uint32_t hash, bool& agreed) const {
    Mailbox& mailbox = mailbox_at(program_, 0, channel_);
    const WordPair* inbox = first_packet(mailbox, epoch, 0);
    // Those that are yet to come have no flags.
    WordPair packets[kPackets][Ranks];
    each_span([&](int sender, int i, int at) {
      packets[i][sender] = begin + at < spans.in[sender].travelling ? WordPair{} : to_packet(own_[i], epoch);
    });
    const int ranks = program_.part.ranks;
    const bool arrived = try_wait(threads_, [&] {
      each_span([&](int sender, int i, int /*at*/) {
        load_words_if(!has_flags(packets[i][sender], epoch),
                      inbox + (sender * (kSliceBytes / kPacketData) + i * threads_.count()),
                      packets[i][sender]);
      });
      bool all = true;
      each_peer([&](int distance) {
        const int sender = rank_ + distance - (rank_ + distance < ranks ? 0 : ranks);
        const WordPair header =
            load_words(reinterpret_cast<const WordPair*>(mailbox.headers[epoch % 2][sender].words));
        all &= header.first == flagged(hash, epoch) && has_flag(header.second, epoch);
        agreed &= !has_flag(header.second, epoch) || header.second == flagged(program_.part.proposal, epoch);
      });
      each_span([&](int sender, int i, int /*at*/) { all &= has_flags(packets[i][sender], epoch); });
      return all;
    });
    each_span([&](int sender, int i, int /*at*/) { data[i][sender] = data_of(packets[i][sender]); });
    return arrived;
  }

  const Threads& threads_;
  PeerSpans* spans_;  // in shared memory, for the first and the second of two shots
  const ShotProgram& program_;
  const Work& work_;
  int channel_;
  int rank_;
  int stripe_;
  int first_ = threads_.index() * int{kPacketData};
  bool is_regular_ = false;
  // This rank's own data, or after a reduction the result, which the second of two shots passes on.
  std::uint64_t own_[kPackets];
};

// For FastPath::ll_batch. `state` is the channel's.
TUTTI_INLINE bool run_ll_batch(const Threads& threads, PeerSpans* spans, const ShotProgram& program,
                               int channel, ChannelState state, Start& start) {
  const auto* works = reinterpret_cast<const Work*>(&program + 1);
  const Work& last = works[program.part.calls - 1];
  const auto* masks =
      reinterpret_cast<const std::uint64_t*>(reinterpret_cast<const std::byte*>(&last) + last.size);
  std::uint64_t items = program.part.calls > 1 ? masks[channel]
                        : stripe_of(channel, last.first_channel, program.part.channels) < last.channels ? 1
                                                                                                        : 0;
  const bool done = with_ranks(program, [&](auto ranks) {
    TUTTI_NO_UNROLL
    for (; items != 0; items &= items - 1) {
      const auto low = static_cast<std::uint32_t>(items);
      start.item = low != 0 ? lowest_bit(low) : 32 + lowest_bit(items >> 32);
      if (!LLBatch<decltype(ranks)::value>(threads, spans, program, works[start.item], channel).run(state))
        return false;
    }
    return true;
  });
  if (threads.index() == 0) program.part.state->channels[channel] = state;
  return done;
}

}  // namespace tutti::kernels
