// A rank's side of the verbs network: its NICs, the memory of its links, and the descriptor that wakes it.
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/fallback.hpp"
#include "base/text.hpp"
#include "bootstrap/plain.hpp"
#include "transport/first_error.hpp"
#include "transport/net/net.hpp"
#include "transport/net/verbs/gpu_slots.hpp"
#include "transport/net/verbs/ports.hpp"
#include "transport/net/verbs/receiver.hpp"
#include "transport/net/verbs/relays.hpp"
#include "transport/net/verbs/sender.hpp"
#include "transport/net/verbs/words.hpp"

namespace tutti::transport {
namespace verbs {
namespace {

// A job locks at least this much. It is also a common default limit, which init should find too low.
constexpr std::size_t kLeastLockedBytes = 8 << 20;
// A proxy that never sleeps looks at its descriptors this often.
constexpr std::chrono::milliseconds kTimeBetweenLooks{5};

struct Layout {
  std::vector<Rail> rails;
  std::vector<topology::Nic> nics;            // by rail
  std::vector<topology::PathKind> distances;  // from the device, by rail
  std::vector<int> nearest;
  std::vector<int> share;
  std::vector<Relay> relays;
  NetSpeed speed;
};

// Where the slots of an end lie, and from which rails its link leaves.
struct Placement {
  RailUse origin;
  GpuSlots* slots = nullptr;  // null for host memory
  std::string route;          // for the log
};

Layout lay_out(const Context& context, std::vector<Port> ports) {
  const Surroundings surroundings = surroundings_of(context);
  const auto& [machine, gpus, place] = surroundings;
  for (Port& port : ports) port.pci_id = topology::pci_id_of_nic(machine, port.device);

  Layout layout{choose_rails(ports, context.settings)};
  layout.rails.resize(std::min<std::size_t>(layout.rails.size(), kMostRails));
  for (const Rail& rail : layout.rails) {
    layout.nics.push_back({rail.port.pci_id, rail.port.bandwidth});
    layout.distances.push_back(gpus[place].empty()
                                   ? topology::PathKind::across_sockets
                                   : topology::path_between(machine, gpus[place], rail.port.pci_id).kind);
  }
  const std::vector<std::vector<int>> nearest = topology::nearest_nics(machine, gpus, layout.nics);
  layout.nearest = nearest[place];
  layout.share = share_of_rails(nearest, place);
  layout.relays = find_relays(surroundings, layout.nics, nearest, context.settings);
  layout.speed = speed_of(layout.nics, nearest, place);
  return layout;
}

class VerbsNet final : public Net {
 public:
  VerbsNet(const Context& context, Layout layout)
      : settings_(context.settings),
        device_(context.device.info()),
        layout_(std::move(layout)),
        commons_{.mesh = context.mesh,
                 .settings = settings_,
                 .host = HostSlabs(memory::PinnedPool::of(context.device, settings_)),
                 .regions = UserRegions(context.device, commons_.nics)},
        relays_(context, commons_.nics),
        poller_(::epoll_create1(EPOLL_CLOEXEC)) {
    if (!poller_) fail_errno("NET/IB: cannot make the descriptor to wait on");
    watch(senders_.ticker.descriptor());
    watch(commons_.inbox->descriptor());
    // Providers read the environment as a device opens, so none opens later, and a detour may take any.
    for (const Rail& rail : layout_.rails) {
      for (const int descriptor : commons_.nics.emplace_back(rail, settings_).descriptors())
        watch(descriptor);
    }
    if (memlock_limit()) commons_.host.grow(kLeastLockedBytes).region(commons_.nics[layout_.share.front()]);
    gpu_ = std::make_unique<GpuSlots>(context, nics_for_gpu_direct());
    // The mesh outlives the network.
    context.mesh.on_message(bootstrap::Topic::path,
                            [weak = std::weak_ptr(commons_.inbox)](int peer, bootstrap::Message message) {
                              if (const auto inbox = weak.lock())
                                inbox->put_or_spoil({peer, std::move(message.bytes)});
                            });

    std::vector<std::string> names;
    for (const int rail : layout_.share) names.push_back(commons_.nics[rail].name());
    log::info(log::Subsystem::net, "NET/IB: rank {} uses {}, with slots in {} memory", context.mesh.rank(),
              text::join(names, ", "), gpu_->is_usable() ? "device" : "pinned host");
  }

  void trust_neighbours(std::span<const int> ranks) override {
    if (gpu_->is_usable() && device_.nic_may_read) relays_.adopt(layout_.relays, ranks);
  }

