// The fields of ncclConfig_t that have an effect.
#pragma once

#include <string>

#include "base/settings.hpp"
#include "nccl.h"

namespace tutti::api {

struct Config {
  bool blocking = true;
  int min_channels = 0;  // 0 is unset
  int max_channels = 0;
  bool wants_no_blocks = false;
  bool avoids_multicast = false;
  std::string net;
  std::string name;

  // Takes the struct of any NCCL version, and reads nothing beyond its size. Null gives `fallback`.
  static Config parse(const ncclConfig_t* given, const Config& fallback);

  // As in NCCL, what the operator has set wins over what the program asks for.
  [[nodiscard]] Settings applied_to(Settings settings) const;
};

}  // namespace tutti::api
