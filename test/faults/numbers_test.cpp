// The numbers that collective libraries tend to get wrong, and reproducible mode.
#include <algorithm>
#include <cstring>

#include "faults/stages.hpp"
#include "support/random.hpp"
#include "support/trial.hpp"

namespace tutti::test {
namespace {

using Numbers = OnStage;

// All-reduces one value of each rank, as one element and as many.
void expect_reduction(Team& team, const Type& type, Op op, std::span<const Bits> inputs, Bits wanted) {
  Rank& self = team.ranks().front();
  for (const std::size_t count : {1, 20'001}) {
    self.arena.clear();
    const Buffer buffer = self.arena.carve(count * type.bytes, 0, [&] { return type.name; });
    const auto fill = [&](Bits bits) {
      for (std::size_t i = 0; i < count; ++i) std::memcpy(&buffer.image[i * type.bytes], &bits, type.bytes);
    };
    fill(inputs[self.index]);
    self.arena.upload();
    TUTTI_MUST(ncclAllReduce(buffer.data, buffer.data, count, type.code, static_cast<ncclRedOp_t>(op),
                             self.comms.front(), self.api_stream()));
    team.settle();
    fill(wanted);
    EXPECT_EQ(self.arena.differences(), "") << "operator " << static_cast<int>(op);
  }
}

TEST_P(Numbers, AnIntegerAverageIsExactAndRoundsTowardZero) {
  play({.ranks = 3}, [](Team& team) {
    constexpr Bits kHuge = (Bits{1} << 60) + 1;
    expect_reduction(team, kInt32, Op::avg, {{1, 2, 4}}, 2);
    expect_reduction(team, kInt32, Op::avg, {{-1U, -2U, -4U}}, -2U);
    expect_reduction(team, kInt64, Op::avg, {{kHuge, kHuge, kHuge}}, kHuge);
  });
}

TEST_P(Numbers, MinAndMaxSkipANanOnAnyRank) {
  play({.ranks = 4}, [](Team& team) {
    for (const Type& type : {kFloat16, kFloat32, kFloat64, kBfloat16, kE4m3, kE5m2}) {
      std::array inputs = {encode(type, 1), type.canonical_nan(), encode(type, 3), encode(type, 4)};
      for (int turn = 0; turn < 4; ++turn, std::rotate(inputs.begin(), inputs.begin() + 1, inputs.end())) {
        expect_reduction(team, type, Op::min, inputs, encode(type, 1));
        expect_reduction(team, type, Op::max, inputs, encode(type, 4));
      }
    }
  });
}

TEST_P(Numbers, ANarrowSumRoundsOnceWithinAHostAndAnywhereInReproducibleMode) {
  const char* reproducible = std::get<Path>(GetParam()) >= Path::network ? "1" : "0";
  play({.ranks = 5, .environment = {{"TUTTI_REPRODUCIBLE", reproducible}}}, [](Team& team) {
    for (int holder = 0; holder < 5; ++holder) {
      std::vector<Bits> inputs(5, encode(kBfloat16, 1));
      inputs[holder] = encode(kBfloat16, 256);
      expect_reduction(team, kBfloat16, Op::sum, inputs, encode(kBfloat16, 260));
    }
  });
}

// The reference knows of no path, count or position. REPRODUCIBLE_COUNT=10000000 is the long version.
TEST_P(Numbers, ReproducibleModeGivesTheFoldInRankOrderAtAnyCount) {
  play({.ranks = 5, .environment = {{"TUTTI_REPRODUCIBLE", "1"}}}, [](Team& team) {
    const auto check = [&](const Call& call) {
      Batch batch(team, {call}, 1);
      batch.load();
      batch.enqueue_all();
      batch.check();
    };
    Random random{3};
    for (const Kind kind : kReductions) {
      for (const Type& type : {kBfloat16, kFloat16, kE4m3, kFloat32, kFloat64}) {
        const Op op = random.pick(std::array{Op::sum, Op::sum, Op::prod, Op::avg, Op::premul_sum});
        for (const std::size_t count : {7, 5120, 20'003})
          check({.kind = kind,
                 .count = count,
                 .type = type,
                 .op = op,
                 .root = random.below(5),
                 .values = Values::finite});
      }
    }
    const std::size_t count = setting("REPRODUCIBLE_COUNT", 500'000);
    check({.count = count, .type = kBfloat16, .values = Values::wild});
  });
}

INSTANTIATE_TEST_SUITE_P(, Numbers,
                         testing::ValuesIn(stages(usually({Path::direct, Path::tree, Path::shared_memory,
                                                           Path::network, Path::two_per_host}),
                                                  {Path::direct, Path::network})),
                         name_stage);

}  // namespace
}  // namespace tutti::test