  void meet_peers() override {
    const RailUse own{set_of(layout_.nearest), set_of(layout_.share),
                      static_cast<std::int32_t>(layout_.rails.size()),
                      static_cast<std::int32_t>(settings_.cross_nic), relays_.rails()};
    senders_.rail_uses = bootstrap::all_gather(commons_.mesh, own);
    for (const RailUse& use : senders_.rail_uses) {
      if (use.share == 0 || use.rails > kMostRails ||
          kMostRails - std::countl_zero(use.share | use.nearest | use.relayed) > use.rails)
        fail(Status::remote_error, "NET/IB: rank {} sent a malformed list of ports",
             &use - senders_.rail_uses.data());
    }
  }

  [[nodiscard]] BufferAccess buffer_access() const override {
    const bool is_reached =
        device_.vendor == gpu::Vendor::cpu || (gpu_->is_usable() && device_.plain_is_coherent);
    return is_reached ? BufferAccess::registered : BufferAccess::none;
  }
  std::shared_ptr<void> register_region(std::span<const std::byte> bytes) override {
    return commons_.regions.add(bytes);
  }

  [[nodiscard]] NetSpeed speed() const override { return layout_.speed; }

  std::unique_ptr<NetEnd> open(const NetLink& link, NetEvents& events) override {
    Placement placement = place(link, /*may_relay=*/true);
    std::unique_ptr<VerbsEnd> end = make_end(
        {commons_, link, events, static_cast<std::uint32_t>(ends_.size()), std::move(placement.route)},
        placement.origin);
    ends_.push_back(end.get());
    if (placement.slots != nullptr) {
      awaiting_slots_.emplace_back(end.get(), placement.slots);
    } else {
      give_slots(*end, nullptr);
    }
    return end;
  }

  bool poll() override {
    if (Clock::now() > next_look_) look_around();
    bool any = false;
    for (Nic& nic : commons_.nics) any = nic.poll() || any;
    for (Mail& mail : commons_.inbox->take()) {
      deliver(std::move(mail));
      any = true;
    }
    if (!awaiting_slots_.empty() && !gpu_->is_pending()) hand_out_gpu_slots();
    // A port's loss may also come to light when a path opens.
    if (std::ranges::count_if(commons_.nics, &Nic::take_change) > 0) {
      for (VerbsEnd* end : ends_) end->on_port_change();
    }
    for (; !senders_.awaiting_review.empty(); any = true) {
      for (Sender* sender : std::exchange(senders_.awaiting_review, {})) sender->review();
    }
    return any;
  }

  void arm() override {
    look_around();
    for (Nic& nic : commons_.nics) nic.arm();
  }

  [[nodiscard]] int descriptor() const override { return poller_.get(); }

  void await_slots() override { static_cast<void>(gpu_slabs()); }

  [[nodiscard]] bool is_drained() override {
    return std::ranges::all_of(senders_.by_peer, [](const auto& entry) {
      return std::ranges::all_of(entry.second, &Sender::is_drained);
    });
  }
  [[nodiscard]] std::uint64_t failovers() const override { return senders_.failovers.count(); }

  // The drivers that let one NIC reach the GPU serve them all.
  [[nodiscard]] std::vector<topology::Nic> gpu_direct_nics() const override {
    return gpu_->is_usable() ? layout_.nics : std::vector<topology::Nic>();
  }

  [[nodiscard]] std::vector<gpu::Memory*> device_memory() const override {
    std::vector<gpu::Memory*> all;
    for (const Slab* slab : gpu_slabs()) all.push_back(slab->gpu_memory());
    return all;
  }

  void suspend(bool /*drained*/) override {
    const std::vector<Slab*> slabs = moving_slabs();
    if (slabs.empty()) return;
    while (std::ranges::any_of(receivers_, &Receiver::is_flushing)) {
      for (Nic& nic : commons_.nics) nic.poll();
    }
    for (Slab* slab : slabs) slab->deregister();
  }

  void resume() override {
    FirstError first;
    bootstrap::Writer own_keys;
    first.attempt([&] { register_again(own_keys); });
    const std::vector<bootstrap::Bytes> all_keys = commons_.mesh.all_gather(own_keys.take());
    for (const auto& [peer, senders] : senders_.by_peer) {
      std::vector<RenewedKey> keys;
      for (bootstrap::Reader reader(all_keys[peer]); !reader.rest().empty();)
        keys.push_back(reader.get<RenewedKey>());
      for (Sender* sender : senders) sender->renew_keys(keys);
    }
    first.rethrow();
  }

