#include "comm/enqueue/buffer_users.hpp"

#include <gmock/gmock.h>

#include <set>

namespace tutti::comm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class UsersOfBuffers : public testing::Test {
 protected:
  static constexpr bool kReads = false;
  static constexpr bool kWrites = true;

  // Returns the earlier accesses that it was asked to follow. They count from 0.
  std::set<int> add(std::uintptr_t begin, std::uintptr_t end, bool writes, bool does_follow = true) {
    std::set<int> asked;
    users_.add(count_++, begin, end, writes, [&](int earlier) {
      asked.insert(earlier);
      return does_follow;
    });
    return asked;
  }

 private:
  BufferUsers<int> users_;
  int count_ = 0;
};

TEST_F(UsersOfBuffers, ConflictOnlyWhereTheyOverlapAndOneWrites) {
  EXPECT_THAT(add(10, 20, kReads), IsEmpty());
  EXPECT_THAT(add(15, 30, kReads), IsEmpty());
  EXPECT_THAT(add(30, 40, kWrites), IsEmpty());
  EXPECT_THAT(add(19, 31, kWrites), ElementsAre(0, 1, 2));
  EXPECT_THAT(add(0, 19, kReads), IsEmpty());
  EXPECT_THAT(add(30, 32, kReads), ElementsAre(2, 3));
}

TEST_F(UsersOfBuffers, AWriteStandsForThoseThatItFollowsAndForNoOthers) {
  add(10, 20, kWrites);
  for (int last = 0; last < 100; ++last) EXPECT_THAT(add(10, 20, kWrites), ElementsAre(last));
  add(10, 20, kWrites, /*does_follow=*/false);
  EXPECT_THAT(add(10, 20, kReads), ElementsAre(100, 101));
}

}  // namespace
}  // namespace tutti::comm
