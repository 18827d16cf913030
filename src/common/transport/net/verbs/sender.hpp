// The sending end of a link. It spreads the steps over its paths, and takes detours while a home route is
// lost.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "transport/net/failovers.hpp"
#include "transport/net/ticker.hpp"
#include "transport/net/verbs/outbound.hpp"
#include "transport/net/verbs/route_health.hpp"
#include "transport/net/verbs/verbs_end.hpp"

namespace tutti::transport::verbs {

class Sender;

// A rank's slots on the GPU as one of its NICs knows them after a resume.
struct RenewedKey {
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  std::uint32_t key = 0;
  std::uint32_t rail = 0;
};
static_assert(sizeof(RenewedKey) == 24);

// What a rank's senders share. It outlives them.
struct SenderCommons {
  std::vector<RailUse> rail_uses;  // by rank
  RouteHealths healths;
  std::map<int, std::vector<Sender*>> by_peer;
  Failovers failovers;
  Ticker ticker;
  std::vector<Sender*> awaiting_tick;
  std::vector<Sender*> awaiting_review;  // at the end of this poll
};

class Sender final : public VerbsEnd, Outbound::Owner {
 public:
  // `origin` and `turn` are the sender and the turn of home_routes.
  Sender(EndParts parts, SenderCommons& commons, const RailUse& origin, unsigned turn);

  // Changes its home routes, before it has slots.
  void leave_from(const RailUse& origin);

  void send(std::uint32_t step, const kernels::SlotHeader& header) override;
  void give_credit(std::uint32_t next_step) override;
  void send_from(std::uint32_t step, const kernels::SlotHeader& header, std::byte* source) override;
  void offer(const BufferOffer& /*offer*/) override {}
  void revoke() noexcept override;
  void on_port_change() override;
  void renew_regions() override;
  // Takes new keys for the receiver's slots, if they lie in what it has registered again.
  void renew_keys(std::vector<RenewedKey> keys_of_peer);

  // Retires the paths that have failed, and opens others. It throws if none is left.
  void review();
  void on_tick();
  [[nodiscard]] bool is_drained() const;

 private:
  struct Step {
    kernels::SlotHeader header{};
    std::uint64_t source = 0;                       // in a buffer of the application's
    std::shared_ptr<const UserRegions::Keys> keys;  // of that, until the receiver has confirmed the step
    std::uint32_t path = 0;                         // 0 while it waits for one
    std::uint32_t parts_under_way = 0;

    [[nodiscard]] bool is_acknowledged() const { return path != 0 && parts_under_way == 0; }
  };

  void on_ready() override { ask_for_review(); }
  void on_note(Note note) override;
  void on_acknowledged(std::uint32_t step) override;
  void on_reply(std::uint32_t freed, std::uint32_t arrived) override;
  void on_proved(Outbound& path) override;
  void on_error(Outbound& path, const ibv_wc& completion) override;

  [[nodiscard]] const RailUse& peer_use() const { return commons_.rail_uses[peer()]; }
  [[nodiscard]] bool has_other_routes() const { return origin_.rails > 1 || peer_use().rails > 1; }
  [[nodiscard]] bool is_home(Route route) const;
  [[nodiscard]] bool awaits_reply() const;
  [[nodiscard]] bool has_unacknowledged_steps() const;
  RouteHealth& health_of(Route route) { return commons_.healths[{peer(), route}]; }
  Outbound* path_on(Route route);

  void start(std::uint32_t step, Step state);
  void post(std::uint32_t step);
  void report_progress();
  void ask_for_tick();
  void ask_for_review();

  void condemn(Outbound& path, const Error& why);
  void note_failure(Route route, const Error& why, bool is_loss, bool was_needed);
  void retire_failed_paths();
  void on_retired(const Note::Head& head);
  void try_route(Route route);
  void take_detours();
  void choose_carriers();
  void give_up_if_hopeless();
  void apply_keys(Outbound& path) const;

  SenderCommons& commons_;
  unsigned turn_;
  RailUse origin_;
  std::vector<Route> homes_;
  std::list<Outbound> paths_;
  std::vector<Outbound*> carriers_;      // those that take steps now
  std::vector<std::uint32_t> retiring_;  // paths whose end the receiver has yet to confirm
  std::uint32_t last_serial_ = 0;
  std::uint32_t large_steps_ = 0;
  std::vector<RenewedKey> keys_;
  std::vector<Step> steps_;  // by slot
  // Each is the first step that is not so yet.
  std::uint32_t sent_ = parts_.link.first_step;
  std::uint32_t departed_ = sent_;
  std::uint32_t freed_ = sent_;     // as far as the receiver has said
  std::uint32_t arrived_ = sent_;   // likewise
  std::uint32_t settled_ = sent_;   // arrived, and acknowledged too
  std::uint32_t credited_ = sent_;  // freed, and acknowledged too
  // Since when nothing has got through, and the last reason.
  std::optional<Clock::time_point> troubled_since_;
  std::optional<Error> trouble_;
  bool peer_has_gone_ = false;
  bool awaits_tick_ = false;
  bool awaits_review_ = false;
};

}  // namespace tutti::transport::verbs
