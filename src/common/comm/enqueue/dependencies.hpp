// Finds the calls of a group that must wait for earlier ones: those that read what one writes, or write what
// one reads or writes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/enqueue/batch.hpp"

namespace tutti::comm {

struct Dependency {
  Planned* later;
  Planned* earlier;
  bool crosses_communicators;
};

// A receive into the very buffer of an earlier send. Waiting for the whole send would deadlock a ring of
// them, so the receive follows it slice by slice.
struct Replacement {
  PlannedTransfer* send;
  PlannedTransfer* receive;
};

// It keeps its memory from one group to the next.
class Dependencies {
 public:
  // Also fills in Planned::after and is_awaited.
  void find(std::span<Batch* const> batches);

  [[nodiscard]] bool empty() const { return all_.empty() && replacements_.empty(); }
  [[nodiscard]] std::span<const Dependency> all() const { return all_; }
  [[nodiscard]] std::span<const Replacement> replacements() const { return replacements_; }

 private:
  struct Access {
    std::uintptr_t begin;
    std::uintptr_t end;
    Planned* call;
    PlannedTransfer* transfer;  // the same call, if it is a send or a receive
    const Batch* batch;
    bool writes;
  };

  void list_accesses(Batch& batch);
  [[nodiscard]] bool any_collide();
  bool order(const Access& earlier, const Access& later);

  std::vector<Access> accesses_;
  std::vector<Dependency> all_;
  std::vector<Replacement> replacements_;
};

}  // namespace tutti::comm
