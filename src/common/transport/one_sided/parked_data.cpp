#include "transport/one_sided/parked_data.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tutti::transport {

// The data overwrites the pieces that it meets, and the gaps between them become new pieces.
void ParkedData::add(std::uintptr_t address, std::span<const std::byte> data) {
  const std::lock_guard lock(mutex_);
  while (!data.empty()) {
    const auto next = first_in({address, address + data.size()});
    std::size_t bytes = data.size();
    if (next != pieces_.end() && next->first <= address) {
      const std::span old = std::span(next->second).subspan(address - next->first);
      bytes = std::min(bytes, old.size());
      std::ranges::copy(data.first(bytes), old.begin());
    } else {
      if (next != pieces_.end()) bytes = next->first - address;
      pieces_.try_emplace(address, data.data(), data.data() + bytes);
    }
    address += bytes;
    data = data.subspan(bytes);
  }
}

std::optional<ParkedData::Piece> ParkedData::take(Range range) {
  const std::lock_guard lock(mutex_);
  const auto found = first_in(range);
  if (landing_ || found == pieces_.end()) return std::nullopt;
  Piece piece = {found->first, std::move(found->second)};
  pieces_.erase(found);
  landing_ = {piece.address, piece.address + piece.data.size()};
  return piece;
}

void ParkedData::note_landed() {
  const std::lock_guard lock(mutex_);
  landing_.reset();
}

bool ParkedData::has_any(Range range) {
  const std::lock_guard lock(mutex_);
  return first_in(range) != pieces_.end() ||
         (landing_ && landing_->begin < range.end && range.begin < landing_->end);
}

void ParkedData::clear() {
  const std::lock_guard lock(mutex_);
  pieces_.clear();
}

ParkedData::Pieces::iterator ParkedData::first_in(Range range) {
  const auto next = pieces_.upper_bound(range.begin);
  if (next != pieces_.begin()) {
    const auto before = std::prev(next);
    if (range.begin - before->first < before->second.size()) return before;
  }
  return next != pieces_.end() && next->first < range.end ? next : pieces_.end();
}

}  // namespace tutti::transport
