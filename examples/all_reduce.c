/* Sums an array over two CPU ranks that one thread drives.
 *
 * On GPUs the calls are the same. The buffers then come from cudaMalloc or hipMalloc, each rank passes a
 * stream, and the results are ready once the streams are synchronised. */
#define _POSIX_C_SOURCE 200112L

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRanks = 2, kCount = 1000 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
  exit(EXIT_FAILURE);
}

int main(void) {
  /* The buffers are in host memory, so the ranks must be CPU ranks even where there is a GPU. */
  setenv("TUTTI_BACKEND", "cpu", 1);

  static float values[kRanks][kCount];
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int i = 0; i < kCount; ++i) values[rank][i] = (float)((rank + 1) * i);
  }

  ncclComm_t comms[kRanks];
  const int devices[kRanks] = {0};
  check(ncclCommInitAll(comms, kRanks, devices));

  /* One thread makes every rank's call, so they go in a group. On the null stream, CPU ranks have their
   * results when the group ends. */
  check(ncclGroupStart());
  for (int rank = 0; rank < kRanks; ++rank) {
    check(ncclAllReduce(values[rank], values[rank], kCount, ncclFloat32, ncclSum, comms[rank], NULL));
  }
  check(ncclGroupEnd());

  int wrong = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int i = 0; i < kCount; ++i) wrong += values[rank][i] != (float)(kRanks * (kRanks + 1) / 2 * i);
    check(ncclCommDestroy(comms[rank]));
  }
  printf("%d ranks summed %d floats: %d wrong\n", kRanks, kCount, wrong);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
