#include "support/arena.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"

namespace tutti::test {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kGuardBytes = 32;  // at least, on each side

std::string hex(const std::byte* bytes) {
  std::string text;
  for (int i = 0; i < 16; ++i) text += fmt::format(" {:02x}", static_cast<int>(bytes[i]));
  return text;
}

}  // namespace

Arena::Arena(gpu::Device& device, std::size_t bytes)
    : device_(device),
      capacity_(bytes),
      memory_(device.allocate(bytes, gpu::MemoryKind::device)),
      image_(new std::byte[bytes + kGuardBytes]),
      found_(new std::byte[bytes + kGuardBytes]) {}

std::span<std::byte> Arena::move_to(std::shared_ptr<gpu::Memory> memory) {
  memory_ = std::move(memory);
  return {memory_->data(), capacity_};
}

Buffer Arena::carve(std::size_t bytes, std::size_t shift, std::function<std::string()> name) {
  const std::size_t start = (used_ + kGuardBytes + kAlignment - 1) / kAlignment * kAlignment + shift;
  const std::size_t end = start + bytes + kGuardBytes;
  if (end > capacity_) fail(Status::internal_error, "no room in the arena for {}", name());

  // Guards differ from place to place, so that one copied over another shows.
  const auto guard = [&](std::size_t from, std::size_t to) {
    for (std::size_t at = from; at < to; ++at) image_[at] = static_cast<std::byte>(at % 241 + 7);
  };
  guard(used_, start);
  guard(start + bytes, end);
  used_ = end;
  pieces_.push_back({start, bytes, std::move(name)});
  return {memory_->data() + start, {&image_[start], bytes}};
}

void Arena::clear() {
  pieces_.clear();
  used_ = 0;
}

void Arena::upload() {
  if (used_ > 0) device_.copy_now(memory_->data(), image_.get(), used_);
}

void Arena::download(const Buffer& buffer) {
  if (!buffer.image.empty()) device_.copy_now(buffer.image.data(), buffer.data, buffer.image.size());
}

std::string Arena::differences() {
  if (used_ == 0) return {};
  device_.copy_now(found_.get(), memory_->data(), used_);
  if (std::memcmp(found_.get(), image_.get(), used_) == 0) return {};
  return describe(std::mismatch(&found_[0], &found_[used_], &image_[0]).first - &found_[0]);
}

std::string Arena::describe(std::size_t offset) const {
  const Piece& piece = *std::find_if(pieces_.begin(), pieces_.end(), [&](const Piece& candidate) {
    return offset < candidate.offset + candidate.bytes + kGuardBytes;
  });
  const auto relative = [&](std::size_t at) { return static_cast<std::ptrdiff_t>(at - piece.offset); };
  std::size_t wrong = 0;
  std::size_t last = offset;
  for (std::size_t at = offset; at < piece.offset + piece.bytes + kGuardBytes; ++at) {
    if (found_[at] == image_[at]) continue;
    ++wrong;
    last = at;
  }
  const bool inside = offset >= piece.offset && last < piece.offset + piece.bytes;
  const std::size_t shown = offset < piece.offset ? offset : offset - (offset - piece.offset) % 8;
  return fmt::format(
      "{}\n  {} of its {} bytes are wrong, from byte {} to byte {}{}\n  from byte {}:\n"
      "    found   {}\n    expected{}",
      piece.name(), wrong, piece.bytes, relative(offset), relative(last), inside ? "" : ", guards included",
      relative(shown), hex(&found_[shown]), hex(&image_[shown]));
}

}  // namespace tutti::test
