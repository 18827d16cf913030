#include "bootstrap/wire/codec.hpp"

namespace tutti::bootstrap {

void append(Bytes& bytes, ByteView more) { bytes.insert(bytes.end(), more.begin(), more.end()); }

Writer& Writer::put_raw(ByteView bytes) {
  append(bytes_, bytes);
  return *this;
}

Writer& Writer::put_sized(ByteView bytes) {
  return put(static_cast<std::uint32_t>(bytes.size())).put_raw(bytes);
}

int Reader::get_index(int end) {
  const auto index = get<std::int32_t>();
  if (index < 0 || index >= end) fail(Status::remote_error, "a peer sent index {} of {}", index, end);
  return index;
}

ByteView Reader::get_raw(std::size_t size) {
  if (size > rest_.size()) fail(Status::remote_error, "a peer sent a message that ends early");
  const ByteView bytes = rest_.first(size);
  rest_ = rest_.subspan(size);
  return bytes;
}

ByteView Reader::get_sized(std::size_t limit) {
  const auto size = get<std::uint32_t>();
  if (size > limit) fail(Status::remote_error, "a peer sent {} bytes where {} are allowed", size, limit);
  return get_raw(size);
}

std::string Reader::get_text(std::size_t limit) {
  const ByteView bytes = get_sized(limit);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace tutti::bootstrap
