#include "transport/net/network.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "kernels/primitives/link.hpp"
#include "memory/pinned_pool.hpp"

namespace tutti::transport {
namespace {

using kernels::kPacketData;
using kernels::SlotHeader;

// The headers, the credit and the packets lie in host memory, where both the kernels and the proxy poll them.
class NetworkEnd : public End, protected NetEvents {
 public:
  NetworkEnd(const Context& context, Net& net, const LinkId& link, const LinkShape& shape)
      : context_(context),
        link_(link),
        shape_(shape),
        first_step_(static_cast<std::uint32_t>(context.settings.first_flag)),
        control_(memory::PinnedPool::of(context.device, context.settings)
                     .allocate_unpinned(kCreditBytes + shape.slots_offset(), "a link's headers")),
        on_host_(at(control_.host())),
        wire_(net.open({link, shape.slot_count, shape.slot_bytes, first_step_, shape.ll_bytes}, *this)) {}

  bootstrap::Message introduce() final { return {.bytes = wire_->address()}; }
  void connect(bootstrap::Message introduction) override { wire_->connect(introduction.bytes); }

  [[nodiscard]] kernels::LinkEnd for_kernels() const final {
    kernels::LinkEnd end = at(control_.device());
    end.slots = wire_->slots();
    if (wire_->small_slot(first_step_) == nullptr) end.ll_bytes = 0;
    end.traits =
        kernels::LinkEnd::proxied | (wire_->zero_copy() != nullptr ? kernels::LinkEnd::zero_copy : 0);
    return end;
  }

  [[nodiscard]] std::string route() const final { return "NET/" + wire_->route(); }
  [[nodiscard]] bool is_proxied() const final { return true; }

  void revoke() noexcept final {
    if (std::exchange(is_revoked_, true)) return;
    if (holds_buffers()) wire_->zero_copy()->revoke();
    kernels::store_word(on_host_.credit + kernels::kRevokedWord, 1);  // pairs with take_back_buffers
  }

 protected:
  // Whether the network may yet touch a buffer of the application's.
  [[nodiscard]] virtual bool holds_buffers() const = 0;

  [[nodiscard]] kernels::LinkState at_step(std::uint32_t step) const { return {on_host_, step}; }
  // Where the step's bytes lie for the network, if the kernel has them as packets.
  [[nodiscard]] std::byte* unpacked(std::uint32_t step, const SlotHeader& header) const {
    return header.bytes <= shape_.ll_bytes ? wire_->small_slot(step) : nullptr;
  }
  [[nodiscard]] kernels::Operand packets_at(std::uint32_t step) const {
    return kernels::packets(packets_of(at_step(step)), step);
  }

  void note_zero_copy() {
    if (std::exchange(has_skipped_slot_, true)) return;
    log::info(log::Subsystem::reg, "Channel {:02} : rank {} {} rank {} with zero copy", link_.stripe,
              context_.mesh.rank(), link_.sending ? "sends to" : "receives from", link_.peer);
  }

  const Context& context_;
  const LinkId link_;
  const LinkShape shape_;
  const std::uint32_t first_step_;
  memory::PinnedBuffer control_;
  const kernels::LinkEnd on_host_;
  std::unique_ptr<NetEnd> wire_;
  bool is_revoked_ = false;

 private:
  [[nodiscard]] kernels::LinkEnd at(std::byte* start) const {
    return shape_.end(start + kCreditBytes, start, first_step_);
  }

  // Each direction has only its own events.
  void arrived(std::uint32_t /*step*/, const SlotHeader& /*header*/) override {}
  void departed(std::uint32_t /*next_step*/) override {}
  void credited(std::uint32_t /*next_step*/) override {}

  bool has_skipped_slot_ = false;
};

class SendingEnd final : public NetworkEnd {
 public:
  SendingEnd(const Context& context, Net& net, const LinkId& link, const LinkShape& shape)
      : NetworkEnd(context, net, link, shape), is_from_buffer_(shape.slot_count) {
    report();
  }

