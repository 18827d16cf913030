#include "bootstrap/wire/crypto.hpp"

#include <sodium.h>

namespace tutti::bootstrap {
namespace {

static_assert(sizeof(Secret) >= crypto_generichash_KEYBYTES_MIN);
static_assert(sizeof(Digest) >= crypto_generichash_BYTES_MIN);

void start_sodium() {
  static const bool started = sodium_init() >= 0;
  if (!started) fail(Status::system_error, "cannot start libsodium");
}

void absorb(crypto_generichash_state& state, ByteView bytes) {
  crypto_generichash_update(&state, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

}  // namespace

Digest random_digest() {
  start_sodium();
  Digest digest{};
  randombytes_buf(digest.data(), digest.size());
  return digest;
}

std::uint64_t random_number() { return Reader(random_digest()).get<std::uint64_t>(); }

Digest keyed_hash(const Secret& secret, std::initializer_list<ByteView> parts) {
  start_sodium();
  Digest digest{};
  crypto_generichash_state state;
  crypto_generichash_init(&state, reinterpret_cast<const unsigned char*>(secret.data()), secret.size(),
                          digest.size());
  for (const ByteView part : parts) {
    absorb(state, bytes_of(std::uint64_t{part.size()}));
    absorb(state, part);
  }
  crypto_generichash_final(&state, reinterpret_cast<unsigned char*>(digest.data()), digest.size());
  return digest;
}

std::uint64_t fingerprint(std::initializer_list<ByteView> parts) {
  return Reader(keyed_hash(Secret{}, parts)).get<std::uint64_t>();
}

bool same_digest(const Digest& a, const Digest& b) {
  return sodium_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace tutti::bootstrap
