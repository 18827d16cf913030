// A communicator's helper thread. It connects links on first use, and carries the data of those that need it.
//
// A sender asks for its link, and the receiver's proxy makes the other end whether or not its rank has
// called. Kernels cannot wake a thread, so the proxy polls for as long as a launch is in flight, and else
// sleeps.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "memory/pinned_pool.hpp"
#include "topology/machine.hpp"
#include "transport/context.hpp"
#include "transport/end.hpp"
#include "transport/inbox.hpp"
#include "transport/link.hpp"
#include "transport/net.hpp"

namespace tutti::transport {

// As an Order it learns of launches, and has graphs tell it of their replays.
class Proxy final : public gpu::Order {
 public:
  // These run on the proxy.
  struct Client {
    // Throws for a link that this rank cannot have.
    std::function<std::unique_ptr<End>(const LinkId&)> open;
    std::function<void(const LinkId&, const End&)> connected;
  };

  // `net` may be null.
  Proxy(const Context& context, const topology::Machine& machine, Net* net, Client client);
  ~Proxy() override;

  // Connects a sending end, without waiting.
  void request(const LinkId& link) { inbox_->put({link, std::nullopt}); }

  bool enter(gpu::StreamHandle stream, const std::shared_ptr<void>& owner) override;
  void leave(gpu::StreamHandle stream) override;
  [[nodiscard]] bool idle() const override { return order_->idle(); }

 private:
  using Clock = std::chrono::steady_clock;

  // A message from link.peer, or else a request of this rank's.
  struct Errand {
    LinkId link;
    std::optional<bootstrap::Message> message;
  };

  void run();
  bool sweep();
  void rest(Clock::duration waited);
  [[nodiscard]] bool has_calls_in_flight() const;
  void wake();
  void begin_replay(gpu::StreamHandle stream);
  void end_replay(gpu::StreamHandle stream);
  [[nodiscard]] std::uint32_t* replaying() const {
    return reinterpret_cast<std::uint32_t*>(replaying_.host());
  }

  End& open(const LinkId& link);
  void introduce(const LinkId& link, End& end);
  void answer(int peer, bootstrap::Message message);

  const Context& context_;
  Net* net_;
  Client client_;
  std::shared_ptr<Inbox<Errand>> inbox_ = std::make_shared<Inbox<Errand>>();
  std::map<LinkId, std::unique_ptr<End>> unanswered_;
  std::map<LinkId, std::unique_ptr<End>> connected_;
  std::vector<End*> proxied_;

  memory::PinnedBuffer replaying_;  // a word that is 1 while a graph runs this rank's calls
  std::unique_ptr<gpu::Order> order_;
  bool capturing_ = false;
  std::atomic<bool> launching_ = false;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti::transport
