// The calls that travel as lines are a series of shots, in each of which every rank hears once from every
// other. One shot takes one for each slice of a share. Split shots take two: a reduce-scatter and an
// all-gather, which move a fraction of the bytes.
//
// A bundle is many small all-reduces that run as one split shot, with their pieces for chunks. If on any rank
// they depend on each other, the first shot tells all ranks, and one channel then takes the pieces in turn.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/platform.hpp"
#include "kernels/shares.hpp"

namespace tutti::kernels {

// Where a channel is in the shots of a call. It is ChannelState::cursor.
struct ShotCursor {
  std::uint32_t nth;    // of the share, or of the piece
  std::uint32_t piece;  // counts from 1 where a bundle's pieces go in turn, and is else 0

  // What follows the first shot of a bundle, if that has shown it to be tangled.
  static constexpr ShotCursor before_first_piece() { return {~0U, 1}; }
};

// It is empty past the last.
TUTTI_INLINE Range piece_of(const Work& bundle, std::uint32_t index) {
  const auto* pieces = bundle.scalar_is_address ? reinterpret_cast<const Range*>(as_pointer(bundle.scalar))
                                                : reinterpret_cast<const Range*>(&bundle + 1);
  return index < bundle.pieces ? pieces[index] : Range{};
}

class Shot {
 public:
  TUTTI_INLINE Shot(const Work& work, int ranks, int lane, ShotCursor at)
      : work_(work), slice_bytes_(shot_slice_bytes(ranks)), lane_(lane), at_(at) {}

  [[nodiscard]] TUTTI_INLINE Collective collective() const {
    if (!is_split()) return work_.collective;
    return passes_results() ? Collective::all_gather : Collective::reduce_scatter;
  }
  // If so, it reads the output in place of the input.
  [[nodiscard]] TUTTI_INLINE bool passes_results() const { return is_split() && at_.nth % 2 != 0; }
  [[nodiscard]] TUTTI_INLINE bool opens_bundle() const {
    return work_.pieces != 0 && at_.nth == 0 && at_.piece == 0;
  }

  // Of the slice, in each share.
  [[nodiscard]] TUTTI_INLINE std::uint32_t begin() const {
    return (is_split() ? at_.nth / 2 : at_.nth) * slice_bytes_;
  }

  // The receiver's chunk in a reduce-scatter, and else the sender's.
  [[nodiscard]] TUTTI_INLINE Range slice(int chunk) const {
    return share(chunk).slice(begin(), slice_bytes_);
  }

  // Moves `at` to the next shot, and returns whether there is one.
  TUTTI_INLINE bool step(ShotCursor& at) const {
    at = {at_.nth + 1, at_.piece};
    if (at.piece == 0) return (is_split() ? at.nth / 2 : at.nth) * slice_bytes_ < work_.share_bytes;
    if (lane_ != 0) return false;
    if (at.nth * slice_bytes_ >= piece_of(work_, at.piece - 1).bytes) at = {0, at.piece + 1};
    return at.piece <= work_.pieces;
  }

  [[nodiscard]] TUTTI_INLINE Range share(int chunk) const {
    if (work_.pieces == 0)
      return share_of(work_, is_split() || has_chunk_per_rank(work_.collective) ? chunk : 0, lane_);
    return piece_of(work_, at_.piece != 0 ? at_.piece - 1 : chunk * work_.channels + lane_);
  }

 private:
  [[nodiscard]] TUTTI_INLINE bool is_split() const {
    return work_.algorithm == Algorithm::split_shot && at_.piece == 0;
  }

  const Work& work_;
  std::uint32_t slice_bytes_;
  int lane_;
  ShotCursor at_;
};

}  // namespace tutti::kernels
