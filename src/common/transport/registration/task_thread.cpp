#include "transport/registration/task_thread.hpp"

#include "base/log.hpp"
#include "base/thread.hpp"

namespace tutti::transport {
namespace {

// A failure can only leave a region unused or mapped, so the thread goes on.
template <class Work>
void log_failure_of(const Work& work) {
  try {
    work();
  } catch (const std::bad_alloc&) {
    // Logging would need memory too.
  } catch (const std::exception& error) {
    log::info(log::Subsystem::reg, "A registration is left as it is: {}", error.what());
  }
}

}  // namespace

void TaskThread::post(Task task) {
  const std::lock_guard lock(mutex_);
  if (is_stopped_) return;
  if (!thread_.joinable()) thread_ = start_thread("tutti-register", [this] { run(); });
  // A sweep follows every task anyway.
  if (task || tasks_.empty()) tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void TaskThread::post_lazily(Task task) {
  const std::lock_guard lock(mutex_);
  if (!is_stopped_) tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void TaskThread::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
  tasks_.clear();
}

void TaskThread::run() {
  const auto has_news = [this] { return is_stopped_ || !tasks_.empty(); };
  for (Delay delay = kLongestDelay;;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, delay, has_news);
    if (is_stopped_) return;
    Task task;
    if (!tasks_.empty()) {
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    lock.unlock();
    if (task) log_failure_of(task);
    delay = kLongestDelay;
    log_failure_of([&] { delay = sweep_(); });
  }
}

}  // namespace tutti::transport
