// One end of a link over TCP. A link's steps take several connections, so each end puts them back in order.
//
// A step's data stays as it is until the receiver has acknowledged it. So the steps that a failed connection
// may have lost can be sent again, and the receiver drops those that it has already.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "memory/pinned_pool.hpp"
#include "transport/net/net.hpp"
#include "transport/net/socket/frames.hpp"

namespace tutti::transport::socket {

// The way to an end's peer.
class FrameOutlet {
 public:
  // Into how many frames to cut a step.
  [[nodiscard]] virtual std::uint32_t parts_for(std::uint32_t bytes) const = 0;
  // A frame that `can_wait` may be held back for a moment.
  virtual void post(const FrameWriter::Item& item, bool can_wait) = 0;
  // As in SocketPoller.
  virtual void await_calls() const noexcept = 0;
  // Reads no more of any frame's data, and so writes nothing more to the peer.
  virtual void halt() noexcept = 0;

 protected:
  ~FrameOutlet() = default;
};

class SocketEnd final : public NetEnd, ZeroCopyEnd {
 public:
  // `number` names it in frames.
  SocketEnd(FrameOutlet& outlet, const NetLink& link, NetEvents& events, std::uint32_t number,
            const memory::PinnedBuffer& slots);

  [[nodiscard]] std::byte* slots() const override { return slots_.device(); }
  [[nodiscard]] std::byte* small_slot(std::uint32_t step) const override { return slot_of(step); }
  [[nodiscard]] ZeroCopyEnd* zero_copy() override { return this; }
  [[nodiscard]] std::string route() const override { return "Socket"; }
  [[nodiscard]] bool departs_on_arrival() const override { return false; }
  [[nodiscard]] bootstrap::Bytes address() const override;
  void connect(std::span<const std::byte> address) override;
  void send(std::uint32_t step, const kernels::SlotHeader& header) override {
    send_from(step, header, slot_of(step));
  }
  void give_credit(std::uint32_t next_step) override;

  void send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* source) override;
  void offer(const BufferOffer& offer) override;
  void acknowledge() override { post_credit(false); }
  void revoke() noexcept override;

  [[nodiscard]] int peer() const { return link_.id.peer; }
  [[nodiscard]] bool is_sending() const { return link_.id.sending; }

  // What becomes of its frames.
  void on_placed(const Frame& frame, const Connection& connection);
  void on_written(const Frame& frame);

  // Where a frame's data goes. Null if the frame is wrong.
  std::byte* place_for(const Frame& frame, const Connection& connection);
  // Whether the frame's data has arrived before.
  [[nodiscard]] bool is_repeat(const Frame& frame) const;
  void on_read(const Frame& frame);

  // Sends again what a connection of this rank's may have lost.
  void repeat_frames_of(const Connection& closed);
  // Gives up the part that a connection of the peer's has left unfinished.
  void drop_part_from(const Connection& closed);

 private:
  // The sets have a bit for each part.
  struct Step {
    kernels::SlotHeader header{};
    std::byte* data = nullptr;  // in its slot, or in a buffer of the application's
    std::uint32_t last_part = 0;
    std::uint32_t whole = 0;  // written or read, until the step's turn comes
    std::uint32_t busy = 0;   // queued for writing, or being read
    std::array<const Connection*, kMostParts> connections{};

    [[nodiscard]] bool is_whole() const { return whole == (2U << last_part) - 1; }
  };

  [[nodiscard]] std::size_t index_of(std::uint32_t step) const { return step & (link_.slot_count - 1); }
  Step& step_at(std::uint32_t step) { return steps_[index_of(step)]; }
  [[nodiscard]] std::byte* slot_of(std::uint32_t step) const {
    return slots_.host() + index_of(step) * link_.slot_bytes;
  }
  [[nodiscard]] bool fits(const Frame& frame) const;
  void post_part(std::uint32_t step, std::uint32_t part);
  void post_credit(bool can_wait);
  void pass_on_credit();

  FrameOutlet& outlet_;
  NetLink link_;
  NetEvents& events_;
  std::uint32_t number_;
  std::uint32_t other_ = 0;
  const memory::PinnedBuffer& slots_;
  std::vector<Step> steps_;  // by slot
  // Each is the first step that is not so yet.
  std::uint32_t next_ = link_.first_step;  // departed, or arrived
  std::uint32_t sent_ = next_;
  std::uint32_t freed_ = next_;      // by the receiver's kernel
  std::uint32_t credited_ = next_;   // as far as the sender's proxy, or the receiver's socket, has been told
  std::uint32_t confirmed_ = next_;  // as arrived, by the receiver
  std::uint32_t acknowledged_ = next_;  // that, and no repeat of it is queued
  BufferOffer offer_;
  bool has_given_credit_ = false;
};

}  // namespace tutti::transport::socket
