// Keeps a job of CPU ranks busy with random calls, and checks each result.
#pragma once

#include <vector>

#include "api/handles.hpp"
#include "api/rank.hpp"
#include "faults/processes.hpp"
#include "faults/turn.hpp"

namespace tutti::test {

class Load {
 public:
  Load(Worker& worker, std::uint64_t seed) : comm(join(worker)), worker_(worker), random_{seed, 1} {
    const std::size_t count = std::size_t{2} * Turn::kMostCount * worker.job().ranks;
    void* address = nullptr;
    void* handle = nullptr;
    TUTTI_MUST(ncclMemAlloc(&address, count * sizeof(int)));
    TUTTI_MUST(ncclCommRegister(comm, address, count * sizeof(int), &handle));
    memory_ = {static_cast<int*>(address), count};
  }

  void make_call() {
    Turn call(random_, worker_.rank(), worker_.job().ranks);
    std::span<int> free = memory_;
    TUTTI_MUST(call.enqueue(comm, free));
    call.expect_result();
  }

  // A round is a random call and a sum that is large enough to take every rail. The sum also tells all ranks
  // whether any `objects` to stopping.
  bool make_round(bool objects) {
    const Clock::time_point start = Clock::now();
    make_call();
    const int ranks = worker_.job().ranks;
    const int shift = std::getenv("SOFT_ROCE") != nullptr ? 13 : has_zero_copy ? 17 : 15;
    std::vector<int> values(static_cast<std::size_t>(ranks) << shift, 1);
    values.back() = objects ? 1 : 0;
    TUTTI_MUST(ncclAllReduce(values.data(), values.data(), values.size(), ncclInt32, ncclSum, comm, nullptr));
    EXPECT_EQ(std::count(values.begin(), values.end() - 1, ranks), std::ssize(values) - 1);
    longest_round = std::max(longest_round, Clock::now() - start);
    return values.back() != 0;
  }

  // Until it holds on every rank.
  template <class Condition>
  void go_on_until(Condition holds) {
    while (make_round(!holds())) {
    }
  }

  [[nodiscard]] std::uint64_t failovers() const {
    return api::find(comm)->communicator().counters().failovers;
  }

  ncclComm_t comm;
  bool has_zero_copy = false;  // the sums are large enough for that over TCP, on one channel
  Clock::duration longest_round{};

 private:
  Worker& worker_;
  Random random_;
  std::span<int> memory_;  // registered, so that verbs too have zero copy; it lasts as long as the process
};

}  // namespace tutti::test
