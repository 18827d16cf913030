// One port of a verbs device, opened for one rank: its protection domain, completions and events.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"
#include "base/settings.hpp"
#include "transport/net/verbs/choice.hpp"
#include "transport/net/verbs/library.hpp"

namespace tutti::transport::verbs {

// Takes the completions of queue pairs.
class Listener {
 public:
  virtual void completed(const ibv_wc& completion) = 0;

 protected:
  ~Listener() = default;
};

class Nic : Immovable {
  struct Queue {
    Owned<ibv_cq> native;
    int room = 0;
  };

 public:
  // Entries that are set aside in one of its completion queues.
  class Room : Immovable {
   public:
    Room(Nic& nic, int entries);
    ~Room() { queue_.room += entries_; }

    [[nodiscard]] ibv_cq* queue() const { return queue_.native.get(); }

   private:
    Queue& queue_;
    int entries_;
  };

  Nic(Rail rail, const Settings& settings);

  [[nodiscard]] const Port& port() const { return rail_.port; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  // Such as "mlx5_0:1 (10.0.0.7)".
  [[nodiscard]] const std::string& name() const { return name_; }

  // The port with the address that it has now, which after a flap may lie elsewhere in its table. Nothing if
  // it is down or has none.
  std::optional<Rail> current_rail();
  // As far as it has heard.
  [[nodiscard]] bool is_up() const { return is_up_; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  // Why it cannot serve, as in "mlx5_0:1 (10.0.0.7) is down".
  [[nodiscard]] std::string describe_loss() const {
    return name_ + (has_failed_ ? " has failed" : is_up_ ? " has lost its address" : " is down");
  }
  // Whether is_up has changed since the last call.
  bool take_change() { return std::exchange(has_changed_, false); }

  // Lets the NIC and its peers use the memory, through `dma_buf` if there is one and the NIC takes it. Unless
  // it `may_reorder`, its writes keep their order on PCIe whatever the settings allow.
  Owned<ibv_mr> register_memory(std::span<std::byte> memory, const Descriptor& dma_buf,
                                bool may_reorder) const;

  void listen(std::uint32_t queue_pair, Listener& listener) { listeners_[queue_pair] = &listener; }
  void forget(std::uint32_t queue_pair) { listeners_.erase(queue_pair); }

  // Hands out completions, and returns whether there were any.
  bool poll();
  // Makes a descriptor readable at the next completion.
  void arm();
  // Quiets the descriptor, and returns whether it is one of these. It logs the device's events, and throws
  // for one that no other port could make up for.
  bool drain(int descriptor);
  [[nodiscard]] std::array<int, 2> descriptors() const { return {channel_->fd, context_->async_fd}; }

  // Fails with "cannot `action`", and what errno `number` means.
  [[noreturn]] void fail_to(std::string_view action, int number) const;
  // The same for a queue pair. If there may be too many, it names the limit.
  [[noreturn]] void fail_to_make_pair(int number) const;
  // The same for a call that worked before, unless the cause is that the whole device has failed.
  void on_refusal(std::string_view action, int number);

 private:
  Queue& queue_with_room(int entries);
  void set_up(bool is_up);

  Rail rail_;
  const Settings& settings_;
  std::string name_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  Owned<ibv_comp_channel> channel_;
  std::deque<Queue> queues_;
  bool is_up_ = true;
  bool has_failed_ = false;
  bool has_changed_ = false;
  std::unordered_map<std::uint32_t, Listener*> listeners_;
};

}  // namespace tutti::transport::verbs
