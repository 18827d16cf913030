// Devices, their addresses and events, and registered memory.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "state.hpp"

#undef ibv_query_port

namespace stand_in {
namespace {

constexpr int kGidPlaces = 16;
constexpr std::size_t kOffsetOfExtendedSpeed = 52;

Port& port_named(const std::string& name) {
  return *std::ranges::find(world().ports, name, [](const Port& port) { return port.device.name; });
}

int query_port(ibv_context* context, std::uint8_t /*number*/, ibv_port_attr* attributes, std::size_t size) {
  const std::lock_guard lock(world().mutex);
  const Device& device = device_of(context);
  if (device.has_failed) return EIO;
  *attributes = {.state = device.is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                 .active_mtu = IBV_MTU_4096,
                 .gid_tbl_len = kGidPlaces,
                 .max_msg_sz = 1 << 30,
                 .lid = device.lid,
                 .active_width = 2,
                 .active_speed = device.speed,
                 .link_layer = device.ethernet ? std::uint8_t{IBV_LINK_LAYER_ETHERNET}
                                               : std::uint8_t{IBV_LINK_LAYER_INFINIBAND}};
  if (size >= kOffsetOfExtendedSpeed + sizeof device.extended_speed) {
    std::memcpy(reinterpret_cast<char*>(attributes) + kOffsetOfExtendedSpeed, &device.extended_speed,
                sizeof device.extended_speed);
  }
  return 0;
}

ibv_gid_entry entry_for(const Device& device, const Gid& gid) {
  ibv_gid_entry entry{.gid_index = static_cast<std::uint32_t>(gid.index),
                      .port_num = 1,
                      .gid_type = device.ethernet ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB};
  std::ranges::copy(gid.bytes, entry.gid.raw);
  return entry;
}

void raise_event(const Port& port, ibv_event_type event) {
  for (auto& [native, context] : world().contexts) {
    if (context.port != &port) continue;
    context.events.push_back(event);
    ::eventfd_write(native->async_fd, 1);
  }
}

}  // namespace

World& world() {
  static auto& only = *new World;
  return only;
}

void set_devices(std::vector<Device> devices) {
  const std::lock_guard lock(world().mutex);
  world().ports.clear();
  for (Device& device : devices) {
    Port& port = world().ports.emplace_back(Port{std::move(device)});
    port.native.transport_type = IBV_TRANSPORT_IB;
    port.device.name.copy(port.native.name, sizeof port.native.name - 1);
    port.device.sysfs_path.copy(port.native.ibdev_path, sizeof port.native.ibdev_path - 1);
  }
}

void change(const std::string& name, const std::function<void(Device&)>& edit) {
  const std::lock_guard lock(world().mutex);
  Port& port = port_named(name);
  const Device before = port.device;
  edit(port.device);
  if (port.device.is_up != before.is_up)
    raise_event(port, before.is_up ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
  if (port.device.has_failed != before.has_failed) raise_event(port, IBV_EVENT_DEVICE_FATAL);
  carry_out_requests();
}

Device look_at(const std::string& name) {
  const std::lock_guard lock(world().mutex);
  return port_named(name).device;
}

}  // namespace stand_in

using stand_in::device_of;
using stand_in::world;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
int ibv_fork_init() { return 0; }

ibv_device** ibv_get_device_list(int* count) {
  const std::lock_guard lock(world().mutex);
  auto* list = new ibv_device* [world().ports.size() + 1] {};
  *count = 0;
  for (stand_in::Port& port : world().ports) list[(*count)++] = &port.native;
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  const std::lock_guard lock(world().mutex);
  // The key is the address of a part of the value.
  auto entry = world().contexts.extract(world().contexts.try_emplace(nullptr).first);
  stand_in::Context& context = entry.mapped();
  context.port = &stand_in::port_named(device->name);
  context.native.sz = sizeof context.native;
  context.native.query_port = stand_in::query_port;
  ibv_context* native = &context.native.context;
  native->device = device;
  native->abi_compat = __VERBS_ABI_IS_EXTENDED;
  native->async_fd = ::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  stand_in::set_operations(native->ops);
  entry.key() = native;
  world().contexts.insert(std::move(entry));
  return native;
}

int ibv_close_device(ibv_context* context) {
  const std::lock_guard lock(world().mutex);
  ::close(context->async_fd);
  world().contexts.erase(context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  const std::lock_guard lock(world().mutex);
  attributes->max_qp = device_of(context).max_qp;
  attributes->phys_port_cnt = 1;
  return 0;
}

// As in rdma-core, it knows nothing of the extended speed.
int ibv_query_port(ibv_context* context, std::uint8_t number, _compat_ibv_port_attr* attributes) {
  return stand_in::query_port(context, number, reinterpret_cast<ibv_port_attr*>(attributes), 0);
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t /*most*/,
                             std::uint32_t /*flags*/, std::size_t /*size*/) {
  const std::lock_guard lock(world().mutex);
  const stand_in::Device& device = device_of(context);
  if (device.refuses_gid_table) return -EINVAL;
  for (const stand_in::Gid& gid : device.gids) *entries++ = stand_in::entry_for(device, gid);
  return std::ssize(device.gids);
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t /*port*/, std::uint32_t index, ibv_gid_entry* entry,
                      std::uint32_t /*flags*/, std::size_t /*size*/) {
  const std::lock_guard lock(world().mutex);
  const stand_in::Device& device = device_of(context);
  const auto gid = std::ranges::find(device.gids, static_cast<int>(index), &stand_in::Gid::index);
  if (gid == device.gids.end()) return ENODATA;
  if (gid->is_foreign && device.refuses_gid_table) return EINVAL;
  *entry = stand_in::entry_for(device, *gid);
  return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const std::lock_guard lock(world().mutex);
  std::deque<ibv_event_type>& events = world().contexts.at(context).events;
  eventfd_t one = 0;
  if (events.empty() || ::eventfd_read(context->async_fd, &one) != 0) return -1;
  *event = {.element = {.port_num = 1}, .event_type = events.front()};
  events.pop_front();
  return 0;
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }

int ibv_dealloc_pd(ibv_pd* domain) {
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, std::size_t bytes, std::uint64_t /*iova*/,
                         unsigned /*access*/) {
  const std::lock_guard lock(world().mutex);
  stand_in::Device& device = device_of(domain->context);
  if (device.refuses_memory && device.refuses_memory(address)) {
    errno = EFAULT;
    return nullptr;
  }
  const std::uint32_t key = ++world().last_key;
  device.registered_bytes += bytes;
  return &(world().regions[key] = {domain->context, domain, address, bytes, 0, key, key});
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* /*domain*/, std::uint64_t /*offset*/, std::size_t /*bytes*/,
                          std::uint64_t /*iova*/, int /*descriptor*/, int /*access*/) {
  errno = EOPNOTSUPP;
  return nullptr;
}

int ibv_dereg_mr(ibv_mr* region) {
  const std::lock_guard lock(world().mutex);
  device_of(region->context).registered_bytes -= region->length;
  world().regions.erase(std::uint32_t{region->lkey});
  return 0;
}

int ibv_query_ece(ibv_qp* /*pair*/, ibv_ece* /*options*/) { return EOPNOTSUPP; }
int ibv_set_ece(ibv_qp* /*pair*/, ibv_ece* /*options*/) { return EOPNOTSUPP; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
