// What the memory tests ask of failures and of child processes.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "base/error.hpp"

namespace tutti::memory {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;

inline testing::AssertionResult fails(const std::function<void()>& action, Status status,
                                      std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const Error& error) {
    bool matches = error.status() == status;
    for (const std::string_view word : words)
      matches &= std::string_view(error.what()).find(word) != word.npos;
    return testing::AssertionResult(matches)
           << "status " << static_cast<int>(error.status()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it succeeded";
}

inline bool holds_in_child(const std::function<bool()>& claim) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(claim() ? 0 : 1);
  int status = -1;
  return child > 0 && ::waitpid(child, &status, 0) == child && status == 0;
}

inline bool is_mapped(std::byte* page) { return ::msync(page, 1, MS_ASYNC) == 0; }

}  // namespace tutti::memory
