// Questions about a communicator. They are answered after a failure too.
#include <algorithm>
#include <cstring>

#include "api/arguments.hpp"
#include "api/functions.hpp"
#include "api/handles.hpp"
#include "api/operations.hpp"
#include "api/rank.hpp"
#include "comm/state/last_error.hpp"
#include "gpu/loader.hpp"
#include "transport/symmetric/symmetric_memory.hpp"

namespace tutti::api {

void get_async_error(ncclComm_t comm, ncclResult_t* result) {
  const auto rank = find(comm);
  required(result, "asyncError") = ncclSuccess;
  if (rank->in_progress()) {
    *result = ncclInProgress;
  } else if (const auto failure = rank->failure()) {
    // Programs often call ncclGetLastError with a null communicator next.
    comm::set_last_error(failure->what());
    *result = static_cast<ncclResult_t>(failure->status());
  }
}

void get_count(ncclComm_t comm, int* count) { required(count, "count") = find(comm)->communicator().size(); }

void get_user_rank(ncclComm_t comm, int* rank) { required(rank, "rank") = find(comm)->communicator().rank(); }

void get_device(ncclComm_t comm, int* device) {
  required(device, "device") = find(comm)->device().info().ordinal;
}

void get_backend(ncclComm_t comm, const char** name) {
  // The names are literals, so they end in a null.
  required(name, "name") = gpu::name_of(find(comm)->device().info().vendor).data();
}

void get_stats(ncclComm_t comm, tuttiCommStats_t* stats) {
  const comm::Counters counters = find(comm)->communicator().counters();
  required(stats, "stats") = {counters.calls,
                              counters.peer_bytes,
                              counters.shared_memory_bytes,
                              counters.network_bytes,
                              counters.waiting_seconds,
                              counters.most_awaited_seconds,
                              counters.most_awaited_rank};
}

void query_properties(ncclComm_t comm, Properties* properties) {
  const auto rank = find(comm);
  const comm::Communicator& communicator = rank->communicator();
  const Properties given =
      widened(&required(properties, "props"), Properties{}, offsetof(Properties, has_device_api), "props",
              "NCCL_COMM_PROPERTIES_INITIALIZER");
  Properties answer = {.size = given.size, .magic = given.magic, .version = given.version};
  answer.rank = communicator.rank();
  answer.ranks = communicator.size();
  answer.device = rank->device().info().ordinal;
  answer.nvml_device = -1;
  // A newer client is answered all the same, so that it can choose another way.
  const bool has_device_api = !communicator.symmetric_memory().obstacle() && answer.version <= kNewestClient;
  answer.has_device_api = has_device_api;
  answer.load_store_teams = has_device_api ? 1 : 0;
  answer.has_one_sided_calls = true;
  answer.hash = communicator.mesh().key();
  answer.device_comm_bytes = has_device_api ? device_comm_layout(NCCL_VERSION_CODE).bytes : 0;
  std::memset(properties, 0, answer.size);
  std::memcpy(properties, &answer, std::min(answer.size, sizeof answer));
}

void dump(ncclComm_t comm, std::unordered_map<std::string, std::string>& facts) {
  const auto rank = find(comm);
  const comm::Communicator& communicator = rank->communicator();
  const comm::Counters counters = communicator.counters();
  facts["commName"] = communicator.name();
  facts["commHash"] = fmt::format("{:x}", communicator.mesh().key());
  facts["rank"] = std::to_string(communicator.rank());
  facts["nRanks"] = std::to_string(communicator.size());
  facts["calls"] = std::to_string(counters.calls);
  facts["waitingSeconds"] = fmt::format("{}", counters.waiting_seconds);
  if (const auto failure = rank->failure()) facts["error"] = failure->what();
}

}  // namespace tutti::api