  void connect(bootstrap::Message introduction) override {
    NetworkEnd::connect(std::move(introduction));
    if (wire_->departs_on_arrival()) metered_ = &context_.meter->route(link_.peer, wire_->route());
  }

  bool poll() override {
    const std::uint32_t first = sent_;
    for (SlotHeader header{}; is_announced(sent_, header);) {
      if (!send(header)) break;
    }
    // A receiver that has taken all and gone acknowledges nothing more.
    if (finished_ != sent_ && departed_ == sent_ && !is_revoked_ && context_.mesh.has_departed(link_.peer)) {
      wire_->zero_copy()->revoke();
      acknowledged(sent_);
      return true;
    }
    return sent_ != first;
  }

 private:
  [[nodiscard]] bool holds_buffers() const override {
    for (std::uint32_t step = finished_; step != sent_; ++step) {
      if (is_from_buffer_[slot_index(at_step(step))]) return true;
    }
    return false;
  }

  // Pairs with the fence of the kernel's signal warp.
  bool is_announced(std::uint32_t step, SlotHeader& header) const { return has_slot(at_step(step), header); }
  [[nodiscard]] std::uint64_t* source_of(std::uint32_t step) const {
    return &header_of(at_step(step)).source;
  }

  // Returns false if the step has to wait.
  bool send(SlotHeader header) {
    if (header.bytes > shape_.slot_bytes)
      fail(Status::internal_error, "a kernel announced {} bytes in a slot of {}", header.bytes,
           shape_.slot_bytes);
    std::byte* const source = kernels::as_pointer(kernels::load_word(source_of(sent_)));
    if (source != nullptr ? is_revoked_ : !unpack(header)) return false;
    if (metered_ != nullptr) metered_->begin(header.bytes);
    const std::uint32_t step = sent_++;
    is_from_buffer_[slot_index(at_step(step))] = source != nullptr;
    if (source == nullptr) {
      wire_->send(step, header);
      return true;
    }
    note_zero_copy();
    kernels::store_word(source_of(step), 0);
    // One acknowledgement serves a run of such steps.
    if (SlotHeader next{}; !is_announced(sent_, next) || kernels::load_word(source_of(sent_)) == 0)
      header.address |= kWantsAcknowledgement;
    wire_->zero_copy()->send_from(step, header, source);
    return true;
  }

  // With no fence, packets may come after their header. Returns whether they have, if the step has any.
  [[nodiscard]] bool unpack(const SlotHeader& header) const {
    const kernels::LinkState link = at_step(sent_);
    if (std::byte* const plain = unpacked(sent_, header)) {
      if (!kernels::has_arrived({0, 1}, {packets_of(link), sent_, header.bytes})) return false;
      for (std::uint32_t at = 0; at < header.bytes; at += kPacketData)
        kernels::store_aligned_word(plain + at, 0, packets_at(sent_).load(at, kPacketData));
    }
    return true;
  }

  void departed(std::uint32_t next_step) override {
    if (metered_ != nullptr) metered_->end(next_step - departed_);
    departed_ = next_step;
    report();
  }

  void acknowledged(std::uint32_t next_step) override {
    if (precedes(acknowledged_, next_step)) acknowledged_ = next_step;
    report();
  }

  void credited(std::uint32_t next_step) override {
    if (next_step - credited_ > sent_ - credited_)
      fail(Status::remote_error, "rank {} returned credit for slots that it was never sent", link_.peer);
    credited_ = next_step;
    report();
  }

  void report() {
    for (; finished_ != departed_; ++finished_) {
      const kernels::LinkState link = at_step(finished_);
      if (is_from_buffer_[slot_index(link)] && !precedes(finished_, acknowledged_)) break;
      if (needs_wipe(link)) kernels::wipe({0, 1}, packets_of(link), packet_bytes(link));
    }
    const std::uint32_t in_use = std::max(sent_ - finished_, sent_ - credited_);
    kernels::store_word(on_host_.credit, kernels::credit_for(sent_ - in_use));
    kernels::store_word(on_host_.credit + kernels::kDepartedWord, kernels::credit_for(finished_));
  }

