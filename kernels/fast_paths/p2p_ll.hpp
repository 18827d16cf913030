// The fast path for transfers so small that no block has more than one send and one receive, each of which
// fits a slot's packets. The host has worked out each block's part.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/fast_paths/packets.hpp"
#include "kernels/fast_paths/threads.hpp"
#include "kernels/primitives/link.hpp"
#include "kernels/tally.hpp"

namespace tutti::kernels {

TUTTI_INLINE bool run_p2p_ll(const Threads& threads, const P2pLLProgram& program, const P2pPair& pair) {
  constexpr int kDepth = 2;
  const Team team = whole(threads);
  const P2pPair::Half& out = pair.send;
  const P2pPair::Half& in = pair.receive;
  const Sequence sequence = program.part.state->sequences[pair.channel];
  const std::uint8_t status = program.part.state->channels[pair.channel].status;
  // A local copy names link 0, which it does not use.
  const LinkState sender = program.links[out.link];
  const LinkState receiver = program.links[in.link];
  if (threads.any((status | sequence.has_failed) != 0)) return false;
  if (pair.is_local) {
    copy_short(team, in.data, out.data, in.bytes);
    return true;
  }

  const auto is_usual = [](const P2pPair::Half& half, const LinkState& link) {
    return half.bytes == 0 || (fits_ll(link, half.bytes) && !needs_wipe(link));
  };
  if (!is_usual(out, sender) || !is_usual(in, receiver)) return false;

  const auto hash_of = [&](const P2pPair::Half& half) {
    return transfer_hash(half.label, half.signature, sequence.tally);
  };
  const bool is_last = team.index == team.count - 1;
  bool sent = out.bytes == 0;
  const bool done = try_wait(threads, [&] {
    if (!sent && has_credit(sender)) {
      send_packets<kDepth>(team, packets_of(sender), out.data, static_cast<int>(out.bytes), sender.step);
      if (is_last) post(header_of(sender), SlotHeader{hash_of(out), out.bytes, out.label, 0}, sender.step);
      sent = true;
    }
    // The process may exit as soon as the call has finished.
    const bool is_out = sent && (out.bytes == 0 || !is_last || has_departed(sender, 1));
    if (in.bytes == 0) return is_out;
    bool announced = true;
    if (is_last) {
      SlotHeader header;
      announced = read<false>(header_of(receiver), header, receiver.step) && header.hash == hash_of(in) &&
                  header.bytes == in.bytes && labels_match(header.label, in.label);
      if (announced) check_types(*program.part.state, in.link, header.label, in.label);
    }
    return receive_packets<kDepth>(team, in.data, packets_of(receiver), static_cast<int>(in.bytes),
                                   receiver.step) &&
           announced && is_out;
  });
  if (!done || !is_last) return done;
  if (out.bytes > 0) {
    program.links[out.link].step = sender.step + 1;
    program.links[out.link].cached_credit = 0;
  }
  if (in.bytes > 0) {
    store_word(receiver.end.credit, credit_for(receiver.step + 1));
    program.links[in.link].step = receiver.step + 1;
  }
  return true;
}

}  // namespace tutti::kernels
