// Measured switch points, which replace the built-in ones.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/settings.hpp"

namespace tutti::schedule {

enum class Choice : std::uint8_t { one_shot, two_shot, ring, tree, hierarchical };

struct ChoiceTraits {
  const char* name;  // tune files store it
  AlgorithmChoice algorithm;
};

// In the order of Choice.
inline constexpr std::array<ChoiceTraits, 5> kChoices{{
    {"one_shot", AlgorithmChoice::direct},
    {"two_shot", AlgorithmChoice::direct},
    {"ring", AlgorithmChoice::ring},
    {"tree", AlgorithmChoice::tree},
    {"hierarchical", AlgorithmChoice::hierarchical},
}};

constexpr const ChoiceTraits& traits_of(Choice choice) {
  return kChoices.at(static_cast<std::size_t>(choice));
}

// The calls from the end of the stretch before, up to a size.
struct Stretch {
  static constexpr std::uint64_t kEndless = UINT64_MAX;

  Choice choice = Choice::ring;
  std::uint64_t last_bytes = kEndless;  // of the call's count

  bool operator==(const Stretch&) const = default;
};

// The stretches of a collective ascend, and the last is endless.
using Tuning = std::map<Collective, std::vector<Stretch>>;

inline std::optional<Choice> tuned_choice(const Tuning& tuning, Collective collective, std::uint64_t bytes) {
  const auto found = tuning.find(collective);
  if (found == tuning.end()) return std::nullopt;
  auto stretch = found->second.begin();
  while (stretch->last_bytes < bytes) ++stretch;
  return stretch->choice;
}

}  // namespace tutti::schedule
