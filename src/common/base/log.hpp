// The log, with the levels, subsystems and line prefixes that NCCL's operators search for.
#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace tutti::log {

enum class Level { none, version, warn, info, trace };
enum class Subsystem { init, coll, p2p, shm, net, graph, tuning, env, alloc, proxy, bootstrap, reg };

bool enabled(Level level, Subsystem subsystem);
void write(Level level, std::string_view text);
void write_alert(std::string_view text);

template <class... Args>
void info(Subsystem subsystem, fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::info, subsystem)) write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

// Logged from NCCL_DEBUG=WARN on.
template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::warn, Subsystem::init)) {
    write(Level::warn, fmt::format(format, std::forward<Args>(args)...));
  }
}

// A warning that reaches stderr whatever the level.
template <class... Args>
void alert(fmt::format_string<Args...> format, Args&&... args) {
  write_alert(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tutti::log
