#include "comm/copy_engines/copied_call.hpp"

#include <algorithm>
#include <utility>

#include "abi/wire.hpp"
#include "comm/enqueue/entering.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/monitor/watchdog.hpp"
#include "comm/one_sided/stream_server.hpp"

namespace tutti::comm {
namespace {

// A collective's last round only reads. A call of no bytes still has one, in which the ranks compare it.
std::size_t rounds_of(Collective collective, std::size_t bytes, std::size_t slice_bytes) {
  const std::size_t slices = kernels::divide_up(bytes, slice_bytes);
  return is_transfer(collective) ? std::max<std::size_t>(slices, 1) : slices + 1;
}

}  // namespace

CopiedCall::CopiedCall(const std::shared_ptr<ActiveRank>& rank, const Call& call, std::uint64_t allowance)
    : rank_(rank),
      staging_(*rank->staging),
      call_(call),
      allowance_(allowance),
      bytes_(call.count * size_of(call.type)),
      slice_bytes_(is_transfer(call.collective) ? staging_.desk().slice.size() : staging_.slot_bytes()),
      rounds_(rounds_of(call.collective, bytes_, slice_bytes_)) {}

void CopiedCall::enter() {
  ActiveRank& rank = *rank_;
  if (!rank.stream_server) rank.stream_server = std::make_unique<StreamServer>(rank, *rank.observer);
  const bool is_captured = enter_order(rank_, call_.stream, true);
  has_entered_ = true;
  if (is_captured) graphs_ = rank.launch_memory.recent_graphs();
  record(is_captured);
}

bool CopiedCall::take_turn() {
  const std::size_t round = turns_++;
  if (round > rounds_) return false;
  rank_->device.enqueue_in_turn(call_.stream, [this, round] {
    if (round > 0) {
      rank_->stream_server->await(call_.stream);
      after_handover(round - 1);
    }
    if (round == rounds_) return;
    before_handover(round);
    rank_->stream_server->post(handover(round), call_.stream, graphs_);
  });
  return round < rounds_;
}

void CopiedCall::leave() {
  if (!std::exchange(has_entered_, false)) return;
  rank_->order->leave(call_.stream);
  if (call_.collective == Collective::send && !runs_on_caller(*rank_, call_.stream))
    rank_->sends.note_launch();
}

Handover CopiedCall::handover(std::size_t round) const {
  return {.call = signature_of(call_),
          .bytes = is_transfer(call_.collective) ? bytes_in(round) : 0,
          .allowance = allowance_,
          .is_first = round == 0,
          .is_last = round + 1 == rounds_};
}

void CopiedCall::before_handover(std::size_t round) const {
  const transport::Staging::Desk desk = staging_.desk();
  if (call_.collective == Collective::send && bytes_ > 0)
    copy(desk.slice.data(), static_cast<const std::byte*>(call_.input) + round * slice_bytes_,
         bytes_in(round));
  if (!is_transfer(call_.collective)) {
    if (round > 0) read_slots(round - 1);
    if (round + 1 < rounds_) write_slots(round);
  }
  if (!handover(round).has_sequences()) return;
  copy(desk.sequences.data(), rank_->state()->sequences, desk.sequences.size());
  copy(desk.output.data(), call_.output, guarded_bytes());
}

void CopiedCall::after_handover(std::size_t round) const {
  const transport::Staging::Desk desk = staging_.desk();
  if (call_.collective == Collective::receive && bytes_ > 0)
    copy(static_cast<std::byte*>(call_.output) + round * slice_bytes_, desk.slice.data(), bytes_in(round));
  if (!handover(round).has_sequences()) return;
  copy(rank_->state()->sequences, desk.sequences.data(), desk.sequences.size());
  copy(call_.output, desk.output.data(), guarded_bytes());
}

void CopiedCall::write_slots(std::size_t round) const {
  const int own = rank_->rank;
  std::uint64_t written_lanes = 0;
  for (int reader = 0; reader < rank_->layout().ranks; ++reader) {
    const std::uint64_t bit = std::uint64_t{1} << lane(own, reader);
    if (!moves(own, reader) || (written_lanes & bit) != 0) continue;
    written_lanes |= bit;
    copy(staging_.slot(own, lane(own, reader), round), input_for(reader) + round * slice_bytes_,
         bytes_in(round));
  }
}

// Each rank starts with its own slot, so that they do not all read the same one at once.
void CopiedCall::read_slots(std::size_t round) const {
  const int own = rank_->rank;
  for (int distance = 0; distance < rank_->layout().ranks; ++distance) {
    const int writer = (own + distance) % rank_->layout().ranks;
    if (!moves(writer, own)) continue;
    copy(output_for(writer) + round * slice_bytes_, staging_.slot(writer, lane(writer, own), round),
         bytes_in(round));
  }
}

void CopiedCall::record(bool is_captured) const {
  ActiveRank& rank = *rank_;
  const transport::Path path =
      is_transfer(call_.collective) ? transport::Path::shared_memory : staging_.path();
  Traffic traffic{};
  for (int peer = 0; peer < rank.layout().ranks; ++peer) {
    if (peer != rank.rank && moves(rank.rank, peer)) traffic.at(static_cast<std::size_t>(path)) += bytes_;
  }
  rank.recorder.add(traffic);
  rank.recorder.add(signature_of(call_));
  rank.observer->note_caller();
  rank.observer->note_copied(call_, is_captured);
  rank.watchdog->check(signature_of(call_));
}

// A rank's own part goes through a slot too, unless it is in place, since a copy within a device is a kernel.
bool CopiedCall::moves(int writer, int reader) const {
  const Collective collective = call_.collective;
  if (is_transfer(collective)) return collective == Collective::send && reader == call_.root;
  if (has_root(collective) && (collective == Collective::gather ? reader : writer) != call_.root)
    return false;
  return writer != reader || input_for(reader) != output_for(writer);
}

int CopiedCall::lane(int writer, int reader) const {
  const bool is_common =
      call_.collective == Collective::all_gather || call_.collective == Collective::broadcast;
  return is_common ? staging_.common_lane(writer, reader) : reader;
}

const std::byte* CopiedCall::input_for(int reader) const {
  const bool has_parts =
      call_.collective == Collective::all_to_all || call_.collective == Collective::scatter;
  return static_cast<const std::byte*>(call_.input) + (has_parts ? reader * bytes_ : 0);
}

std::byte* CopiedCall::output_for(int writer) const {
  const bool has_parts = call_.collective != Collective::broadcast && call_.collective != Collective::scatter;
  return static_cast<std::byte*>(call_.output) + (has_parts ? writer * bytes_ : 0);
}

std::size_t CopiedCall::bytes_in(std::size_t slice) const {
  return std::min(slice_bytes_, bytes_ - slice * slice_bytes_);
}

std::size_t CopiedCall::guarded_bytes() const {
  if (is_transfer(call_.collective)) return 0;
  const Extent extent = extent_of(call_.collective, call_.root == rank_->rank, rank_->layout().ranks);
  // A root that broadcasts or scatters in place writes nothing, and its input should outlive a failure.
  if (extent.output == 1 && !moves(call_.root, rank_->rank)) return 0;
  return std::min(extent.output * bytes_, staging_.desk().output.size());
}

void CopiedCall::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) rank_->device.copy(to, from, bytes, call_.stream);
}

}  // namespace tutti::comm
