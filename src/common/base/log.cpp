#include "base/log.hpp"

#include <cstdio>

namespace tutti::log {

bool enabled(Level /*level*/, Subsystem /*subsystem*/) { return false; }
void write(Level /*level*/, std::string_view text) { fmt::print("{}\n", text); }
void write_alert(std::string_view text) { fmt::print(stderr, "NCCL WARN {}\n", text); }

}  // namespace tutti::log
