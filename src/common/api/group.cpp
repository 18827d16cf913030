#include "api/group.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <vector>

#include "api/arguments.hpp"
#include "api/mixed_group.hpp"
#include "api/operations.hpp"
#include "api/side_by_side.hpp"
#include "api/streams.hpp"
#include "base/backoff.hpp"
#include "base/lifetime/per_thread.hpp"

namespace tutti::api {
namespace {

struct Kept {
  ncclComm_t handle;
  std::shared_ptr<Rank> rank;
};

struct LaunchEvent {
  gpu::Device* device;
  void* event;
  gpu::StreamHandle stream;
};

struct Group {
  int depth = 0;
  std::optional<Error> refusal;
  PendingInits inits;
  Transitions transitions;
  std::vector<PendingMeeting> meetings;
  std::vector<Kept> kept;  // the requests' ranks
  std::vector<comm::Request> requests;
  std::vector<comm::OneSidedRequest> one_sided;
  std::vector<std::size_t> positions;  // of those, among the requests
  std::vector<LaunchEvent> events;
  std::vector<std::shared_ptr<Rank>> awaited;
  std::vector<std::shared_ptr<Rank>> destroyed;
};

Group* open_group() {
  Group* group = PerThread<Group>::peek();
  return group != nullptr && group->depth > 0 ? group : nullptr;
}

// Empties the group when it ends, even by an exception. The vectors keep their memory for the next group.
class Ending : Immovable {
 public:
  explicit Ending(Group& group) : group_(group) {}
  ~Ending() {
    group_.depth = 0;
    group_.refusal.reset();
    group_.inits.clear();
    group_.transitions.clear();
    group_.meetings.clear();
    group_.requests.clear();
    group_.one_sided.clear();
    group_.positions.clear();
    group_.events.clear();
    group_.kept.clear();
    group_.awaited.clear();
    group_.destroyed.clear();
  }

