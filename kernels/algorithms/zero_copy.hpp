// Zero copy: each chunk's owner reads the contributors' buffers. Within a process it also writes the
// receivers', so every byte is read once and written once. Between processes it writes only its own, and the
// receivers then read the result there. No rank can then write to a buffer after its owner's call has failed,
// however long it was stopped.
//
// Ranks first say whether they offer their buffers. One that does not goes on to two shots at once, and the
// others follow when they hear of it. A rank that fails withdraws its offer, so what a peer has read counts
// only if the offer still stands afterwards.
//
// A CPU rank may also offer a buffer that its peers have not mapped, if the call only moves data. They then
// copy from it with a system call.
//
// Where all ranks' buffers have one multicast address, each owner stores its result there, even between
// processes. Such a buffer is in a window, to which peers may write for as long as it is registered.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/algorithms/two_shot.hpp"

namespace tutti::kernels {

// How long a failed rank waits for peers that read its buffers. An abort may take a second.
inline constexpr std::uint64_t kLingerNanoseconds = 400'000'000;

class ZeroCopy {
 public:
  TUTTI_INLINE ZeroCopy(Domain& domain, Exchange& exchange, const Work& work, int stripe)
      : block_(domain.block), work_(work), stripe_(stripe), domain_(domain), exchange_(exchange) {}

  TUTTI_INLINE Outcome run() {
    std::uint8_t& phase = block_.state.phase;
    if (phase == kFresh) {
      const Offer offer = own_offer();
      // No fence comes first: the end of the kernel that wrote the input has made it visible to peers.
      exchange_.announce(offer);
      phase = offer == Offer::none ? kStaged : offer == Offer::buffers ? kOffered : kOfferedMulticast;
    }
    Outcome outcome = Outcome::done;
    while (outcome == Outcome::done && phase < kStaged) {
      // This rank's reads must have ended before it checks the offers again.
      block_.queue.drain();
      outcome = domain_.await(work_, [&] { return missing(); });
      if (outcome == Outcome::failed) withdraw();
      if (outcome == Outcome::done) advance();
    }
    if (phase == kStaged) outcome = TwoShot(domain_, exchange_, work_, stripe_).run();
    if (phase == kWithdrawn) [[unlikely]]
      outcome = await_release();
    block_.queue.drain();
    exchange_.save();
    if (outcome == Outcome::done) domain_.end_exchange();
    return outcome;
  }

 private:
  enum Phase : std::uint8_t {
    kFresh,
    kOffered,
    kOfferedMulticast,
    kSummed,
    kReduced,
    kGathered,
    kStaged,
    kWithdrawn,
    kFinished
  };

  // By then a peer that has not seen the withdrawal has announced itself.
  static constexpr std::uint64_t kGraceNanoseconds = 2'000'000;
  // Ranks of one process stop and die together, so one that writes will finish. This is for a faulted GPU.
  static constexpr std::uint64_t kWritersNanoseconds = 30'000'000'000;
  // From so many blocks on, an all-reduce is bound by the links, which a staged sum in the switch loads less
  // than zero copy does.
  static constexpr int kLinkBoundChannels = 16;

  // One lane decides, since the host may close a window at any time.
  [[nodiscard]] TUTTI_INLINE Offer own_offer() const {
    if (work_.zero_copy == ZeroCopyMode::never) return Offer::none;
    if (exchange_.multicasts() && one_lane_finds([&] { return has_multicast_addresses(); }))
      return Offer::multicast;
    if (exchange_.switch_sums() && exchange_.multicasts_results() && work_.channels >= kLinkBoundChannels)
      return Offer::none;
    const bool offers = one_lane_finds(
        [&] { return block_.can_offer(work_.input_reach) && block_.can_offer(work_.output_reach); });
    return offers ? Offer::buffers : Offer::none;
  }

  [[nodiscard]] TUTTI_INLINE bool has_multicast_addresses() const {
    const bool has_input = exchange_.switch_sums()
                               ? block_.can_multicast(work_.input, work_.input_reach)
                               : !reduces(work_.collective) || block_.can_offer(work_.input_reach);
    return work_.bytes % sizeof(WordPair) == 0 && has_input &&
           (!exchange_.multicasts_results() || block_.can_multicast(work_.output, work_.output_reach));
  }

  [[nodiscard]] TUTTI_INLINE Range share(int owner) const {
    return owned_share(work_, owner, domain_.size, stripe_);
  }
  [[nodiscard]] TUTTI_INLINE bool pulls() const {
    return kHasWindows && work_.zero_copy == ZeroCopyMode::pull;
  }
  [[nodiscard]] TUTTI_INLINE bool gathers() const {
    return pulls() && work_.collective != Collective::reduce_scatter;
  }
  [[nodiscard]] TUTTI_INLINE bool is_broadcast() const { return work_.collective == Collective::broadcast; }
  // Whether ranks gather from the owners' outputs, and not straight from an input.
  [[nodiscard]] TUTTI_INLINE bool gathers_results() const {
    return pulls() && (work_.collective == Collective::all_reduce || (is_broadcast() && domain_.size > 2));
  }

