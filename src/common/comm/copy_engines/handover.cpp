#include "comm/copy_engines/handover.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

#include "abi/other_type.hpp"
#include "abi/program.hpp"
#include "comm/state/resources.hpp"

namespace tutti::comm {

HandoverRun::HandoverRun(Resources& rank, const Handover& handover)
    : rank_(rank),
      staging_(*rank.staging),
      handover_(handover),
      header_(handover.call),
      unmoved_header_(std::as_writable_bytes(std::span(&header_, handover.is_first ? 1 : 0))),
      unmoved_(staging_.desk().slice.first(handover.bytes)) {}

HandoverRun::~HandoverRun() {
  if (has_reported_) rank_.host_waits.end(HostWaits::in_stream);
}

bool HandoverRun::advance() noexcept {
  if (is_broken_ || rank_.health.has_failed()) {
    if (!std::exchange(has_given_up_, true)) give_up();
    return rank_.health.is_released();
  }
  try {
    const Collective collective = handover_.call.collective;
    return collective == Collective::send ? send() : collective == Collective::receive ? receive() : meet();
  } catch (const std::exception&) {
    rank_.health.suspect(current_error());
  }
  is_broken_ = true;
  return false;
}

// Passing a barrier shows that all ranks have written this round's slots and read the last round's, and that
// none had failed by then.
bool HandoverRun::meet() {
  transport::Barrier& barrier = staging_.barrier();
  const auto label = std::bit_cast<transport::CallLabel>(handover_.call);
  if (!std::exchange(has_begun_, true)) barrier.arrive(label);
  for (int peer = 0; peer < rank_.layout().ranks; ++peer) {
    if (barrier.label_of(peer) != label) return false;
  }
  barrier.pass();
  if (handover_.is_last) count_collective();
  return true;
}

bool HandoverRun::send() {
  const int peer = handover_.call.root;
  transport::PipeWriter& pipe = staging_.pipe_to(peer);
  for (std::span<std::byte>* part : {&unmoved_header_, &unmoved_}) {
    *part = part->subspan(pipe.write(*part));
    if (part->empty()) continue;
    if (pipe.asks_for_spill(handover_.allowance)) staging_.request_spill(peer);
    return false;
  }
  return true;
}

bool HandoverRun::receive() {
  transport::PipeReader& pipe = staging_.pipe_from(handover_.call.root);
  if (!std::exchange(has_begun_, true)) pipe.set_reading(true);
  unmoved_header_ = unmoved_header_.subspan(pipe.read(unmoved_header_));
  if (!unmoved_header_.empty() || !agrees_in_size()) return false;
  unmoved_ = unmoved_.subspan(pipe.read(unmoved_));
  if (!unmoved_.empty()) return false;
  note_other_type();
  if (handover_.is_last) pipe.set_reading(false);
  return true;
}

bool HandoverRun::agrees_in_size() const {
  return header_.count * size_of(header_.type) == handover_.call.count * size_of(handover_.call.type);
}

// The watchdog warns of it, as it does for kernels.
void HandoverRun::note_other_type() const {
  const int peer = handover_.call.root;
  kernels::OtherType other = {.sent = header_.type, .own = handover_.call.type};
  if (!other.deserves_warning() || peer == rank_.rank) return;
  other.link = rank_.links->index_of({peer, false, transport::LinkUse::transfers, 0});
  __atomic_store_n(&rank_.health.shared().other_type, other.word(), __ATOMIC_RELAXED);
}

// Later kernels then refuse the data of a rank that has made its collectives in another order.
void HandoverRun::count_collective() const {
  std::uint32_t hash = 0;
  for (const auto part : std::bit_cast<std::array<std::uint32_t, 4>>(handover_.call))
    hash = kernels::mix(hash, part);
  for (kernels::Sequence& sequence : sequences()) sequence.tally = sequence.tally + kernels::Tally{1, hash};
}

void HandoverRun::give_up() const {
  constexpr std::byte kPoison{0xFF};
  const Collective collective = handover_.call.collective;
  staging_.barrier().withdraw();
  if (collective == Collective::receive)
    std::ranges::fill(staging_.desk().slice.first(handover_.bytes), kPoison);
  if (!handover_.has_sequences()) return;
  std::ranges::fill(staging_.desk().output, kPoison);
  for (kernels::Sequence& sequence : sequences()) sequence.has_failed = 1;
}

void HandoverRun::report() noexcept {
  if (is_broken_ || rank_.health.has_failed()) return;
  try {
    has_reported_ = true;
    rank_.host_waits.report(HostWaits::in_stream, waits(), unmoved_header_.size() + unmoved_.size());
  } catch (const std::bad_alloc&) {
    // The next report makes up for it.
  }
}

std::vector<Wait> HandoverRun::waits() const {
  const Signature& call = handover_.call;
  if (call.collective == Collective::send) {
    const bool is_spilling = staging_.pipe_to(call.root).awaits_spill();
    return {{.call = call, .peer = call.root, .need = is_spilling ? Wait::process : Wait::credit}};
  }
  if (call.collective == Collective::receive) {
    if (!unmoved_header_.empty() || agrees_in_size()) return {{.call = call, .peer = call.root}};
    return {{.call = call, .announced = header_, .peer = call.root, .need = Wait::other_call}};
  }
  std::vector<Wait> waits;
  const transport::Barrier& barrier = staging_.barrier();
  for (int peer = 0; peer < rank_.layout().ranks; ++peer) {
    // A transfer's number is 0, so that of a barrier never is.
    Wait wait = {
        .call = call, .peer = peer, .number = static_cast<std::uint32_t>(barrier.round()) | 1U << 31};
    if (const auto label = barrier.label_of(peer)) {
      wait.announced = std::bit_cast<Signature>(*label);
      wait.need = Wait::other_call;
    }
    if (wait.announced != call) waits.push_back(wait);
  }
  return waits;
}

std::span<kernels::Sequence> HandoverRun::sequences() const {
  return {reinterpret_cast<kernels::Sequence*>(staging_.desk().sequences.data()), kernels::kMaxChannels};
}

}  // namespace tutti::comm
