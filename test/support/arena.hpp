// Guarded device buffers, carved from one allocation so that making one never waits for the device.
//
// The host keeps an image of the arena. A test writes its inputs there and uploads it, changes it to what the
// calls should leave, and compares. That checks results, inputs and guards at once, with two copies.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gpu/device.hpp"

namespace tutti::test {

struct Buffer {
  std::byte* data = nullptr;  // on the device
  std::span<std::byte> image;

  [[nodiscard]] Buffer part(std::size_t offset, std::size_t bytes) const {
    return {data + offset, image.subspan(offset, bytes)};
  }
};

class Arena {
 public:
  // What a buffer takes beyond its bytes, at most.
  static constexpr std::size_t kOverhead = 192;

  Arena(gpu::Device& device, std::size_t bytes);

  // The buffer starts `shift` bytes, less than 64, past an aligned address. `name` is for a report.
  Buffer carve(std::size_t bytes, std::size_t shift, std::function<std::string()> name);
  // Moves an arena that has no buffers to other memory of its size, and returns that.
  std::span<std::byte> move_to(std::shared_ptr<gpu::Memory> memory);
  // Forgets every buffer.
  void clear();

  void upload();
  // Makes the image of one buffer what the device holds.
  void download(const Buffer& buffer);
  // Says where the device differs from the image. Empty if nowhere.
  [[nodiscard]] std::string differences();

 private:
  struct Piece {
    std::size_t offset;
    std::size_t bytes;
    std::function<std::string()> name;
  };

  [[nodiscard]] std::string describe(std::size_t offset) const;

  gpu::Device& device_;
  std::size_t capacity_;
  std::shared_ptr<gpu::Memory> memory_;
  // Arrays, so that pages which no test reaches are never touched.
  std::unique_ptr<std::byte[]> image_;
  std::unique_ptr<std::byte[]> found_;
  std::vector<Piece> pieces_;
  std::size_t used_ = 0;
};

}  // namespace tutti::test
