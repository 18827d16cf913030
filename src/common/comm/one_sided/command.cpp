#include "comm/one_sided/command.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <numeric>
#include <utility>

#include "comm/monitor/observer.hpp"
#include "comm/one_sided/chores.hpp"
#include "comm/state/resources.hpp"
#include "transport/one_sided/one_sided.hpp"

namespace tutti::comm {

CommandRun::CommandRun(Resources& rank, Observer& observer, Command& command, std::uint32_t replay,
                       Nanoseconds enqueued, const Chores* chores)
    : rank_(rank), observer_(observer), command_(command), chores_(chores), times_{.replay = replay} {
  for (const OneSidedCall& call : command) observer.count_one_sided(call.signature());
  if (!observer.command_timer().wants_command()) return;
  times_.started = monotonic_now();
  if (replay == 0) times_.enqueued = enqueued != 0 ? enqueued : times_.started;
}

CommandRun::~CommandRun() {
  end_landing();
  if (!has_reported_) return;
  rank_.host_waits.end(HostWaits::in_stream);
  observer_.command_timer().end_stall();
}

bool CommandRun::advance() noexcept {
  if (chores_ != nullptr && chores_->is_under_way()) return false;
  end_landing();
  if (is_broken_ || rank_.health.has_failed()) return rank_.health.is_released();
  try {
    const bool has_ended = send() && confirm() && wait();
    note_poll(has_ended);
    return has_ended;
  } catch (const std::exception&) {
    rank_.health.suspect(current_error());
  }
  is_broken_ = true;
  return false;
}

void CommandRun::note_poll(bool has_ended) noexcept {
  if (has_ended && polled_ == 0 && times_.started == 0) return;
  CommandTimer& timer = observer_.command_timer();
  const Nanoseconds now = monotonic_now();
  if (const Nanoseconds before = std::exchange(polled_, now); before != 0) timer.add_wait(now - before);
  if (!has_ended || times_.started == 0) return;
  times_.ended = now;
  try {
    timer.add(command_, times_);
  } catch (const std::bad_alloc&) {
    // The command goes untimed.
  }
}

bool CommandRun::send() {
  for (; sent_ < command_.size() && !command_[sent_].waits(); ++sent_) {
    const OneSidedCall& put = command_[sent_];
    if (!has_begun_ && !begin(put)) return false;
    has_begun_ = true;
    transport::Origin& origin = rank_.one_sided->origin();
    if (!unfetched_.empty()) {
      if (unsent_.bytes.empty() || origin.send(put.peer, unsent_, transport::OneSidedMessage::kNoSignal))
        fetch(put);
      return false;
    }
    if (!origin.send(put.peer, unsent_, put.signal)) return false;
    has_begun_ = false;
  }
  return true;
}

// Data for a peer that has departed waits here until the watchdog names that peer.
bool CommandRun::begin(const OneSidedCall& put) {
  unsent_ = {};
  if (put.count == 0) return true;
  if (rank_.mesh->has_departed(put.peer)) return false;
  check_window(put);
  if (put.is_staged() && chores_ != nullptr) {
    unfetched_ = {put.input, put.bytes()};
  } else if (put.is_staged()) {
    unsent_ = {{put.input, put.bytes()}, put.to.window->number, put.offset};
  } else if (rank_.device.info().vendor == gpu::Vendor::cpu) {
    std::memmove(put.output(), put.input, put.bytes());
    check_window(put);
  }
  return true;
}

void CommandRun::fetch(const OneSidedCall& put) {
  unsent_ = {chores_->fetch(unfetched_), put.to.window->number, put.offset + put.bytes() - unfetched_.size()};
  unfetched_ = unfetched_.subspan(unsent_.bytes.size());
  ++chores_begun_;
}

// A replay holds no lease, so its target does not wait for it.
void CommandRun::check_window(const OneSidedCall& put) const {
  using State = transport::PeerWindow::State;
  const bool is_replay = times_.replay != 0;
  if (put.to.window->state >= (is_replay ? State::closing : State::revoked)) {
    fail(Status::invalid_usage, "{} came after rank {} had deregistered its window",
         is_replay ? "a graph's put" : "a put", put.peer);
  }
}

// A call ends only once it has arrived, so its process may exit, and no later wait of this rank's is taken
// for part of a deadlock while the signal is on its way.
bool CommandRun::confirm() {
  for (; confirmed_ < sent_; ++confirmed_) {
    OneSidedCall& put = command_[confirmed_];
    if (!rank_.one_sided->origin().has_delivered(put.peer)) return false;
    put.to.lease.reset();
  }
  return true;
}

bool CommandRun::wait() {
  if (sent_ == command_.size()) return true;
  has_signals_ = has_signals_ || take_signals();
  return land() && has_signals_;
}

// Data lands as it comes, whoever has put it. Once the signals are there, one pass over the addresses finds
// all that they announce, and it ends even if more keeps coming.
bool CommandRun::land() {
  if (chores_ == nullptr) return true;
  transport::ParkedData& parked = rank_.one_sided->target().parked();
  const auto piece = parked.take({landed_up_to_});
  if (!piece) return !parked.has_any({landed_up_to_});
  is_landing_ = true;
  chores_->land(piece->address, piece->data);
  ++chores_begun_;
  if (has_signals_) landed_up_to_ = piece->address + piece->data.size();
  return false;
}

void CommandRun::end_landing() {
  if (std::exchange(is_landing_, false)) rank_.one_sided->target().parked().note_landed();
}

bool CommandRun::take_signals() {
  const std::span<const OneSidedCall> waits = std::span(command_).subspan(sent_);
  while (to_come_.size() < waits.size()) to_come_.push_back(waits[to_come_.size()].awaited);
  bool has_all = true;
  for (std::size_t index = 0; index < waits.size(); ++index) {
    const OneSidedCall& call = waits[index];
    std::uint32_t& left = to_come_[index];
    if (left > 0) left -= rank_.one_sided->target().take(call.peer, call.signal, left);
    if (left > 0 && call.peer == rank_.rank)
      fail(Status::invalid_usage, "it waits for a signal from itself that no earlier call has sent");
    has_all = has_all && left == 0;
  }
  return has_all;
}

// Chores count in the upper half, so that the sum differs although the other parts fall.
std::uint64_t CommandRun::progress() const {
  return std::accumulate(to_come_.begin(), to_come_.end(),
                         (chores_begun_ << 32) + sent_ + confirmed_ + unsent_.bytes.size());
}

void CommandRun::report() noexcept {
  if (is_broken_ || rank_.health.has_failed()) return;
  try {
    std::vector<Wait> waits;
    const auto add = [&](const OneSidedCall& call, Wait::Need need) {
      waits.push_back({.call = call.signature(), .peer = call.peer, .need = need});
    };
    if (to_come_.empty()) {
      const bool is_sending = sent_ < command_.size() && !command_[sent_].waits();
      add(command_[is_sending ? sent_ : confirmed_], Wait::process);
    }
    for (std::size_t index = 0; index < to_come_.size(); ++index) {
      if (to_come_[index] > 0) add(command_[sent_ + index], Wait::data);
    }
    if (!std::exchange(has_reported_, true))
      observer_.command_timer().note_stall(command_,
                                           times_.enqueued != 0 ? times_.enqueued : monotonic_now());
    rank_.host_waits.report(HostWaits::in_stream, std::move(waits), progress());
  } catch (const std::bad_alloc&) {
    // The next report makes up for it.
  }
}

}  // namespace tutti::comm
