// The kernels' reduction, compiled for each instruction set.
#include "kernels/reduce.hpp"

namespace tutti::kernels {
namespace {

using Reduce = void(Team, const Operands&, Fold, std::uint32_t, std::size_t);

#if defined(__x86_64__) && defined(TUTTI_VECTORISE)

__attribute__((target("avx2"), flatten)) void reduce_avx2(Team team, const Operands& operands, Fold fold,
                                                          std::uint32_t ranks, std::size_t bytes) {
  reduce_runs(team, operands, fold, ranks, bytes);
}

Reduce* choose() { return __builtin_cpu_supports("avx2") ? reduce_avx2 : reduce_runs; }

#else

Reduce* choose() { return reduce_runs; }

#endif

}  // namespace

void reduce(Team team, const Operands& operands, Fold fold, std::uint32_t ranks, std::size_t bytes) {
  static Reduce* const chosen = choose();
  chosen(team, operands, fold, ranks, bytes);
}

}  // namespace tutti::kernels
