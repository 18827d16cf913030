#include "transport/net/verbs/queue_pair.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace tutti::transport::verbs {
namespace {

constexpr int kPrefixBytes = 8;
constexpr int kSubnetNumberOffset = 6;
constexpr std::uint32_t kPacketNumbers = 1 << 24;
// On RoCE the kernel waits a second for the peer's Ethernet address, which a busy fabric can exceed.
constexpr int kAddressLookups = 2;
constexpr std::uint8_t kNotReadyDelay = 12;  // 0.64 ms
constexpr std::uint8_t kRetryForever = 7;

}  // namespace

PortAddress address_of(const Rail& rail) {
  return {rail.source.gid, rail.port.lid, rail.port.mtu, static_cast<std::uint8_t>(rail.source.roce_version),
          rail.port.needs_global_route};
}

ibv_ah_attr path_to(const PortAddress& peer, const Rail& rail, int service_level, int traffic_class) {
  ibv_ah_attr path{};
  path.port_num = rail.port.number;
  path.sl = service_level;
  path.dlid = peer.lid;
  // The two bytes of the prefix that hold a floating LID differ within a subnet too.
  const Gid& own = rail.source.gid;
  const bool are_routable = floating_lid_of(own) != 0 || floating_lid_of(peer.gid) != 0;
  const bool same_subnet =
      std::equal(own.begin() + (are_routable ? kSubnetNumberOffset : 0), own.begin() + kPrefixBytes,
                 peer.gid.begin() + (are_routable ? kSubnetNumberOffset : 0));
  if (!rail.port.ethernet && !same_subnet && floating_lid_of(peer.gid) != 0)
    path.dlid = floating_lid_of(peer.gid);
  if (same_subnet && !rail.port.needs_global_route && peer.needs_global_route == 0) return path;
  path.is_global = 1;
  std::memcpy(path.grh.dgid.raw, peer.gid.data(), peer.gid.size());
  path.grh.sgid_index = rail.source.index;
  path.grh.hop_limit = 255;
  path.grh.traffic_class = traffic_class;
  return path;
}

QueuePair::QueuePair(Nic& nic, Depths depths, Listener& listener)
    : nic_(nic),
      // On an error every request completes, signalled or not.
      room_(nic, static_cast<int>(depths.sends + depths.receives)) {
  ibv_cq* queue = room_.queue();
  for (const std::uint32_t inline_bytes : {depths.inline_bytes, 0U}) {
    ibv_qp_init_attr wanted{.send_cq = queue,
                            .recv_cq = queue,
                            .cap = {depths.sends, depths.receives, 1, 1, inline_bytes},
                            .qp_type = IBV_QPT_RC};
    pair_.reset(ibv().create_qp(nic.domain(), &wanted));
    inline_bytes_ = inline_bytes;
    if (pair_) break;
  }
  if (!pair_) nic.fail_to_make_pair(errno);

  ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  attributes.pkey_index = nic.settings().ib_pkey_index;
  attributes.port_num = nic.port().number;
  modify(attributes, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
         fmt::format("join the partition at NCCL_IB_PKEY={}", attributes.pkey_index));

  address_.number = pair_->qp_num;
  // Numbers are reused, and a late packet for an earlier owner must not fit the sequence.
  address_.first_packet = std::chrono::steady_clock::now().time_since_epoch().count() % kPacketNumbers;
  if (nic.settings().ib_ece_enable) read_options();
  nic.listen(address_.number, listener);
}

void QueuePair::read_options() {
  if (ibv().query_ece(pair_.get(), &address_.options) != 0) address_.options = {};
}

void QueuePair::modify(ibv_qp_attr attributes, int mask, std::string_view action) {
  int error = ETIMEDOUT;
  for (int attempt = 0; attempt < kAddressLookups && error == ETIMEDOUT; ++attempt) {
    error = ibv().modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE);
  }
  if (error != 0) nic_.fail_to(action, error);
}

void QueuePair::connect(const Rail& rail, const PortAddress& port, const QueuePairAddress& peer,
                        int traffic_class) {
  const Settings& settings = nic_.settings();
  ibv_ece options = peer.options;
  const bool negotiated = options.vendor_id != 0 && options.vendor_id == address_.options.vendor_id &&
                          ibv().set_ece(pair_.get(), &options) == 0;

  ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR};
  attributes.ah_attr = path_to(port, rail, static_cast<int>(settings.ib_service_level), traffic_class);
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(port.mtu, rail.port.mtu));
  attributes.dest_qp_num = peer.number;
  attributes.rq_psn = peer.first_packet % kPacketNumbers;
  attributes.max_dest_rd_atomic = 1;
  attributes.min_rnr_timer = kNotReadyDelay;
  modify(attributes,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         "find a route to " + text_of(port.gid));

  attributes.qp_state = IBV_QPS_RTS;
  attributes.sq_psn = address_.first_packet;
  attributes.timeout = settings.ib_timeout;
  attributes.retry_cnt = settings.ib_retry_count;
  attributes.rnr_retry = kRetryForever;
  attributes.max_rd_atomic = 1;
  modify(attributes,
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
         "start a queue pair");

  address_.options = {};
  if (negotiated) read_options();
}

void QueuePair::post(ibv_send_wr& first) {
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_.get(), &first, &refused)) nic_.on_refusal("post a send", error);
}

void QueuePair::post_receive(std::uint64_t id, ibv_sge buffer) {
  ibv_recv_wr request{.wr_id = id, .sg_list = &buffer, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(pair_.get(), &request, &refused))
    nic_.on_refusal("post a receive", error);
}

}  // namespace tutti::transport::verbs
