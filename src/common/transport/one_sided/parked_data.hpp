// Data that has come in messages for a GPU's windows, and waits on the heap until it lands there.
//
// No helper thread can be relied on to copy it: the application may hold the runtime's locks while it waits
// for the very stream that needs the data, and a copy may share that stream's hardware queue. So the stream
// that waits for a signal lands it. Newer data replaces older, so there is never more than the windows hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/immovable.hpp"

namespace tutti::transport {

// Thread-safe. Addresses are the device's.
class ParkedData : Immovable {
 public:
  struct Range {
    std::uintptr_t begin = 0;
    std::uintptr_t end = UINTPTR_MAX;
  };

  // It is no longer than the data of one `add`.
  struct Piece {
    std::uintptr_t address;
    std::vector<std::byte> data;
  };

  void add(std::uintptr_t address, std::span<const std::byte> data);
  // Gives the first piece that reaches into the range. One piece lands at a time, so that older data cannot
  // overwrite newer: until `note_landed` this gives no other.
  std::optional<Piece> take(Range range);
  void note_landed();
  // The piece that is landing counts too.
  [[nodiscard]] bool has_any(Range range);
  // Drops all but that piece.
  void clear();

 private:
  using Pieces = std::map<std::uintptr_t, std::vector<std::byte>>;

  // It needs the mutex.
  Pieces::iterator first_in(Range range);

  std::mutex mutex_;
  Pieces pieces_;  // they do not overlap
  std::optional<Range> landing_;
};

}  // namespace tutti::transport
