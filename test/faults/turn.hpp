// A random call of a CPU rank, whose result is known.
#pragma once

#include <gtest/gtest.h>
#include <nccl.h>

#include <algorithm>
#include <vector>

#include "support/random.hpp"

namespace tutti::test {

struct Turn {
  enum Kind { all_reduce, reduce_scatter, all_gather, all_to_all, reduce, broadcast, gather, shift };

  Turn(Random& random, int ranks)
      : kind(static_cast<Kind>(random.below(shift + 1))),
        root(random.below(ranks)),
        salt(random.below(1000)),
        count(1 + random.below(1 << random.below(17))),
        flaw(random.below(4)) {}

  void make_odd(int ranks) {
    if (kind == shift || flaw == 0) {
      ++count;
    } else if (flaw == 1) {
      type = ncclUint32;
    } else if (flaw == 2 && kind >= reduce) {
      root = (root + 1) % ranks;
    } else {
      kind = static_cast<Kind>((kind + 1) % shift);
    }
  }

  Kind kind;
  int root;
  int salt;  // element i of rank r is salt + r + i
  int count;
  int flaw;
  ncclDataType_t type = ncclInt32;
};

// A result that passes must be right.
inline ncclResult_t make(const Turn& call, ncclComm_t comm, int rank, int ranks) {
  const int count = call.count;
  std::vector<int> input(static_cast<std::size_t>(count) * ranks);
  std::vector<int> output(input.size());
  for (int i = 0; int& value : input) value = call.salt + rank + i++;
  const int* in = input.data();
  int* out = output.data();
  const auto sum = [&](int i) { return ranks * (call.salt + i) + ranks * (ranks - 1) / 2; };
  const auto gathered = [&](int i) { return call.salt + i / count + i % count; };
  const auto check = [&](ncclResult_t result, int length, auto wanted) {
    for (int i = 0; result == ncclSuccess && i < length; ++i) {
      if (out[i] != wanted(i))
        ADD_FAILURE() << "call " << call.kind << " of " << count << " is wrong at " << i;
    }
    return result;
  };
  const int at_root = rank == call.root ? count : 0;
  const int before = (rank + ranks - 1) % ranks;
  switch (call.kind) {
    case Turn::all_reduce:
      return check(ncclAllReduce(in, out, count, call.type, ncclSum, comm, nullptr), count, sum);
    case Turn::reduce_scatter:
      return check(ncclReduceScatter(in, out, count, call.type, ncclSum, comm, nullptr), count,
                   [&](int i) { return sum(rank * count + i); });
    case Turn::all_gather:
      return check(ncclAllGather(in, out, count, call.type, comm, nullptr), count * ranks, gathered);
    case Turn::all_to_all:
      return check(ncclAlltoAll(in, out, count, call.type, comm, nullptr), count * ranks,
                   [&](int i) { return gathered(i) + rank * count; });
    case Turn::reduce:
      return check(ncclReduce(in, out, count, call.type, ncclSum, call.root, comm, nullptr), at_root, sum);
    case Turn::broadcast:
      return check(ncclBroadcast(in, out, count, call.type, call.root, comm, nullptr), count,
                   [&](int i) { return call.salt + call.root + i; });
    case Turn::gather:
      return check(ncclGather(in, out, count, call.type, call.root, comm, nullptr), at_root * ranks,
                   gathered);
    default:
      ncclGroupStart();
      const ncclResult_t sent = ncclSend(in, count, call.type, (rank + 1) % ranks, comm, nullptr);
      const ncclResult_t received = ncclRecv(out, count, call.type, before, comm, nullptr);
      return check(std::max({sent, received, ncclGroupEnd()}), count,
                   [&](int i) { return call.salt + before + i; });
  }
}

}  // namespace tutti::test
