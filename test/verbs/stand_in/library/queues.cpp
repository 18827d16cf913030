// Queue pairs, completion queues and the wire between them.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "state.hpp"

namespace stand_in {
namespace {

struct Channel : ibv_comp_channel {
  std::deque<ibv_cq*> woken;
};

struct Queue : ibv_cq {
  std::deque<ibv_wc> entries;
  bool is_armed = false;
};

struct Request {
  ibv_send_wr work;
  ibv_sge buffer;
  bool is_delivered = false;
};

struct Pair : ibv_qp {
  ibv_qp_cap depths{};
  ibv_ah_attr path{};
  std::uint32_t peer = 0;
  std::deque<Request> sends;
  std::deque<std::pair<std::uint64_t, ibv_sge>> receives;
};

std::map<std::uint32_t, Pair>& pairs() {
  static auto& all = *new std::map<std::uint32_t, Pair>;
  return all;
}

// NOLINTBEGIN(cppcoreguidelines-pro-type-static-cast-downcast,performance-no-int-to-ptr): handles and
// addresses
Queue& queue_of(ibv_cq* queue) { return *static_cast<Queue*>(queue); }
Channel& channel_of(ibv_comp_channel* channel) { return *static_cast<Channel*>(channel); }
void* at(std::uint64_t address) { return reinterpret_cast<void*>(address); }
// NOLINTEND(cppcoreguidelines-pro-type-static-cast-downcast,performance-no-int-to-ptr)

void complete(const Pair& pair, std::uint64_t id, ibv_wc_status status, std::uint32_t bytes = 0) {
  Queue& queue = queue_of(pair.send_cq);
  if (std::ssize(queue.entries) == queue.cqe) std::abort();  // a real queue would overflow
  ibv_wc& entry = queue.entries.emplace_back(ibv_wc{.wr_id = id, .status = status, .byte_len = bytes});
  entry.qp_num = pair.qp_num;
  if (!std::exchange(queue.is_armed, false)) return;
  channel_of(queue.channel).woken.push_back(&queue);
  ::eventfd_write(queue.channel->fd, 1);
}

void break_pair(Pair& pair, ibv_wc_status status) {
  pair.state = IBV_QPS_ERR;
  for (const Request& request : std::exchange(pair.sends, {}))
    complete(pair, request.work.wr_id, std::exchange(status, IBV_WC_WR_FLUSH_ERR));
  for (const auto& [id, buffer] : std::exchange(pair.receives, {})) complete(pair, id, IBV_WC_WR_FLUSH_ERR);
}

bool is_registered(const Pair& pair, std::uint32_t key, std::uint64_t address, std::uint32_t bytes) {
  if (bytes == 0) return true;
  const auto found = world().regions.find(key);
  if (found == world().regions.end() || found->second.pd != pair.pd) return false;
  const auto start = reinterpret_cast<std::uintptr_t>(found->second.addr);
  return address >= start && address + bytes <= start + found->second.length;
}

bool works(const Device& device) { return device.is_up && !device.is_cut && !device.has_failed; }

// The last two bytes of an InfiniBand prefix number the subnet, and the two before hold a floating LID.
bool is_addressed(const Device& from, const ibv_ah_attr& path, const Device& to) {
  const auto is_destination = [&](const Gid& gid) {
    return std::ranges::equal(gid.bytes, path.grh.dgid.raw);
  };
  const auto gid = std::ranges::find_if(to.gids, is_destination);
  if (to.ethernet) return gid != to.gids.end();
  if (from.gids.back().bytes[7] == to.gids.back().bytes[7]) return path.dlid == to.lid;
  return path.is_global != 0 && gid != to.gids.end() && path.dlid != 0 &&
         path.dlid == (gid->bytes[4] << 8 | gid->bytes[5]);
}

Pair* reachable_peer(const Pair& pair) {
  const auto found = pairs().find(pair.peer);
  if (found == pairs().end()) return nullptr;
  Pair& peer = found->second;
  const Device& from = device_of(pair.context);
  const Device& to = device_of(peer.context);
  const bool is_ready = peer.peer == pair.qp_num && peer.state != IBV_QPS_ERR;
  return is_ready && works(from) && works(to) && from.network == to.network &&
                 is_addressed(from, pair.path, to)
             ? &peer
             : nullptr;
}

// Nothing if the peer has no receive posted.
std::optional<ibv_wc_status> deliver(const Pair& pair, const Request& request, Pair& peer) {
  const auto& [address, bytes, key] = request.buffer;
  if (!is_registered(pair, key, address, bytes)) return IBV_WC_LOC_PROT_ERR;
  if (request.work.opcode == IBV_WR_SEND) {
    if (peer.receives.empty()) return std::nullopt;
    const auto [id, buffer] = peer.receives.front();
    if (buffer.length < bytes || !is_registered(peer, buffer.lkey, buffer.addr, bytes))
      return IBV_WC_REM_OP_ERR;
    peer.receives.pop_front();
    std::memcpy(at(buffer.addr), at(address), bytes);
    complete(peer, id, IBV_WC_SUCCESS, bytes);
    return IBV_WC_SUCCESS;
  }
  const auto& remote = request.work.wr.rdma;
  if (!is_registered(peer, remote.rkey, remote.remote_addr, bytes)) return IBV_WC_REM_ACCESS_ERR;
  Device& device = device_of(pair.context);
  if (request.work.opcode == IBV_WR_RDMA_READ) {
    std::memcpy(at(address), at(remote.remote_addr), bytes);
    ++device.reads;
  } else if (bytes > 0) {
    std::memcpy(at(remote.remote_addr), at(address), bytes);
    device.bytes_sent += bytes;
    device.last_source = at(address);
  }
  return IBV_WC_SUCCESS;
}

void advance(Pair& pair) {
  if (pair.state == IBV_QPS_ERR) return break_pair(pair, IBV_WC_WR_FLUSH_ERR);
  Pair* peer = pair.sends.empty() ? nullptr : reachable_peer(pair);
  if (peer == nullptr) return;
  for (Request& request : pair.sends) {
    const std::optional<ibv_wc_status> status =
        request.is_delivered ? IBV_WC_SUCCESS : deliver(pair, request, *peer);
    if (!status) break;
    if (*status != IBV_WC_SUCCESS) return break_pair(pair, *status);
    request.is_delivered = true;
  }
  if (device_of(pair.context).loses_acknowledgements) return;
  for (; !pair.sends.empty() && pair.sends.front().is_delivered; pair.sends.pop_front()) {
    const ibv_send_wr& work = pair.sends.front().work;
    if ((work.send_flags & IBV_SEND_SIGNALED) != 0) complete(pair, work.wr_id, IBV_WC_SUCCESS);
  }
}

int post_send(ibv_qp* native, ibv_send_wr* work, ibv_send_wr** /*refused*/) {
  const std::lock_guard lock(world().mutex);
  Pair& pair = pairs().at(native->qp_num);
  if (device_of(pair.context).has_failed) return EIO;
  if (pair.state != IBV_QPS_RTS && pair.state != IBV_QPS_ERR) return EINVAL;
  for (; work != nullptr; work = work->next) {
    if (pair.sends.size() == pair.depths.max_send_wr) return ENOMEM;
    pair.sends.push_back({*work, work->num_sge > 0 ? *work->sg_list : ibv_sge{}});
  }
  advance(pair);
  return 0;
}

int post_receive(ibv_qp* native, ibv_recv_wr* work, ibv_recv_wr** /*refused*/) {
  const std::lock_guard lock(world().mutex);
  Pair& pair = pairs().at(native->qp_num);
  if (pair.receives.size() == pair.depths.max_recv_wr) return ENOMEM;
  pair.receives.emplace_back(work->wr_id, *work->sg_list);
  if (const auto peer = pairs().find(pair.peer); peer != pairs().end()) advance(peer->second);
  return 0;
}

int poll_queue(ibv_cq* native, int most, ibv_wc* completions) {
  const std::lock_guard lock(world().mutex);
  std::deque<ibv_wc>& entries = queue_of(native).entries;
  int count = 0;
  for (; count < most && !entries.empty(); entries.pop_front()) completions[count++] = entries.front();
  return count;
}

int arm_queue(ibv_cq* native, int /*solicited_only*/) {
  const std::lock_guard lock(world().mutex);
  queue_of(native).is_armed = true;
  return 0;
}

}  // namespace

void set_operations(ibv_context_ops& operations) {
  operations.post_send = post_send;
  operations.post_recv = post_receive;
  operations.poll_cq = poll_queue;
  operations.req_notify_cq = arm_queue;
}

void carry_out_requests() {
  for (auto& [number, pair] : pairs()) advance(pair);
}

void exhaust_retries() {
  const std::lock_guard lock(world().mutex);
  for (auto& [number, pair] : pairs()) {
    if (!pair.sends.empty()) break_pair(pair, IBV_WC_RETRY_EXC_ERR);
  }
}

int open_queue_pairs() {
  const std::lock_guard lock(world().mutex);
  return static_cast<int>(pairs().size());
}

}  // namespace stand_in