 private:
  Group& group_;
};

// Closes one level of nesting, and returns the group if that was the outermost.
Group* close_level() {
  Group* group = open_group();
  if (group == nullptr)
    fail(Status::invalid_usage, "this thread has no open group: call ncclGroupStart first");
  return --group->depth == 0 ? group : nullptr;
}

void check_unspoilt(const Group& group) {
  if (!group.refusal) return;
  fail(group.refusal->status(), "nothing in the group ran, because one call was refused: {}",
       group.refusal->what());
}

void launch_calls(Group& group) {
  if (group.one_sided.empty()) return launch_and_mark(group.requests);
  if (group.requests.empty()) return launch_and_mark(group.one_sided);
  launch_mixed(group.requests, group.one_sided, group.positions);
}

// A rank's meetings are held in turn, and none after one that has failed. A child that the same group
// makes in the background meets on the same mesh, so it goes first.
void hold(std::span<const PendingMeeting> meetings) {
  std::map<Rank*, std::vector<const PendingMeeting*>> by_rank;
  for (const PendingMeeting& meeting : meetings) by_rank[meeting.rank.get()].push_back(&meeting);
  std::vector<RankTask> tasks;
  tasks.reserve(by_rank.size());
  for (const auto& [rank, queue] : by_rank) {
    tasks.push_back({rank, [own = std::span(queue)] {
                       for (Backoff backoff; own.front()->rank->makes_child();) backoff.wait();
                       for (const PendingMeeting* meeting : own)
                         meeting->rank->communicator().meet(meeting->call, meeting->gather);
                     }});
  }
  run_side_by_side(tasks);
}

// One communicator's calls run in turn, and different communicators side by side.
double estimate_seconds(std::span<const comm::Request> requests) {
  std::map<const comm::Communicator*, double> totals;
  double longest = 0;
  for (const auto& [communicator, call] : requests) {
    longest = std::max(longest, totals[communicator] += communicator->estimate_seconds(call));
  }
  return longest;
}

}  // namespace

bool in_group() { return open_group() != nullptr; }

// Locking a handle and taking a reference each cost as much as a call's checks, so consecutive calls on one
// handle share them.
const std::shared_ptr<Rank>* find_for_group(ncclComm_t handle) {
  Group* group = open_group();
  if (group == nullptr) return nullptr;
  std::vector<Kept>& kept = group->kept;
  if (kept.empty() || kept.back().handle != handle || !is_live(handle))
    kept.push_back({handle, find(handle)});
  return &kept.back().rank;
}

void submit(std::span<const comm::Request> requests) {
  if (Group* group = open_group()) {
    std::ranges::copy(requests, std::back_inserter(group->requests));
  } else {
    launch_and_mark(requests);
  }
}

void submit(std::span<comm::OneSidedRequest> requests) {
  if (Group* group = open_group()) {
    std::ranges::move(requests, std::back_inserter(group->one_sided));
    group->positions.resize(group->one_sided.size(), group->requests.size());
  } else {
    launch_and_mark(requests);
  }
}

void submit_event(gpu::Device& device, void* event, gpu::StreamHandle stream) {
  if (Group* group = open_group()) {
    group->events.push_back({&device, event, stream});
  } else {
    device.record_event(event, stream);
  }
}

Status submit(PendingInits inits) {
  Group* group = open_group();
  if (group == nullptr) return run(std::move(inits));
  std::ranges::move(inits, std::back_inserter(group->inits));
  return Status::success;
}

Status submit(PendingInit::Args args, ncclComm_t& handle) {
  PendingInits one;
  one.push_back(std::make_unique<PendingInit>(std::move(args), handle));
  return submit(std::move(one));
}

void submit(PendingMeeting meeting) {
  if (Group* group = open_group()) {
    group->meetings.push_back(std::move(meeting));
  } else {
    hold({&meeting, 1});
  }
}

void submit_wait(std::shared_ptr<Rank> rank) {
  if (Group* group = open_group()) {
    group->awaited.push_back(std::move(rank));
  } else {
    rank->wait_until_idle();
  }
}

void submit_last_wait(std::shared_ptr<Rank> rank) {
  if (Group* group = open_group()) {
    group->destroyed.push_back(std::move(rank));
  } else {
    rank->await_calls();
  }
}

std::vector<comm::Request> collect_requests(const std::function<void()>& calls) {
  Group& group = PerThread<Group>::get();
  const Ending ending(group);
  ++group.depth;
  calls();
  return group.requests;
}

Transitions* transitions_of_group() {
  Group* group = open_group();
  return group != nullptr ? &group->transitions : nullptr;
}

void spoil_group() {
  Group* group = open_group();
  if (group != nullptr && !group->refusal) group->refusal = current_error();
}

void group_start() { ++PerThread<Group>::get().depth; }

Status group_end() {
  Group* group = close_level();
  if (group == nullptr) return Status::success;
  const Ending ending(*group);
  check_unspoilt(*group);
  Status status = group->inits.empty() ? Status::success : run(std::move(group->inits));
  if (!group->meetings.empty()) hold(group->meetings);
  for (const auto& [device, event, stream] : group->events) device->record_event(event, stream);
  if (!group->requests.empty() || !group->one_sided.empty()) {
    if (!group->transitions.empty()) group->transitions.resume_first();
    launch_calls(*group);
  }
  if (!group->transitions.empty() && group->transitions.run() == Status::in_progress)
    status = Status::in_progress;
  for (const auto& rank : group->destroyed) rank->await_calls();
  for (const auto& rank : group->awaited) rank->wait_until_idle();
  return status;
}

void group_simulate_end(ncclSimInfo_t* info) {
  Group* group = close_level();
  if (group == nullptr) return;
  const Ending ending(*group);
  check_initialized(required(info, "simInfo"), offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float),
                    TUTTI_SIM_INFO_MAGIC, "simInfo", "NCCL_SIM_INFO_INITIALIZER");
  check_unspoilt(*group);
  info->estimatedTime = static_cast<float>(estimate_seconds(group->requests) * 1e6);
}

}  // namespace tutti::api
