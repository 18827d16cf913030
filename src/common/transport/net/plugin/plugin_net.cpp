// A communicator's side of a network plug-in: its devices, its links, and when the proxy has to poll.
//
// A plug-in has no descriptor to sleep on. The proxy polls while a call is in flight, and beyond that a timer
// wakes it only while a link has work under way, or a peer has asked for it.
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/backoff.hpp"
#include "base/fallback.hpp"
#include "base/text.hpp"
#include "bootstrap/plain.hpp"
#include "memory/device_memory.hpp"
#include "transport/net/nics.hpp"
#include "transport/net/plugin/ends.hpp"
#include "transport/net/plugin/loader.hpp"
#include "transport/proxy/inbox.hpp"

namespace tutti::transport {
namespace plugin {
namespace {

using namespace std::chrono_literals;

// A link also fails when its peer goes, which is no failure. The mesh tells of that within this time.
constexpr Clock::duration kTimeToHearOfDeparture = 2s;
// For the peers' fillers. Afterwards connections close with their requests under way, as in NCCL's abort.
constexpr Clock::duration kTimeToClose = 500ms;
// A peer that has gone may have done its part first, and the plug-in gets this long to notice.
constexpr Clock::duration kTimeForLastRequests = 20ms;
// A peer's wake-up keeps the timer running for this long after the last news.
constexpr Clock::duration kTimeAwake = 100ms;
constexpr Clock::duration kTimeBetweenLooks = 1ms;
// The timer's period is this fraction of the time since the last news, within these bounds.
constexpr int kPeriodDivisor = 8;
constexpr Clock::duration kShortestPeriod = 100us;
constexpr Clock::duration kLongestPeriod = 20ms;

// The proxy's view of an end. The end itself stays with the Net, which closes all of them together.
template <class End>
class View final : public NetEnd {
 public:
  explicit View(End& end) : end_(end) {}
  ~View() override { end_.detach(); }

  [[nodiscard]] std::byte* slots() const override { return end_.slots(); }
  [[nodiscard]] std::byte* small_slot(std::uint32_t step) const override { return end_.host_slot(step); }
  [[nodiscard]] std::string route() const override { return end_.route(); }
  [[nodiscard]] bootstrap::Bytes address() const override { return end_.address(); }
  void connect(std::span<const std::byte> address) override { end_.connect(address); }

  void send(std::uint32_t /*step*/, [[maybe_unused]] const kernels::SlotHeader& header) override {
    if constexpr (std::is_same_v<End, Sender>) end_.send(header);
  }
  void give_credit([[maybe_unused]] std::uint32_t next_step) override {
    if constexpr (std::is_same_v<End, Receiver>) end_.give_credit(next_step);
  }

 private:
  End& end_;
};

class PluginContext : Immovable {
 public:
  PluginContext(const Plugin& plugin, std::uint64_t key)
      : plugin_(plugin), handle_(plugin.open_context(key)) {}
  ~PluginContext() { plugin_.close_context(handle_); }

  [[nodiscard]] void* get() const { return handle_; }

 private:
  const Plugin& plugin_;
  void* handle_;
};

class PluginNet final : public Net {
 public:
  PluginNet(const Context& context, const Plugin& plugin)
      : context_(context),
        plugin_(plugin),
        plugin_context_(plugin, context.mesh.key()),
        shared_{.context = context, .plugin = plugin, .plugin_context = plugin_context_.get()},
        poller_(::epoll_create1(EPOLL_CLOEXEC)),
        timer_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
    for (const int source : {timer_.get(), notes_->descriptor()}) {
      epoll_event event{EPOLLIN};
      if (!poller_ || !timer_ || ::epoll_ctl(poller_.get(), EPOLL_CTL_ADD, source, &event) != 0)
        fail_errno("cannot make the descriptors that wake a plug-in's proxy");
    }
    choose_devices();
    // Links connect on first use, when it is too late to agree on another network.
    for (const int device : share_) {
      abi::Handle handle;
      plugin.close_listener(plugin.listen(plugin_context_.get(), device, handle));
    }
    try_gpu_direct();

