// CPU ranks with a process each, whose calls return when they have finished.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "faults/paths.hpp"
#include "faults/patience.hpp"
#include "support/backends.hpp"
#include "support/team.hpp"

namespace tutti::test {

inline Job cpu_job(Path path, Job job) {
  job.mode = Mode::processes;
  job.deadline_seconds = 120;
  return on_backend(gpu::Vendor::cpu, over(path, std::move(job)));
}

inline ncclUniqueId new_id() {
  ncclUniqueId id{};
  TUTTI_MUST(ncclGetUniqueId(&id));
  return id;
}

inline ncclUniqueId share_id(Worker& worker) {
  return worker.broadcast(worker.rank() == 0 ? new_id() : ncclUniqueId{});
}

inline ncclComm_t join(Worker& worker) {
  ncclComm_t comm = nullptr;
  TUTTI_MUST(ncclCommInitRank(&comm, worker.job().ranks, share_id(worker), worker.rank()));
  return comm;
}

inline void expect_sum(ncclComm_t comm, int ranks, std::size_t count = 1000) {
  std::vector<int> values(count, 1);
  TUTTI_MUST(ncclAllReduce(values.data(), values.data(), count, ncclInt32, ncclSum, comm, nullptr));
  EXPECT_TRUE(values == std::vector<int>(count, ranks));
}

class OnPath : public testing::TestWithParam<Path> {
 protected:
  static Outcome play(const Job& job, const Body& body) { return run(cpu_job(GetParam(), job), body); }
};

}  // namespace tutti::test

#define TUTTI_ON_EVERY_TRANSPORT(suite)                                                                \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Path::direct, Path::shared_memory, Path::network), \
                           [](const auto& test) { return name_of(test.param); })
