#include "transport/one_sided/origin.hpp"

#include <algorithm>

#include "base/fallback.hpp"
#include "memory/reaper.hpp"

namespace tutti::transport {
namespace {

// It bounds what a put holds in queues.
constexpr int kMostUndelivered = 8;

[[noreturn]] void refuse_closed(int peer) {
  fail(Status::invalid_usage,
       "rank {} has deregistered its window, or registered an empty one or before its init had ended", peer);
}

}  // namespace

// The last owner may be a thread that must not call the vendor's runtime.
PeerWindow::~PeerWindow() {
  if (mapping) memory::release_later(std::move(mapping));
}

std::optional<OpenWindow> Origin::open(int peer, WindowNumber number) {
  std::unique_lock lock(mutex_);
  // The entry outlasts the unlocking below, since `on_message` removes only those that have a window.
  Opening& opening = windows_[{peer, number}];
  if (opening.open.window) return opening.open;
  if (!opening.answer) {
    if (!opening.is_asked) OneSidedMessage{.kind = Kind::open, .window = number}.send(context_.mesh, peer);
    opening.is_asked = true;
    return std::nullopt;
  }
  const OneSidedMessage answer = *opening.answer;
  if (answer.kind == Kind::opened) {
    auto window = std::make_shared<PeerWindow>();
    window->number = number;
    window->bytes = answer.bytes;
    lock.unlock();
    map(peer, answer, *window);
    lock.lock();
    if (opening.answer->kind == Kind::opened) {
      opening.open.window = std::move(window);
      return opening.open;
    }
  }
  windows_.erase({peer, number});
  refuse_closed(peer);
}

std::shared_ptr<void> Origin::lease_of(int peer, WindowNumber number) const {
  return {&context_.mesh, [peer, number](bootstrap::Mesh* mesh) {
            try {
              OneSidedMessage{.kind = Kind::release, .window = number}.send(*mesh, peer);
            } catch (const std::exception&) {
              // The peer stops waiting by itself.
            }
          }};
}

// A put may still be in a stream when its target has failed and freed the window. So only memory whose pages
// this rank can keep is written directly.
void Origin::map(int peer, const OneSidedMessage& opened, PeerWindow& window) const {
  auto* theirs = reinterpret_cast<std::byte*>(opened.address);  // NOLINT(performance-no-int-to-ptr)
  if (opened.serial != 0 && mapped_ != nullptr)
    window.mapping = mapped_->hold(peer, opened.serial, {theirs, opened.bytes});
  window.address = peer == context_.mesh.rank() ? theirs : window.mapping.get();
  if (window.address != nullptr) return;
  if (!may_stage_) {
    fail(Status::invalid_usage,
         "the window of rank {} is not mapped: allocate it with ncclMemAlloc, and register it while no split "
         "or other change of comm is in progress",
         peer);
  }
  if (mapped_ != nullptr)
    log::fallback("Puts to a window of rank {} are staged: allocate it with ncclMemAlloc", peer);
}

bool Origin::send(int peer, Data& data, Signal signal) {
  const std::lock_guard lock(mutex_);
  const bool has_left = data.bytes.empty() && context_.mesh.is_local(peer)
                            ? count_signal(peer, signal)
                            : send_messages(peer, data, signal);
  return has_left || (data.bytes.empty() && context_.mesh.has_departed(peer));
}

bool Origin::send_messages(int peer, Data& data, Signal signal) {
  for (Receiver& receiver = receivers_[peer]; receiver.undelivered < kMostUndelivered;) {
    const std::span<const std::byte> part = data.bytes.first(std::min(data.bytes.size(), kMostMessageData));
    const bool is_last = part.size() == data.bytes.size();
    OneSidedMessage{Kind::put, is_last ? signal : OneSidedMessage::kNoSignal, data.window, data.offset}.send(
        context_.mesh, peer, part);
    ++receiver.undelivered;
    if (!part.empty()) receiver.needed = receiver.undelivered;
    if (is_last) return true;
    data.bytes = data.bytes.subspan(part.size());
    data.offset += part.size();
  }
  return false;
}

// A count in shared memory must not overtake the messages before it.
bool Origin::count_signal(int peer, Signal signal) {
  Receiver& receiver = receivers_[peer];
  if (!receiver.counters) {
    Descriptor descriptor;
    receiver.counters = SignalCounters::create(context_, peer, descriptor);
    OneSidedMessage{.kind = Kind::counters}.send(context_.mesh, peer, {}, std::move(descriptor));
    ++receiver.undelivered;
  }
  if (receiver.undelivered > 0) return false;
  receiver.counters->add(signal);
  return true;
}

bool Origin::has_delivered(int peer) {
  const std::lock_guard lock(mutex_);
  const Receiver& receiver = receivers_[peer];
  return receiver.undelivered == 0 || (receiver.needed == 0 && context_.mesh.has_departed(peer));
}

void Origin::on_message(int peer, const OneSidedMessage& message) {
  const std::lock_guard lock(mutex_);
  if (message.kind == Kind::delivered) {
    Receiver& receiver = receivers_[peer];
    if (receiver.undelivered == 0)
      fail(Status::remote_error, "rank {} confirmed a put that it was never sent", peer);
    --receiver.undelivered;
    receiver.needed = std::max(receiver.needed - 1, 0);
    return;
  }
  if (message.kind == Kind::revoked) {
    if (const auto window = closing_[{peer, message.window}].lock())
      window->state = PeerWindow::State::revoked;
    return;
  }
  const auto found = windows_.find({peer, message.window});
  if (found == windows_.end()) return;
  Opening& opening = found->second;
  if (opening.open.window) {
    opening.open.window->state = PeerWindow::State::closing;
    std::erase_if(closing_, [](const auto& entry) { return entry.second.expired(); });
    closing_[found->first] = opening.open.window;
    windows_.erase(found);
  } else if (message.kind == Kind::absent) {
    opening.is_asked = false;
  } else {
    opening.answer = message;
    opening.open.lease = message.kind == Kind::opened ? lease_of(peer, message.window) : nullptr;
  }
}

}  // namespace tutti::transport
