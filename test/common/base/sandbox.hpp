// A fixture that shuts out the user's own settings and catches what is printed.
#pragma once

#include <fcntl.h>
#include <ftw.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"
#include "base/log.hpp"

namespace tutti::test {

inline std::string contents(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void save(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// While it lives, descriptor `number` leads where `target` does.
class Redirection : Immovable {
 public:
  Redirection(int number, const Descriptor& target) : number_(number) {
    std::fflush(nullptr);
    before_ = Descriptor(::fcntl(number, F_DUPFD_CLOEXEC, 0));
    ::dup2(target.get(), number);
  }
  ~Redirection() { ::dup2(before_.get(), number_); }

 private:
  int number_;
  Descriptor before_;
};

struct Printed {
  std::string out;
  std::string err;
};

class Sandbox : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(::mkdtemp(home_.data()), nullptr);
    for (char** entry = environ; *entry != nullptr; ++entry) environment_.emplace_back(*entry);
    forget_variables();
  }

  void TearDown() override {
    log::configure(log::Level::none, 0, "");
    ::clearenv();
    for (const std::string& entry : environment_) {
      set(entry.substr(0, entry.find('=')), entry.substr(entry.find('=') + 1));
    }
    const auto remove = [](const char* path, const struct stat*, int, FTW*) { return std::remove(path); };
    ::nftw(home_.c_str(), remove, 4, FTW_DEPTH | FTW_PHYS);
  }

  static void set(const std::string& name, const std::string& value) {
    ::setenv(name.c_str(), value.c_str(), 1);
  }

  void forget_variables() const {
    ::clearenv();
    set("HOME", home_);
  }

  [[nodiscard]] std::string path(const std::string& name) const { return home_ + "/" + name; }

  template <class Body>
  Printed printed_by(Body body) const {
    {
      const Redirection out(STDOUT_FILENO, create("stdout"));
      const Redirection err(STDERR_FILENO, create("stderr"));
      body();
    }
    return {contents(path("stdout")), contents(path("stderr"))};
  }

 private:
  [[nodiscard]] Descriptor create(const std::string& name) const {
    return Descriptor(::open(path(name).c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  }

  std::string home_ = testing::TempDir() + "tutti-XXXXXX";
  std::vector<std::string> environment_;
};

}  // namespace tutti::test