    std::vector<std::string> names;
    for (const int device : share_) names.push_back(plugin.devices()[device].name);
    log::info(log::Subsystem::net, "NET/{}: rank {} uses {}, with slots in {} memory", plugin.name(),
              context.mesh.rank(), text::join(names, ", "), shared_.gpu ? "device" : "pinned host");
  }

  ~PluginNet() override {
    try {
      if (!ends_.empty()) wind_down();
    } catch (const std::exception& error) {
      if (log::enabled(log::Level::info, log::Subsystem::net)) log::write(log::Level::info, error.what());
    }
  }

  void meet_peers() override {
    // The mesh outlives the network.
    context_.mesh.on_message(bootstrap::Topic::plugin,
                             [weak = std::weak_ptr(notes_)](int peer, bootstrap::Message message) {
                               if (const auto notes = weak.lock())
                                 notes->put_or_spoil({peer, std::move(message.bytes)});
                             });
  }

  [[nodiscard]] NetSpeed speed() const override { return speed_; }

  std::unique_ptr<NetEnd> open(const NetLink& link, NetEvents& events) override {
    const int own = rail_of(link.id, share_);
    std::byte* on_gpu = cut_gpu_slots(link);
    if (link.id.sending) {
      Sender& sender = senders_.emplace_back(shared_, link, events, own, on_gpu);
      if (closing_.contains(link.id.peer)) sender.finish();
      return enter(sender);
    }
    const auto follow = [this, own](int senders) { return follows(senders) ? senders : own; };
    return enter(receivers_.emplace_back(shared_, link, events, own, on_gpu, follow));
  }

  bool poll() override {
    bool moved = false;
    for (const auto& [peer, bytes] : notes_->take()) {
      hear(peer, bootstrap::from_bytes<Note>(bytes, peer));
      moved = true;
    }
    for (LinkEnd* end : ends_) moved = end->poll() || moved;
    const Clock::time_point now = Clock::now();
    if (moved) {
      last_news_ = now;
      if (now < awake_until_) awake_until_ = now + kTimeAwake;
    }
    if (now >= next_look_) look_around(now);
    return moved;
  }

  void arm() override {
    const Clock::time_point now = Clock::now();
    look_around(now);
    const bool ticks = now < awake_until_ || std::ranges::any_of(ends_, [&](const LinkEnd* end) {
                         return (end->is_busy() || end->failure()) && !has_gone(*end);
                       });
    if (!ticks && !is_timer_set_) return;
    const std::chrono::nanoseconds period =
        std::clamp((now - last_news_) / kPeriodDivisor, kShortestPeriod, kLongestPeriod);
    const itimerspec time{.it_value = {.tv_nsec = ticks ? period.count() : 0}};
    if (::timerfd_settime(timer_.get(), 0, &time, nullptr) != 0) fail_errno("cannot set the proxy's timer");
    is_timer_set_ = ticks;
  }

  [[nodiscard]] int descriptor() const override { return poller_.get(); }
  [[nodiscard]] bool needs_closing() const override { return true; }

  [[nodiscard]] std::vector<topology::Nic> gpu_direct_nics() const override {
    return shared_.gpu ? nics_ : std::vector<topology::Nic>();
  }

 private:
  template <class End>
  std::unique_ptr<NetEnd> enter(End& end) {
    auto view = std::make_unique<View<End>>(end);
    ends_.push_back(&end);
    by_link_[end.id()] = &end;
    return view;
  }

  [[nodiscard]] bool follows(int senders_device) const {
    return follows_sender(senders_device, static_cast<int>(nics_.size()), nearest_,
                          context_.settings.cross_nic);
  }

  [[nodiscard]] bool has_gone(const LinkEnd& end) const {
    const int peer = end.id().peer;
    return (end.failure() && closing_.contains(peer)) || context_.mesh.has_departed(peer);
  }

