// Runs the kernel's own code for the direct algorithms on one thread, and lets a seed choose which rank goes
// next. A rank runs until it must wait, so it gets as far ahead of the others as the protocol allows, across
// calls too.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "kernels/program_runner.hpp"
#include "support/random.hpp"

namespace tutti::kernels {
namespace {

constexpr std::uint32_t kSlotBytes = 256;

struct OneCall {
  Preamble preamble;
  Part part;
  Work work;
};

struct Rank {
  struct alignas(64) Area {
    Mailbox mailbox;
    std::array<std::byte, std::size_t{4} * 8 * kSlotBytes> slots;
  };

  RankState state{};
  Control control{};
  Area area{};
  std::vector<std::vector<std::uint32_t>> inputs;
  std::vector<std::vector<std::uint32_t>> outputs;
  std::vector<OneCall> calls;
  std::size_t finished = 0;
  bool has_begun = false;
};

class Job {
 public:
  // All counts start shortly before they wrap around.
  explicit Job(std::uint64_t seed) : random_{seed}, ranks_(2 + random_.below(7)) {
    const std::uint32_t slot_count = 1U << random_.below(3);
    const std::uint32_t first = 0 - random_.below(20U);
    for (auto& rank : ranks_) rank = std::make_unique<Rank>();
    for (auto& rank : ranks_) {
      rank->state.tables = {.control = &rank->control, .slot_bytes = kSlotBytes, .slot_count = slot_count};
      rank->state.exchanges[0].counts = {first, first, first, first};
      for (int peer = 0; peer < size(); ++peer) {
        rank->state.tables.arenas[peer] = reinterpret_cast<std::byte*>(&ranks_[peer]->area);
        rank->area.mailbox.counts[peer].counts = {first, first, first, first};
      }
    }
    for (int call = 0; call < 6; ++call) add_call();
  }

  // Returns false if no rank can move.
  bool run() {
    const auto ring = std::make_unique<CopyRing>();
    CopyQueue queue(*ring, /*has_warps=*/false);
    const auto has_finished = [](const auto& rank) { return rank->finished == rank->calls.size(); };
    for (int idle = 0; !std::ranges::all_of(ranks_, has_finished); ++idle) {
      if (idle > 1000) return false;
      Rank& rank = *ranks_[random_.below(size())];
      if (rank.finished == rank.calls.size()) continue;
      const auto* program = reinterpret_cast<const std::byte*>(&rank.calls[rank.finished]);
      const Progress progress =
          take_turn<Kernel::direct>(queue, {program, {}, {.resumes = rank.has_begun, .quiet = true}});
      rank.has_begun = progress != Progress::finished;
      rank.finished += rank.has_begun ? 0 : 1;
      if (progress != Progress::none) idle = 0;
    }
    return true;
  }

  void check() const {
    for (int rank = 0; rank < size(); ++rank) {
      for (std::size_t call = 0; call < ranks_[rank]->calls.size(); ++call) {
        const Work& work = ranks_[rank]->calls[call].work;
        if (!needs_result(work, rank)) continue;
        ASSERT_EQ(ranks_[rank]->outputs[call], expected(rank, call))
            << name_of(work.collective) << ", rank " << rank;
      }
    }
  }

 private:
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  // Some ranks offer their buffers and some may not, so a call is zero copy, staged, or staged after all.
  void add_call() {
    const auto collective = static_cast<Collective>(random_.below(5));
    const std::size_t count =
        random_.one_in(8) ? 0 : random_.below(has_chunk_per_rank(collective) ? 500 : 3000);
    const std::size_t chunks = has_chunk_per_rank(collective) ? 1 : owner_count(collective, size());
    const auto mode = static_cast<ZeroCopyMode>(random_.below(collective == Collective::reduce ? 2 : 3));
    const Work work = {.bytes = 4 * count,
                       .share_bytes = round_up<std::size_t>(divide_up(4 * count, chunks), 16),
                       .signature = static_cast<std::uint32_t>(random_.next()),
                       .root = random_.below(size()),
                       .collective = collective,
                       .type = DataType::uint32,
                       .algorithm = Algorithm::two_shot_simple,
                       .channels = 1,
                       .zero_copy = mode,
                       .output_reach = kSameAddress,
                       .size = sizeof(Work),
                       .slice_shift = random_.below<std::uint8_t>(2)};
    for (int index = 0; index < size(); ++index) {
      Rank& rank = *ranks_[index];
      auto& input = rank.inputs.emplace_back(count * (collective == Collective::reduce_scatter ? size() : 1));
      auto& output = rank.outputs.emplace_back(count * (collective == Collective::all_gather ? size() : 1));
      std::ranges::generate(input, [&] { return static_cast<std::uint32_t>(random_.next()); });
      OneCall& call = rank.calls.emplace_back(OneCall{.part = {.state = &rank.state,
                                                               .rank = index,
                                                               .ranks = size(),
                                                               .work_offset = offsetof(OneCall, work),
                                                               .calls = 1,
                                                               .channels = 1,
                                                               .blocks = 1},
                                                      .work = work});
      call.work.input = reinterpret_cast<const std::byte*>(input.data());
      call.work.output = reinterpret_cast<std::byte*>(output.data());
      call.work.input_reach = random_.one_in(3 * size()) ? kUnreachable : kSameAddress;
    }
  }

  [[nodiscard]] std::vector<std::uint32_t> expected(int rank, std::size_t call) const {
    const Work& work = ranks_[rank]->calls[call].work;
    const std::size_t count = work.bytes / 4;
    std::vector<std::uint32_t> result(ranks_[rank]->outputs[call].size());
    for (int giver = 0; giver < size(); ++giver) {
      const std::size_t from = work.collective == Collective::reduce_scatter ? rank * count : 0;
      const std::size_t to = work.collective == Collective::all_gather ? giver * count : 0;
      for (std::size_t i = 0; has_data(work, giver) && i < count; ++i)
        result[to + i] += ranks_[giver]->inputs[call][from + i];
    }
    return result;
  }

  test::Random random_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

TEST(TwoShots, EndWithRightResultsInWhateverOrderTheRanksRun) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Job job(seed);
    ASSERT_TRUE(job.run()) << "deadlock";
    ASSERT_NO_FATAL_FAILURE(job.check());
  }
}

}  // namespace
}  // namespace tutti::kernels
