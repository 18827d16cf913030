#include "collectives/suite.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

namespace tutti::test {
namespace {

// Few enough for the runtime's queue, and for the processor's cache.
constexpr std::size_t kBatchCalls = 200;
constexpr std::size_t kBatchBytes = std::size_t{2} << 20;

Values hardest_values(const Call& call, const Plan& plan, int ranks) {
  const bool rounds = call.reduces() && call.type.floating() && call.op != Op::min && call.op != Op::max;
  if (rounds && !plan.in_rank_order) return Values::exact;
  // Which NaN a lone rank's product gives is not defined.
  if (rounds && ranks == 1 && call.op == Op::premul_sum) return Values::finite;
  return call.values == Values::pairs ? Values::pairs : Values::wild;
}

}  // namespace

void delay_if(bool late) {
  if (late) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

std::uint64_t hash_of(std::span<const std::byte> bytes) {
  std::uint64_t hash = 0;
  for (const std::byte byte : bytes) hash = Random{hash, static_cast<std::uint64_t>(byte)}.next();
  return hash;
}

Suite::Suite(Team& its_team, const Plan& its_plan, std::string scenario)
    : team(its_team),
      plan(its_plan),
      random{plan.seed, hash_of(std::as_bytes(std::span(scenario)))},
      scenario_(std::move(scenario)) {
  team.worker().note(scenario_);
}

int Suite::scaled(int full, int least) const { return std::max(least, static_cast<int>(full * plan.effort)); }

bool Suite::samples() { return random.below(1000) < scaled(1000); }

Call Suite::draw(Kind kind, std::size_t bytes) {
  Call call{.kind = kind, .type = random.pick(kTypes)};
  const bool has_a_block_per_rank = kind == Kind::reduce_scatter || kind == Kind::all_gather ||
                                    kind == Kind::all_to_all || kind == Kind::gather || kind == Kind::scatter;
  if (has_a_block_per_rank) bytes = std::min(bytes, std::max(kLargeBytes, bytes / 2) / size());
  call.count = (bytes + call.type.bytes - 1) / call.type.bytes;
  if (call.reduces()) call.op = random.pick(kOps);
  call.device_scalar = random.one_in(2);
  call.root = random.below(size());
  call.receiver = random.below(size());
  if (kind != Kind::all_to_all) call.place = random.pick(kPlaces);
  call.shifted = random.one_in(2);
  return call;
}

Call Suite::draw_transfer(int sender, int receiver, std::size_t bytes) {
  Call call = draw(Kind::transfer, bytes);
  call.root = sender;
  call.receiver = receiver;
  return call;
}

std::size_t Suite::draw_bytes(std::size_t most) {
  const std::size_t limit = most >> random.below(std::bit_width(most));
  return limit - random.below(limit / 2 + 1);
}

std::vector<Call> Suite::draw_many(int count, std::size_t most_bytes) {
  std::vector<Call> calls(count);
  for (Call& call : calls) {
    const Kind kind = random.one_in(8) ? Kind::transfer : random.pick(kCollectives);
    call = draw(kind, random.one_in(40) ? 0 : draw_bytes(most_bytes));
  }
  return calls;
}

Batch Suite::batch(std::vector<Call> calls) {
  for (Call& call : calls) call.values = hardest_values(call, plan, size());
  const std::string first = calls.empty() ? "nothing" : calls.front().text();
  team.worker().note(fmt::format("{}, in {} calls that start with {}", scenario_, calls.size(), first));
  return {team, std::move(calls), random.next()};
}

void Suite::run(const std::vector<Call>& calls) {
  for (auto next = calls.begin(); next != calls.end();) {
    std::vector<Call> some;
    for (std::size_t bytes = 0; next != calls.end() && some.size() < kBatchCalls; ++next) {
      bytes += next->footprint(size());
      if (bytes > kBatchBytes && !some.empty()) break;
      some.push_back(*next);
    }
    Batch part = batch(std::move(some));
    part.load();
    part.enqueue_all();
    part.check();
  }
}

void Suite::run_in_one_group(const std::vector<Call>& calls) {
  Batch all = batch(calls);
  all.load();
  in_group([&] { all.enqueue_all(); });
  all.check();
}

}  // namespace tutti::test
