#include "cli/environment.hpp"

#include <cstdlib>

namespace tutti::cli {

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here changes it
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void suggest(Environment& environment, const char* name, const std::string& value) {
  if (!variable(name)) environment.emplace(name, value);
}

}  // namespace tutti::cli
