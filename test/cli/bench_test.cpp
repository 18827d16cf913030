#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/error.hpp"
#include "cli/bench/pattern.hpp"
#include "cli/bench/results.hpp"
#include "cli/bench/units.hpp"
#include "cli/launcher.hpp"

namespace tutti::cli {
namespace {

std::string random_text(std::mt19937& random, std::string_view alphabet) {
  std::string text(random() % 24, ' ');
  for (char& letter : text) letter = alphabet[random() % alphabet.size()];
  return text.substr(random() % (text.size() + 1));
}

TEST(Sizes, TakeBinarySuffixesInAnyCase) {
  EXPECT_EQ(parse_size("513"), 513);
  EXPECT_EQ(parse_size("8B"), 8);
  for (const char* text : {"4K", "4k", "4kB", "4KiB", "4 KiB"}) EXPECT_EQ(parse_size(text), 4096) << text;
  EXPECT_EQ(parse_size("5G"), 5368709120);
}

TEST(Sizes, AreRefusedRatherThanMisread) {
  for (const char* text : {"", "0", "-1", "K", "1.5M", "4KK", "0x10", "17T", "18446744073709551617"}) {
    EXPECT_THROW(parse_size(text), Error) << text;
  }
}

TEST(Sizes, ReadBackFromTheirTextOrAreRefused) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::size_t size = 0;
    try {
      size = parse_size(random_text(random, "01234567890123456789KMGTiB -"));
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), Status::invalid_argument);
      continue;
    }
    EXPECT_EQ(parse_size(format_size(size)), size);
    ++accepted;
  }
  EXPECT_GT(accepted, 100);
}

TEST(PeerSettings, CanDependOnTheRankCount) {
  const char* text = " A=1 B@2=x=y,z  A@4=2 C= ";
  EXPECT_EQ(parse_settings(text, 2), (Environment{{"A", "1"}, {"B", "x=y,z"}, {"C", ""}}));
  EXPECT_EQ(parse_settings(text, 4), (Environment{{"A", "2"}, {"C", ""}}));
  for (const char* bad : {"A", "=1", "A@=1", "A@x=1", "@2=1"})
    EXPECT_THROW(parse_settings(bad, 2), Error) << bad;
}

TEST(PeerSettings, NeverGiveANameThatTheEnvironmentCannotHold) {
  std::mt19937 random(2);
  int names = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    try {
      for (const auto& [name, value] : parse_settings(random_text(random, "AB2==@ "), 2)) {
        EXPECT_TRUE(!name.empty() && name.find_first_of("=@ ") == std::string::npos) << name;
        ++names;
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), Status::invalid_argument);
    }
  }
  EXPECT_GT(names, 100);
}

TEST(SlurmHosts, StartWithTheFirstOfEachRange) {
  EXPECT_EQ(first_slurm_host("gpu-7"), "gpu-7");
  EXPECT_EQ(first_slurm_host("a,b"), "a");
  EXPECT_EQ(first_slurm_host("gpu-[03-05,09],login1"), "gpu-03");
  EXPECT_EQ(first_slurm_host("r[1,2]n[4-8]-ib"), "r1n4-ib");
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    EXPECT_EQ(first_slurm_host(random_text(random, "a1[],-")).find_first_of("[],"), std::string::npos);
  }
}

TEST(Plan, TheGridHas75CellsSizedByTheLargerBuffer) {
  const BenchOptions options{.grid = true};
  std::size_t cells = 0;
  for (const int ranks : plan_rank_counts(options)) cells += plan_cells(options, ranks).size();
  EXPECT_EQ(cells, 75);
  const Cell last = plan_cells(options, 8).back();
  EXPECT_EQ(describe(last), "all_to_all, 8 ranks, float32, 256 MiB");
  EXPECT_EQ(last.count, 8 << 20);
}

TEST(Plan, BusBandwidthFollowsNcclTests) {
  const std::array factors{1.5, 0.75, 0.75, 1.0, 0.75, 1.0, 0.75, 0.75, 1.0, 1.0, 1.0, 1.0};
  for (std::size_t work = 0; work < kWorks.size(); ++work) {
    EXPECT_EQ((Cell{.work = static_cast<Work>(work), .ranks = 4}.bus_factor()), factors.at(work));
  }
}

