#include "transport/net/verbs/outbound.hpp"

#include <algorithm>

namespace tutti::transport::verbs {
namespace {

// The parts of a split step are whole packets at the largest MTU.
constexpr std::uint32_t kPartUnit = 4096;

std::uint32_t most_write_bytes(const Path::Parts& parts) {
  return std::max(parts.rail.port.max_message, kPartUnit);
}

std::uint32_t writes_in(std::uint32_t bytes, const Path::Parts& parts) {
  return static_cast<std::uint32_t>(kernels::divide_up<std::uint64_t>(bytes, most_write_bytes(parts)));
}

Path::Parts with_depth(Path::Parts parts, std::uint32_t slot_bytes) {
  parts.sends = parts.slot_count * (writes_in(slot_bytes, parts) + 1) + 1;  // and a probe
  return parts;
}

}  // namespace

Outbound::Outbound(Owner& owner, const Parts& parts, const NetLink& link)
    : Path(with_depth(parts, link.slot_bytes)),
      owner_(owner),
      slot_count_(parts.slot_count),
      slot_bytes_(link.slot_bytes),
      small_bytes_(link.small_bytes),
      most_write_bytes_(most_write_bytes(parts)),
      pieces_(writes_in(link.slot_bytes, parts)),
      requests_(pieces_.size() + 1) {}

void Outbound::greet() {
  fill(slot_count_, Message{});
  ibv_send_wr request{};
  post_message(pair(0), slot_count_, sizeof(Message), id_of(Work::probe), request, request);
  ++under_way_;
  quiet_ticks = 0;
  stage = Stage::proving;
}

std::uint32_t Outbound::post_step(std::uint32_t step, const kernels::SlotHeader& header,
                                  std::optional<Place> source) {
  const auto ways = static_cast<std::uint32_t>(nic().settings().ib_split_data_on_qps ? pair_count() : 1);
  const std::uint32_t bytes = std::max(header.bytes, 1U);
  const std::uint32_t share = kernels::round_up(kernels::divide_up(bytes, ways), kPartUnit);
  const std::uint32_t parts = kernels::divide_up(bytes, share);
  const std::uint32_t slot = step & (slot_count_ - 1);
  const bool is_small = header.bytes <= small_bytes_;
  const std::uint64_t offset = std::uint64_t{slot} * (is_small ? small_bytes_ : slot_bytes_);
  const std::byte* const in_buffer = is_small ? nullptr : offer_.place_of(step, header);
  const Place from = source.value_or((is_small ? small_slots(false) : slots(false)).plus(offset));
  const Place to = in_buffer != nullptr ? Place{reinterpret_cast<std::uintptr_t>(in_buffer), offer_.key}
                                        : (is_small ? peer_small_slots : peer_slots).plus(offset);
  fill(slot, Message{step, static_cast<std::uint16_t>(parts),
                     static_cast<std::uint16_t>(in_buffer != nullptr), header});
  for (std::uint32_t part = 0; part < parts; ++part) {
    const std::uint32_t begin = part * share;
    post_part(pair(std::size_t{steps_} + part), step, from.plus(begin), to.plus(begin),
              std::min(share, header.bytes - begin));
  }
  ++steps_;
  if (under_way_ == 0) quiet_ticks = 0;
  under_way_ += parts;
  return parts;
}

void Outbound::post_part(QueuePair& pair, std::uint32_t step, Place from, Place to, std::uint32_t bytes) {
  std::size_t count = 0;
  for (std::uint32_t at = 0; at < bytes; ++count) {
    pieces_[count] = {from.address + at, std::min(bytes - at, most_write_bytes_), from.key};
    ibv_send_wr& request = requests_[count];
    request = {.wr_id = id_of(Work::write),
               .next = &requests_[count + 1],
               .sg_list = &pieces_[count],
               .num_sge = 1,
               .opcode = IBV_WR_RDMA_WRITE};
    request.wr.rdma = {to.address + at, to.key};
    at += pieces_[count].length;
  }
  post_message(pair, step & (slot_count_ - 1), sizeof(Message), id_of(Work::message, step), requests_[count],
               requests_.front());
}

void Outbound::probe() {
  ibv_send_wr empty{
      .wr_id = id_of(Work::probe), .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  empty.wr.rdma = {peer_slots.address, peer_slots.key};
  pair(0).post(empty);
  ++under_way_;
  quiet_ticks = 0;
}

void Outbound::completed(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) return owner_.on_error(*this, completion);
  if (work_of(completion) == Work::receive) {
    if (const std::optional<Reply> reply = take<Reply>(completion)) {
      offer_ = reply->offer;
      return owner_.on_reply(reply->freed, reply->arrived);
    }
    ibv_wc malformed = completion;
    malformed.status = IBV_WC_LOC_LEN_ERR;
    return owner_.on_error(*this, malformed);
  }
  --under_way_;
  quiet_ticks = 0;
  if (work_of(completion) == Work::message) {
    owner_.on_acknowledged(index_of(completion));
  } else if (stage == Stage::proving) {
    stage = Stage::live;
    owner_.on_proved(*this);
  }
}

}  // namespace tutti::transport::verbs