  // The peers that have yet to reach this rank's phase. One that has withdrawn never does, and is told that
  // this rank will leave its buffers alone.
  [[nodiscard]] TUTTI_INLINE LaneMask missing() {
    exchange_.poll(/*again=*/true);
    const LaneMask withdrawn = offering(Offer::withdrawn);
    each_lane(withdrawn, [&](int peer) { exchange_.take_back_offer(peer, Offer::withdrawn); });
    const std::uint8_t phase = block_.state.phase;
    return exchange_.silent | withdrawn | (TUTTI_ON_GPU ? 0 : unread_) |
           (phase == kReduced || (kHasMulticast && phase == kSummed)
                ? exchange_.behind(&Counts::published, exchange_.own.published)
                : 0) |
           (phase == kGathered ? exchange_.behind(&Counts::gathered, exchange_.own.gathered) : 0);
  }

  [[nodiscard]] TUTTI_INLINE LaneMask offering(Offer offer) const {
    return lanes_where(domain_.peers & ~exchange_.silent,
                       [&](int peer) { return exchange_.headers[peer].offer == offer; });
  }

  // The peers whose buffers have the same multicast addresses as this rank's.
  [[nodiscard]] TUTTI_INLINE LaneMask offering_alike() const {
    return lanes_where(offering(Offer::multicast), [&](int peer) {
      const OfferHeader own = exchange_.offer_to(peer, Offer::multicast);
      const OfferHeader& theirs = exchange_.headers[peer];
      return (!exchange_.switch_sums() || theirs.input == own.input) &&
             (!exchange_.multicasts_results() || theirs.output == own.output);
    });
  }

  TUTTI_INLINE void advance() {
    std::uint8_t& phase = block_.state.phase;
    // A rank's memory leaves the switch when the rank goes, so each says that it has outlived all sums.
    if (kHasMulticast && phase == kSummed) {
      ++exchange_.own.gathered;
      exchange_.submit(block_.queue.claim(), {});
      phase = kGathered;
      return;
    }
    const bool by_multicast = kHasMulticast && phase == kOfferedMulticast;
    if (phase == kGathered || (by_multicast ? offering_alike() : offering(Offer::buffers)) != domain_.peers) {
      // Offers may differ with none missing. A peer that fails must then still learn that all have staged.
      if (phase != kGathered && exchange_.multicasts())
        each_lane(domain_.peers, [&](int peer) { exchange_.take_back_offer(peer, Offer::none); });
      phase = phase == kGathered ? kFinished : kStaged;
      return;
    }
    if (by_multicast) {
      multicast_shares();
      phase = exchange_.switch_sums() ? kSummed : kGathered;
      return;
    }
    const bool waits_for_results = phase == kOffered && gathers_results();
    if (phase == kOffered && !reduce_own_share()) return;
    const bool has_gathered = !waits_for_results && (!gathers() || gather());
    phase = has_gathered ? kGathered : kReduced;
  }

  // After a failed read this rank waits for the peer, until the host fails the communicator.
  template <class SpanOf>
  [[nodiscard]] TUTTI_INLINE bool read_processes(CopyTask& task, LaneMask peers, SpanOf span_of) {
    const auto fails = [&](int peer) { return !block_.read_if_in_process(peer, task, span_of(peer)); };
    if (!TUTTI_ON_GPU) unread_ = lanes_where(peers, fails);
    return TUTTI_ON_GPU || unread_ == 0;
  }

  // These are on the rank's own lane.
  [[nodiscard]] TUTTI_INLINE const std::byte* input_of(int rank) const {
    return rank == domain_.rank ? work_.input : as_pointer(exchange_.headers[rank].input);
  }
  [[nodiscard]] TUTTI_INLINE const std::byte* output_of(int rank) const {
    return rank == domain_.rank ? work_.output : as_pointer(exchange_.headers[rank].output);
  }

  [[nodiscard]] TUTTI_INLINE bool reduce_own_share() {
    const int owner = domain_.rank;
    const Range own = share(owner);
    const LaneMask receivers =
        pulls() ? lane_bit(owner)
                : lanes_where(domain_.all, [&](int rank) { return receives(work_, rank, owner); });
    const bool has_one_receiver = bit_count(receivers) == 1;
    CopyTask& task = block_.queue.claim();
    each_lane(domain_.all, [&](int rank) {
      if (contributes(work_, rank, owner))
        task.sources[reduces(work_.collective) ? rank : 0] = plain(input_of(rank) + own.input);
      if ((receivers >> rank & 1) != 0)
        task.destinations[has_one_receiver || rank == owner ? 0 : 1 + domain_.span_of(rank)] =
            plain(output_of(rank) + own.output);
      if (rank == owner) task.bytes[0] = own.bytes;
    });
    if (is_broadcast() && !read_processes(task, lane_bit(work_.root), [](int /*root*/) { return 0; }))
      return false;
    exchange_.add_scalars(task);
    ++exchange_.own.published;
    exchange_.own.gathered += gathers() ? 0 : 1;
    exchange_.submit(task, {.args = domain_.args_for(work_, bit_count(receivers)),
                            .longest = own.bytes,
                            .fences = receivers != lane_bit(owner) || gathers_results()});
    return true;
  }

