// The two ends of a link over a plug-in. Each link has a connection of its own.
//
// A step is a fixed number of messages: its header, and then its slot in as many pieces as the plug-in's
// largest message demands. The receiver posts their receives as soon as the slot is free, so data needs no
// round trip, and those receives are the credit: nothing travels back.
//
// Receives cannot be cancelled, and some plug-ins break their other connections if one closes with requests
// under way. So a sender ends with as many empty steps, the fillers, as the receiver may have posted.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "memory/pinned_pool.hpp"
#include "transport/net/net.hpp"
#include "transport/net/plugin/connection.hpp"
#include "transport/net/plugin/notes.hpp"

namespace tutti::transport::plugin {

using Clock = std::chrono::steady_clock;

// What a communicator's ends share. It outlives them.
struct Shared {
  const Context& context;
  const Plugin& plugin;
  void* plugin_context = nullptr;
  std::optional<GpuSlots> gpu;

  void tell(int peer, const Note& note) const;
};

class LinkEnd : Immovable {
 public:
  struct Failure {
    std::string text;
    Clock::time_point time;
  };

  // `gpu_slots` is null for slots in host memory.
  LinkEnd(const Shared& shared, const NetLink& link, NetEvents& events, int device, std::byte* gpu_slots);
  virtual ~LinkEnd() = default;

  [[nodiscard]] const LinkId& id() const { return link_.id; }
  [[nodiscard]] std::byte* slots() const;
  // Null for slots on the GPU.
  [[nodiscard]] std::byte* host_slot(std::uint32_t step) const {
    return gpu_slots_ == nullptr ? slot_of(step - link_.first_step) : nullptr;
  }
  [[nodiscard]] std::string route() const;

  // As in NetEnd.
  [[nodiscard]] virtual bootstrap::Bytes address() const = 0;
  virtual void connect(std::span<const std::byte> address) = 0;
  // Returns whether the note was in place.
  virtual bool hear(const Note& note) = 0;

  // Returns whether anything moved.
  bool poll();
  // No more events follow, and what arrives is dropped.
  void detach() { events_ = nullptr; }

  // Whether it has work that only polling can finish. Receives that wait for a sender are none.
  [[nodiscard]] virtual bool is_busy() const = 0;
  // Whether it can close with no request under way, or has no hope of that.
  [[nodiscard]] virtual bool can_close() const = 0;
  // The plug-in's first error. It may only mean that the peer has gone.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }

 protected:
  // The plug-in's connection, or null to be called again.
  virtual void* try_to_connect() = 0;
  virtual bool move_data() = 0;

  // Both ends must come to the same size.
  void cut_slots_into(std::size_t piece_bytes);
  [[nodiscard]] const Device& device() const { return shared_.plugin.devices()[device_]; }
  [[nodiscard]] StepHeader& header_of(std::uint64_t step) const;
  [[nodiscard]] std::byte* slot_of(std::uint64_t step) const;
  // The nth of all the link's messages, where its step has that many bytes.
  [[nodiscard]] Buffer buffer_of(std::uint64_t message, std::size_t step_bytes) const;
  [[nodiscard]] std::uint32_t on_the_wire(std::uint64_t step) const {
    return link_.first_step + static_cast<std::uint32_t>(step);
  }

  // Gives what the call to the plug-in gives, or records its error and gives false. After an error nothing is
  // posted, but what was received before it still counts unless a test has failed too.
  template <class Call>
  bool attempt(Call call);
  bool post(const Buffer& buffer);
  bool test(bool (Connection::*end)());
  bool end_message();

  const Shared& shared_;
  const NetLink link_;
  NetEvents* events_;
  int device_;
  std::byte* gpu_slots_;
  const bool carries_headers_;  // or else they travel as notes
  memory::PinnedBuffer host_;
  std::span<std::byte> host_pages_;  // the headers, and then the slots unless those are on the GPU

  std::size_t piece_bytes_ = 0;
  std::uint64_t messages_per_step_ = 1;
  std::uint64_t window_ = 1;  // the most steps under way
  std::uint64_t posted_ = 0;  // in messages
  std::uint64_t ended_ = 0;

  bool is_connecting_ = false;
  // The proxy's. Plug-ins keep state for each thread that connects, which a helping caller must not make.
  std::thread::id connecting_thread_;
  std::optional<Failure> failure_;
  bool can_test_ = true;
  std::unique_ptr<Connection> connection_;  // it closes before the memory goes
  void* host_region_ = nullptr;
  void* slot_region_ = nullptr;

 private:
  void register_memory(Connection& connection);
};

class Sender final : public LinkEnd {
 public:
  using LinkEnd::LinkEnd;

  [[nodiscard]] bootstrap::Bytes address() const override;
  void connect(std::span<const std::byte> address) override;
  bool hear(const Note& note) override;
  void send(const kernels::SlotHeader& header);
  // Sends the fillers, and drops all later steps.
  void finish();

  [[nodiscard]] bool is_busy() const override;
  [[nodiscard]] bool can_close() const override { return !is_busy(); }
  // True now and then, and ever more seldom, while it is busy and nothing moves.
  bool should_wake_peer(Clock::time_point now);

 private:
  void* try_to_connect() override;
  bool move_data() override;
  bool post_next();
  [[nodiscard]] std::uint64_t all_messages() const;

  abi::Handle handle_;
  bool has_called_ = false;
  bool is_accepted_ = false;
  bool is_finished_ = false;
  std::deque<kernels::SlotHeader> waiting_;  // the steps whose messages have yet to start
  std::uint64_t given_ = 0;                  // in steps, like the next two
  std::uint64_t started_ = 0;
  std::uint64_t departed_ = 0;

  std::optional<std::uint64_t> stalled_at_;  // the value of `ended_`
  Clock::time_point next_wake_up_;
  Clock::duration between_wake_ups_{};
};

class Receiver final : public LinkEnd {
 public:
  // `follow` gives the device to use with a sender's.
  Receiver(const Shared& shared, const NetLink& link, NetEvents& events, int device, std::byte* gpu_slots,
           std::function<int(int)> follow);

  [[nodiscard]] bootstrap::Bytes address() const override;
  void connect(std::span<const std::byte> address) override;
  void give_credit(std::uint32_t next_step);
  bool hear(const Note& note) override;

  [[nodiscard]] bool is_busy() const override;
  [[nodiscard]] bool can_close() const override;

 private:
  void* try_to_connect() override;
  bool move_data() override;
  bool take_step();
  bool deliver_step();
  [[nodiscard]] std::uint64_t messages_to_post() const;

  std::function<int(int)> follow_;
  abi::Handle handle_;
  Listener listener_;
  std::deque<StepHeader> noted_;  // headers that have come as notes
  // In steps.
  std::uint64_t freed_ = 0;
  std::uint64_t taken_ = 0;  // whole, and checked
  std::uint64_t delivered_ = 0;
  std::optional<std::uint64_t> end_;  // known from the first filler on
};

}  // namespace tutti::transport::plugin
