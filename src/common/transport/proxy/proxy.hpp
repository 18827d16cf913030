// A communicator's helper thread. It connects links on first use, and carries the data of those that need it.
//
// A sender asks for its link, and the receiver's proxy makes the other end whether or not its rank has
// called. Kernels cannot wake a thread, so the proxy polls or naps for as long as a launch is in flight, and
// else sleeps.
//
// A thread that waits for the whole device, as cudaFree does, keeps all others out of the vendor's runtime
// until the kernels that wait for the proxy have ended. So the proxy neither pins memory nor starts a copy
// itself.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "topology/machine.hpp"
#include "transport/context.hpp"
#include "transport/end.hpp"
#include "transport/link.hpp"
#include "transport/net/net.hpp"
#include "transport/proxy/inbox.hpp"
#include "transport/proxy/launches.hpp"

namespace tutti::transport {

class Proxy : Immovable {
 public:
  // These run on one thread at a time.
  struct Client {
    // Throws for a link that this rank cannot have.
    std::function<std::unique_ptr<End>(const LinkId&)> open;
    std::function<void(const LinkId&, const End&)> connected;
  };

  // `net` may be null.
  Proxy(const Context& context, const topology::Machine& machine, Net* net, Client client);
  ~Proxy();

  // Connects a sending end, without waiting.
  void request(const LinkId& link) { inbox_->put({link, std::nullopt}); }
  // Makes this rank's end on the calling thread, unless the peer has asked for it already, and starts to
  // connect it if it sends. It waits for no peer.
  void make_end(const LinkId& link);

  // Returns once the ends that were made so far have their slots. It may wait for the vendor's runtime.
  void await_slots();

  // Waits, for some seconds at most, until the network could lose nothing by the rank's leaving. Returns
  // whether it came to that.
  bool drain();
  // The same for a rank that does leave, which waits in vain only once, and then says so. A process that
  // exits normally calls it for all its proxies.
  void drain_to_leave();
  // It waits only briefly for a sweep, and takes a longer one for data that is under way.
  [[nodiscard]] bool is_drained();

  // Between these two the proxy touches nothing, and the calling thread may use the network and the ends.
  void pause();
  void unpause();
  [[nodiscard]] const std::map<LinkId, std::unique_ptr<End>>& connected_ends() const { return connected_; }

  // Carries data on the calling thread, and returns whether anything moved. While that goes on, the proxy's
  // own thread stays out of the way.
  bool help();
  // Whether its thread would only take the caller's core away.
  [[nodiscard]] bool lacks_core() const { return cores_ < 2; }
  // Gives the work back to the proxy's thread at once.
  void resume();

  // Launches that go through it keep the proxy awake.
  [[nodiscard]] gpu::Order& order() { return launches_; }

 private:
  using Clock = std::chrono::steady_clock;

  // A message from link.peer, or else a request of this rank's.
  struct Request {
    LinkId link;
    std::optional<bootstrap::Message> message;
  };

  static void drain_all();

  void run();
  [[nodiscard]] bool expects_news(Clock::duration waited) const;
  // If the step throws, the communicator fails and the proxy stops.
  template <class Step>
  void guarded(Step step);
  bool sweep(bool arms = false);
  bool carry();
  void revoke_buffers() noexcept;
  bool stand_by();
  void rest(Clock::duration waited);
  void wake();

  End& open(const LinkId& link);
  void introduce(const LinkId& link, End& end);
  void answer(int peer, bootstrap::Message message);

  const Context& context_;
  Net* net_;
  const int cores_;  // of the rank
  Client client_;
  std::shared_ptr<Inbox<Request>> inbox_ = std::make_shared<Inbox<Request>>();
  std::mutex sweeping_;  // guards the network and the ends
  std::map<LinkId, std::unique_ptr<End>> unanswered_;
  std::map<LinkId, std::unique_ptr<End>> connected_;
  std::vector<End*> proxied_;

  Launches launches_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> helped_ = false;  // only a hint: `sweeping_` orders the data
  std::atomic<bool> standing_by_ = false;
  std::atomic<bool> paused_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> is_stranded_ = false;  // it has tried to drain to leave, in vain
  std::thread thread_;
};

}  // namespace tutti::transport
