#include "bootstrap/wire/handshake.hpp"

#include <algorithm>

namespace tutti::bootstrap {
namespace {

Digest caller_proof(const Secret& secret, const Challenge& challenge, const Answer& answer) {
  return keyed_hash(secret, {bytes_of_text("caller"), bytes_of(challenge), bytes_of(answer.magic),
                             answer.nonce, bytes_of(answer.request)});
}

// The answer holds the caller's proof, which covers the challenge.
Digest listener_proof(const Secret& secret, const Answer& answer, const Reply& reply) {
  return keyed_hash(secret, {bytes_of_text("listener"), bytes_of(answer), bytes_of(reply.verdict),
                             bytes_of(reply.version)});
}

}  // namespace

void Request::set_greeting(ByteView greeting) {
  if (greeting.size() > greeting_bytes.size()) {
    fail(Status::invalid_argument, "a greeting of {} bytes is over the limit of {}", greeting.size(),
         greeting_bytes.size());
  }
  std::ranges::copy(greeting, greeting_bytes.begin());
  greeting_size = static_cast<std::uint32_t>(greeting.size());
}

ByteView Request::greeting() const { return Reader(greeting_bytes).get_raw(greeting_size); }

Answer make_answer(const Secret& secret, const Challenge& challenge, const Request& request) {
  Answer answer{.nonce = random_digest(), .request = request};
  answer.proof = caller_proof(secret, challenge, answer);
  return answer;
}

Reply make_reply(const Secret& secret, const Answer& answer, Verdict verdict) {
  Reply reply{.verdict = verdict};
  reply.proof = listener_proof(secret, answer, reply);
  return reply;
}

bool proves(const Secret& secret, const Challenge& challenge, const Answer& answer) {
  return same_digest(answer.proof, caller_proof(secret, challenge, answer));
}

bool proves(const Secret& secret, const Answer& answer, const Reply& reply) {
  return same_digest(reply.proof, listener_proof(secret, answer, reply));
}

}  // namespace tutti::bootstrap
