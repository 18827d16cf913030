#include "transport/proxy/proxy.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/backoff.hpp"
#include "base/lifetime/exit.hpp"
#include "base/lifetime/fork.hpp"
#include "base/log.hpp"
#include "bootstrap/plain.hpp"
#include "topology/affinity.hpp"
#include "transport/preferences.hpp"

namespace tutti::transport {
namespace {

using namespace std::chrono_literals;

// After the last news the proxy polls for this long, yielding its core to whoever else wants it. Then it naps
// while calls are in flight.
constexpr std::chrono::microseconds kPolling = 1ms;
// A GPU's call may be queued behind computation, and nothing tells of its start but what its kernel writes.
constexpr std::chrono::milliseconds kPollingForLaunch{500};
// A graph tells of its calls only as they start, which is too late to wake a thread for them.
constexpr std::chrono::milliseconds kPollingForReplay{50};

constexpr int kStandByMilliseconds = 1;
// A sweep can be held up for any time, in a plug-in or by the driver's locks. The watchdog must not be.
constexpr std::chrono::milliseconds kLongestSweep{20};

// Those of this process that have a network.
struct NetworkProxies {
  std::mutex mutex;
  std::vector<Proxy*> all;
};

// Ends each message about a link, and names the end of the rank that wrote it.
struct Label {
  std::int32_t sending;
  LinkUse use;
  std::int32_t stripe;
};
static_assert(sizeof(Label) == 12);

LinkId take_label(int peer, bootstrap::Bytes& bytes) {
  const std::size_t size = std::min(bytes.size(), sizeof(Label));
  const auto label = bootstrap::from_bytes<Label>(std::span(bytes).last(size), peer);
  bytes.erase(bytes.end() - static_cast<std::ptrdiff_t>(size), bytes.end());
  return {peer, label.sending == 0, label.use, label.stripe};
}

}  // namespace

Proxy::Proxy(const Context& context, const topology::Machine& machine, Net* net, Client client)
    : context_(context),
      net_(net),
      cores_(cores_of_rank(context)),
      client_(std::move(client)),
      launches_(context, [this] { wake(); }) {
  // The mesh outlives the proxy.
  context.mesh.on_message(bootstrap::Topic::link,
                          [weak = std::weak_ptr(inbox_)](int peer, bootstrap::Message message) {
                            if (const auto inbox = weak.lock())
                              inbox->put_or_spoil({{peer}, std::move(message)});
                          });
  auto& proxies = process_wide<NetworkProxies>();
  const std::lock_guard lock(proxies.mutex);
  proxies.all.reserve(proxies.all.size() + 1);  // so that nothing throws once the thread runs
  thread_ = topology::start_thread_near(machine, context.device.info().pci_id, "tutti-proxy", [this] {
    guarded([this] { run(); });
    const std::lock_guard last(sweeping_);
    revoke_buffers();
  });
  if (net_ == nullptr) return;
  proxies.all.push_back(this);
  at_exit(ExitPhase::networks, drain_all);
}

template <class Step>
void Proxy::guarded(Step step) {
  try {
    return step();
  } catch (const std::exception&) {
    context_.fail(current_error());
  }
  stopping_ = true;
}

Proxy::~Proxy() {
  {
    auto& proxies = process_wide<NetworkProxies>();
    const std::lock_guard lock(proxies.mutex);
    std::erase(proxies.all, this);
  }
  stopping_ = true;
  unpause();
  thread_.join();
}

void Proxy::make_end(const LinkId& link) {
  const std::lock_guard lock(sweeping_);
  if (stopping_ || connected_.contains(link) || unanswered_.contains(link)) return;
  guarded([&] {
    End& end = open(link);
    if (link.sending) introduce(link, end);
  });
}

void Proxy::await_slots() {
  net_->await_slots();
  const std::lock_guard lock(sweeping_);
  if (!stopping_) guarded([&] { net_->poll(); });
  wake();
}

bool Proxy::is_drained() {
  if (net_ == nullptr) return true;
  std::unique_lock lock(sweeping_, std::defer_lock);
  const Clock::time_point deadline = Clock::now() + kLongestSweep;
  for (Backoff backoff; !lock.try_lock(); backoff.wait()) {
    if (Clock::now() > deadline) return context_.has_failed();
  }
  return stopping_ || paused_ || context_.has_failed() || net_->is_drained();
}

bool Proxy::drain() {
  const Clock::time_point deadline = Clock::now() + kLongestExitWait;
  for (Backoff backoff; !is_drained(); backoff.wait()) {
    if (Clock::now() > deadline || is_exit_overdue()) return false;
  }
  return true;
}

void Proxy::drain_to_leave() {
  if (is_stranded_ || drain() || is_stranded_.exchange(true)) return;
  try {
    log::alert(
        "Rank {} leaves, though a peer has not acknowledged its last messages within {} s. That is harmless "
        "only if the peer has finished",
        context_.mesh.rank(), kLongestExitWait.count());
  } catch (const std::bad_alloc&) {
    // A peer that still needs them reports the rank's departure.
  }
}

void Proxy::drain_all() {
  auto& proxies = process_wide<NetworkProxies>();
  const std::lock_guard lock(proxies.mutex);
  for (Proxy* proxy : proxies.all) proxy->drain_to_leave();
}

void Proxy::pause() {
  const std::lock_guard lock(sweeping_);
  paused_ = true;
}

void Proxy::unpause() {
  paused_ = false;
  paused_.notify_all();
  inbox_->knock();
}

// All sequentially consistent: either this sees that the proxy is asleep, or the proxy sees the launch.
void Proxy::wake() {
  woken_ = true;
  if (asleep_ && asleep_.exchange(false)) inbox_->knock();
}

// It does not take from the inbox, since that would swallow a wake-up that is meant for the proxy's own
// thread.
bool Proxy::help() {
  helped_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(sweeping_, std::try_to_lock);
  bool moved = false;
  if (lock && !stopping_) guarded([&] { moved = carry(); });
  return moved;
}

// As in wake: either this sees the proxy stand by, or the proxy sees that no help is coming.
void Proxy::resume() {
  if (helped_) helped_ = false;
  if (standing_by_) inbox_->knock();
}

void Proxy::run() {
  context_.device.select();
  for (Clock::time_point news; !stopping_; paused_.wait(true)) {
    if (stand_by()) {
      sweep();
      news = Clock::now();
    } else if (sweep() || (woken_ && woken_.exchange(false))) {
      news = Clock::now();
    } else if (const Clock::duration waited = Clock::now() - news; expects_news(waited)) {
      std::this_thread::yield();
    } else {
      asleep_ = true;
      // This is read before the sweep, since the last kernel may leave credit that the sweep must still
      // return.
      const bool in_flight = !proxied_.empty() && launches_.in_flight();
      if (sweep(/*arms=*/true)) {
        news = Clock::now();
      } else if (!stopping_) {
        rest(in_flight ? waited : Clock::duration::max());
      }
      asleep_ = false;
    }
  }
}

bool Proxy::expects_news(Clock::duration waited) const {
  if (proxied_.empty()) return false;
  // A replay starts with a host node, whose thread would wait milliseconds for a core if all of them polled.
  if (cores_ <= 2 && launches_.has_replayed() && !launches_.in_flight()) return false;
  if (waited < kPolling) return true;
  if (context_.device.info().vendor == gpu::Vendor::cpu) return false;
  return (waited < kPollingForReplay && launches_.has_replayed()) ||
         (waited < kPollingForLaunch && launches_.in_flight());
}

bool Proxy::sweep(bool arms) {
  const std::lock_guard lock(sweeping_);
  if (stopping_ || paused_) return false;
  bool moved = false;
  // Within the lock, so that no caller helps with what an error has left half done.
  guarded([&] {
    if (arms && net_ != nullptr) net_->arm();
    for (Request& request : inbox_->take()) {
      moved = true;
      request.message ? answer(request.link.peer, *std::move(request.message))
                      : introduce(request.link, open(request.link));
    }
    moved = carry() || moved;
  });
  return moved;
}

bool Proxy::carry() {
  if (context_.control != nullptr && __atomic_load_n(&context_.control->abort, __ATOMIC_RELAXED) != 0)
    revoke_buffers();
  bool moved = false;
  for (End* end : proxied_) moved = end->poll() || moved;
  return (net_ != nullptr && net_->poll()) || moved;
}

// A kernel that has shown its buffers to the network waits for this before it fails.
void Proxy::revoke_buffers() noexcept {
  for (End* end : proxied_) end->revoke();
}

// Sleeps briefly if a caller has done the proxy's work since the last time. That caller then handles the
// network's events, and polling beside it would only take its core away.
bool Proxy::stand_by() {
  if (!helped_) return false;
  standing_by_ = true;
  pollfd inbox = {inbox_->descriptor(), POLLIN};
  if (helped_.exchange(false) && ::poll(&inbox, 1, kStandByMilliseconds) < 0 && errno != EINTR)
    fail_errno("the proxy cannot wait");
  standing_by_ = false;
  return true;
}

// Sleeps until a peer or a launch needs the proxy. Unless `waited` is the longest duration, it also wakes
// after a short time.
void Proxy::rest(Clock::duration waited) {
  // A sweep may have consumed the wake-up already.
  if (!asleep_) return;
  std::array<pollfd, 2> sources = {
      {{inbox_->descriptor(), POLLIN}, {net_ != nullptr ? net_->descriptor() : -1, POLLIN}}};
  const timespec nap = {0, nap_after(waited).count()};
  if (::ppoll(sources.data(), sources.size(), waited == Clock::duration::max() ? nullptr : &nap, nullptr) <
          0 &&
      errno != EINTR) {
    fail_errno("the proxy cannot wait");
  }
}

End& Proxy::open(const LinkId& link) {
  if (connected_.contains(link)) fail(Status::remote_error, "rank {} asked for a link twice", link.peer);
  std::unique_ptr<End> end = client_.open(link);
  return *(unanswered_[link] = std::move(end));
}

void Proxy::introduce(const LinkId& link, End& end) {
  bootstrap::Message message = end.introduce();
  const bootstrap::Bytes label = bootstrap::to_bytes(Label{link.sending ? 1 : 0, link.use, link.stripe});
  message.bytes.insert(message.bytes.end(), label.begin(), label.end());
  context_.mesh.send(link.peer, bootstrap::Topic::link, std::move(message));
}

void Proxy::answer(int peer, bootstrap::Message message) {
  const LinkId link = take_label(peer, message.bytes);
  const auto made = unanswered_.find(link);
  if (link.sending && made == unanswered_.end())
    fail(Status::remote_error, "rank {} accepted a link that nobody asked for", peer);
  End& end = made != unanswered_.end() ? *made->second : open(link);
  end.connect(std::move(message));
  if (!link.sending) introduce(link, end);
  connected_.insert(unanswered_.extract(link));
  if (end.is_proxied()) proxied_.push_back(&end);
  log::info(log::Subsystem::proxy, "The proxy of rank {} has connected a link {} rank {} via {}{}",
            context_.mesh.rank(), link.sending ? "to" : "from", peer, end.route(),
            end.is_proxied() ? ", and carries its data" : "");
  client_.connected(link, end);
}

}  // namespace tutti::transport