  void choose_devices() {
    for (const Device& device : plugin_.devices()) nics_.push_back(device.nic);
    const Surroundings near = surroundings_of(context_);
    const std::vector<std::vector<int>> nearest = topology::nearest_nics(near.machine, near.gpus, nics_);
    nearest_ = nearest[near.place];
    share_ = share_of_rails(nearest, near.place);
    speed_ = speed_of(nics_, nearest, near.place);
    speed_.over_sockets =
        (plugin_.devices()[share_.front()].memory_kinds & (abi::kGpuMemory | abi::kDmaBuf)) == 0 ? 1 : 0;
    if (const std::string& gpu = near.gpus[near.place]; !gpu.empty())
      distance_ = topology::path_between(near.machine, gpu, nics_[nearest_.front()].pci_id).kind;
  }

  // Allocating on the GPU may wait for a kernel that waits for the link, so there is one allocation, made
  // now.
  void try_gpu_direct() {
    const Settings& settings = context_.settings;
    const gpu::DeviceInfo& info = context_.device.info();
    int kinds = settings.dmabuf_enable ? abi::kGpuMemory | abi::kDmaBuf : abi::kGpuMemory;
    for (int device = 0; device < std::ssize(nics_); ++device) {
      if (follows(device) || std::ranges::count(nearest_, device) != 0)
        kinds &= plugin_.devices()[device].memory_kinds;
    }
    const bool is_needed = !plugin_.moves_host_memory();
    const bool is_possible = info.vendor != gpu::Vendor::cpu && kinds != 0 && settings.gdr_bytes > 0;
    if (is_needed && !(is_possible && info.nic_may_read))
      fail(Status::system_error, "the plug-in {} moves only GPU memory, and can use none here",
           plugin_.name());
    if (!is_possible) return;
    if (!is_needed && !wants_gpu_direct(distance_, false, settings)) {
      if (settings.net_gdr_level != GpuDirectLevel::automatic) return;
      return log::fallback(
          "NET/{}: rank {} sends through host memory, since more than PCI switches lie between its GPU and "
          "its NIC. NCCL_NET_GDR_LEVEL=SYS tries GPUDirect RDMA all the same",
          plugin_.name(), context_.mesh.rank());
    }
    try {
      GpuSlots slots{memory::allocate(context_.device, settings.gdr_bytes, gpu::MemoryKind::fine_grain,
                                      "GPUDirect RDMA (TUTTI_GDR_BYTES)")};
      if ((kinds & abi::kDmaBuf) != 0) slots.dma_buf = slots.memory->dma_buf();
      if (!slots.dma_buf && (kinds & abi::kGpuMemory) == 0)
        fail(Status::system_error,
             "the plug-in takes GPU memory only as a dma-buf, and the driver makes none");
      shared_.gpu = std::move(slots);
    } catch (const Error& error) {
      if (is_needed) throw;
      log::fallback("NET/{}: rank {} sends through host memory: {}", plugin_.name(), context_.mesh.rank(),
                    error.what());
    }
  }

  // Null for a link that goes through host memory.
  std::byte* cut_gpu_slots(const NetLink& link) {
    const bool is_needed = !plugin_.moves_host_memory();
    const bool is_wanted = (context_.device.info().nic_may_read || !link.id.sending) &&
                           wants_gpu_direct(distance_, link.id.sending, context_.settings);
    if (!shared_.gpu || !(is_needed || is_wanted)) return nullptr;
    GpuSlots& gpu = *shared_.gpu;
    const std::size_t offset = kernels::round_up(gpu.used, memory::PinnedPool::kAlignment);
    if (const std::size_t end = offset + std::size_t{link.slot_count} * link.slot_bytes;
        end <= gpu.memory->size()) {
      gpu.used = end;
      return gpu.memory->data() + offset;
    }
    if (is_needed) {
      fail(Status::system_error,
           "the plug-in {} moves only GPU memory, and rank {} has used up TUTTI_GDR_BYTES", plugin_.name(),
           context_.mesh.rank());
    }
    log::fallback("NET/{}: rank {} has used up TUTTI_GDR_BYTES, so further links go through host memory",
                  plugin_.name(), context_.mesh.rank());
    return nullptr;
  }

