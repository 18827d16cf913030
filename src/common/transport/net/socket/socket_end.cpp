#include "transport/net/socket/socket_end.hpp"

#include "bootstrap/plain.hpp"

namespace tutti::transport::socket {

SocketEnd::SocketEnd(FrameOutlet& outlet, const NetLink& link, NetEvents& events, std::uint32_t number,
                     const memory::PinnedBuffer& slots)
    : outlet_(outlet),
      link_(link),
      events_(events),
      number_(number),
      slots_(slots),
      steps_(link.slot_count) {}

bootstrap::Bytes SocketEnd::address() const { return bootstrap::to_bytes(number_); }

void SocketEnd::connect(std::span<const std::byte> address) {
  other_ = bootstrap::from_bytes<std::uint32_t>(address, peer());
}

void SocketEnd::send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* source) {
  const std::uint32_t parts = outlet_.parts_for(header.bytes);
  step_at(step) = {.header = header, .data = source, .last_part = parts - 1};
  sent_ = step + 1;
  for (std::uint32_t part = 0; part < parts; ++part) post_part(step, part);
}

void SocketEnd::post_part(std::uint32_t step, std::uint32_t part) {
  Step& state = step_at(step);
  state.busy |= 1U << part;
  state.connections[part] = nullptr;
  const Frame frame{other_, step, state.header, part, state.last_part};
  outlet_.post({frame, {state.data + frame.offset(), frame.bytes()}, this}, false);
}

// A sender of small steps that has half of its slots left is in no hurry.
void SocketEnd::give_credit(std::uint32_t next_step) {
  freed_ = next_step;
  post_credit(freed_ - credited_ < link_.slot_count / 2 && step_at(freed_ - 1).header.bytes < kLargeBytes);
}

void SocketEnd::post_credit(bool can_wait) {
  has_given_credit_ = true;
  outlet_.post({Frame::credit(other_, freed_, next_), {}, this}, can_wait);
}

// A kernel ends its offer only once it has taken all of the call's steps.
void SocketEnd::offer(const BufferOffer& offer) {
  for (std::uint32_t index = 0; index < link_.slot_count; ++index) {
    const Step& step = steps_[index];
    if ((step.busy | step.whole) != 0 && step.data != slot_of(index))
      fail(Status::remote_error, "rank {} sent more steps than its call has", peer());
  }
  offer_ = offer;
}

void SocketEnd::revoke() noexcept {
  if (is_sending()) return outlet_.halt();
  offer_ = {};
  outlet_.await_calls();
  for (std::uint32_t index = 0; index < link_.slot_count; ++index) {
    Step& step = steps_[index];
    for (std::uint32_t part = 0; part < kMostParts; ++part) {
      if ((step.busy >> part & 1) != 0)
        step.connections[part]->reader->divert({step.data, step.header.bytes}, slot_of(index));
    }
    step.data = slot_of(index);
  }
}

void SocketEnd::on_placed(const Frame& frame, const Connection& connection) {
  if (is_sending()) step_at(frame.step).connections[frame.part] = &connection;
}

void SocketEnd::on_written(const Frame& frame) {
  if (!is_sending()) {
    credited_ = frame.step;
    return;
  }
  Step& step = step_at(frame.step);
  step.busy &= ~(1U << frame.part);
  step.whole |= 1U << frame.part;
  const std::uint32_t first = next_;
  while (next_ != sent_ && step_at(next_).is_whole()) ++next_;
  if (next_ != first) events_.departed(next_);
  pass_on_credit();
}

// Credit may come for a step whose repeat is still to be written, and then its slot is not free yet.
void SocketEnd::pass_on_credit() {
  const std::uint32_t oldest = acknowledged_;
  while (acknowledged_ != confirmed_ && step_at(acknowledged_).busy == 0) ++acknowledged_;
  if (acknowledged_ != oldest) events_.acknowledged(acknowledged_);
  const std::uint32_t first = credited_;
  while (credited_ != freed_ && credited_ != acknowledged_) ++credited_;
  if (credited_ != first) events_.credited(credited_);
}

std::byte* SocketEnd::place_for(const Frame& frame, const Connection& connection) {
  if (!fits(frame)) return nullptr;
  if (is_sending()) return frame.header.bytes == 0 && !precedes(sent_, frame.step) ? slots_.host() : nullptr;
  Step& step = step_at(frame.step);
  const std::uint32_t seen = step.whole | step.busy;
  const bool agrees =
      seen == 0 || (step.header.bytes == frame.header.bytes && step.last_part == frame.last_part);
  if (frame.step - next_ >= link_.slot_count || frame.step - freed_ >= link_.slot_count || !agrees ||
      (seen >> frame.part & 1) != 0)
    return nullptr;
  if (seen == 0) {
    std::byte* const in_buffer = offer_.place_of(frame.step, frame.header);
    step.data = in_buffer != nullptr ? in_buffer : slot_of(frame.step);
  }
  step.header = frame.header;
  step.last_part = frame.last_part;
  step.busy |= 1U << frame.part;
  step.connections[frame.part] = &connection;
  return step.data + frame.offset();
}

bool SocketEnd::fits(const Frame& frame) const {
  return frame.header.bytes <= link_.slot_bytes && frame.last_part < kMostParts &&
         frame.part <= frame.last_part;
}

bool SocketEnd::is_repeat(const Frame& frame) const {
  if (is_sending() || !fits(frame)) return false;
  return precedes(frame.step, next_) || (frame.step - next_ < link_.slot_count &&
                                         (steps_[index_of(frame.step)].whole >> frame.part & 1) != 0);
}

void SocketEnd::on_read(const Frame& frame) {
  if (is_sending()) {
    // Older credit may have taken a slower connection.
    if (frame.step - freed_ <= sent_ - freed_) freed_ = frame.step;
    if (frame.next_arrival() - confirmed_ <= sent_ - confirmed_) confirmed_ = frame.next_arrival();
    return pass_on_credit();
  }
  step_at(frame.step).busy &= ~(1U << frame.part);
  for (step_at(frame.step).whole |= 1U << frame.part; step_at(next_).is_whole();) {
    const std::uint32_t step = next_++;
    step_at(step).whole = 0;
    if (step_at(step).data != slot_of(step)) events_.filled_buffer();
    events_.arrived(step, step_at(step).header);
  }
}

void SocketEnd::repeat_frames_of(const Connection& closed) {
  if (!is_sending()) {
    if (has_given_credit_) post_credit(false);
    return;
  }
  for (std::uint32_t step = acknowledged_; step != sent_; ++step) {
    for (std::uint32_t part = 0; part < kMostParts; ++part) {
      if (step_at(step).connections[part] == &closed) post_part(step, part);
    }
  }
}

void SocketEnd::drop_part_from(const Connection& closed) {
  for (Step& step : steps_) {
    for (std::uint32_t part = 0; part < kMostParts; ++part) {
      if (step.connections[part] == &closed) step.busy &= ~(1U << part);
    }
  }
}

}  // namespace tutti::transport::socket
