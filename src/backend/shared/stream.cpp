#include "backend/shared/stream.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <list>
#include <thread>
#include <type_traits>

#include "backend/shared/vendor.hpp"

namespace tutti::vendor {
namespace {

// Threads of a communicator that nobody destroyed go on asking about events while the process exits, and a
// runtime that unloads meanwhile crashes them. All is sequentially consistent: either a query sees the exit,
// or the exit sees the query.
class Query : Immovable {
 public:
  Query() { ++under_way_; }
  ~Query() { --under_way_; }

  // Call it once the runtime is up, since exit handlers run newest first.
  static void stop_at_exit() {
    [[maybe_unused]] static const int registered = std::atexit([] {
      exiting_ = std::this_thread::get_id();
      for (int naps = 0; under_way_ > 0 && naps < 1000; ++naps)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
  }

  [[nodiscard]] static bool is_allowed() {
    const std::thread::id exiting = exiting_;
    return exiting == std::thread::id() || exiting == std::this_thread::get_id();
  }

 private:
  static inline std::atomic<int> under_way_ = 0;
  static inline std::atomic<std::thread::id> exiting_;
};

// Owns one of the runtime's objects, and destroys it with its device current.
template <class Handle, auto Destroy>
class Owned : Immovable {
 public:
  explicit Owned(int ordinal) : ordinal_(ordinal) {}
  ~Owned() {
    if (handle_ == nullptr) return;
    const Unrestricted unrestricted(ordinal_);
    if (Destroy(handle_) != GPU(Success)) static_cast<void>(GPU(GetLastError)());
  }

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] Handle get() const { return handle_; }
  Handle* out() { return &handle_; }

 private:
  int ordinal_;
  Handle handle_ = nullptr;
};

class OwnStream final : public gpu::Stream {
 public:
  explicit OwnStream(int ordinal) : stream_(ordinal) {
    check(GPU(StreamCreateWithFlags)(stream_.out(), GPU(StreamNonBlocking)), "create a stream");
  }

  [[nodiscard]] gpu::StreamHandle handle() const override { return stream_.get(); }

 private:
  Owned<vendor::Stream, GPU(StreamDestroy)> stream_;
};

class OwnEvent final : public gpu::Event {
 public:
  OwnEvent(int ordinal, bool timed) : event_(ordinal) {
    check(GPU(EventCreateWithFlags)(event_.out(), timed ? GPU(EventDefault) : GPU(EventDisableTiming)),
          "create an event");
    Query::stop_at_exit();
  }

  [[nodiscard]] vendor::Event get() const { return event_.get(); }

  void record(gpu::StreamHandle stream) override {
    const Current current(event_.ordinal());
    check(GPU(EventRecord)(get(), static_cast<Stream>(stream)), "record an event");
  }

  void block(gpu::StreamHandle stream) override {
    const Current current(event_.ordinal());
    check(GPU(StreamWaitEvent)(static_cast<Stream>(stream), get(), 0), "make a stream wait for an event");
  }

  [[nodiscard]] bool reached() const override {
    const Query query;
    if (!Query::is_allowed()) fail(Status::system_error, "the process is exiting");
    const Unrestricted unrestricted(event_.ordinal());
    const auto result = GPU(EventQuery)(get());
    if (result != GPU(ErrorNotReady)) check(result, "query an event");
    return result == GPU(Success);
  }

  [[nodiscard]] double seconds_since(const gpu::Event& start) const override {
    const Unrestricted unrestricted(event_.ordinal());
    float milliseconds = 0;
    check(GPU(EventElapsedTime)(&milliseconds, static_cast<const OwnEvent&>(start).get(), get()),
          "time two events");
    return milliseconds / 1000.0;
  }

 private:
  Owned<vendor::Event, GPU(EventDestroy)> event_;
};

// Each launch waits for an event and then records it. A graph does so once, around all its launches, which
// another event orders among themselves without adding a node.
class EventOrder final : public gpu::Order {
 public:
  EventOrder(int ordinal, bool across_graphs)
      : ordinal_(ordinal), across_graphs_(across_graphs), last_(ordinal, false) {}

