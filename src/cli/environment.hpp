// Environment variables: reading this process's, and composing a child's.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace tutti::cli {

// What a child gets on top of this process's variables.
using Environment = std::map<std::string, std::string>;

// An empty variable counts as unset.
std::optional<std::string> variable(const char* name);

// Gives the child `value` unless the user or `environment` has chosen another.
void suggest(Environment& environment, const char* name, const std::string& value);

}  // namespace tutti::cli
