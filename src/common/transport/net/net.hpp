// What the proxy asks of a network: to carry slots from one end of a link to the other, and credit back.
//
// The proxy alone reads and writes a link's headers and credit, which lie in host memory. A network owns the
// slots, of which each end has its own set: step s goes from the sender's slot s % slot_count to the
// receiver's. Steps count up from NetLink::first_step, and wrap at 2^32.
//
// A link is set up in this order, with the addresses travelling through the mesh:
//   the sender's open and address; the receiver's open, connect and address; the sender's connect.
// So the receiver is ready before the first send. Both ranks may set up links to each other at once.
//
// One thread at a time, the proxy or a caller that helps it, calls the methods, and none may wait for a peer
// or synchronise the device. A method throws Error for a local failure, or for something malformed from a
// peer, and that fails the communicator. A peer that has merely gone is no failure, since it may have
// finished: its links just stop moving. Once the proxy has ended, another thread destroys the ends and then
// the Net. That may wait for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "abi/wire.hpp"
#include "base/immovable.hpp"
#include "bootstrap/mesh.hpp"
#include "topology/paths.hpp"
#include "transport/context.hpp"
#include "transport/link.hpp"
#include "transport/net/speed.hpp"
#include "transport/net/zero_copy.hpp"

namespace tutti::transport {

namespace plugin {
class Plugin;
}

// How a network tells the proxy what has happened at one end. It may do so from within any method.
class NetEvents {
 public:
  // At the receiver: the device can read the step's header.bytes bytes, which the network has checked to fit
  // the slot. Steps come in order.
  virtual void arrived(std::uint32_t step, const kernels::SlotHeader& header) = 0;
  // At the sender: the steps before `next_step` are in the hands of the kernel or the NIC, and need no more
  // of this process unless their path fails. Net::is_drained tells when that no longer matters.
  virtual void departed(std::uint32_t next_step) = 0;
  // At the sender: the receiver called give_credit(next_step). The proxy checks the value, and holds the
  // credit back until those steps have departed too.
  virtual void credited(std::uint32_t next_step) = 0;

  // The rest is for a ZeroCopyEnd. At the receiver, just before `arrived`: the data is in the offered buffer.
  virtual void filled_buffer() {}
  // At the sender: the steps before `next_step` have arrived, and nothing will read their sources again.
  virtual void acknowledged(std::uint32_t /*next_step*/) {}

 protected:
  ~NetEvents() = default;
};

struct NetLink {
  LinkId id;  // the other end's differs only in `peer` and `sending`
  std::uint32_t slot_count = 0;
  std::uint32_t slot_bytes = 0;
  std::uint32_t first_step = 0;
  std::uint32_t small_bytes = 0;  // see NetEnd::small_slot
};

class NetEnd : Immovable {
 public:
  virtual ~NetEnd() = default;

  // The device address of slot_count * slot_bytes, aligned to 512, in pinned host memory or on the GPU. Ask
  // only after PinnedPool::pin_all.
  [[nodiscard]] virtual std::byte* slots() const = 0;
  // The host address at which a step lies if it has at most NetLink::small_bytes. That may be its slot, which
  // kernels then do not use. It is null at an end that has no such place, where they do.
  [[nodiscard]] virtual std::byte* small_slot(std::uint32_t step) const = 0;
  // Null if the end needs its slots for all steps. Ask only once it has them.
  [[nodiscard]] virtual ZeroCopyEnd* zero_copy() { return nullptr; }
  // What follows "via NET/" in the log, such as "Socket" or "IB/0/GDRDMA".
  [[nodiscard]] virtual std::string route() const = 0;
  // Whether a step departs only once the peer's host has it, so that the proxy can time the link. If not, the
  // network gives its sockets to the LinkMeter.
  [[nodiscard]] virtual bool departs_on_arrival() const { return true; }

  // Opaque to all but the other end's connect, which must check it.
  [[nodiscard]] virtual bootstrap::Bytes address() const = 0;
  virtual void connect(std::span<const std::byte> address) = 0;

