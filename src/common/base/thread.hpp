// Starts the library's helper threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <string>
#include <thread>
#include <utility>

#include "base/immovable.hpp"

namespace tutti {

// Blocks every signal on this thread while it lives. A thread started meanwhile inherits the mask.
class SignalsBlocked : Immovable {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// The thread takes none of the application's signals. Linux shows 15 characters of `name`.
template <class Body>
std::thread start_thread(std::string name, Body body) {
  const SignalsBlocked blocked;
  return std::thread([name = std::move(name), body = std::move(body)]() mutable {
    pthread_setname_np(pthread_self(), name.substr(0, 15).c_str());
    body();
  });
}

}  // namespace tutti
