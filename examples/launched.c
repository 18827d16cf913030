/* Sums over CPU ranks that mpirun, srun or torchrun has started. The launch-* scripts show each.
 *
 * With NCCL_COMM_ID and TUTTI_SECRET set alike on all ranks, each derives the same unique id, so the program
 * needs no MPI or other channel of its own. */
#define _POSIX_C_SOURCE 200112L

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

/* The innermost launcher comes first: srun may start mpirun, and either may start torchrun. */
static const char* const kVariables[][2] = {
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
  exit(EXIT_FAILURE);
}

/* Text that is no number gives -1, which init refuses. */
static int number_in(const char* variable) {
  const char* text = getenv(variable);
  char* end = NULL;
  const long number = text != NULL ? strtol(text, &end, 10) : -1;
  return end != text && *end == '\0' && number == (int)number ? (int)number : -1;
}

int main(void) {
  size_t launcher = 0;
  const size_t launchers = sizeof kVariables / sizeof *kVariables;
  while (launcher < launchers && getenv(kVariables[launcher][0]) == NULL) ++launcher;
  if (launcher == launchers || getenv("NCCL_COMM_ID") == NULL) {
    fprintf(stderr,
            "Start this with mpirun, srun or torchrun, and set NCCL_COMM_ID to rank 0's host:port.\n");
    return EXIT_FAILURE;
  }
  const int rank = number_in(kVariables[launcher][0]);
  const int ranks = number_in(kVariables[launcher][1]);

  /* The buffer is in host memory. A GPU rank would choose its device here, by its rank on the host. */
  setenv("TUTTI_BACKEND", "cpu", 1);
  ncclUniqueId id;
  ncclComm_t comm = NULL;
  check(ncclGetUniqueId(&id));
  check(ncclCommInitRank(&comm, ranks, id, rank));

  long long sum = rank + 1;
  check(ncclAllReduce(&sum, &sum, 1, ncclInt64, ncclSum, comm, NULL));
  check(ncclCommDestroy(comm));
  if (rank == 0) printf("%d ranks summed to %lld\n", ranks, sum);
  return sum == (long long)ranks * (ranks + 1) / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}
