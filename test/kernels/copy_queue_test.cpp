// The pipeline inside a block, with a thread for each warp.
#include "kernels/primitives/copy_queue.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "support/random.hpp"

namespace tutti::kernels {
namespace {

template <class Control>
void run_block_of(int warps, Control control) {
  const auto ring = std::make_unique<CopyRing>();
  Quorum quorum(warps);
  std::vector<std::jthread> threads;
  for (int index = 0; index < warps; ++index) {
    threads.emplace_back([&, index] {
      const Threads own(index, warps, quorum);
      ring->init(own);
      run_roles<Kernel::general>(own, *ring, control);
    });
  }
}

std::vector<std::byte> noise(test::Random& random, std::size_t bytes) {
  std::vector<std::byte> data(bytes);
  std::ranges::generate(data, [&] { return static_cast<std::byte>(1 + random.below(255)); });
  return data;
}

class CopyQueues : public testing::TestWithParam<int> {};

TEST_P(CopyQueues, SignalATaskOnlyOnceItAndAllBeforeItHaveWrittenTheirData) {
  constexpr std::size_t kTasks = 5 * CopyRing::kDepth;
  constexpr std::size_t kSpans = 3;
  constexpr std::size_t kRoom = 20'000;
  test::Random random{1, static_cast<std::uint64_t>(GetParam())};
  const std::vector<std::byte> from = noise(random, kTasks * kSpans * kRoom);
  std::vector<std::byte> to(from.size());
  std::vector<std::byte> expected(from.size());
  std::vector<std::size_t> sizes(kTasks * kSpans);
  for (std::size_t span = 0; span < sizes.size(); ++span) {
    sizes[span] = random.one_in(4) ? 0 : random.below(kRoom);
    std::copy_n(&from[span * kRoom], sizes[span], &expected[span * kRoom]);
  }

  std::uint64_t signalled = 0;
  const std::jthread peer([&] {
    for (std::uint64_t seen = 0; seen < kTasks; std::this_thread::yield()) {
      const std::uint64_t now = acquire_word(&signalled);
      ASSERT_GE(now, seen);
      for (; seen < now; ++seen) {
        const std::size_t first = seen * kSpans * kRoom;
        EXPECT_TRUE(std::equal(&to[first], &to[first] + kSpans * kRoom, &expected[first])) << "task " << seen;
      }
    }
  });
  run_block_of(GetParam(), [&](CopyQueue& queue) {
    for (std::size_t index = 0; index < kTasks; ++index) {
      CopyTask& task = queue.claim();
      for (std::size_t span = 0; span < kSpans; ++span) {
        task.sources[span] = plain(&from[(index * kSpans + span) * kRoom]);
        task.destinations[span] = plain(&to[(index * kSpans + span) * kRoom]);
        task.bytes[span] = sizes[index * kSpans + span];
      }
      task.signals[0] = Signal::of(&signalled, index + 1);
      queue.submit({.longest = kRoom, .signals = 1, .spans = kSpans, .fences = true});
    }
    queue.drain();
    EXPECT_TRUE(queue.is_drained());
    EXPECT_EQ(load_word(&signalled), kTasks);
  });
}

TEST_P(CopyQueues, CarryDataOfAnyLengthThroughPacketsWhichArriveOnlyWithTheirOwnFlag) {
  test::Random random{2};
  run_block_of(GetParam(), [&](CopyQueue& queue) {
    for (std::uint32_t sequence = 0; sequence < 20; ++sequence) {
      const std::uint32_t bytes = 1 + random.below(9000U);
      const std::vector<std::byte> from = noise(random, bytes);
      std::vector<std::byte> to(bytes);
      std::vector<WordPair> link(divide_up(bytes, kPacketData));
      const Operand on_link = packets(reinterpret_cast<std::byte*>(link.data()), sequence);
      const auto move = [&](Operand source, Operand destination) {
        CopyTask& task = queue.claim();
        task.sources[0] = source;
        task.destinations[0] = destination;
        task.bytes[0] = bytes;
        queue.submit({.args = {.has_packets = true}, .longest = bytes});
        queue.drain();
      };
      EXPECT_FALSE(has_arrived({0, 1}, {on_link.address, sequence, bytes}));
      move(plain(from.data()), on_link);
      EXPECT_TRUE(has_arrived({0, 1}, {on_link.address, sequence, bytes}));
      EXPECT_FALSE(has_arrived({0, 1}, {on_link.address, sequence + 1, bytes}));
      move(on_link, plain(to.data()));
      EXPECT_EQ(to, from);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, CopyQueues, testing::Values(1, 3, 7), testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::kernels