using stand_in::channel_of;
using stand_in::pairs;
using stand_in::world;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return new stand_in::Channel{{context, ::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)}};
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  ::close(channel->fd);
  delete &channel_of(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* /*tag*/, ibv_comp_channel* channel,
                      int /*vector*/) {
  return new stand_in::Queue{{.context = context, .channel = channel, .cqe = entries}};
}

int ibv_destroy_cq(ibv_cq* queue) {
  delete &stand_in::queue_of(queue);
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** /*tag*/) {
  const std::lock_guard lock(world().mutex);
  std::deque<ibv_cq*>& woken = channel_of(channel).woken;
  eventfd_t one = 0;
  if (woken.empty() || ::eventfd_read(channel->fd, &one) != 0) return -1;
  *queue = woken.front();
  woken.pop_front();
  return 0;
}

void ibv_ack_cq_events(ibv_cq* /*queue*/, unsigned /*count*/) {}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  const std::lock_guard lock(world().mutex);
  const stand_in::Device& device = stand_in::device_of(domain->context);
  errno = EOPNOTSUPP;
  if (!device.has_reliable_connections) return nullptr;
  const auto is_here = [&](const auto& entry) {
    return &stand_in::device_of(entry.second.context) == &device;
  };
  errno = ENOMEM;
  if (std::ranges::count_if(pairs(), is_here) >= device.max_qp) return nullptr;
  static std::uint32_t last_number = 0;
  stand_in::Pair& pair = pairs()[++last_number];
  pair.context = domain->context;
  pair.pd = domain;
  pair.send_cq = wanted->send_cq;
  pair.qp_num = last_number;
  pair.depths = wanted->cap;
  return &pair;
}

int ibv_modify_qp(ibv_qp* native, ibv_qp_attr* attributes, int mask) {
  const std::lock_guard lock(world().mutex);
  stand_in::Pair& pair = pairs().at(native->qp_num);
  if ((mask & IBV_QP_AV) != 0) {
    const std::vector<stand_in::Gid>& gids = stand_in::device_of(pair.context).gids;
    const auto source = std::ranges::find(gids, attributes->ah_attr.grh.sgid_index, &stand_in::Gid::index);
    if (attributes->ah_attr.is_global != 0 && (source == gids.end() || source->is_foreign)) return ENODEV;
    pair.path = attributes->ah_attr;
    pair.peer = attributes->dest_qp_num;
  }
  pair.state = attributes->qp_state;
  stand_in::carry_out_requests();
  return 0;
}

int ibv_destroy_qp(ibv_qp* native) {
  const std::lock_guard lock(world().mutex);
  pairs().erase(std::uint32_t{native->qp_num});
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
