#include "transport/net/verbs/receiver.hpp"

#include <algorithm>
#include <utility>

#include "transport/net/verbs/words.hpp"

namespace tutti::transport::verbs {
namespace {

constexpr std::size_t kMostPaths = std::size_t{kMostRails} * kMostRails;
constexpr std::size_t kMostPairs = 128;

}  // namespace

Receiver::Receiver(EndParts parts, bool needs_flush)
    : VerbsEnd(std::move(parts)), needs_flush_(needs_flush), arrivals_(parts_.link.slot_count) {}

void Receiver::send(std::uint32_t /*step*/, const kernels::SlotHeader& /*header*/) {
  fail(Status::internal_error, "a receiver has nothing to send");
}

void Receiver::give_credit(std::uint32_t next_step) {
  freed_ = next_step;
  post_replies();
}

void Receiver::acknowledge() {
  owes_acknowledgement_ = true;
  post_replies();
}

// A call whose steps were all in slots may have ended by now, and its buffer may have lost its keys.
void Receiver::offer(const BufferOffer& offer) {
  offer_keys_ = offer.steps != 0 ? parts_.commons.regions.find(offer.address, offer.bytes) : nullptr;
  offer_ = offer_keys_ ? offer : BufferOffer{};
  for (Inbound& path : paths_) path.lacks_offer = true;
  post_replies();
}

// No write can land through a queue pair that is destroyed.
void Receiver::revoke() noexcept {
  is_revoked_ = true;
  credit_path_ = nullptr;
  paths_.remove_if([](const Inbound& path) { return path.is_connected; });
  offer_keys_.reset();
}

// Each path has its own key for an offer, and one of them serves for all other news.
void Receiver::post_replies() {
  for (Inbound& path : paths_) {
    const bool has_news = &path == credit_path_ && (credited_ != freed_ || owes_acknowledgement_);
    if (!path.is_greeted || !(has_news || path.lacks_offer) || !path.post_reply()) continue;
    path.lacks_offer = false;
    if (!has_news) continue;
    credited_ = freed_;
    owes_acknowledgement_ = false;
  }
}

void Receiver::on_port_change() {
  for (Inbound& path : paths_) {
    // A NIC outlasts a short loss of its only port.
    const Nic& nic = path.nic();
    if (path.is_connected && (nic.has_failed() || (!nic.is_up() && parts_.commons.nics.size() > 1)))
      path.note_broken(nic.describe_loss());
  }
}

void Receiver::renew_regions() {
  for (Inbound& path : paths_) path.renew_region();
}

bool Receiver::is_flushing() const {
  return std::ranges::any_of(paths_,
                             [](const Inbound& path) { return !path.is_broken && !path.flushing.empty(); });
}

void Receiver::on_note(Note note) {
  const Note::Head head = note.head;
  if (head.kind == Note::Kind::open) return open_path(std::move(note));
  if (head.kind == Note::Kind::retire) return retire_path(head.path);
  if (head.kind != Note::Kind::connected) reject("a note that is not for a receiver");
  const auto path = std::ranges::find(paths_, head.path, &Path::serial);
  if (path == paths_.end()) return;
  if (std::optional<std::string> failure = path->finish_connecting()) return path->note_broken(*failure);
  path->is_connected = true;
  tell({{.path = head.path, .kind = Note::Kind::accept}, path->address()});
}

// The sender's settings say how many queue pairs there are.
void Receiver::open_path(Note note) {
  const Note::Head& head = note.head;
  Commons& commons = parts_.commons;
  const std::size_t pairs = note.address.pairs.size();
  if (head.route.to >= commons.nics.size() || pairs == 0 || pairs > kMostPairs || paths_.size() == kMostPaths)
    reject("a malformed address");
  const auto refuse = [&](std::string reason) {
    tell({.head = {.path = head.path, .kind = Note::Kind::broken}, .reason = std::move(reason)});
  };
  Nic& nic = commons.nics[head.route.to];
  std::optional<Rail> rail = nic.current_rail();
  if (!rail) return refuse(nic.describe_loss());
  try {
    paths_.emplace_back(*this, parts_of_path(head.path, head.route, nic, *std::move(rail), pairs),
                        needs_flush_ && slots_.slab->on_gpu());
  } catch (const Error& error) {
    // A lack of memory or of queue pairs is no fault of the network's.
    if (head.is_home != 0) throw;
    return refuse(error.what());
  }
  const Settings& settings = commons.settings;
  connect_path(
      paths_.back(), std::move(note.address),
      settings.ib_fifo_traffic_class < 0 ? settings.ib_traffic_class : settings.ib_fifo_traffic_class);
}

void Receiver::retire_path(std::uint32_t serial) {
  if (credit_path_ != nullptr && credit_path_->serial() == serial) credit_path_ = nullptr;
  paths_.remove_if([&](const Inbound& path) { return path.serial() == serial; });
  // A sender that is out of credit sends nothing that would name another path.
  for (Inbound& path : paths_) {
    if (credit_path_ == nullptr && path.is_greeted) credit_path_ = &path;
  }
  for (Arrival& arrival : arrivals_) {
    if (arrival.path == serial) arrival = {};
  }
  credited_ = freed_;
  tell({{.path = serial, .arrived = announced_, .freed = freed_, .kind = Note::Kind::retired}});
}

void Receiver::land(Inbound& path, const Message& message) {
  path.is_greeted = true;
  credit_path_ = &path;
  if (message.parts != 0) {
    const std::uint32_t slots = parts_.link.slot_count;
    if (message.step - freed_ >= slots || message.step - announced_ >= slots)
      reject("a step for which it had no credit");
    if (message.header.bytes > parts_.link.slot_bytes) reject("more bytes than a slot holds");
    if (message.is_in_buffer != 0 && offer_.place_of(message.step, message.header) == nullptr)
      reject("a step for a buffer that was not offered");
    Arrival& arrival = arrivals_[slot_of(message.step)];
    if (++arrival.parts_landed > message.parts) reject("a step twice");
    arrival.message = message;
    arrival.path = path.serial();
    if (arrival.parts_landed == message.parts)
      message.header.bytes <= parts_.link.small_bytes ? announce(message.step)
                                                      : path.make_visible(message.step);
  }
  post_replies();
}

void Receiver::announce(std::uint32_t visible_step) {
  arrivals_[slot_of(visible_step)].is_visible = true;
  while (arrivals_[slot_of(announced_)].is_visible) {
    const std::uint32_t step = announced_++;
    const Message message = std::exchange(arrivals_[slot_of(step)], {}).message;
    if (message.is_in_buffer != 0) parts_.events.filled_buffer();
    parts_.events.arrived(step, message.header);
  }
}

Receiver::Inbound::Inbound(Receiver& owner, Parts parts, bool flushes)
    : Path(std::move(parts)), lacks_offer(owner.offer_.steps != 0), owner_(owner) {
  if (flushes) add_loopback();
}

void Receiver::Inbound::note_broken(std::string reason) {
  if (std::exchange(is_broken, true)) return;
  owner_.tell({.head = {.path = serial(), .kind = Note::Kind::broken}, .reason = std::move(reason)});
}

bool Receiver::Inbound::post_reply() {
  if (is_broken || credits_posted_ - credits_completed_ == owner_.parts_.link.slot_count) return false;
  const std::uint32_t place = owner_.slot_of(credits_posted_++);
  Reply reply = {owner_.freed_, owner_.announced_, owner_.offer_};
  if (owner_.offer_keys_) reply.offer.key = (*owner_.offer_keys_)[route().to]->rkey;
  fill(place, reply);
  ibv_send_wr request{};
  post_message(pair(0), place, sizeof reply, id_of(Work::message), request, request);
  return true;
}

void Receiver::Inbound::make_visible(std::uint32_t step) {
  if (loopback() == nullptr) return owner_.announce(step);
  unflushed_.push_back(step);
  flush();
}

// A completion goes to host memory, and may overtake the data on its way to the GPU. A read from the same NIC
// cannot, so once it returns, the steps that had landed before it are visible to kernels. On AMD that holds
// only for writes without relaxed ordering, so slots there are registered without it.
void Receiver::Inbound::flush() {
  if (!flushing.empty() || unflushed_.empty()) return;
  flushing.swap(unflushed_);
  ibv_sge target = scratch();
  ibv_send_wr read{.wr_id = id_of(Work::flush),
                   .sg_list = &target,
                   .num_sge = 1,
                   .opcode = IBV_WR_RDMA_READ,
                   .send_flags = IBV_SEND_SIGNALED};
  read.wr.rdma = {slots(true).address + owner_.offset_of(flushing.back()), slots(true).key};
  loopback()->post(read);
}

void Receiver::Inbound::completed(const ibv_wc& completion) {
  const Work work = work_of(completion);
  if (completion.status != IBV_WC_SUCCESS) {
    const Error error = owner_.error_of(*this, completion,
                                        work == Work::flush     ? "flushing to the GPU what came from"
                                        : work == Work::receive ? "receiving from"
                                                                : "returning credit to");
    if (work != Work::message && !is_fault_of_path(completion.status)) throw Error(error);
    return note_broken(error.what());
  }
  if (work == Work::receive) {
    const std::optional<Message> message = take<Message>(completion);
    if (!message) owner_.reject("a message of the wrong size");
    owner_.land(*this, *message);
  } else if (work == Work::flush) {
    for (const std::uint32_t step : flushing) owner_.announce(step);
    flushing.clear();
    flush();
  } else {
    ++credits_completed_;
    owner_.post_replies();
  }
}

}  // namespace tutti::transport::verbs
