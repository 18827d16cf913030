// Writes values as little-endian bytes, and reads them back without trusting the writer.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.hpp"

namespace tutti::bootstrap {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

// A type without padding, so that its bytes leak nothing.
template <class T>
concept Plain = std::has_unique_object_representations_v<T>;

template <Plain T>
ByteView bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

inline ByteView bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

void append(Bytes& bytes, ByteView more);

class Writer {
 public:
  template <Plain T>
  Writer& put(const T& value) {
    return put_raw(bytes_of(value));
  }
  Writer& put_raw(ByteView bytes);
  Writer& put_sized(ByteView bytes);
  Writer& put_text(std::string_view text) { return put_sized(bytes_of_text(text)); }

  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  Bytes take() { return std::move(bytes_); }

 private:
  Bytes bytes_;
};

// Throws Status::remote_error for bytes that end early or break a bound.
class Reader {
 public:
  explicit Reader(ByteView bytes) : rest_(bytes) {}

  template <Plain T>
  T get() {
    T value{};
    std::memcpy(&value, get_raw(sizeof(T)).data(), sizeof(T));
    return value;
  }
  // A value from 0 to `end` - 1.
  int get_index(int end);
  ByteView get_raw(std::size_t size);
  ByteView get_sized(std::size_t limit);
  std::string get_text(std::size_t limit);

  [[nodiscard]] ByteView rest() const { return rest_; }

 private:
  ByteView rest_;
};

}  // namespace tutti::bootstrap