 private:
  // Those of the rank's share that are near enough.
  std::vector<const Nic*> nics_for_gpu_direct() const {
    std::vector<const Nic*> nics;
    for (const int rail : layout_.share) {
      if (wants_gpu_direct(layout_.distances[rail], false, settings_)) nics.push_back(&commons_.nics[rail]);
    }
    if (nics.empty() && device_.vendor != gpu::Vendor::cpu && settings_.gdr_bytes > 0 &&
        settings_.net_gdr_level == GpuDirectLevel::automatic) {
      log::fallback(
          "NET/IB: rank {} sends through host memory, since more than PCI switches lie between its GPU and "
          "its NIC. NCCL_NET_GDR_LEVEL=SYS tries GPUDirect RDMA all the same",
          commons_.mesh.rank());
    }
    return nics;
  }

  [[nodiscard]] unsigned own_turn(const LinkId& id) const { return turn_of(commons_.mesh.rank(), id); }

  // This end's rails, in the order of the link's home routes.
  [[nodiscard]] std::vector<int> home_rails(const LinkId& id, const RailUse& origin,
                                            const RailUse& receiver) const {
    std::vector<int> rails;
    for (const Route route : home_routes(origin, receiver, own_turn(id))) {
      const int rail = id.sending ? route.from : route.to;
      if (std::ranges::count(rails, rail) == 0) rails.push_back(rail);
    }
    return rails;
  }

  [[nodiscard]] std::string name_route(std::span<const int> rails) const {
    std::vector<std::string> ports;
    for (const int rail : rails) ports.push_back(layout_.rails[rail].port.name());
    return "IB/" + text::join(ports, "+");
  }

  Placement place(const NetLink& link, bool may_relay) {
    const LinkId& id = link.id;
    const int rank = commons_.mesh.rank();
    const RailUse& sender = senders_.rail_uses.at(id.sending ? rank : id.peer);
    const RailUse& receiver = senders_.rail_uses.at(id.sending ? id.peer : rank);
    const std::size_t bytes = std::size_t{link.slot_count} * link.slot_bytes;
    const auto knock = [inbox = commons_.inbox] { inbox->knock(); };

    RailUse origin = origin_of(id.use, sender, receiver);
    if (id.sending && (origin.share & ~sender.nearest) != 0) {
      const std::vector<int> rails = home_rails(id, origin, receiver);
      if (const auto room =
              may_relay ? relays_.reserve(set_of(rails), own_turn(id), bytes, knock) : std::nullopt) {
        // If the neighbour's memory fails, the link turns to the rank's own, and cannot wait a second time.
        gpu_->reserve(0, knock);
        return {origin, room->slots, fmt::format("{}({})/GDRDMA", name_route(rails), room->rank)};
      }
      // A receiver that forbids crossing counts on its own NIC, which host memory can still feed.
      if (receiver.cross_nic != 0) origin = sender;
    }

    const std::vector<int> rails = home_rails(id, origin, receiver);
    const bool is_direct = gpu_->is_usable() && (device_.nic_may_read || !id.sending) &&
                           std::ranges::all_of(rails, [&](int rail) {
                             return wants_gpu_direct(layout_.distances[rail], id.sending, settings_);
                           });
    if (is_direct && gpu_->reserve(bytes, knock)) return {origin, gpu_.get(), name_route(rails) + "/GDRDMA"};
    if (is_direct) {
      log::fallback("NET/IB: rank {} has used up TUTTI_GDR_BYTES, so further links go through host memory",
                    rank);
    }
    return {origin, nullptr, name_route(rails)};
  }

  std::unique_ptr<VerbsEnd> make_end(EndParts parts, const RailUse& origin) {
    const LinkId id = parts.link.id;
    if (id.sending) {
      auto sender = std::make_unique<Sender>(std::move(parts), senders_, origin, own_turn(id));
      senders_.by_peer[id.peer].push_back(sender.get());
      return sender;
    }
    auto receiver = std::make_unique<Receiver>(std::move(parts),
                                               !device_.orders_nic_writes && !settings_.gdr_flush_disable);
    receivers_.push_back(receiver.get());
    return receiver;
  }

  void give_slots(VerbsEnd& end, GpuSlots* source) {
    Slab* slab = source != nullptr ? source->slab() : nullptr;
    const std::optional<Piece> slots = slab != nullptr ? slab->cut(end.slots_bytes()) : std::nullopt;
    end.take_slots(slots ? *slots : commons_.host.cut(end.slots_bytes()),
                   device_.vendor == gpu::Vendor::cpu || (slots && source == gpu_.get()));
  }

  void hand_out_gpu_slots() {
    for (auto [end, source] : std::exchange(awaiting_slots_, {})) {
      if (source->is_pending()) {
        awaiting_slots_.emplace_back(end, source);
        continue;
      }
      if (source != gpu_.get() && source->has_failed()) {
        Placement placement = place(end->link(), /*may_relay=*/false);
        dynamic_cast<Sender&>(*end).leave_from(placement.origin);
        // The link may have been announced with its relay.
        log::info(log::Subsystem::net, "NET/IB: a link {} -> {} goes via NET/{} after all",
                  commons_.mesh.rank(), end->peer(), placement.route);
        end->set_route(std::move(placement.route));
        source = placement.slots;
      }
      give_slots(*end, source);
    }
  }

