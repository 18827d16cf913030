#include "api/mixed_group.hpp"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "api/streams.hpp"
#include "comm/call_buffers.hpp"
#include "comm/driven_peers.hpp"
#include "comm/one_sided/call_order.hpp"

namespace tutti::api {
namespace {

// Whether one writes what the other reads or writes. A wait stands for the puts that it awaits, which may
// write any window.
bool share_memory(const comm::OneSidedRequest& one_sided, const comm::Request& other) {
  if (comm::are_peers(*one_sided.communicator, *other.communicator)) return false;
  const comm::CallBuffers buffers(other);
  const comm::OneSidedCall& own = one_sided.call;
  const auto touches = [&](const std::byte* start, transport::UserBuffer buffer) {
    return start != nullptr && !buffer.empty() && transport::overlap({start, own.bytes()}, buffer);
  };
  const auto writes = [&](transport::UserBuffer buffer) {
    return own.waits() ? one_sided.communicator->has_window_in(buffer) : touches(own.output(), buffer);
  };
  return touches(own.input, buffers.output) || writes(buffers.output) ||
         std::ranges::any_of(buffers.inputs, writes);
}

// A wait on the null stream of CPU ranks holds the thread, so that must have made the signal's call by then.
bool needs_signal_of(const comm::OneSidedRequest& wait, const comm::OneSidedRequest& put) {
  return !put.call.waits() && wait.call.stream == nullptr &&
         wait.communicator->device().info().vendor == gpu::Vendor::cpu &&
         comm::are_peers(*wait.communicator, *put.communicator) && wait.call.signal == put.call.signal &&
         wait.call.peer == put.communicator->rank() && put.call.peer == wait.communicator->rank();
}

// Marks the `needed` calls, those that they follow, and those whose signals they need.
std::vector<bool> with_all_they_need(std::vector<std::size_t> needed,
                                     std::span<const comm::OneSidedRequest> calls,
                                     const comm::CallOrder& order) {
  std::vector<bool> marks(calls.size());
  std::vector<bool> is_awaited(calls.size());
  for (const std::size_t index : needed) marks[index] = true;
  while (!needed.empty()) {
    const std::size_t index = needed.back();
    needed.pop_back();
    std::uint32_t signals = calls[index].call.awaited;
    for (std::size_t other = 0; other < calls.size(); ++other) {
      const bool brings_signal =
          signals > 0 && !is_awaited[other] && needs_signal_of(calls[index], calls[other]);
      if (brings_signal) {
        is_awaited[other] = true;
        --signals;
      }
      if (marks[other] || !(brings_signal || (other < index && order.follows(calls[index], calls[other]))))
        continue;
      marks[other] = true;
      needed.push_back(other);
    }
  }
  return marks;
}

// Says of each one-sided call whether it goes before the others. Unless buffers decide, those do that follow
// no wait: they need no call of a peer's, and the peers may need the other calls before they signal.
std::vector<bool> choose_leading(std::span<const comm::Request> others,
                                 std::span<const comm::OneSidedRequest> one_sided,
                                 std::span<const std::size_t> positions) {
  const comm::CallOrder order(one_sided);
  const auto is_tied = [&](std::size_t index, std::span<const comm::Request> some) {
    return std::ranges::any_of(
        some, [&](const comm::Request& other) { return share_memory(one_sided[index], other); });
  };
  std::vector<std::size_t> needed;
  for (std::size_t index = 0; index < one_sided.size(); ++index) {
    if (is_tied(index, others.subspan(positions[index]))) needed.push_back(index);
  }
  std::vector<bool> leads = with_all_they_need(std::move(needed), one_sided, order);
  // Whether a call follows another depends only on that one's communicator and stream, so one stands for all.
  std::map<std::pair<const comm::Communicator*, gpu::StreamHandle>, std::size_t> trailing;
  for (std::size_t index = 0; index < one_sided.size(); ++index) {
    const comm::OneSidedRequest& own = one_sided[index];
    const bool must_trail = is_tied(index, others.first(positions[index]));
    if (leads[index] && must_trail) {
      fail(Status::invalid_usage,
           "nothing in the group ran, because its one-sided calls share memory both with earlier and with "
           "later calls of other kinds: make several groups");
    }
    if (leads[index]) continue;
    const auto holds_back = [&](const auto& earlier) {
      return order.follows(own, one_sided[earlier.second]);
    };
    leads[index] = !must_trail && !own.call.waits() && std::ranges::none_of(trailing, holds_back);
    if (!leads[index]) trailing.try_emplace({own.communicator, own.call.stream}, index);
  }
  return leads;
}

}  // namespace

void launch_mixed(std::span<const comm::Request> others, std::span<comm::OneSidedRequest> one_sided,
                  std::span<const std::size_t> positions) {
  const std::vector<bool> leads = choose_leading(others, one_sided, positions);
  std::vector<comm::OneSidedRequest> leading;
  std::vector<comm::OneSidedRequest> trailing;
  for (std::size_t index = 0; index < one_sided.size(); ++index)
    (leads[index] ? leading : trailing).push_back(std::move(one_sided[index]));
  launch_and_mark(leading);
  try {
    launch_and_mark(others);
  } catch (...) {
    // A part of the group has run, so the program cannot simply make it again.
    for (const comm::OneSidedRequest& request : leading) request.communicator->fail(current_error());
    throw;
  }
  launch_and_mark(trailing);
}

}  // namespace tutti::api