TEST(Comparison, CapsEachCellAndLeavesOutWrongAndMissingOnes) {
  const auto row = [](std::size_t count, Sample ours, std::optional<Sample> theirs) {
    return Row{{.count = count}, {ours, theirs}};
  };
  const Section section{.rows = {row(1, {1}, Sample{100}), row(2, {3}, Sample{2}), row(3, {1, 7}, Sample{5}),
                                 row(4, {1}, std::nullopt)}};
  const Results results{.sections = {section}};
  const Comparison comparison = results.compare({0, 1});
  EXPECT_EQ(comparison.cells, 2);
  EXPECT_EQ(comparison.slower, 1);
  EXPECT_DOUBLE_EQ(comparison.geometric_mean, 2);
  EXPECT_EQ(comparison.worst.count, 2);
  EXPECT_EQ(results.wrong_cells(), 1);
  EXPECT_EQ(results.missing_cells(), 1);
}

template <class Element>
std::vector<Element> tile_of(const Pattern& pattern, int source, std::size_t count) {
  std::vector<Element> tile(count);
  pattern.write(std::as_writable_bytes(std::span(tile)), source, 0);
  return tile;
}

// float8_e5m2 has the least precision: 0 to 8 are the integers that it holds without a gap.
TEST(Pattern, KeepsEveryPartialResultExactInTheNarrowestType) {
  constexpr std::array<std::uint8_t, 9> kCodes{0x00, 0x3c, 0x40, 0x42, 0x44, 0x45, 0x46, 0x47, 0x48};
  constexpr std::size_t kCount = 100;
  for (const Operator op : {Operator::sum, Operator::prod}) {
    for (const int ranks : {1, 2, 3, 8, 9, 64}) {
      const Pattern pattern({.type = DataType::float8_e5m2, .op = op, .ranks = ranks}, 1);
      std::vector<std::size_t> totals(kCount, op == Operator::prod ? 1 : 0);
      for (int rank = 0; rank < ranks; ++rank) {
        const auto input = tile_of<std::uint8_t>(pattern, rank, kCount);
        for (std::size_t i = 0; i < kCount; ++i) {
          const std::size_t value = std::ranges::find(kCodes, input[i]) - kCodes.begin();
          totals[i] = op == Operator::prod ? totals[i] * value : totals[i] + value;
        }
      }
      const auto result = tile_of<std::uint8_t>(pattern, Segment::kAllRanks, kCount);
      for (std::size_t i = 0; i < kCount; ++i) ASSERT_EQ(result[i], kCodes.at(totals[i])) << ranks;
    }
  }
}

TEST(Pattern, ShowsStaleMisplacedAndForeignData) {
  constexpr std::size_t kCount = 3 * Pattern::kPeriod;
  const Cell cell{.ranks = 2};
  const Pattern pattern(cell, 1);
  const auto expected = tile_of<float>(pattern, 0, kCount + 4096);
  const auto wrong = [&](const float* actual) {
    return pattern.count_wrong(std::as_bytes(std::span(actual, kCount)),
                               std::as_bytes(std::span(expected)).data());
  };
  EXPECT_EQ(wrong(expected.data()), 0);
  EXPECT_EQ(wrong(tile_of<float>(Pattern(cell, 2), 0, kCount).data()), kCount);
  EXPECT_EQ(wrong(tile_of<float>(pattern, 1, kCount).data()), kCount);
  EXPECT_EQ(wrong(&expected[4096]), kCount);
}

TEST(Pattern, AllowsRoundingOnlyInAveragesThatCanRound) {
  const auto wrong = [](Operator op, int ranks, std::uint32_t last_places) {
    const std::uint32_t expected = 0x40000000;
    const std::uint32_t actual = expected + last_places;
    return Pattern({.op = op, .ranks = ranks}, 1)
        .count_wrong(std::as_bytes(std::span(&actual, 1)), std::as_bytes(std::span(&expected, 1)).data());
  };
  EXPECT_EQ(wrong(Operator::avg, 3, 3), 0);
  EXPECT_EQ(wrong(Operator::avg, 3, 4), 1);
  EXPECT_EQ(wrong(Operator::avg, 4, 1), 1);
  EXPECT_EQ(wrong(Operator::sum, 3, 1), 1);
}

}  // namespace
}  // namespace tutti::cli
