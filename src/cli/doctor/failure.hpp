// To the doctor an error is a result.
#pragma once

#include <exception>
#include <string>

namespace tutti::cli::doctor {

// The text of what `body` throws, or an empty one.
template <class Body>
std::string failure_of(Body body) {
  try {
    body();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace tutti::cli::doctor