  void hear(int peer, const Note& note) {
    if (note.kind == Note::Kind::wake_up) {
      awake_until_ = Clock::now() + kTimeAwake;
    } else if (note.kind == Note::Kind::closing) {
      closing_.insert(peer);
      awake_until_ = Clock::now() + kTimeAwake;
      for (Sender& sender : senders_) {
        if (sender.id().peer == peer) sender.finish();
      }
    } else if (const auto end =
                   by_link_.find({peer, note.kind == Note::Kind::accepted, note.use, note.stripe});
               end == by_link_.end() || !end->second->hear(note)) {
      fail(Status::remote_error, "rank {} sent a note about a link out of place", peer);
    }
  }

  void look_around(Clock::time_point now) {
    next_look_ = now + kTimeBetweenLooks;
    std::set<int> sleepers;
    for (Sender& sender : senders_) {
      if (sender.should_wake_peer(now)) sleepers.insert(sender.id().peer);
    }
    for (const int peer : sleepers) shared_.tell(peer, {Note::Kind::wake_up});
    for (const LinkEnd* end : ends_) {
      if (end->failure() && now > end->failure()->time + kTimeToHearOfDeparture && !has_gone(*end))
        throw Error(Status::system_error, end->failure()->text);
    }
  }

  void wind_down() {
    context_.device.select();
    std::set<int> peers;
    for (const LinkEnd* end : ends_) peers.insert(end->id().peer);
    for (const int peer : peers) shared_.tell(peer, {Note::Kind::closing});
    for (Sender& sender : senders_) sender.finish();
    const auto is_gone = [this](const LinkEnd* end) { return has_gone(*end); };
    const Clock::time_point deadline = Clock::now() + kTimeToClose;
    std::ptrdiff_t gone = 0;
    for (Backoff backoff; Clock::now() < deadline;) {
      // A departure is news too, and only a poll that begins late enough shows that nothing more has come.
      const Clock::time_point now = Clock::now();
      const std::ptrdiff_t count = std::ranges::count_if(ends_, is_gone);
      if (std::exchange(gone, count) != count) last_news_ = now;
      const bool moved = poll();
      const bool is_quiet =
          now > last_news_ + kTimeForLastRequests && std::ranges::count_if(ends_, is_gone) == gone;
      if (std::ranges::all_of(
              ends_, [&](const LinkEnd* end) { return end->can_close() || (is_quiet && is_gone(end)); }))
        return;
      moved ? backoff.reset() : backoff.wait();
    }
  }

  const Context& context_;
  const Plugin& plugin_;
  PluginContext plugin_context_;
  Shared shared_;
  std::vector<topology::Nic> nics_;  // by device
  std::vector<int> nearest_;
  NetSpeed speed_;
  std::vector<int> share_;  // those of the nearest that this rank is to fill
  topology::PathKind distance_ = topology::PathKind::across_sockets;  // from the GPU to the nearest device

  std::deque<Sender> senders_;
  std::deque<Receiver> receivers_;
  std::vector<LinkEnd*> ends_;  // both kinds
  std::map<LinkId, LinkEnd*> by_link_;
  std::set<int> closing_;  // the peers that have said so

  using Notes = Inbox<std::pair<int, bootstrap::Bytes>>;
  std::shared_ptr<Notes> notes_ = std::make_shared<Notes>();
  Descriptor poller_;
  Descriptor timer_;
  bool is_timer_set_ = false;
  Clock::time_point last_news_;
  Clock::time_point awake_until_;
  Clock::time_point next_look_;
};

}  // namespace
}  // namespace plugin

std::unique_ptr<Net> make_plugin_net(const Context& context, const plugin::Plugin& plugin) {
  std::unique_ptr<Net> net;
  plugin::run_on(context.device, [&] { net = std::make_unique<plugin::PluginNet>(context, plugin); });
  return net;
}

}  // namespace tutti::transport
