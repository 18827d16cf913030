// Joins runs of small all-reduces into bundles, which kernels/shot.hpp describes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/planned.hpp"

namespace tutti::comm {

// It keeps its memory from one group to the next.
class Bundler {
 public:
  // Which calls it joins depends only on what all ranks know. The bundles' pieces last until the next call.
  void bundle(std::vector<PlannedWork>& works, const schedule::Job& job);

 private:
  struct Access {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool writes;
  };

  PlannedWork join(std::span<const PlannedWork> calls, const schedule::Job& job);
  [[nodiscard]] bool are_tangled(std::span<const PlannedWork> calls);

  std::vector<kernels::Range> pieces_;
  std::vector<Access> accesses_;
};

}  // namespace tutti::comm