  LinkMeter::Route* metered_ = nullptr;
  std::vector<bool> is_from_buffer_;  // by slot
  // Each is the first step that is not so yet.
  std::uint32_t sent_ = first_step_;
  std::uint32_t departed_ = first_step_;
  std::uint32_t acknowledged_ = first_step_;
  std::uint32_t finished_ = first_step_;  // departed, and if it is from a buffer then acknowledged too
  std::uint32_t credited_ = first_step_;
};

class ReceivingEnd final : public NetworkEnd {
 public:
  ReceivingEnd(const Context& context, Net& net, const LinkId& link, const LinkShape& shape,
               std::uint32_t credit_batch)
      : NetworkEnd(context, net, link, shape), credit_batch_(credit_batch) {}

  bool poll() override {
    const bool has_offered = !is_revoked_ && pass_on_offer();
    return return_credit() || has_offered;
  }

 private:
  [[nodiscard]] bool holds_buffers() const override { return offer_.steps != 0; }

  [[nodiscard]] BufferOffer read_offer() const {
    const kernels::Header& header = kernels::offer_header(on_host_);
    const auto flag = static_cast<std::uint32_t>(kernels::load_word(header.words) >> 32);
    kernels::ReceiveOffer offer{};
    if (flag == 0 || !kernels::read<true>(header, offer, flag)) return {};
    // A flag lacks the top bit of its step, which has arrived or is the next to.
    return {offer.address, offer.bytes, offer.hash, arrived_ - ((arrived_ - flag) & (~0U >> 1)), offer.steps};
  }

  // Two calls may offer at the same step, so only a second look shows that the words are all of one offer.
  bool pass_on_offer() {
    const BufferOffer offer = read_offer();
    if (offer == offer_ || offer != read_offer()) return false;
    wire_->zero_copy()->offer(offer);
    offer_ = offer;
    return true;
  }

  bool return_credit() {
    const std::uint64_t credit = kernels::acquire_word(on_host_.credit);  // pairs with free_slot
    const auto freed = static_cast<std::uint32_t>(credit);
    if (credit == 0 || freed - credited_ < credit_batch_) return false;
    credited_ = freed;
    wire_->give_credit(freed);
    return true;
  }

  void filled_buffer() override {
    note_zero_copy();
    is_in_buffer_ = true;
  }

  void arrived(std::uint32_t step, const SlotHeader& sent) override {
    // Some of the step may have gone to the buffer, and the rest elsewhere.
    if (is_revoked_ && holds_buffers()) return;
    arrived_ = step + 1;
    if ((sent.address & kWantsAcknowledgement) != 0) wire_->acknowledge();
    SlotHeader header = sent;
    header.address = std::exchange(is_in_buffer_, false) ? header.address & ~kWantsAcknowledgement : 0;
    if (const std::byte* const plain = header.address == 0 ? unpacked(step, header) : nullptr) {
      for (std::uint32_t at = 0; at < header.bytes; at += kPacketData)
        packets_at(step).store(at, kernels::load_aligned_word(plain + at, 0), kPacketData);
    }
    kernels::post(header_of(at_step(step)), header, step);
  }

  const std::uint32_t credit_batch_;
  BufferOffer offer_;
  bool is_in_buffer_ = false;
  // Each is the first step that is not so yet.
  std::uint32_t arrived_ = first_step_;
  std::uint32_t credited_ = first_step_;
};

}  // namespace

std::unique_ptr<End> open_network_end(const Context& context, Net& net, const LinkId& link,
                                      const LinkShape& shape, std::uint32_t credit_batch) {
  if (link.sending) return std::make_unique<SendingEnd>(context, net, link, shape);
  return std::make_unique<ReceivingEnd>(context, net, link, shape, credit_batch);
}

}  // namespace tutti::transport
