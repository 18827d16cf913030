// An owned file descriptor.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/error.hpp"

namespace tutti {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  [[nodiscard]] Descriptor duplicate() const {
    Descriptor copy(::fcntl(number_, F_DUPFD_CLOEXEC, 0));
    if (!copy) fail_errno("cannot duplicate descriptor {}", number_);
    return copy;
  }

 private:
  int number_ = -1;
};

}  // namespace tutti
