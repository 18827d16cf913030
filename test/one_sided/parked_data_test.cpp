// The data that waits on the host for a GPU's windows.
#include "transport/one_sided/parked_data.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "support/random.hpp"

namespace tutti::test {
namespace {

using transport::ParkedData;

TEST(ParkedData, NewerDataReplacesOlderAndNoByteIsHeldTwice) {
  constexpr std::size_t kBytes = 200;
  Random random({1});
  for (int round = 0; round < 100; ++round) {
    ParkedData parked;
    std::vector<std::byte> expected(kBytes);
    for (int put = 1; put <= 10; ++put) {
      const std::size_t address = random.below(kBytes);
      std::vector<std::byte> data(1 + random.below(std::min<std::size_t>(kBytes - address, 60)));
      std::ranges::generate(data, [&] { return static_cast<std::byte>(1 + random.below(255)); });
      parked.add(address, data);
      std::ranges::copy(data, &expected[address]);
    }
    std::vector<std::byte> window(kBytes);
    std::size_t landed = 0;
    for (; const auto piece = parked.take({}); parked.note_landed()) {
      std::ranges::copy(piece->data, &window.at(piece->address));
      landed += piece->data.size();
    }
    EXPECT_EQ(window, expected);
    EXPECT_EQ(landed, kBytes - std::ranges::count(expected, std::byte{0}));
  }
}

TEST(ParkedData, APieceThatIsLandingCountsAndHoldsTheOthersBack) {
  ParkedData parked;
  const std::vector<std::byte> data(10);
  parked.add(100, data);
  parked.add(200, data);
  EXPECT_FALSE(parked.take({110, 200}));
  EXPECT_EQ(parked.take({109, 200}).value().address, 100);
  EXPECT_FALSE(parked.take({}));
  parked.clear();
  EXPECT_TRUE(parked.has_any({0, 101}));
  EXPECT_FALSE(parked.has_any({110}));
  parked.note_landed();
  EXPECT_FALSE(parked.has_any({}));
}

}  // namespace
}  // namespace tutti::test
