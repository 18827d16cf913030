#include "bootstrap/net/loop.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "base/log.hpp"
#include "base/thread.hpp"

namespace tutti::bootstrap {
namespace {

constexpr std::uint64_t kWakeupId = 0;

void run_guarded(const Task& task) noexcept {
  try {
    task();
  } catch (const std::exception& error) {
    try {
      log::alert("the control plane's thread met an error: {}", error.what());
    } catch (const std::exception&) {
      return;  // there is not even memory for the message
    }
  }
}

bool control(const Socket& epoll, int operation, int number, std::uint32_t events, std::uint64_t id) {
  epoll_event event{.events = events, .data = {.u64 = id}};
  return epoll_ctl(epoll.get(), operation, number, &event) == 0;
}

}  // namespace

Duration to_timeout(double seconds) {
  constexpr double kForever = 1e9;
  const std::chrono::duration<double> timeout(seconds > 0 ? std::min(seconds, kForever) : kForever);
  return std::chrono::duration_cast<Duration>(timeout);
}

std::mutex& service_mutex() {
  static constinit std::mutex mutex;
  return mutex;
}

Loop::Loop() : epoll_(epoll_create1(EPOLL_CLOEXEC)), wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  // Edge-triggered, so that the counter need never be read.
  if (!epoll_ || !wakeup_ || !control(epoll_, EPOLL_CTL_ADD, wakeup_.get(), EPOLLIN | EPOLLET, kWakeupId)) {
    fail_errno("cannot set up the control plane's thread");
  }
}

void Loop::start() {
  std::thread thread = start_thread("tutti-control", [this] { run(); });
  thread_ = thread.get_id();
  thread.detach();
}

void Loop::run_unlocked(Task task) {
  unlocked_tasks_.push_back(std::move(task));
  wake_by(Clock::time_point::min());
}

void Loop::wake_by(Clock::time_point when) {
  if (when >= asleep_until_) return;
  asleep_until_ = Clock::time_point::min();
  eventfd_write(wakeup_.get(), 1);
}

void Loop::run() {
  std::array<epoll_event, 64> events{};
  std::unique_lock lock(service_mutex());
  for (;;) {
    std::vector<Task> tasks = std::exchange(unlocked_tasks_, {});
    const int timeout_ms = prepare_to_sleep();
    lock.unlock();
    for (const Task& task : tasks) run_guarded(task);
    tasks.clear();
    const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    lock.lock();
    asleep_until_ = Clock::time_point::min();
    for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(ready, 0)))) {
      run_guarded([&] { run_watch(event.data.u64); });
    }
    run_timers();
  }
}

int Loop::prepare_to_sleep() {
  asleep_until_ = timers_.empty() ? Clock::time_point::max() : timers_.begin()->first;
  if (timers_.empty()) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(asleep_until_ - Clock::now());
  return static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, std::numeric_limits<int>::max()));
}

void Loop::run_watch(std::uint64_t id) {
  const auto found = watches_.find(id);
  if (found == watches_.end()) return;
  const Task task = found->second;
  task();
}

void Loop::run_timers() {
  const Clock::time_point now = Clock::now();
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Timer& timer = *timers_.begin()->second;
    const Task task = std::exchange(timer.task_, nullptr);
    timer.idle_entry_ = timers_.extract(timer.entry_);
    run_guarded(task);
  }
}

Timer::Timer(Loop& loop)
    : loop_(loop), idle_entry_(loop.timers_.extract(loop.timers_.emplace(Clock::time_point(), this))) {}

void Timer::start(Duration delay, Task task) {
  stop();
  idle_entry_.key() = Clock::now() + delay;
  entry_ = loop_.timers_.insert(std::move(idle_entry_));
  task_ = std::move(task);
  loop_.wake_by(entry_->first);
}

void Timer::stop() {
  if (!is_running()) return;
  idle_entry_ = loop_.timers_.extract(entry_);
  task_ = nullptr;
}

Watch::Watch(Loop& loop, const Socket& socket, Task task)
    : loop_(loop), number_(socket.get()), id_(++loop.last_watch_) {
  loop_.watches_.emplace(id_, std::move(task));
  if (!control(loop_.epoll_, EPOLL_CTL_ADD, number_, EPOLLIN, id_)) {
    loop_.watches_.erase(id_);
    fail_errno("cannot watch a socket");
  }
}

Watch::~Watch() {
  control(loop_.epoll_, EPOLL_CTL_DEL, number_, 0, id_);
  loop_.watches_.erase(id_);
}

void Watch::set(Interest interest) {
  if (std::exchange(interest_, interest) == interest) return;
  std::uint32_t events = 0;
  if (interest != Interest::nothing) events |= EPOLLIN;
  if (interest == Interest::reading_or_writing) events |= EPOLLOUT;
  if (!control(loop_.epoll_, EPOLL_CTL_MOD, number_, events, id_)) fail_errno("cannot watch a socket");
}

}  // namespace tutti::bootstrap
