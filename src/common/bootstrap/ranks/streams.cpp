#include "bootstrap/ranks/streams.hpp"

#include "base/log.hpp"

namespace tutti::bootstrap {

void Streams::open(int peer, const Contact& contact, Bytes greeting) {
  Dial::Plan plan = node_.self().plan_tcp(contact, contact.door);
  plan.request.key = key_;
  plan.request.is_stream = 1;
  plan.request.set_greeting(greeting);
  const auto stream = streams_.emplace(streams_.end());
  stream->peer = peer;
  stream->greeting = std::move(greeting);
  const auto on_success = [this, stream](Connection connection) {
    finish(stream, connection.socket.release());
  };
  const auto on_failure = [this, stream, &contact](const DialFailure& failure) {
    log::warn("cannot open a stream to {}: {}", name_rank(stream->peer, contact.member), failure.detail);
    finish(stream, {});
  };
  stream->dial.emplace(node_.gate(), std::move(plan), Dial::Handlers{on_success, on_failure});
}

void Streams::abandon(int peer) {
  for (auto next = streams_.begin(); next != streams_.end();) {
    if (const auto stream = next++; stream->peer == peer) finish(stream, {});
  }
}

void Streams::finish(std::list<Stream>::iterator stream, Descriptor socket) {
  Message message{.bytes = stream->greeting};
  message.descriptors.push_back(std::move(socket));
  mailbox_.put(kStreamTray, stream->peer, std::move(message));
  streams_.erase(stream);
}

}  // namespace tutti::bootstrap
