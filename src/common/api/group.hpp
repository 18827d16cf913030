// Each thread's group. Outside one, what is submitted runs at once.
#pragma once

#include <memory>
#include <span>

#include "api/founding.hpp"
#include "comm/communicator.hpp"

namespace tutti::api {

[[nodiscard]] bool in_group();

// Takes the requests' communicators.
void submit(std::span<comm::Request> requests);
Status submit(Foundings foundings);
Status submit(Founding::Plan plan, ncclComm_t& handle);
// Waits for the rank's calls, those in this group included.
void submit_wait(std::shared_ptr<Rank> rank);

// Only in a catch block: makes the open group, if any, fail with the exception.
void spoil_group();

// Runs a function that submits something. The calls of a group may depend on each other, so if one of them is
// refused, none may run.
template <class Body>
auto as_part_of_group(Body body) {
  try {
    return body();
  } catch (...) {
    spoil_group();
    throw;
  }
}

}  // namespace tutti::api