  void deliver(Mail mail) {
    if (mail.peer == Mail::kOwn) return ends_[mail.own.end]->hear({mail.own});
    Note note = decode_note(mail.bytes);
    const std::uint32_t end = note.head.end;
    if (end >= ends_.size() || ends_[end]->peer() != mail.peer || note.head.kind >= Note::Kind::connected) {
      fail(Status::remote_error, "NET/IB: {} sent a malformed note",
           name_rank(mail.peer, commons_.mesh.member(mail.peer)));
    }
    ends_[end]->hear(std::move(note));
  }

  // Waits for those that are pending. Any thread may ask.
  [[nodiscard]] std::vector<Slab*> gpu_slabs() const {
    std::vector<Slab*> slabs = {gpu_->slab()};
    for (GpuSlots* slots : relays_.all_slots()) slabs.push_back(slots->slab());
    std::erase(slabs, nullptr);
    return slabs;
  }

  // Those that get new pages after a suspension.
  [[nodiscard]] std::vector<Slab*> moving_slabs() const {
    std::vector<Slab*> slabs = gpu_slabs();
    std::erase_if(slabs, [](const Slab* slab) { return !slab->gpu_memory()->is_releasable(); });
    return slabs;
  }

  void register_again(bootstrap::Writer& keys) {
    const std::vector<Slab*> slabs = moving_slabs();
    if (slabs.empty()) return;
    for (Slab* slab : slabs) {
      const gpu::Memory& slots = *slab->gpu_memory();
      for (std::uint32_t rail = 0; rail < commons_.nics.size(); ++rail) {
        if (!slab->was_registered_with(commons_.nics[rail])) continue;
        const std::uint32_t key = slab->region(commons_.nics[rail]).rkey;
        // No peer writes to a relay's slots.
        if (slab == gpu_->slab())
          keys.put(RenewedKey{reinterpret_cast<std::uintptr_t>(slots.data()), slots.size(), key, rail});
      }
    }
    for (VerbsEnd* end : ends_) end->renew_regions();
  }

  void watch(int descriptor) {
    epoll_event event{EPOLLIN, {.fd = descriptor}};
    if (::epoll_ctl(poller_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0)
      fail_errno("NET/IB: cannot watch a descriptor");
  }

  // Quiets the descriptors that are readable, but for the inbox's.
  void look_around() {
    next_look_ = Clock::now() + kTimeBetweenLooks;
    std::array<epoll_event, 64> ready;
    const int count = ::epoll_wait(poller_.get(), ready.data(), ready.size(), 0);
    for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
      if (event.data.fd == senders_.ticker.descriptor() && senders_.ticker.take()) {
        for (Sender* sender : std::exchange(senders_.awaiting_tick, {})) sender->on_tick();
      }
      for (Nic& nic : commons_.nics) {
        // The descriptors of a device that has failed may stay readable.
        if (nic.drain(event.data.fd) && nic.has_failed())
          ::epoll_ctl(poller_.get(), EPOLL_CTL_DEL, event.data.fd, nullptr);
      }
    }
  }

  const Settings& settings_;
  const gpu::DeviceInfo& device_;
  Layout layout_;
  Commons commons_;
  SenderCommons senders_;
  std::unique_ptr<GpuSlots> gpu_;
  Relays relays_;
  std::vector<VerbsEnd*> ends_;
  std::vector<Receiver*> receivers_;
  std::vector<std::pair<VerbsEnd*, GpuSlots*>> awaiting_slots_;
  Descriptor poller_;
  Clock::time_point next_look_;
};

}  // namespace
}  // namespace verbs

std::unique_ptr<Net> make_verbs_net(const Context& context) {
  std::vector<verbs::Port> ports = verbs::list_ports();
  if (ports.empty()) fail(Status::system_error, "this host shows no InfiniBand or RoCE device");
  const bool any_active =
      std::any_of(ports.begin(), ports.end(), [](const verbs::Port& port) { return port.active; });
  try {
    return std::make_unique<verbs::VerbsNet>(context, verbs::lay_out(context, std::move(ports)));
  } catch (const Error& error) {
    // TCP is many times slower, so nobody with a live port should get it unawares.
    if (any_active && context.settings.net.empty() && log::first_time(error.what())) {
      log::alert("{}. The job uses TCP; NCCL_IB_DISABLE=1 chooses that without this warning", error.what());
    }
    throw;
  }
}

}  // namespace tutti::transport