  // At the sender: starts to carry the header and the first header.bytes bytes of the step's slot. Steps come
  // in order and only with credit, so at most slot_count are under way.
  virtual void send(std::uint32_t step, const kernels::SlotHeader& header) = 0;
  // At the receiver: the slots of the steps before `next_step` are free. A later credit may replace this one.
  virtual void give_credit(std::uint32_t next_step) = 0;
  // At the receiver, for a sender with zero copy: tells it now which steps have arrived. Credit does so too.
  virtual void acknowledge() {}
};

class Net : Immovable {
 public:
  virtual ~Net() = default;

  // Before meet_peers: the ranks of this host in whose memory the device's writes have been seen to arrive.
  virtual void trust_neighbours(std::span<const int> /*ranks*/) {}
  // Collective, once all ranks have chosen this network and before any link is opened.
  virtual void meet_peers() {}

  // Makes and registers one end's slots, without pinning (see PinnedPool::allocate_unpinned). `events`
  // outlives the end's last event. What the links to one peer share is the network's own affair.
  virtual std::unique_ptr<NetEnd> open(const NetLink& link, NetEvents& events) = 0;

  // Does what can be done without waiting, and returns whether that was anything. The proxy calls it after
  // each sweep over the ends, so they may leave their work to it.
  virtual bool poll() = 0;

  // Before the proxy sleeps it calls arm, and then poll once more. If that finds nothing, the descriptor
  // becomes readable as soon as poll has something to do, and stays quiet until then.
  virtual void arm() = 0;
  [[nodiscard]] virtual int descriptor() const = 0;

  // Waits for memory that the ends opened so far need from the device. They have their slots after the next
  // poll. The thread that launches calls asks, while another may be in any other method.
  virtual void await_slots() {}

  // Whether nothing that it was given to send still needs this rank. Until then the rank must not leave, and
  // a peer that waits for it may only be waiting for a failover.
  [[nodiscard]] virtual bool is_drained() { return true; }
  // Whether its destructor must run before the process exits for its peers to close in good order.
  [[nodiscard]] virtual bool needs_closing() const { return false; }
  // How often traffic to a peer has been moved off a path that failed. Any thread may ask.
  [[nodiscard]] virtual std::uint64_t failovers() const { return 0; }

  // Which of the application's memory a ZeroCopyEnd can use.
  [[nodiscard]] virtual BufferAccess buffer_access() const { return BufferAccess::none; }
  // For BufferAccess::registered. The region is usable for as long as the result lives. It throws if the
  // network cannot use it. Any thread but the proxy may call it, since it may wait for the device.
  virtual std::shared_ptr<void> register_region(std::span<const std::byte> /*bytes*/) { return nullptr; }

  [[nodiscard]] virtual NetSpeed speed() const { return {.over_sockets = 1}; }

  // The host's NICs that can read and write GPU memory. Init asks, before the proxy starts.
  [[nodiscard]] virtual std::vector<topology::Nic> gpu_direct_nics() const { return {}; }

  // The allocations that hold its slots on GPUs.
  [[nodiscard]] virtual std::vector<gpu::Memory*> device_memory() const { return {}; }
  // No rank has a call in flight, and those allocations are about to lose their pages. If every link of the
  // job is `drained`, no slot holds anything of value. It may be repeated.
  virtual void suspend(bool /*drained*/) {}
  // Collective, once the allocations have new pages. The ranks stay in step even if it throws.
  virtual void resume() {}
};

// The factories run at init, on the caller's thread, and speak to no peer. They keep the context's
// references.
std::unique_ptr<Net> make_socket_net(const Context& context);
// These throw, with the reason, if this rank has no usable device.
std::unique_ptr<Net> make_verbs_net(const Context& context);
std::unique_ptr<Net> make_plugin_net(const Context& context, const plugin::Plugin& plugin);

// Collective. The first that every rank has of a plug-in, verbs and TCP, among those that the settings allow.
// Throws on every rank if one lacks the network that NCCL_NET demands.
std::unique_ptr<Net> agree_on_net(const Context& context);
// For a job that needs no network: throws if this rank lacks the one that NCCL_NET demands.
void check_demanded_net(const Context& context);

}  // namespace tutti::transport
