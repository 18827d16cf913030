// The connections by which a rank writes to one peer, and what happens when their paths fail.
//
// A flow is a connection that keeps to one rail, and is opened again after a failure. Small frames take one
// flow, and large ones spread over all. While none works, a spare connection takes whatever way there is.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/net/rails.hpp"
#include "transport/context.hpp"
#include "transport/net/failovers.hpp"
#include "transport/net/socket/poller.hpp"
#include "transport/net/socket/socket_end.hpp"
#include "transport/net/ticker.hpp"

namespace tutti::transport::socket {

inline constexpr std::uint32_t kMostFlows = 128;

// What a rank says when it opens a connection.
struct Greeting {
  std::int32_t caller;
  std::uint32_t flow;
  std::uint32_t generation;
};
static_assert(sizeof(Greeting) == 12);

// What a rank's outlets have in common.
struct OutletParts {
  const Context& context;
  SocketPoller& poller;
  Failovers failovers{};
  Ticker ticker{};
  std::vector<class Outlet*> awaiting_tick{};
  std::map<std::string, bool> carriers{};  // by interface, as this tick has found them
};

class Outlet final : public FrameOutlet, Immovable {
 public:
  Outlet(OutletParts& parts, int peer);
  virtual ~Outlet() = default;

  void add(SocketEnd& end) { ends_.push_back(&end); }
  [[nodiscard]] const std::vector<SocketEnd*>& ends() const { return ends_; }

  [[nodiscard]] std::uint32_t parts_for(std::uint32_t bytes) const override;
  void post(const FrameWriter::Item& item, bool can_wait) override;
  void await_calls() const noexcept override { parts_.poller.await_calls(); }
  void halt() noexcept override;

  // The end of one of its calls. The stream has no socket if that has failed.
  void on_answer(const Greeting& greeting, bootstrap::Stream stream);
  // The peer has opened a connection the other way.
  void on_call();
  void on_shut_down() const;
  void on_broken(const Connection& connection, int cause);
  void on_tick();

  // Whether the peer was never reached, and no more is tried.
  [[nodiscard]] bool is_unreachable() const { return is_given_up_ && !was_reached_; }
  [[nodiscard]] bool is_drained() const;
  [[noreturn]] void fail_to_reach() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Flow {
    Connection connection;
    std::optional<bootstrap::Rail> rail;
    bootstrap::StallCheck stall_check;
    bool is_calling = false;
    bool has_data = false;                           // and not only credit
    bool is_lost = false;                            // with its path
    std::optional<std::uint32_t> retired;            // the last generation that was given up
    std::optional<Clock::time_point> stalled_since;  // on a single path
    Clock::time_point next_call;
    Clock::duration pause{};  // between calls

    [[nodiscard]] bool is_open() const { return static_cast<bool>(connection.socket); }
  };

  [[nodiscard]] std::span<Flow> regular_flows() { return std::span(flows_).first(flows_.size() - 1); }
  [[nodiscard]] Flow& spare() { return flows_.back(); }
  [[nodiscard]] bool has_other_paths() const { return rails_.size() > 1; }
  [[nodiscard]] std::string peer_name() const;
  [[nodiscard]] bool is_dark(const Flow& flow);

  Flow* choose_flow(std::size_t bytes);
  void place(const FrameWriter::Item& item, Flow& flow, bool can_wait);
  void place_backlog();
  void call(Flow& flow);
  void call_as_needed();
  void ask_for_tick();
  void on_no_answer(Flow& flow);
  void watch_only_path(Flow& flow, bool is_stalled);
  void leave_path_of(const Flow& failed, bool is_dark);
  void note_loss(const Flow& flow, bool is_dark);
  void retire(const std::vector<Flow*>& flows);
  void give_up();

  OutletParts& parts_;
  int peer_;
  std::vector<bootstrap::Rail> rails_;
  bool spreads_ = false;     // over several rails
  std::vector<Flow> flows_;  // the spare is last
  std::vector<SocketEnd*> ends_;
  std::deque<FrameWriter::Item> backlog_;  // waits for a connection
  std::optional<Clock::time_point> stranded_since_;
  std::string last_failure_;  // of a call
  std::size_t turn_ = 0;
  bool has_data_ = false;
  bool wants_all_flows_ = false;
  bool is_called_back_ = false;
  bool was_reached_ = false;
  bool is_given_up_ = false;
  bool awaits_tick_ = false;
};

}  // namespace tutti::transport::socket
