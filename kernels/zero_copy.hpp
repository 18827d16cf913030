// Zero copy: each chunk's owner reads the givers' buffers and writes the getters', so every byte is read
// once and written once.
//
// Ranks first say whether they offer their buffers. One that does not goes on to two shots at once, and the
// others follow when they hear of it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/two_shot.hpp"

namespace tutti::kernels {

// How long a failed rank waits for peers that are at work on its buffers. An abort may take a second.
inline constexpr std::uint64_t kLingerMilliseconds = 400;

class ZeroCopy {
 public:
  TUTTI_INLINE ZeroCopy(Block& block, const Work& work, int lane) : block_(block), work_(work), lane_(lane) {}

  TUTTI_INLINE Outcome advance(Combination& combination) const {
    std::uint8_t& phase = block_.state.phase;
    if (phase == kFresh) {
      const bool offers =
          work_.may_offer && work_.input_reach != kUnreachable && work_.output_reach != kUnreachable;
      post_scalar(block_, work_);
      if (work_.may_offer) announce(offers ? Offer::buffers : Offer::none);
      block_.note_news();
      phase = offers ? +kOffered : +TwoShot::kStaged;
    }
    Outcome outcome = Outcome::done;
    if (phase == kOffered) {
      outcome = await_ranks(block_, work_,
                            [&](int peer) { return has_answer(peer) && has_scalar(block_, work_, peer); });
      if (outcome == Outcome::done) phase = block_.threads.all(aim()) ? +kCombined : +TwoShot::kStaged;
      if (phase == kCombined) {
        combination = combination_of(block_, work_, has_one_getter() ? 1 : block_.ranks, own_share().bytes);
        return Outcome::combine;
      }
    }
    if (phase >= TwoShot::kStaged) return TwoShot(block_, work_, lane_).advance(combination);
    if (phase == kCombined) {
      signal_peers(block_, work_.collective != Collective::reduce_scatter);
      phase = kSignalled;
    }
    if (phase == kSignalled)
      outcome = await_ranks(block_, work_, [&](int peer) { return has_signalled(block_, peer); });
    if (outcome == Outcome::failed) withdraw();
    return outcome;
  }

 private:
  enum Phase : std::uint8_t { kFresh, kOffered, kCombined, kSignalled };

  [[nodiscard]] TUTTI_INLINE Range own_share() const {
    return owned_share(work_, block_.rank, block_.ranks, lane_);
  }

  TUTTI_INLINE void announce(Offer offer) const {
    one_each(block_.threads, block_.ranks, [&](int peer) {
      if (peer == block_.rank) return;
      post(mailbox_of(block_, peer).headers[block_.state.epoch % 2][block_.rank],
           {block_.state.hash, static_cast<std::uint32_t>(offer),
            block_.address_for(peer, work_.input, work_.input_reach),
            block_.address_for(peer, work_.output, work_.output_reach)},
           block_.state.epoch);
    });
  }

  // Kernel boundaries have published the peers' inputs. The acquire drops this side's stale cache lines.
  [[nodiscard]] TUTTI_INLINE bool has_notice(int peer) const {
    Notice& notice = block_.scratch.notices[peer];
    if (peer != block_.rank)
      return read_notice<true>(block_, mailbox_of(block_, block_.rank).headers, peer, notice);
    notice = {0, static_cast<std::uint32_t>(Offer::buffers),
              block_.address_for(peer, work_.input, kSameAddress),
              block_.address_for(peer, work_.output, kSameAddress)};
    return true;
  }

  [[nodiscard]] TUTTI_INLINE Offer offer_of(int peer) const {
    return static_cast<Offer>(block_.scratch.notices[peer].form);
  }
  [[nodiscard]] TUTTI_INLINE bool has_answer(int peer) const {
    return has_notice(peer) && offer_of(peer) != Offer::withdrawn;
  }

  [[nodiscard]] TUTTI_INLINE bool has_one_getter() const {
    return work_.collective == Collective::reduce || work_.collective == Collective::reduce_scatter;
  }

  // Fills in the operands, and returns whether the ranks that this thread looks after have all offered.
  [[nodiscard]] TUTTI_INLINE bool aim() const {
    const Range own = own_share();
    Operands& operands = block_.scratch.operands;
    return from_all(block_, [&](int peer) {
      const Notice& notice = block_.scratch.notices[peer];
      const int distance = peer >= block_.rank ? peer - block_.rank : peer - block_.rank + block_.ranks;
      if (gives(work_, peer, block_.rank))
        operands.sources[reduces(work_.collective) ? peer : 0] = as_pointer(notice.first + own.input);
      if (gets(work_, peer, block_.rank))
        operands.destinations[has_one_getter() ? 0 : distance] = as_pointer(notice.second + own.output);
      return offer_of(peer) == Offer::buffers;
    });
  }

  // The application may free its buffers once this rank has failed, so no peer may start on them later, and
  // those that have started get time to finish. A peer that is slower still finds no signal, and so fails
  // too.
  TUTTI_INLINE void withdraw() const {
    announce(Offer::withdrawn);
    if (block_.state.phase == kSignalled) {
      --block_.state.round;
      one_each(block_.threads, block_.ranks, [&](int peer) {
        store_word(&mailbox_of(block_, peer).signals[block_.state.round % 2][block_.rank].word, 0);
      });
    }
    ++block_.state.round;
    release_fence();
    // A peer starts only once every rank has offered, and acts on no offer that it saw long ago.
    if (!block_.linger(2, [&] { return from_all(block_, [&](int peer) { return has_notice(peer); }); }))
      return;
    block_.linger(kLingerMilliseconds, [&] {
      return from_all(block_, [&](int peer) { return has_signalled(block_, peer) || !has_answer(peer); });
    });
  }

  Block& block_;
  const Work& work_;
  int lane_;
};

}  // namespace tutti::kernels
