#include "transport/net/socket/frames.hpp"

#include <algorithm>
#include <cstring>

namespace tutti::transport::socket {
namespace {

// A write stops at the frame that passes this, so that the reader works on it while the next is written.
constexpr std::size_t kWriteBytes = 1 << 20;

}  // namespace

std::array<iovec, 2> FrameReader::room() {
  return {{{missing_.data(), missing_.size()}, {buffer_.data() + buffered_, buffer_.size() - buffered_}}};
}

void FrameReader::fill(std::size_t bytes, FrameSink& sink) {
  const std::size_t in_place = std::min(bytes, missing_.size());
  if (in_place > 0) advance(in_place, sink);

  std::span<const std::byte> rest(buffer_.data(), buffered_ + bytes - in_place);
  while (rest.size() >= sizeof(Frame)) {
    std::memcpy(&frame_, rest.data(), sizeof(Frame));
    rest = rest.subspan(sizeof(Frame));
    missing_ = sink.begin(frame_);
    const std::size_t early = std::min(rest.size(), missing_.size());
    std::copy_n(rest.data(), early, missing_.data());
    rest = rest.subspan(early);
    advance(early, sink);
  }
  std::memmove(buffer_.data(), rest.data(), rest.size());
  buffered_ = rest.size();
}

void FrameReader::feed(std::span<const std::byte> bytes, FrameSink& sink) {
  while (!bytes.empty()) {
    const iovec place = room()[missing_.empty() ? 1 : 0];
    const std::size_t size = std::min(bytes.size(), place.iov_len);
    std::memcpy(place.iov_base, bytes.data(), size);
    bytes = bytes.subspan(size);
    fill(size, sink);
  }
}

void FrameReader::divert(std::span<const std::byte> from, std::byte* to) noexcept {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(missing_.data()) - reinterpret_cast<std::uintptr_t>(from.data());
  if (offset < from.size()) missing_ = {to + offset, missing_.size()};
}

void FrameReader::advance(std::size_t bytes, FrameSink& sink) {
  missing_ = missing_.subspan(bytes);
  if (missing_.empty()) sink.finish(frame_);
}

std::span<iovec> FrameWriter::next(std::span<iovec> pieces) {
  std::size_t count = 0;
  std::size_t skip = done_;
  const auto add = [&](std::span<const std::byte> bytes) {
    const std::size_t skipped = std::min(skip, bytes.size());
    skip -= skipped;
    if (skipped < bytes.size())
      pieces[count++] = {const_cast<std::byte*>(bytes.data()) + skipped, bytes.size() - skipped};
  };
  std::size_t total = 0;
  for (const Item& item : items_) {
    if (count + 2 > pieces.size() || total >= done_ + kWriteBytes) break;
    add(std::as_bytes(std::span(&item.frame, 1)));
    add(item.data);
    total += size_of(item);
  }
  return pieces.first(count);
}

}  // namespace tutti::transport::socket
