// Threads that share one piece of work. A team has no barrier of its own.
#pragma once

#include "kernels/platform.hpp"

namespace tutti::kernels {

struct Team {
  int index;
  int count;
};

TUTTI_INLINE Team whole(const Threads& threads) { return {threads.index(), threads.count()}; }

// Calls job(team, i) for each i below `jobs`. The jobs run side by side, so their latencies overlap.
template <class Job>
TUTTI_INLINE void in_teams(const Threads& threads, int jobs, Job job) {
  int width = threads.count();
  int teams = 1;
  int mine = 0;
  int index = threads.index();
  // Halving needs no division, which the shortest calls would feel.
  for (; teams < jobs && width >= 2 * kTeamGranule; teams *= 2) {
    width /= 2;
    const bool upper = index >= width;
    mine = 2 * mine + (upper ? 1 : 0);
    index -= upper ? width : 0;
  }
  if (index >= width) return;
  TUTTI_NO_UNROLL
  for (int i = mine; i < jobs; i += teams) job(Team{index, width}, i);
}

// The same for the position of each bit that is set.
template <class Job>
TUTTI_INLINE void in_teams_by_bit(const Threads& threads, std::uint32_t bits, Job job) {
  in_teams(threads, bit_count(bits), [&](Team team, int nth) {
    std::uint32_t rest = bits;
    TUTTI_NO_UNROLL
    for (; nth > 0; --nth) rest &= rest - 1;
    job(team, lowest_bit(rest));
  });
}

// Calls job(i) on one thread for each i below `jobs`. It takes the last threads, which teams need least.
template <class Job>
TUTTI_INLINE void one_each(const Threads& threads, int jobs, Job job) {
  TUTTI_NO_UNROLL
  for (int i = threads.count() - 1 - threads.index(); i < jobs; i += threads.count()) job(i);
}

// The same without a loop, for fewer jobs than a GPU's block has threads.
template <class Job>
TUTTI_INLINE void one_each_of_few(const Threads& threads, int jobs, Job job) {
  if (!TUTTI_ON_GPU) return one_each(threads, jobs, job);
  const int i = threads.count() - 1 - threads.index();
  if (i < jobs) job(i);
}

// The same for jobs that take different paths: it keeps them as far apart as it can, so that a GPU does
// not run them in lockstep.
template <class Job>
TUTTI_INLINE void one_each_apart(const Threads& threads, int jobs, Job job) {
  const int index =
      threads.index() % kTeamGranule * (threads.count() / kTeamGranule) + threads.index() / kTeamGranule;
  TUTTI_NO_UNROLL
  for (int i = index; i < jobs; i += threads.count()) job(i);
}

// Whether `ready()` comes to hold on every thread before a shortcut should give up. It ends with a barrier.
template <class Ready>
TUTTI_INLINE bool soon(const Threads& threads, Ready ready) {
  bool mine = false;
  TUTTI_NO_UNROLL
  for (int polls = 0; polls < threads.shortcut_polls() && !mine; ++polls) {
    mine = ready();
    if (!mine) relax();
  }
  return threads.all(mine);
}

}  // namespace tutti::kernels
