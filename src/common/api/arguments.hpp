// Checks that several functions share. `name` is the argument's name in the public header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.hpp"
#include "gpu/device.hpp"

namespace tutti::api {

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Status::invalid_argument, "{} is null", name);
  return *pointer;
}

inline void check_at_least(int value, int least, const char* name) {
  if (value < least) fail(Status::invalid_argument, "{} is {}, but must be at least {}", name, value, least);
}

inline void check_below(int value, int end, const char* name) {
  if (value < 0 || value >= end) {
    fail(Status::invalid_argument, "{} is {}, but must be from 0 to {}", name, value, end - 1);
  }
}

// For a struct that begins with its size and a magic number.
template <class Struct>
void check_initialized(const Struct& given, std::size_t least_size, unsigned magic, const char* name,
                       const char* initializer) {
  if (given.size < least_size || given.magic != magic) {
    fail(Status::invalid_argument, "{} was not initialized with {}", name, initializer);
  }
}

// An empty buffer may be anywhere.
void check_buffer(gpu::Device& device, const void* address, std::size_t bytes, const char* name);

}  // namespace tutti::api
