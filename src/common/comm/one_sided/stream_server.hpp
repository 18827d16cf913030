// Runs the commands of a rank's streams on a helper thread, so that one-sided calls and those on the copy
// engines need no kernel, unless puts are staged on a GPU.
//
// A stream writes a command's number into a word of host memory, and waits until the thread has run the
// command and cleared the word. Both values are constants, so a graph can replay them. The rank's order lets
// only one stream use the word at a time. The thread never calls the vendor's runtime, whose locks the
// application may hold while it waits for that very stream.
//
// A command that may have chores is posted and awaited by a kernel instead, and so is any on a GPU whose
// streams cannot wait on a value.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>

#include "base/immovable.hpp"
#include "comm/copy_engines/handover.hpp"
#include "comm/one_sided/chores.hpp"
#include "comm/one_sided/command.hpp"
#include "comm/state/graphs.hpp"
#include "memory/pinned_pool.hpp"

namespace tutti::comm {

class StreamServer : Immovable {
 public:
  StreamServer(Resources& rank, Observer& observer);
  // No launch or graph may be left.
  ~StreamServer();

  // Enqueues the command behind the copies of its puts. Call it within the rank's order. A captured command
  // lasts until all of `graphs` are gone.
  void enqueue(Command command, gpu::StreamHandle stream, Graphs graphs);
  // The same in two halves, between which the rank enqueues nothing. Ranks that share a stream or a hardware
  // queue must all post before any awaits.
  void post(const Handover& handover, gpu::StreamHandle stream, Graphs graphs);
  void await(gpu::StreamHandle stream);

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::variant<Command, Handover> work;
    Graphs graphs;
    Nanoseconds enqueued;
    bool has_kernel = false;
    std::uint32_t replays = 0;
  };

  [[nodiscard]] bool needs_kernel(const Command& command) const;
  void enqueue_copies(const Command& command) const;
  std::uint32_t add(Entry entry);
  void run();
  void serve(std::uint32_t number);
  template <class Run, class Progress>
  void finish(Run& run, Progress progress);
  void forget_graphs();
  bool await_commands();
  void pause(Clock::duration waited) const;
  [[nodiscard]] std::uint32_t* word() const { return reinterpret_cast<std::uint32_t*>(word_.host()); }
  [[nodiscard]] std::uint32_t* device_word() const {
    return reinterpret_cast<std::uint32_t*>(word_.device());
  }

  Resources& rank_;
  Observer& observer_;
  const memory::PinnedBuffer word_;  // kernels use it as 8 bytes, whose upper half stays 0
  std::optional<Chores> chores_;     // from the first kernel on

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint32_t, Entry> entries_;
  std::uint32_t last_number_ = 0;
  std::atomic<bool> has_news_ = false;  // a command has been enqueued
  std::atomic<bool> is_stopping_ = false;

  std::thread thread_;
};

}  // namespace tutti::comm
