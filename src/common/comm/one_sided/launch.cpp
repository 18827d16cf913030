// Puts a group's one-sided calls on their streams, in the order of the calls.
#include <algorithm>
#include <list>
#include <memory>
#include <optional>

#include "base/backoff.hpp"
#include "comm/communicator.hpp"
#include "comm/enqueue/entering.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/monitor/watchdog.hpp"
#include "comm/one_sided/call_order.hpp"
#include "comm/one_sided/stream_server.hpp"
#include "transport/one_sided/one_sided.hpp"

namespace tutti::comm {
namespace {

// A command that has yet to be enqueued, or to end if it runs on the caller's thread.
class PendingCommand : Immovable {
 public:
  PendingCommand(const std::shared_ptr<ActiveRank>& rank, OneSidedRequest& first)
      : rank_(rank), requests_(&first, 1) {}
  ~PendingCommand() {
    if (!run_) return;
    run_.reset();
    quietly([&] { rank_->order->leave(nullptr); });
  }

  // Takes the group's next request, if it can be part of the command.
  bool extend(const OneSidedRequest& next) {
    const OneSidedRequest& last = requests_.back();
    if (next.communicator != last.communicator || next.call.stream != last.call.stream ||
        (last.call.waits() && !next.call.waits()))
      return false;
    // The stream copies before the command runs, and so would overtake a staged put.
    const auto is_staged = [](const OneSidedRequest& request) { return request.call.is_staged(); };
    if (next.call.output() != nullptr && std::ranges::any_of(requests_, is_staged)) return false;
    requests_ = {requests_.data(), requests_.size() + 1};
    return true;
  }

  [[nodiscard]] bool is_held_by(const PendingCommand& earlier, const CallOrder& order) const {
    return !run_ && std::ranges::any_of(requests_, [&](const OneSidedRequest& request) {
      return order.follows(request, earlier.requests_.front());
    });
  }

  // Returns whether the caller is done with it.
  bool advance(bool reports) {
    if (!run_) begin();
    if (!run_ || run_->advance()) return true;
    if (reports) run_->report();
    return false;
  }

 private:
  void begin() {
    ActiveRank& rank = *rank_;
    for (OneSidedRequest& request : requests_) command_.push_back(std::move(request.call));
    gpu::StreamHandle stream = command_.front().stream;
    const bool is_here = runs_on_caller(rank, stream);
    const bool sends = !command_.front().waits();
    if (!is_here && !rank.stream_server)
      rank.stream_server = std::make_unique<StreamServer>(rank, *rank.observer);
    rank.observer->note_caller();
    const bool is_captured = enter_order(rank_, stream, true);
    guarded(
        [&] {
          for (const OneSidedCall& call : command_) record(call);
          if (is_here)
            return void(run_.emplace(rank, *rank.observer, command_, /*replay=*/0, /*enqueued=*/0,
                                     /*chores=*/nullptr));
          rank.stream_server->enqueue(std::move(command_), stream,
                                      is_captured ? rank.launch_memory.recent_graphs() : Graphs());
          rank.order->leave(stream);
        },
        [&](const Error& why) {
          rank.fail(why);
          quietly([&] { rank.order->leave(stream); });
        });
    if (sends && !is_here) rank.sends.note_launch();
  }

  // Programs send signals that nobody waits for, such as the credit after their last round. So only data is
  // an error for a peer that has gone.
  void record(const OneSidedCall& call) const {
    rank_->recorder.add(call.signature());
    if (call.count == 0) return;
    Traffic traffic{};
    traffic.at(static_cast<std::size_t>(rank_->links->path(call.peer))) = call.bytes();
    rank_->recorder.add(traffic);
    rank_->watchdog->check(call.signature());
  }

  const std::shared_ptr<ActiveRank>& rank_;
  std::span<OneSidedRequest> requests_;
  Command command_;                // their calls, once it has begun
  std::optional<CommandRun> run_;  // if it runs on the caller's thread
};

}  // namespace

void launch(std::span<OneSidedRequest> group) {
  std::list<PendingCommand> pending;
  for (OneSidedRequest& request : group) {
    const std::shared_ptr<ActiveRank>& rank = request.communicator->resources_;
    throw_failure(*rank);
    if (pending.empty() || !pending.back().extend(request)) pending.emplace_back(rank, request);
  }
  const CallOrder order(group);
  for (Backoff backoff;; backoff.wait()) {
    for (auto next = pending.begin(); next != pending.end();) {
      const bool is_held = std::any_of(pending.begin(), next, [&](const PendingCommand& earlier) {
        return next->is_held_by(earlier, order);
      });
      next = !is_held && next->advance(backoff.is_long()) ? pending.erase(next) : std::next(next);
    }
    if (pending.empty()) break;
  }
  for (const OneSidedRequest& request : group) throw_failure(*request.communicator->resources_);
}

}  // namespace tutti::comm
