// What travels on a TCP connection: frames for any of the links between two ranks, each followed by its data.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>

#include "abi/wire.hpp"

namespace tutti::transport::socket {

struct Connection;
class SocketEnd;

// Copying this much takes far longer than handing it to a thread.
inline constexpr std::size_t kLargeBytes = 32 << 10;

// For a receiving end it announces the step's slot. For a sending end the step is credit, and no data
// follows.
struct Frame {
  std::uint32_t end;  // as the rank that reads the frame numbers its ends
  std::uint32_t step;
  kernels::SlotHeader header;
  // A large step may be cut into parts, which take different connections. Each has the whole header.
  std::uint32_t part = 0;
  std::uint32_t last_part = 0;

  // `next_arrival` is the first step that has yet to arrive.
  static Frame credit(std::uint32_t end, std::uint32_t next_step, std::uint32_t next_arrival) {
    return {end, next_step, {.hash = next_arrival}};
  }
  [[nodiscard]] std::uint32_t next_arrival() const { return header.hash; }

  // Where in the slot the frame's data lies.
  [[nodiscard]] std::uint32_t offset() const { return start_of(part); }
  [[nodiscard]] std::uint32_t bytes() const { return start_of(part + 1) - start_of(part); }

 private:
  [[nodiscard]] std::uint32_t start_of(std::uint32_t index) const {
    return static_cast<std::uint32_t>(std::uint64_t{header.bytes} * index / (std::uint64_t{last_part} + 1));
  }
};
static_assert(sizeof(Frame) == 40);

inline constexpr std::uint32_t kMostParts = 8;

// In place of an end: the writer has given up the connections of flow `header.hash` up to generation `step`.
// Nothing more may be taken from them, since what they had will come again.
inline constexpr std::uint32_t kRetirement = ~0U;

class FrameSink {
 public:
  // Checks the frame, and says where its data goes.
  virtual std::span<std::byte> begin(const Frame& frame) = 0;
  virtual void finish(const Frame& frame) = 0;

 protected:
  ~FrameSink() = default;
};

// Data goes straight to its place, but for the little that comes in one read with its frame.
class FrameReader {
 public:
  // Where the stream's next bytes go.
  std::array<iovec, 2> room();
  // Takes the bytes that were put there.
  void fill(std::size_t bytes, FrameSink& sink);
  // Takes the stream's next bytes from elsewhere.
  void feed(std::span<const std::byte> bytes, FrameSink& sink);
  // If the current frame's data goes to a place in `from`, the rest of it goes as far into `to`.
  void divert(std::span<const std::byte> from, std::byte* to) noexcept;

 private:
  void advance(std::size_t bytes, FrameSink& sink);

  Frame frame_{};
  std::span<std::byte> missing_;  // of the frame's data
  std::size_t buffered_ = 0;      // less than a frame, and 0 while data is missing
  std::array<std::byte, 4096> buffer_{};
};

class FrameWriter {
 public:
  struct Item {
    Frame frame;
    std::span<const std::byte> data;
    SocketEnd* source = nullptr;  // the end that sends it, if any
  };

  [[nodiscard]] bool empty() const { return items_.empty(); }
  [[nodiscard]] std::size_t queued_bytes() const { return bytes_ - done_; }
  void push(const Item& item) {
    items_.push_back(item);
    bytes_ += size_of(item);
  }

  // Fills some of `pieces` with the stream's next bytes, and returns those. They stay valid until dropped.
  std::span<iovec> next(std::span<iovec> pieces);

  // Drops the bytes that were written, and calls written(item) for each item that is whole.
  template <class Written>
  void drop(std::size_t bytes, Written written) {
    for (done_ += bytes; !items_.empty() && done_ >= size_of(items_.front()); items_.pop_front()) {
      done_ -= size_of(items_.front());
      bytes_ -= size_of(items_.front());
      written(items_.front());
    }
  }

 private:
  static std::size_t size_of(const Item& item) { return sizeof(Frame) + item.data.size(); }

  std::deque<Item> items_;
  std::size_t bytes_ = 0;  // of all items
  std::size_t done_ = 0;   // of the first
};

}  // namespace tutti::transport::socket