  // A broadcast's root stores the shares of all owners, and in any other call each rank its own.
  TUTTI_INLINE void multicast_shares() {
    const LaneMask owners = !is_broadcast()              ? lane_bit(domain_.rank)
                            : domain_.rank == work_.root ? domain_.peers
                                                         : 0;
    const bool reads_peers = reduces(work_.collective) && !exchange_.switch_sums();
    CopyTask& task = block_.queue.claim();
    each_lane(owners, [&](int owner) {
      const int span = is_broadcast() ? domain_.span_of(owner) : 0;
      const Range range = share(owner);
      if (!reads_peers) {
        task.sources[span] =
            exchange_.switch_sums()
                ? multicast(block_.multicast_address(work_.input + range.input, work_.input_reach))
                : plain(work_.input + range.input);
      }
      task.destinations[span] =
          exchange_.multicasts_results()
              ? multicast(block_.multicast_address(work_.output + range.output, work_.output_reach))
              : plain(work_.output + range.output);
      task.bytes[span] = range.bytes;
    });
    each_lane(reads_peers ? domain_.all : 0,
              [&](int rank) { task.sources[rank] = plain(input_of(rank) + share(domain_.rank).input); });
    exchange_.add_scalars(task);
    ++exchange_.own.published;
    exchange_.own.gathered += exchange_.switch_sums() ? 0 : 1;
    exchange_.submit(task, {.args = domain_.args_for(work_, 1, exchange_.switch_sums()),
                            .longest = owners != 0 ? work_.share_bytes : 0,
                            .spans = is_broadcast() ? exchange_.spans() : 1,
                            .fences = exchange_.multicasts_results(),
                            .is_aliased = exchange_.multicasts_results()});
  }

  // A broadcast's root has all the data in its own input.
  [[nodiscard]] TUTTI_INLINE bool gather() {
    const bool is_root = is_broadcast() && domain_.rank == work_.root;
    CopyTask& task = block_.queue.claim();
    each_lane(domain_.peers, [&](int owner) {
      const int span = domain_.span_of(owner);
      const Range range = share(owner);
      task.sources[span] = plain(is_root             ? work_.input + range.input
                                 : gathers_results() ? output_of(owner) + range.output
                                                     : input_of(owner) + range.input);
      task.destinations[span] = plain(work_.output + range.output);
      task.bytes[span] = range.bytes;
    });
    if (!read_processes(task, domain_.peers, [&](int owner) { return domain_.span_of(owner); })) return false;
    ++exchange_.own.gathered;
    exchange_.submit(task, {.longest = work_.share_bytes, .spans = exchange_.spans()});
    return true;
  }

  // The application may free its buffers once this rank has failed, so no peer may start on them later.
  // Afterwards the count of gathered slices is that of a finished call, and the cursor holds the time.
  TUTTI_INLINE void withdraw() {
    each_lane(domain_.peers, [&](int peer) { exchange_.take_back_offer(peer, Offer::withdrawn); });
    release_fence();
    exchange_.own.gathered += block_.state.phase == kGathered ? 0 : 1;
    block_.state.phase = kWithdrawn;
    block_.state.cursor = nanoseconds();
    block_.note_news();
    block_.ring_doorbells();
  }

  // Waits until no peer is at work on this rank's buffers, whatever the abort word says.
  [[nodiscard]] TUTTI_INLINE Outcome await_release() {
    for (;; relax()) {
      const auto is_over = [&](std::uint64_t time) {
        return one_lane_finds([&] { return nanoseconds() - block_.state.cursor > time; });
      };
      const bool is_past_grace = is_over(kGraceNanoseconds);
      exchange_.poll(/*again=*/true);
      // If any rank offers nothing, all of them stage the call.
      const bool is_released =
          offering(Offer::none) != 0 ||
          ((offering(Offer::buffers) | (kHasMulticast ? offering(Offer::multicast) : 0)) &
           exchange_.behind(&Counts::gathered, exchange_.own.gathered)) == 0;
      if ((is_released && is_past_grace) || is_over(pulls() ? kLingerNanoseconds : kWritersNanoseconds))
        return Outcome::failed;
      // This thread, or this block, may serve that peer too.
      if (block_.pass.is_task || (!TUTTI_ON_GPU && !block_.pass.may_yield)) return Outcome::yielded;
    }
  }

  Block& block_;
  const Work& work_;
  int stripe_;
  Domain& domain_;
  Exchange& exchange_;
  LaneMask unread_ = 0;  // the peers whose processes could not be read
};

}  // namespace tutti::kernels
