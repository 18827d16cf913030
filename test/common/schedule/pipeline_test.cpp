// The order of a pipeline's turns, for every tree between hosts. The proofs reach only some of those.
#include "schedule/pipeline.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "abi/shares.hpp"
#include "schedule/layout.hpp"

namespace tutti::schedule {
namespace {

using Moment = std::pair<int, int>;  // a round, and a turn in it

struct Slice {
  Moment sent;
  Moment taken;
};

// By each link's stride, what it carries in enough rounds to fill the pipeline, in the order of sending.
std::map<int, std::vector<Slice>> traffic_of(const Fan& across, Collective collective) {
  const Pipeline pipeline(across, collective);
  std::map<int, std::vector<Slice>> links;
  for (int round = 0, rounds = pipeline.longest_lag() + 2; round < rounds; ++round) {
    const auto moment = [&](Phase phase, int away) {
      const Pipeline::Position position = pipeline.position(phase, away, false);
      return Moment(round + position.lag, position.turn);
    };
    for (int away = 1; away < across.size(); ++away) {
      const int parent = across.parent(away);
      std::vector<Slice>& link = links[away - parent];
      if (reduces(collective)) link.push_back({moment(Phase::sums, away), moment(Phase::sums, parent)});
      if (collective != Collective::reduce_scatter)
        link.push_back({moment(Phase::spreads, parent), moment(Phase::spreads, away)});
    }
  }
  for (auto& [stride, link] : links) std::ranges::sort(link, {}, &Slice::sent);
  return links;
}

void expect_sound(const std::vector<Slice>& link) {
  ASSERT_TRUE(std::ranges::is_sorted(link, {}, &Slice::taken));
  for (std::size_t index = 0; index < link.size(); ++index) {
    ASSERT_LT(link[index].sent, link[index].taken);
    if (index + kStepSlots >= link.size()) continue;
    ASSERT_LT(link[index].taken, link[index + kStepSlots].sent) << "the slots are too few";
  }
}

TEST(Pipeline, BothEndsOfEveryLinkTakeItsSlicesInOneOrderAndWithinItsSlots) {
  for (int hosts = 2; hosts <= 128; ++hosts) {
    for (int radix = 2; radix <= hosts; ++radix) {
      // No job has a wider tree.
      if (hosts > 16 && Fan(hosts, radix).strides().size() > 7) continue;
      for (const Collective collective :
           {Collective::all_reduce, Collective::reduce_scatter, Collective::all_gather}) {
        for (const auto& [stride, link] : traffic_of({hosts, radix}, collective)) {
          ASSERT_NO_FATAL_FAILURE(expect_sound(link))
              << name_of(collective) << " on " << hosts << " hosts, radix " << radix << ", stride " << stride;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tutti::schedule
