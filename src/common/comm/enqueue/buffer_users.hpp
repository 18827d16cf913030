// Finds the earlier accesses to memory that an access conflicts with, without comparing every pair.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <vector>

namespace tutti::comm {

template <class User>
class BufferUsers {
 public:
  // Adds the next access. It calls `follow` with each earlier user that this one must wait for, unless
  // waiting for another implies that. `follow` returns whether the user does wait for that one.
  template <class Follow>
  void add(User user, std::uintptr_t begin, std::uintptr_t end, bool writes, Follow follow) {
    const auto last = cut_at(end);
    for (auto range = cut_at(begin); range != last; ++range) {
      Users& users = range->second;
      if (!writes) {
        for (const User writer : users.writers) follow(writer);
        users.readers.push_back(user);
        continue;
      }
      // Whatever waits for this write then also follows all that the write waits for.
      for (std::vector<User>* earlier : {&users.writers, &users.readers}) std::erase_if(*earlier, follow);
      users.writers.push_back(user);
    }
  }

 private:
  // Those of a range of addresses that a later one may have to wait for.
  struct Users {
    std::vector<User> writers;
    std::vector<User> readers;
  };

  auto cut_at(std::uintptr_t address) {
    return ranges_.try_emplace(address, std::prev(ranges_.upper_bound(address))->second).first;
  }

  std::map<std::uintptr_t, Users> ranges_ = {{0, {}}};  // each ends where the next begins
};

}  // namespace tutti::comm
