#include "transport/one_sided/target.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "base/backoff.hpp"

namespace tutti::transport {

void Target::add(WindowNumber number, std::span<std::byte> bytes, std::shared_ptr<Serial> registration) {
  const std::lock_guard lock(mutex_);
  if (!bytes.empty()) windows_.emplace(number, Window{bytes, std::move(registration)});
  next_number_ = number + 1;
}

std::optional<int> Target::close(WindowNumber number, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::unique_lock lock(mutex_);
  Window& window = windows_.at(number);
  window.is_closing = true;
  std::optional<int> late;
  try {
    for (const int peer : window.origins)
      OneSidedMessage{.kind = Kind::closed, .window = number}.send(context_.mesh, peer);
    const auto may_put = [this](int peer) {
      return !overdue_.contains(peer) && !context_.mesh.has_departed(peer);
    };
    for (Backoff backoff;
         std::ranges::any_of(window.origins, may_put) && std::chrono::steady_clock::now() < deadline;) {
      lock.unlock();
      backoff.wait();
      lock.lock();
    }
    for (const int peer : window.origins) {
      if (!context_.mesh.has_departed(peer)) late = peer;
      OneSidedMessage{.kind = Kind::revoked, .window = number}.send(context_.mesh, peer);
    }
    overdue_.merge(window.origins);
  } catch (const std::exception&) {
    // The window closes all the same, and a later put to it is an error.
  }
  windows_.erase(number);
  return late;
}

bool Target::has_window_in(UserBuffer bytes) {
  const std::lock_guard lock(mutex_);
  return !bytes.empty() &&
         std::ranges::any_of(windows_, [&](const auto& entry) { return overlap(entry.second.bytes, bytes); });
}

std::uint32_t Target::take(int peer, Signal signal, std::uint32_t most) {
  const std::lock_guard lock(mutex_);
  Sender& sender = senders_[peer];
  Received& received = sender.signals[signal];
  const std::uint64_t all = received.in_messages + (sender.counters ? sender.counters->read(signal) : 0);
  const auto taken = static_cast<std::uint32_t>(std::min<std::uint64_t>(all - received.taken, most));
  received.taken += taken;
  return taken;
}

void Target::on_message(int peer, const OneSidedMessage& message, std::span<const std::byte> data,
                        std::vector<Descriptor>& descriptors) {
  const std::lock_guard lock(mutex_);
  if (message.kind == Kind::open) return open(peer, message.window).send(context_.mesh, peer);
  if (message.kind == Kind::release) {
    overdue_.erase(peer);
    if (const auto found = windows_.find(message.window); found != windows_.end())
      found->second.origins.erase(peer);
    return;
  }
  if (message.kind == Kind::put) {
    deliver(peer, message, data);
  } else {
    senders_[peer].counters = SignalCounters::open(context_, peer, descriptors);
  }
  OneSidedMessage{.kind = Kind::delivered}.send(context_.mesh, peer);
}

OneSidedMessage Target::open(int peer, WindowNumber number) {
  if (number >= next_number_) return {.kind = Kind::absent, .window = number};
  const auto found = windows_.find(number);
  if (found == windows_.end() || found->second.is_closing) return {.kind = Kind::closed, .window = number};
  Window& window = found->second;
  const std::optional<bool> is_mapped =
      window.registration && mapped_ != nullptr ? mapped_->demand(*window.registration) : false;
  if (!is_mapped) return {.kind = Kind::absent, .window = number};
  window.origins.insert(peer);
  return {.kind = Kind::opened,
          .window = number,
          .bytes = window.bytes.size(),
          .address = reinterpret_cast<std::uintptr_t>(window.bytes.data()),
          .serial = *is_mapped ? *window.registration : 0};
}

void Target::deliver(int peer, const OneSidedMessage& put, std::span<const std::byte> data) {
  const bool signals = put.signal != OneSidedMessage::kNoSignal;
  if (signals && put.signal >= kSignals) fail(Status::remote_error, "rank {} sent an unknown signal", peer);
  if (!data.empty()) {
    const auto found = windows_.find(put.window);
    if (found == windows_.end())
      fail(Status::invalid_usage, "rank {} put data into a window that has been deregistered", peer);
    const std::span<std::byte> window = found->second.bytes;
    if (!may_stage_ || data.size() > kMostMessageData || put.offset > window.size() ||
        data.size() > window.size() - put.offset)
      fail(Status::remote_error, "rank {} sent a put that does not fit its window", peer);
    if (context_.device.info().vendor == gpu::Vendor::cpu) {
      std::memcpy(window.data() + put.offset, data.data(), data.size());
    } else {
      parked_.add(reinterpret_cast<std::uintptr_t>(window.data() + put.offset), data);
    }
  }
  if (signals) ++senders_[peer].signals[put.signal].in_messages;
}

}  // namespace tutti::transport
