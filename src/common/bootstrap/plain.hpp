// Sends plain structs through a mesh.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "base/error.hpp"
#include "bootstrap/mesh.hpp"

namespace tutti::bootstrap {

template <class T>
Bytes to_bytes(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  const auto bytes = std::as_bytes(std::span(&value, 1));
  return {bytes.begin(), bytes.end()};
}

template <class T>
T from_bytes(std::span<const std::byte> bytes, int sender) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (bytes.size() != sizeof(T))
    fail(Status::remote_error, "rank {} sent {} bytes where {} were due", sender, bytes.size(), sizeof(T));
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

template <class T>
std::vector<T> all_gather(Mesh& mesh, const T& mine) {
  std::vector<T> all;
  for (const Bytes& bytes : mesh.all_gather(to_bytes(mine)))
    all.push_back(from_bytes<T>(bytes, static_cast<int>(all.size())));
  return all;
}

}  // namespace tutti::bootstrap
