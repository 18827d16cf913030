// What sums of bfloat16 between hosts cost in precision and in bytes.
#include <gtest/gtest.h>
#include <tutti.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "support/backends.hpp"
#include "support/random.hpp"
#include "support/reference.hpp"
#include "support/team.hpp"

namespace tutti::test {
namespace {

constexpr std::size_t kShare = 128 << 10;  // elements
// Inputs repeat, which keeps a job of many ranks quick.
constexpr std::size_t kPeriod = 2053;

std::uint16_t element(int rank, std::size_t index) {
  Random random{static_cast<std::uint64_t>(rank), index % kPeriod};
  // The upper half of a float32 is a bfloat16.
  return std::bit_cast<std::uint32_t>(static_cast<float>(random.below(200'001) - 100'000) / 1e5F) >> 16;
}

// The RMS error of the sums, whose first has that index, over that of rounding each of them once.
double relative_error(const Buffer& sums, std::size_t first, int ranks) {
  // All periods of a share take the same way, and so have the same bits.
  const std::size_t period_bytes = 2 * kPeriod;
  EXPECT_EQ(std::memcmp(&sums.image[0], &sums.image[period_bytes], 2 * kShare - period_bytes), 0);
  double found = 0;
  double least = 0;
  for (std::size_t index = 0; index < kPeriod; ++index) {
    double exact = 0;
    for (int rank = 0; rank < ranks; ++rank) exact += decode(kBfloat16, element(rank, first + index));
    std::uint16_t sum = 0;
    std::memcpy(&sum, &sums.image[index * sizeof sum], sizeof sum);
    found += std::pow(decode(kBfloat16, sum) - exact, 2);
    least += std::pow(decode(kBfloat16, encode(kBfloat16, exact)) - exact, 2);
  }
  return std::sqrt(found / least);
}

std::uint64_t network_bytes(ncclComm_t comm) {
  tuttiCommStats_t stats{};
  TUTTI_MUST(tuttiCommGetStats(comm, &stats));
  return stats.networkBytes;
}

void sum_between(gpu::Vendor vendor, int hosts, int ranks_each) {
  const int ranks = hosts * ranks_each;
  // Small slots make many rounds.
  Job job{ranks, Mode::threads, {{"NCCL_NET", "Socket"}, {"NCCL_BUFFSIZE", "64K"}}};
  for (int rank = 0; rank < ranks; ++rank)
    job.rank_environments.push_back({{"NCCL_HOSTID", std::to_string(rank / ranks_each)}});
  run(on_backend(vendor, job), [&](Worker& worker) {
    Team team(worker, vendor);
    Rank& rank = team.ranks().front();
    const std::size_t count = kShare * ranks;
    const auto carve = [&](std::size_t elements) {
      return rank.arena.carve(2 * elements, 0, [] { return "a buffer"; });
    };
    const Buffer input = carve(count), whole = carve(count), share = carve(kShare);
    std::vector<std::uint16_t> period(kPeriod);
    for (std::size_t index = 0; index < kPeriod; ++index) period[index] = element(rank.index, index);
    for (std::size_t index = 0; index < count; index += kPeriod)
      std::memcpy(&input.image[2 * index], period.data(), 2 * std::min(kPeriod, count - index));
    rank.arena.upload();
    team.settle();
    TUTTI_MUST(ncclAllReduce(input.data, whole.data, count, ncclBfloat16, ncclSum, rank.comms[0],
                             rank.api_stream()));
    TUTTI_MUST(ncclReduceScatter(input.data, share.data, kShare, ncclBfloat16, ncclSum, rank.comms[0],
                                 rank.api_stream()));
    team.settle();

    const std::size_t first = kShare * rank.index;
    const std::size_t other = count - kShare - first;
    for (const auto& [sums, index] : {std::pair(whole.part(2 * other, 2 * kShare), other), {share, first}}) {
      rank.arena.download(sums);
      EXPECT_LE(relative_error(sums, index, ranks), 1.5);
    }
    // A ring sends all chunks but one out of each host: twice for the one call, and once for the other.
    std::uint64_t sent = 0;
    for (int each = 0; each < ranks; ++each) sent += worker.broadcast(network_bytes(rank.comms[0]), each);
    EXPECT_LE(sent, std::uint64_t{3} * hosts * (ranks - 1) * 2 * kShare);
  });
}

class Bfloat16BetweenHosts : public BackendTest {};

TEST_P(Bfloat16BetweenHosts, HasLittleMoreErrorThanOneRoundingAndNoMoreBytesThanARing) {
  for (const auto& [hosts, ranks_each] : {std::pair(2, 1), {2, 4}, {4, 2}, {10, 1}})
    sum_between(GetParam(), hosts, ranks_each);
  if (GetParam() == gpu::Vendor::cpu && !kSanitized) {
    for (const auto& [hosts, ranks_each] : {std::pair(16, 1), {12, 2}, {3, 8}})
      sum_between(GetParam(), hosts, ranks_each);
  }
}

TUTTI_ON_EVERY_BACKEND(Bfloat16BetweenHosts);

}  // namespace
}  // namespace tutti::test
