#include "comm/bundles.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/program.hpp"
#include "support/random.hpp"

namespace tutti::comm {
namespace {

schedule::Job job_of(int ranks, int channels) {
  schedule::Job job{
      .ranks = ranks, .channels = channels, .direct = true, .slot_bytes = 4096, .step_slot_bytes = 4096};
  job.hosts = {{schedule::Order(ranks)}};
  for (int rank = 0; rank < ranks; ++rank) job.hosts[0][0][rank] = rank;
  return job;
}

PlannedWork sum_of(schedule::Planner& planner, const std::byte* input, std::byte* output,
                   std::uint64_t bytes) {
  const schedule::Plan plan = planner.plan({.type = DataType::float32, .bytes = bytes});
  return {{.input = input,
           .output = output,
           .bytes = bytes,
           .type = DataType::float32,
           .algorithm = plan.algorithm},
          plan};
}

bool writes_into(const kernels::Work& writer, const kernels::Work& other) {
  const auto overlaps = [&](const std::byte* buffer) {
    return writer.output < buffer + other.bytes && buffer < writer.output + writer.bytes;
  };
  return overlaps(other.input) || overlaps(other.output);
}

bool any_depend(std::span<const PlannedWork> calls) {
  return std::ranges::any_of(calls, [&](const PlannedWork& a) {
    return std::ranges::any_of(calls,
                               [&](const PlannedWork& b) { return &a != &b && writes_into(a.work, b.work); });
  });
}

// Returns how many of the calls the bundle holds.
std::size_t expect_pieces_of(const PlannedWork& bundle, std::span<const PlannedWork> calls) {
  std::size_t taken = 0;
  std::uint64_t at = 0;
  for (const kernels::Range& piece : bundle.pieces) {
    const kernels::Work& call = calls[taken].work;
    EXPECT_EQ(bundle.work.input + piece.input, call.input + at);
    EXPECT_EQ(bundle.work.output + piece.output, call.output + at);
    EXPECT_LE(piece.bytes, bundle.work.share_bytes);
    EXPECT_LE(piece.output + piece.bytes, bundle.output_bytes);
    at = (at + piece.bytes) % call.bytes;
    taken += at == 0 ? 1 : 0;
  }
  EXPECT_EQ(at, 0);
  EXPECT_EQ(bundle.work.is_tangled, any_depend(calls.first(taken)));
  return taken;
}

TEST(Bundles, HoldEachByteOnceInOrderAndKnowWhetherTheyAreTangled) {
  constexpr int kMostBytes = 20'000;
  std::vector<std::byte> memory(std::size_t{400} * kMostBytes);
  test::Random random{7};
  Bundler bundler;
  std::array<int, 2> seen{};
  for (int round = 0; round < 200; ++round) {
    schedule::Planner planner(job_of(2 + random.below(7), 2 + random.below(63)), 0);
    std::vector<PlannedWork> calls(8 + random.below(190));
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto buffer = [&](std::size_t own) {
        return &memory[(random.one_in(100) ? random.below(400) : own) * kMostBytes];
      };
      std::byte* output = buffer(2 * i);
      calls[i] = sum_of(planner, random.one_in(2) ? output : buffer(2 * i + 1), output,
                        4 + 4L * random.below(kMostBytes / 4 >> random.below(8)));
    }
    std::vector<PlannedWork> works = calls;
    bundler.bundle(works, planner.job());
    std::span<const PlannedWork> rest = calls;
    for (const PlannedWork& planned : works) {
      const bool is_bundle = !planned.pieces.empty();
      if (is_bundle) {
        ++seen.at(planned.work.is_tangled ? 1 : 0);
        ASSERT_LE(planned.work.channels, planner.job().channels);
        ASSERT_LE(planned.work.pieces, planned.work.channels * planner.job().ranks);
      }
      rest = rest.subspan(is_bundle ? expect_pieces_of(planned, rest) : 1);
    }
    EXPECT_TRUE(rest.empty());
  }
  EXPECT_GT(std::ranges::min(seen), 20);
}

TEST(Bundles, OfAHundredSmallSumsFitOneLaunch) {
  std::vector<std::byte> memory(std::size_t{100} * 4096);
  for (const int ranks : {2, 4, 8}) {
    schedule::Planner planner(job_of(ranks, 128 / ranks), 0);
    std::vector<PlannedWork> works;
    for (std::size_t at = 0; at < memory.size(); at += 4096)
      works.push_back(sum_of(planner, &memory[at], &memory[at], 4096));
    Bundler bundler;
    bundler.bundle(works, planner.job());
    ASSERT_EQ(works.size(), 1);
    EXPECT_LT(works.front().work.size, kernels::kGpuProgramBytes);
  }
}

}  // namespace
}  // namespace tutti::comm
