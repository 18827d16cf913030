// Where settings come from: the environment and the configuration files.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {

// In order of precedence.
inline constexpr std::array<std::string_view, 3> kSettingPrefixes{"TUTTI_", "NCCL_", "RCCL_"};

struct Assignment {
  std::string name;    // starts with one of the prefixes
  std::string value;   // never empty, since empty means unset
  std::string origin;  // "environment" or "PATH:LINE"
};

struct Source {
  std::vector<Assignment> assignments;
  std::vector<std::string> problems;

  [[nodiscard]] const Assignment* find(std::string_view name) const;
};

// The names of the variable that points to the configuration file, which only the environment can set.
inline constexpr std::array<std::string_view, 3> kFileVariables{"TUTTI_CONF_FILE", "NCCL_CONF_FILE",
                                                                "RCCL_CONF_FILE"};

// The environment, the user's file and the system's file, in that order.
std::vector<Source> read_sources();

// The assignments in the bytes of the file at `path`.
Source parse_configuration(std::string_view bytes, std::string_view path);

}  // namespace tutti
