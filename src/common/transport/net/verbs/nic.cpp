#include "transport/net/verbs/nic.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "transport/net/verbs/ports.hpp"
#include "transport/net/verbs/words.hpp"

namespace tutti::transport::verbs {
namespace {

// Enough for some hundred links, so that most ranks poll one queue for each NIC.
constexpr int kQueueEntries = 4095;

}  // namespace

Nic::Nic(Rail rail, const Settings& settings)
    : rail_(std::move(rail)),
      settings_(settings),
      name_(fmt::format("{} ({})", port().name(),
                        port().ethernet ? text_of(rail_.source.gid) : fmt::format("LID {}", port().lid))) {
  int error = ENODEV;
  for_each_device([&](ibv_device& device) {
    if (port().device != device.name) return;
    context_.reset(ibv().open_device(&device));
    error = errno;
  });
  if (!context_) fail_to("open the device", error);
  domain_.reset(ibv().alloc_pd(context_.get()));
  if (!domain_) fail_to("make a protection domain", errno);
  channel_.reset(ibv().create_comp_channel(context_.get()));
  if (!channel_) fail_to("make a completion channel", errno);
  for (const int descriptor : descriptors()) {
    if (::fcntl(descriptor, F_SETFL, O_NONBLOCK) != 0) fail_to("set up its descriptors", errno);
  }
}

void Nic::fail_to(std::string_view action, int number) const {
  fail(Status::system_error, "NET/IB: cannot {} on {}: {}", action, name_, explain_errno(number));
}

// All processes draw on the device's limit, so no rank can tell beforehand that it will run out. Drivers do
// not agree on the error, and use the same for a lack of memory.
void Nic::fail_to_make_pair(int number) const {
  ibv_device_attr device{};
  const bool may_be_full = number == ENOMEM || number == ENOSPC || number == EINVAL;
  if (!may_be_full || ibv().query_device(context_.get(), &device) != 0) fail_to("make a queue pair", number);
  fail(
      Status::system_error,
      "NET/IB: cannot make a queue pair on {}: {}. This rank has {} there, and the device allows {} (max_qp) "
      "for all ranks and communicators together. To need fewer, lower NCCL_IB_QPS_PER_CONNECTION, "
      "NCCL_MAX_NCHANNELS or the number of communicators",
      name_, explain_errno(number), listeners_.size(), device.max_qp);
}

void Nic::on_refusal(std::string_view action, int number) {
  if (!has_failed_ && query_port(context_.get(), port().number)) fail_to(action, number);
  has_failed_ = true;
  set_up(false);
}

void Nic::set_up(bool is_up) {
  has_changed_ = has_changed_ || is_up != is_up_;
  is_up_ = is_up;
}

std::optional<Rail> Nic::current_rail() {
  std::optional<Port> now = has_failed_ ? std::nullopt : query_port(context_.get(), port().number);
  set_up(now && now->active);
  if (!now || !now->active) return std::nullopt;
  if (!holds_gid(context_.get(), now->number, rail_.source)) {
    query_gids(context_.get(), *now);
    const std::optional<GidEntry> source = choose_gid(*now, settings_);
    if (!source) return std::nullopt;
    rail_.source = *source;
  }
  return Rail{*std::move(now), rail_.source};
}

Owned<ibv_mr> Nic::register_memory(std::span<std::byte> memory, const Descriptor& dma_buf,
                                   bool may_reorder) const {
  unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  // Nobody reads a slot before a completion says so. Drivers that lack the flag ignore it.
  if (may_reorder && settings_.ib_relaxed_ordering != 0) access |= IBV_ACCESS_RELAXED_ORDERING;
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  Owned<ibv_mr> region;
  if (dma_buf) {
    region.reset(
        ibv().reg_dmabuf_mr(domain(), 0, memory.size(), address, dma_buf.get(), static_cast<int>(access)));
  }
  // For GPU memory, this works where a peer-memory driver is loaded.
  if (!region) region.reset(ibv().reg_mr(domain(), memory.data(), memory.size(), address, access));
  if (!region) {
    const int error = errno;
    fail_to(fmt::format("register {} bytes", memory.size()), error);
  }
  return region;
}

Nic::Room::Room(Nic& nic, int entries) : queue_(nic.queue_with_room(entries)), entries_(entries) {
  queue_.room -= entries;
}

Nic::Queue& Nic::queue_with_room(int entries) {
  for (Queue& queue : queues_) {
    if (queue.room >= entries) return queue;
  }
  Owned<ibv_cq> native(
      ibv().create_cq(context_.get(), std::max(entries, kQueueEntries), nullptr, channel_.get(), 0));
  if (!native) fail_to("make a completion queue", errno);
  // The proxy may be about to sleep, having armed all that there were.
  if (const int error = ibv_req_notify_cq(native.get(), 0)) fail_to("ask for a wake-up", error);
  const int room = native->cqe;
  return queues_.emplace_back(Queue{std::move(native), room});
}

bool Nic::poll() {
  bool any = false;
  std::array<ibv_wc, 32> completions;
  for (const Queue& queue : queues_) {
    const int count = ibv_poll_cq(queue.native.get(), completions.size(), completions.data());
    if (count < 0) on_refusal("poll for completions", EIO);
    for (const ibv_wc& completion : std::span(completions).first(std::max(count, 0))) {
      if (const auto found = listeners_.find(completion.qp_num); found != listeners_.end())
        found->second->completed(completion);
    }
    any = any || count > 0;
  }
  return any;
}

void Nic::arm() {
  for (const Queue& queue : queues_) {
    if (const int error = ibv_req_notify_cq(queue.native.get(), 0)) on_refusal("ask for a wake-up", error);
  }
}

bool Nic::drain(int descriptor) {
  ibv_cq* woken = nullptr;
  void* unused = nullptr;
  // Destroying a queue waits until its events are acknowledged.
  while (descriptor == channel_->fd && ibv().get_cq_event(channel_.get(), &woken, &unused) == 0)
    ibv().ack_cq_events(woken, 1);

  ibv_async_event event{};
  while (descriptor == context_->async_fd && ibv().get_async_event(context_.get(), &event) == 0) {
    const auto [text, fatal] = meaning_of(event.event_type);
    ibv().ack_async_event(&event);
    const bool is_port_event =
        event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_PORT_ACTIVE;
    if (is_port_event && event.element.port_num != port().number) continue;
    if (event.event_type == IBV_EVENT_DEVICE_FATAL && settings_.ib_return_async_events)
      has_changed_ = has_failed_ = true;
    if (is_port_event || has_failed_) set_up(event.event_type == IBV_EVENT_PORT_ACTIVE && !has_failed_);
    if (fatal && !has_failed_ && settings_.ib_return_async_events)
      fail(Status::system_error, "NET/IB: {} reports that {}", name_, text);
    if (!text.empty()) log::warn("NET/IB: {} reports that {}", name_, text);
  }
  return descriptor == channel_->fd || descriptor == context_->async_fd;
}

}  // namespace tutti::transport::verbs