  bool enter(gpu::StreamHandle handle, const std::shared_ptr<void>& owner) override {
    const Current current(ordinal_);
    auto* stream = static_cast<Stream>(handle);
    const Capture capture = capture_of(stream);
    open_ = nullptr;
    if (capture.graph == nullptr) {
      // A stream is in order by itself, unless a graph's replay on another has come in between.
      const unsigned long long number = number_of(stream);
      if (number == 0 || number != last_stream_ || !recordings_.empty()) last_.block(stream);
      last_stream_ = number;
      return false;
    }
    const auto known = std::ranges::find(recordings_, capture.id, &Recording::id);
    open_ = known != recordings_.end() ? &*known : &begin(stream, capture, owner);
    if (open_->has_launch) open_->last.block(stream);
    return true;
  }

  void leave(gpu::StreamHandle stream) override {
    if (open_ == nullptr) return last_.record(stream);
    const Current current(ordinal_);
    open_->last.record(stream);
    open_->has_launch = true;
    if (open_->ordered) record_on_replay(capture_of(static_cast<Stream>(stream)), last_.get(), open_->tail);
  }

  [[nodiscard]] bool idle() const override { return last_.reached(); }

 private:
  // Nothing says when a capture ends, so the latest few are remembered.
  static constexpr std::size_t kRecordings = 8;

  struct Recording {
    Recording(int ordinal, unsigned long long capture) : id(capture), last(ordinal, false) {}

    unsigned long long id;
    OwnEvent last;
    GPU(GraphNode_t) tail = nullptr;
    bool ordered = false;
    bool has_launch = false;
  };

  Recording& begin(Stream stream, const Capture& capture, const std::shared_ptr<void>& owner) {
    const Unrestricted unrestricted(ordinal_);
    hold(capture.graph, owner);
    if (recordings_.size() == kRecordings) recordings_.pop_back();
    Recording& recording = recordings_.emplace_front(ordinal_, capture.id);
    recording.ordered = across_graphs_ && wait_on_replay(stream, last_.get());
    return recording;
  }

  int ordinal_;
  bool across_graphs_;
  OwnEvent last_;
  unsigned long long last_stream_ = 0;
  std::list<Recording> recordings_;
  Recording* open_ = nullptr;  // between enter and leave
};

class OwnGraph final : public gpu::Graph {
 public:
  OwnGraph(int ordinal, Stream stream, const std::function<void()>& enqueue) : graph_(ordinal) {
    Owned<vendor::Graph, GPU(GraphDestroy)> recorded(ordinal);
    check(GPU(StreamBeginCapture)(stream, GPU(StreamCaptureModeThreadLocal)), "begin a capture");
    try {
      enqueue();
    } catch (...) {
      if (GPU(StreamEndCapture)(stream, recorded.out()) != GPU(Success))
        static_cast<void>(GPU(GetLastError)());
      throw;
    }
    check(GPU(StreamEndCapture)(stream, recorded.out()), "end a capture");
    check(GPU(GraphInstantiateWithFlags)(graph_.out(), recorded.get(), 0), "instantiate a graph");
    upload(graph_.get(), stream);
  }

  void launch(gpu::StreamHandle stream) override {
    const Current current(graph_.ordinal());
    check(GPU(GraphLaunch)(graph_.get(), static_cast<Stream>(stream)), "launch a graph");
  }

 private:
  Owned<GPU(GraphExec_t), GPU(GraphExecDestroy)> graph_;
};

}  // namespace

std::unique_ptr<gpu::Stream> create_stream(int ordinal) { return std::make_unique<OwnStream>(ordinal); }
std::unique_ptr<gpu::Event> create_event(int ordinal, bool timed) {
  return std::make_unique<OwnEvent>(ordinal, timed);
}

std::unique_ptr<gpu::Order> create_order(int ordinal, bool across_graphs) {
  return std::make_unique<EventOrder>(ordinal, across_graphs);
}

std::unique_ptr<gpu::Graph> capture(int ordinal, gpu::StreamHandle stream,
                                    const std::function<void()>& enqueue) {
  return std::make_unique<OwnGraph>(ordinal, static_cast<Stream>(stream), enqueue);
}

}  // namespace tutti::vendor
