// Scenarios about what single calls compute.
#include <gtest/gtest.h>

#include <cfenv>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "collectives/suite.hpp"

namespace tutti::test {
namespace {

constexpr std::array kNarrowTypes = {kFloat16, kBfloat16, kE4m3, kE5m2};
constexpr std::array kFloatingTypes = {kFloat16, kFloat32, kFloat64, kBfloat16, kE4m3, kE5m2};

// A reduction with the rest of its fields drawn.
Call reduction(Suite& suite, Kind kind, const Type& type, Op op, std::size_t count) {
  Call call = suite.draw(kind, 0);
  call.type = type;
  call.op = op;
  call.count = count;
  return call;
}

// Each call is checked before the next, so that the first thing to break is the plainest.
void every_collective_gives_its_result(Suite& suite) {
  for (const std::size_t count : {1, 1000, 0, 40'001}) {
    for (const Kind kind : kCollectives) {
      suite.run({{.kind = kind, .count = count, .type = kInt32, .root = suite.random.below(suite.size())}});
    }
  }
}

void every_type_reduces_with_every_operator(Suite& suite) {
  std::vector<Call> calls;
  for (const Type& type : kTypes) {
    for (const Op op : kOps) {
      calls.push_back(reduction(suite, Kind::all_reduce, type, op, 251 + suite.random.below(300)));
      if (op == Op::premul_sum) {
        calls.push_back(calls.back());
        calls.back().device_scalar = !calls.back().device_scalar;
      }
      for (const Kind kind : kReductions) {
        const std::size_t bytes = kind == Kind::all_reduce ? Suite::kLargeBytes / 16 : 2048;
        if (suite.samples()) calls.push_back(reduction(suite, kind, type, op, bytes / type.bytes + 3));
      }
    }
  }
  suite.run(calls);
}

void narrow_types_are_right_for_every_code(Suite& suite) {
  if (!suite.plan.in_rank_order || suite.size() > 2) return;
  std::vector<Call> calls;
  for (const Type& type : kNarrowTypes) {
    for (const Op op : kOps) {
      if (!suite.samples()) continue;
      calls.push_back(reduction(suite, Kind::all_reduce, type, op, 65'536));
      calls.back().values = Values::pairs;
    }
  }
  suite.run(calls);
}

void ranks_may_differ_in_place_and_alignment(Suite& suite) {
  std::vector<Call> calls;
  for (const Kind kind : kCollectives) {
    for (const Place place : kPlaces) {
      for (const std::size_t bytes : {std::size_t{13}, std::size_t{5'003}, Suite::kLargeBytes / 8 + 5}) {
        if (!suite.samples()) continue;
        Call& call = calls.emplace_back(suite.draw(kind, bytes));
        if (kind != Kind::all_to_all) call.place = place;
        call.shifted = true;
      }
    }
  }
  suite.run(calls);
}

// A GPU has separate code for each alignment, in every unrolled step of each type's loop.
void buffers_may_start_at_any_byte(Suite& suite) {
  std::vector<Call> calls;
  for (int round = 0; round < 4; ++round) {
    for (const Type& type : kTypes) {
      if (suite.samples())
        calls.push_back(reduction(suite, Kind::all_reduce, type, suite.random.pick(kOps), 40'003));
    }
  }
  for (int left = suite.scaled(36, 0); left > 0; --left) {
    const std::size_t bytes = std::array{1500, 30'001, 150'001}[left % 3];
    calls.push_back(suite.draw(left % 2 == 0 ? Kind::all_to_all : Kind::transfer, bytes));
  }
  for (int left = suite.scaled(160, 0); left > 0; --left) {
    const Kind kind = suite.random.pick(std::array{Kind::all_reduce, Kind::reduce_scatter, Kind::all_gather,
                                                   Kind::broadcast, Kind::all_to_all, Kind::transfer});
    Call& call = calls.emplace_back(suite.draw(kind, 0));
    call.type = suite.random.pick(std::array{kFloat32, kBfloat16, kFloat16, kInt32, kInt64});
    call.op = call.type.floating() && suite.random.one_in(2) ? Op::avg : Op::sum;
    call.count = 1 + suite.random.below((2048 << 2 * suite.random.below(4)) / call.type.bytes);
  }
  for (Call& call : calls) call.shifted = call.by_bytes = true;
  // Here all operands of a zero-copy reduction are equally far off alignment, so it takes the aligned loops.
  for (const Type& type : kTypes) {
    Call& call = calls.emplace_back(reduction(suite, Kind::reduce_scatter, type, Op::sum, 0));
    call.count = 65'536 / type.bytes + 1;
    call.place = Place::in_place;
    call.shifted = call.by_bytes = false;
  }
  suite.run(calls);
}

// On a GPU such a sum runs in the direct kernel, but beside a maximum in the general one.
void common_sums_are_right_alone_and_beside_an_uncommon_call(Suite& suite) {
  for (const Type& type : {kFloat32, kBfloat16, kFloat16, kInt32, kInt64}) {
    for (const Op op : {Op::sum, Op::avg}) {
      for (const bool shifted : {false, true, true}) {
        if (!suite.samples()) continue;
        Call sum = reduction(suite, Kind::all_reduce, type, op, 70'000 / type.bytes + suite.random.below(16));
        sum.shifted = sum.by_bytes = shifted;
        suite.run({sum});
        suite.run_in_one_group({sum, reduction(suite, Kind::all_reduce, kInt32, Op::max, 1)});
      }
    }
  }
}

void all_to_all_works_in_place(Suite& suite) {
  for (const Place place : {Place::in_place, Place::mixed}) {
    for (const std::size_t bytes : {std::size_t{100}, Suite::kLargeBytes / 4}) {
      Call call = suite.draw(Kind::all_to_all, bytes);
      call.place = place;
      suite.run({call});
    }
  }
}

// Vectors, slots and the thresholds between algorithms are powers of two, or those times the ranks.
void sizes_around_powers_of_two_are_right(Suite& suite) {
  std::vector<Call> calls;
  const auto around = [&](Kind kind, std::size_t bytes) {
    for (const int step : {-1, 0, 1}) {
      if (!suite.samples() || (bytes > Suite::kLargeBytes / 8 && suite.random.one_in(2))) continue;
      Call call = suite.draw(kind, 0);
      call.count = bytes / call.type.bytes + step;
      if (call.footprint(suite.size()) < 3 * Suite::kLargeBytes) calls.push_back(call);
    }
  };
  for (std::size_t bytes = 8; bytes <= Suite::kLargeBytes; bytes *= 2) {
    around(Kind::all_reduce, bytes);
    around(Kind::all_reduce, bytes * suite.size());
    around(suite.random.pick(kCollectives), bytes);
    around(Kind::transfer, bytes);
  }
  suite.run(calls);
}

void random_calls_match_the_reference(Suite& suite) {
  suite.run(suite.draw_many(suite.scaled(200), Suite::kLargeBytes));
}

void calls_larger_than_all_slots_are_right(Suite& suite) {
  const std::size_t bytes = Suite::kLargeBytes * (suite.size() <= 4 ? 5 : 3) + 24;
  suite.run({suite.draw(Kind::all_reduce, bytes)});
  for (const Kind kind : {Kind::reduce, Kind::reduce_scatter, Kind::all_gather, Kind::broadcast,
                          Kind::all_to_all, Kind::transfer}) {
    if (suite.samples()) suite.run({suite.draw(kind, bytes / 2)});
  }
}

// Takes whatever the call gives as its result, and returns a hash of it.
std::uint64_t agreed_result(Team& team, const Call& call, std::uint64_t seed) {
  Batch batch(team, {call}, seed);
  batch.load();
  batch.enqueue_all();
  team.synchronize();
  std::vector<std::uint64_t> hashes;
  for (Rank& rank : team.ranks()) {
    rank.arena.download(batch.trial(rank, 0).output());
    hashes.push_back(hash_of(batch.trial(rank, 0).output().image));
  }
  expect_images(team);
  const std::uint64_t of_rank_0 = team.worker().broadcast(hashes.front());
  for (const std::uint64_t hash : hashes) EXPECT_EQ(hash, of_rank_0) << "ranks differ in " << call.text();
  return of_rank_0;
}

// Where the order of the fold is defined, the other scenarios show more than this.
void inexact_results_are_the_same_on_every_rank_and_run(Suite& suite) {
  if (suite.plan.in_rank_order) return;
  for (const Type& type : kFloatingTypes) {
    for (const Op op : {Op::sum, Op::prod, Op::avg, Op::premul_sum}) {
      if (op != Op::sum && !suite.samples()) continue;
      Call call = reduction(suite, Kind::all_reduce, type, op, 251 + suite.draw_bytes(50'000));
      call.values = Values::wild;
      const std::uint64_t seed = suite.random.next();
      const std::uint64_t first = agreed_result(suite.team, call, seed);
      if (suite.plan.switch_sums) continue;
      call.shifted = !call.shifted;
      EXPECT_EQ(agreed_result(suite.team, call, seed), first) << "runs differ in " << call.text();
    }
  }
}

void flush_denormals_to_zero() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);  // FTZ and DAZ
#elif defined(__aarch64__)
  std::fenv_t environment;
  std::fegetenv(&environment);
  environment.__fpcr |= 1U << 24;  // FZ
  std::fesetenv(&environment);
#endif
}

// Two results that tell the modes apart.
std::pair<float, float> floating_point_mode() {
  const volatile float tiny = 0x1p-140F;
  const volatile float one = 1;
  const volatile float flushed = tiny * 0x1p100F;
  const volatile float rounded = one + 0x1p-30F;
  return {+flushed, +rounded};
}

void the_callers_floating_point_mode_changes_nothing(Suite& suite) {
  std::vector<Call> calls;
  for (const Type& type : kFloatingTypes) {
    for (const Op op : kOps) {
      if (!suite.samples()) continue;
      calls.push_back(reduction(suite, Kind::all_reduce, type, op, 300));
      // There the caller's own thread computes.
      if (suite.team.vendor() == gpu::Vendor::cpu) calls.back().lane = Lane::null_stream;
    }
  }
  Batch batch = suite.batch(calls);
  for (void (*change)() : {+flush_denormals_to_zero, +[] { std::fesetround(FE_UPWARD); }}) {
    batch.load();
    change();
    const auto mode = floating_point_mode();
    batch.enqueue_all();
    EXPECT_EQ(floating_point_mode(), mode) << "the calls changed the caller's mode";
    std::fesetenv(FE_DFL_ENV);
    batch.check();
  }
}

constexpr std::array kResultScenarios = {
    TUTTI_SCENARIO(every_collective_gives_its_result),
    TUTTI_SCENARIO(every_type_reduces_with_every_operator),
    TUTTI_SCENARIO(narrow_types_are_right_for_every_code),
    TUTTI_SCENARIO(ranks_may_differ_in_place_and_alignment),
    TUTTI_SCENARIO(buffers_may_start_at_any_byte),
    TUTTI_SCENARIO(sizes_around_powers_of_two_are_right),
    TUTTI_SCENARIO(random_calls_match_the_reference),
    TUTTI_SCENARIO(calls_larger_than_all_slots_are_right),
    TUTTI_SCENARIO(inexact_results_are_the_same_on_every_rank_and_run),
    TUTTI_SCENARIO(the_callers_floating_point_mode_changes_nothing),
    TUTTI_SCENARIO(common_sums_are_right_alone_and_beside_an_uncommon_call),
    TUTTI_SCENARIO(all_to_all_works_in_place),
};

}  // namespace

std::span<const Scenario> result_scenarios() { return kResultScenarios; }

}  // namespace tutti::test
