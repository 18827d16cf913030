#include "schedule/pipeline.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "abi/shares.hpp"

namespace tutti::schedule {
namespace {

// The turns that a hop inside a host gets. Each turn puts at most two slices on such a link.
constexpr int kTurnsInside = 2;
static_assert(2 * (kTurnsInside + 1) <= Fan::kMostInFlight);

int signed_distance(Phase phase, int hosts_away) { return phase == Phase::sums ? -hosts_away : hosts_away; }

}  // namespace

Pipeline::Pipeline(const Fan& across, Collective collective)
    : across_(across), slack_(across.size()), starts_(2 * across.size() - 1) {
  const int hosts = across.size();
  std::vector<Phase> phases;
  if (reduces(collective)) phases.push_back(Phase::sums);
  if (collective != Collective::reduce_scatter) phases.push_back(Phase::spreads);
  while (slack_ > 0 && most_in_flight(phases) > Fan::kMostInFlight) --slack_;

  // A hop adds as much to the time and to the signed distance of each slice on its link, so both ends of the
  // link sort them alike.
  std::vector<std::tuple<int, int, int>> turns;  // the time in a round, the signed distance and the round
  const auto add_turn = [&](Phase phase, int away) {
    const int time = time_of(phase, away);
    turns.emplace_back(time % hosts, signed_distance(phase, away), time / hosts);
  };
  add_turn(Phase::owns, 0);
  for (const Phase phase : phases) {
    for (int away = 1; away < hosts; ++away) add_turn(phase, away);
  }
  std::ranges::sort(turns);
  turns_ = static_cast<int>(turns.size());
  int first = INT32_MAX;
  for (int turn = 0; const auto& [time, distance, round] : turns) {
    int& start = starts_[hosts - 1 + distance];
    start = round * turns_ + turn++;
    first = std::min(first, start);
  }
  for (int& start : starts_) start += (reduces(collective) ? kTurnsInside : 0) - first;
}

// The owner's time is late enough for no other to be negative.
int Pipeline::time_of(Phase phase, int hosts_away) const {
  const int hosts = across_.size();
  return hosts * (hosts + 1) + signed_distance(phase, hosts_away + slack_ * across_.depth_of(hosts_away));
}

// On any link between hosts, if all ranks move in step.
int Pipeline::most_in_flight(const std::vector<Phase>& phases) const {
  const int hosts = across_.size();
  std::map<int, std::vector<int>> by_stride;  // the slices on the link at each time of a round
  for (int away = 1; away < hosts; ++away) {
    const int parent = across_.parent(away);
    std::vector<int>& slices = by_stride.try_emplace(away - parent, hosts).first->second;
    for (const Phase phase : phases) {
      const auto [sent, taken] = std::minmax({time_of(phase, parent), time_of(phase, away)});
      for (int time = sent; time <= taken; ++time) ++slices[time % hosts];
    }
  }
  int most = 0;
  for (const auto& [stride, slices] : by_stride) most = std::max(most, std::ranges::max(slices));
  return most;
}

Pipeline::Position Pipeline::position(Phase phase, int hosts_away, bool off_rail) const {
  const int start = starts_[across_.size() - 1 + signed_distance(phase, hosts_away)] +
                    (off_rail ? signed_distance(phase, kTurnsInside) : 0);
  return {start % turns_, start / turns_};
}

int Pipeline::longest_lag() const { return (std::ranges::max(starts_) + kTurnsInside) / turns_; }

}  // namespace tutti::schedule
