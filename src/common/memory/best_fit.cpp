#include "memory/best_fit.hpp"

#include <iterator>

namespace tutti::memory {

void BestFit::add_block(std::uintptr_t start, std::size_t bytes) { add_free(start, bytes, true); }

bool BestFit::remove_block(std::uintptr_t start) {
  const auto piece = pieces_.find(start);
  if (piece->second.entry || continues_block(std::next(piece))) return false;
  free_.erase({piece->second.bytes, start});
  pieces_.erase(piece);
  return true;
}

std::optional<std::uintptr_t> BestFit::take(std::size_t bytes) {
  const auto best = free_.lower_bound({bytes, 0});
  if (best == free_.end()) return std::nullopt;
  const auto [room, start] = *best;
  if (room > bytes) add_free(start + bytes, room - bytes, false);
  Piece& piece = pieces_.at(start);
  piece.bytes = bytes;
  piece.entry = free_.extract(best);
  return start;
}

std::size_t BestFit::give_back(std::uintptr_t start) noexcept {
  auto piece = pieces_.find(start);
  if (piece == pieces_.end() || !piece->second.entry) return 0;
  const std::size_t bytes = piece->second.bytes;
  FreePieces::node_type entry = std::exchange(piece->second.entry, {});

  if (const auto after = std::next(piece); continues_block(after) && !after->second.entry) {
    free_.erase({after->second.bytes, after->first});
    piece->second.bytes += after->second.bytes;
    pieces_.erase(after);
  }
  if (continues_block(piece) && !std::prev(piece)->second.entry) {
    const auto before = std::prev(piece);
    free_.erase({before->second.bytes, before->first});
    before->second.bytes += piece->second.bytes;
    pieces_.erase(piece);
    piece = before;
  }
  entry.value() = {piece->second.bytes, piece->first};
  free_.insert(std::move(entry));
  return bytes;
}

// Whichever allocation fails, nothing has changed.
std::size_t BestFit::free_bytes() const {
  std::size_t total = 0;
  for (const auto& [bytes, start] : free_) total += bytes;
  return total;
}

void BestFit::add_free(std::uintptr_t start, std::size_t bytes, bool starts_block) {
  FreePieces entry{{bytes, start}};
  pieces_.emplace(start, Piece{bytes, starts_block, {}});
  free_.merge(entry);
}

bool BestFit::continues_block(Pieces::const_iterator piece) const {
  return piece != pieces_.end() && !piece->second.starts_block;
}

}  // namespace tutti::memory
