// The sender's end of a path. A step takes one of its queue pairs, in turn, or is split over several.
#pragma once

#include <optional>

#include "transport/net/net.hpp"
#include "transport/net/verbs/path.hpp"

namespace tutti::transport::verbs {

class Outbound final : public Path {
 public:
  // None of these may destroy the path.
  class Owner {
   public:
    // For each part of the step.
    virtual void on_acknowledged(std::uint32_t step) = 0;
    virtual void on_reply(std::uint32_t freed, std::uint32_t arrived) = 0;
    // The greeting has reached the peer's NIC.
    virtual void on_proved(Outbound& path) = 0;
    virtual void on_error(Outbound& path, const ibv_wc& completion) = 0;

   protected:
    ~Owner() = default;
  };

  enum class Stage : std::uint8_t { asked, connecting, proving, live };

  // The `sends` of `parts` are worked out here.
  Outbound(Owner& owner, const Parts& parts, const NetLink& link);

  void greet();
  // Returns the number of the step's parts. Without a source it is in its slot.
  std::uint32_t post_step(std::uint32_t step, const kernels::SlotHeader& header, std::optional<Place> source);
  // Finds out whether the path still works. It needs nothing of the peer's process.
  void probe();
  [[nodiscard]] bool is_busy() const { return under_way_ > 0; }

  Stage stage = Stage::asked;
  Place peer_slots;
  Place peer_small_slots;
  int quiet_ticks = 0;             // since the last completion
  std::uint32_t known_losses = 0;  // of its route, when it went live
  std::optional<Error> failure;

 private:
  void completed(const ibv_wc& completion) override;
  void post_part(QueuePair& pair, std::uint32_t step, Place from, Place to, std::uint32_t bytes);

  Owner& owner_;
  std::uint32_t slot_count_;
  std::uint32_t slot_bytes_;
  std::uint32_t small_bytes_;
  BufferOffer offer_;
  std::uint32_t most_write_bytes_;
  std::vector<ibv_sge> pieces_;        // for the writes of one part
  std::vector<ibv_send_wr> requests_;  // those, and its message
  std::uint32_t steps_ = 0;
  std::uint32_t under_way_ = 0;  // requests that will complete
};

}  // namespace tutti::transport::verbs
