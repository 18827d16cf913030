// The receiving end of a link. It never judges a path: a receiver whose credit is lost cannot tell that from
// a sender that has finished and gone. It only tells the sender what it has noticed.
#pragma once

#include <list>

#include "transport/net/verbs/verbs_end.hpp"

namespace tutti::transport::verbs {

class Receiver final : public VerbsEnd {
 public:
  // Unless the GPU `needs_flush`, its kernels see what a NIC has written once the completion is there.
  Receiver(EndParts parts, bool needs_flush);

  void send(std::uint32_t step, const kernels::SlotHeader& header) override;
  void give_credit(std::uint32_t next_step) override;
  void send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* /*source*/) override {
    send(step, header);
  }
  void offer(const BufferOffer& offer) override;
  void acknowledge() override;
  void revoke() noexcept override;
  void on_port_change() override;
  void renew_regions() override;

  [[nodiscard]] bool is_flushing() const;

 private:
  class Inbound final : public Path {
   public:
    Inbound(Receiver& owner, Parts parts, bool flushes);

    // Returns false if too much is under way.
    bool post_reply();
    // The step is whole, as far as the NIC knows.
    void make_visible(std::uint32_t step);
    void note_broken(std::string reason);

    bool is_connected = false;
    bool is_greeted = false;  // so the sender takes credit from it
    bool is_broken = false;
    bool lacks_offer;
    std::vector<std::uint32_t> flushing;  // steps

   private:
    void completed(const ibv_wc& completion) override;
    void flush();

    Receiver& owner_;
    std::vector<std::uint32_t> unflushed_;
    std::uint32_t credits_posted_ = 0;
    std::uint32_t credits_completed_ = 0;
  };

  struct Arrival {
    Message message{};
    std::uint32_t parts_landed = 0;
    std::uint32_t path = 0;
    bool is_visible = false;
  };

  void on_note(Note note) override;
  void open_path(Note note);
  void retire_path(std::uint32_t serial);
  void land(Inbound& path, const Message& message);
  void announce(std::uint32_t visible_step);
  void post_replies();

  bool needs_flush_;
  std::list<Inbound> paths_;
  Inbound* credit_path_ = nullptr;  // the last that has brought something, or else any that is greeted
  std::vector<Arrival> arrivals_;   // by slot
  // Each is the first step that is not so yet.
  std::uint32_t announced_ = parts_.link.first_step;
  std::uint32_t freed_ = announced_;
  std::uint32_t credited_ = announced_;
  bool owes_acknowledgement_ = false;
  BufferOffer offer_;
  std::shared_ptr<const UserRegions::Keys> offer_keys_;
};

}  // namespace tutti::transport::verbs
