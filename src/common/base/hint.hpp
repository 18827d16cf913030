// What NCCL_ALGO or NCCL_PROTO leaves to choose from, for each collective.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "abi/types.hpp"

namespace tutti {

// Bit i stands for the choice of value i + 1, as 0 is `automatic`. The empty set restricts nothing.
using ChoiceSet = std::uint8_t;
using ChoiceSets = std::array<ChoiceSet, static_cast<std::size_t>(Collective::receive) + 1>;

// It is trivially copyable, so that ranks can compare their hints and adopt rank 0's.
template <class Choice>
class Hint {
 public:
  constexpr Hint() = default;
  constexpr explicit Hint(const ChoiceSets& sets) : sets_(sets) {}
  // Forces one choice on every collective.
  constexpr Hint(Choice choice) { sets_.fill(set_of(choice)); }  // NOLINT(google-explicit-constructor)

  [[nodiscard]] constexpr bool allows(Collective collective, Choice choice) const {
    return set_for(collective) == 0 || (set_for(collective) & set_of(choice)) != 0;
  }

  // The one choice that is left, or `automatic` if there are several.
  [[nodiscard]] constexpr Choice forced(Collective collective) const {
    const ChoiceSet set = set_for(collective);
    return std::has_single_bit(set) ? static_cast<Choice>(std::bit_width(set)) : Choice::automatic;
  }

  [[nodiscard]] constexpr Hint without(Choice choice) const {
    Hint rest = *this;
    for (ChoiceSet& set : rest.sets_) set &= ~set_of(choice);
    return rest;
  }

  // The choice that is forced on every collective, or `automatic`.
  constexpr operator Choice() const {  // NOLINT(google-explicit-constructor)
    const Choice choice = forced(Collective::all_reduce);
    return sets_ == Hint(choice).sets_ ? choice : Choice::automatic;
  }

  [[nodiscard]] constexpr const ChoiceSets& sets() const { return sets_; }

 private:
  static constexpr ChoiceSet set_of(Choice choice) { return (1U << static_cast<unsigned>(choice)) >> 1U; }
  [[nodiscard]] constexpr ChoiceSet set_for(Collective collective) const {
    return sets_[static_cast<std::size_t>(collective)];
  }

  ChoiceSets sets_{};
};

}  // namespace tutti
