/* Trains through a kill: the survivors shrink and go on, and later a replacement joins.
 *
 * Three processes fit a line by data-parallel gradient descent. Their parent plays the cluster's scheduler:
 * it sees a rank die, tells the others which, and starts a new process. They are CPU ranks. On GPUs the calls
 * are the same, and a step asks ncclCommGetAsyncError once its stream is synchronised. */
#define _POSIX_C_SOURCE 200809L

#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kRanks = 3, kVictim = 1, kSamples = 60, kKillStep = 50, kGrowStep = 100, kSteps = 300 };

typedef struct {
  int step;
  double slope, offset;
} Model;

/* Pipes stand in for the scheduler's key-value store. */
static int first_ids[2], deaths[2], growth_id[2];

static void require(int condition, const char* problem) {
  if (condition) return;
  fprintf(stderr, "%s\n", problem);
  exit(EXIT_FAILURE);
}

static void check(ncclResult_t result) {
  if (result != ncclSuccess) require(0, ncclGetLastError(NULL));
}

static void post(const int ends[2], const void* value, size_t size, int copies) {
  while (copies-- > 0) require(write(ends[1], value, size) == (ssize_t)size, "cannot write to a pipe");
}

static void take(const int ends[2], void* value, size_t size) {
  require(read(ends[0], value, size) == (ssize_t)size, "cannot read from a pipe");
}

static int ask(ncclResult_t (*query)(ncclComm_t, int*), ncclComm_t comm) {
  int answer = 0;
  check(query(comm, &answer));
  return answer;
}

/* The ranks share out the samples of y = 3 x + 1. A step that fails leaves the model as it was. */
static ncclResult_t train_step(Model* model, ncclComm_t comm) {
  const int ranks = ask(ncclCommCount, comm);
  double gradient[2] = {0, 0};
  for (int i = ask(ncclCommUserRank, comm); i < kSamples; i += ranks) {
    const double x = 2.0 * i / kSamples - 1;
    const double error = model->slope * x + model->offset - (3 * x + 1);
    gradient[0] += error * x / kSamples;
    gradient[1] += error / kSamples;
  }
  const ncclResult_t result = ncclAllReduce(gradient, gradient, 2, ncclFloat64, ncclSum, comm, NULL);
  if (result != ncclSuccess) return result;
  model->slope -= 0.2 * gradient[0];
  model->offset -= 0.2 * gradient[1];
  ++model->step;
  return ncclSuccess;
}

/* A newcomer has no model, and survivors may be a step apart: the last call can succeed on only some. */
static void share_model(Model* model, ncclComm_t comm) {
  check(ncclBroadcast(model, model, sizeof *model, ncclUint8, 0, comm, NULL));
  if (ask(ncclCommUserRank, comm) == 0) printf("step %d: %d ranks\n", model->step, ask(ncclCommCount, comm));
}

static ncclComm_t shrink(ncclComm_t comm) {
  int dead = 0;
  take(deaths, &dead, sizeof dead);
  ncclComm_t smaller = NULL;
  check(ncclCommShrink(comm, &dead, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  check(ncclCommAbort(comm));
  return smaller;
}

static ncclComm_t grow(ncclComm_t comm) {
  ncclUniqueId id;
  const int invites = ask(ncclCommUserRank, comm) == 0;
  if (invites) {
    check(ncclCommGetUniqueId(comm, &id));
    post(growth_id, &id, sizeof id, 1);
  }
  ncclComm_t larger = NULL;
  check(ncclCommGrow(comm, kRanks, invites ? &id : NULL, -1, &larger, NULL));
  check(ncclCommDestroy(comm));
  return larger;
}

static ncclComm_t join(int rank, int is_replacement) {
  ncclUniqueId id;
  if (rank == 0) {
    check(ncclGetUniqueId(&id));
    post(first_ids, &id, sizeof id, kRanks - 1);
  } else {
    take(is_replacement ? growth_id : first_ids, &id, sizeof id);
  }
  ncclComm_t comm = NULL;
  check(is_replacement ? ncclCommGrow(NULL, kRanks, &id, rank, &comm, NULL)
                       : ncclCommInitRank(&comm, kRanks, id, rank));
  return comm;
}

static void train(int rank, int is_replacement) {
  Model model = {0, 0, 0};
  ncclComm_t comm = join(rank, is_replacement);
  share_model(&model, comm);
  while (model.step < kSteps) {
    if (rank == kVictim && model.step == kKillStep) raise(SIGKILL);
    if (model.step == kGrowStep && ask(ncclCommCount, comm) < kRanks) {
      comm = grow(comm);
      share_model(&model, comm);
    }
    const ncclResult_t result = train_step(&model, comm);
    if (result == ncclRemoteError) {
      comm = shrink(comm);
      share_model(&model, comm);
    } else {
      check(result);
    }
  }
  check(ncclCommDestroy(comm));
  if (rank == 0) printf("step %d: y = %.4f x + %.4f\n", model.step, model.slope, model.offset);
  const double miss = (model.slope - 3) * (model.slope - 3) + (model.offset - 1) * (model.offset - 1);
  require(miss < 1e-9, "the line is wrong");
}

static pid_t start(int rank, int is_replacement) {
  const pid_t child = fork();
  require(child >= 0, "cannot start a process");
  if (child > 0) return child;
  alarm(60); /* so that none is left waiting for a rank that could not start */
  train(rank, is_replacement);
  exit(EXIT_SUCCESS);
}

int main(void) {
  /* The buffers are in host memory, so the ranks must be CPU ranks even where there is a GPU. */
  setenv("TUTTI_BACKEND", "cpu", 1);
  setvbuf(stdout, NULL, _IOLBF, 0);
  require(pipe(first_ids) == 0 && pipe(deaths) == 0 && pipe(growth_id) == 0, "cannot make a pipe");
  pid_t processes[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) processes[rank] = start(rank, 0);

  int status = 0;
  const pid_t first = wait(&status);
  require(WIFSIGNALED(status), "a rank has failed by itself");
  int dead = 0;
  while (dead < kRanks - 1 && processes[dead] != first) ++dead;
  post(deaths, &dead, sizeof dead, kRanks - 1);
  start(kRanks - 1, 1);

  int finished = 0;
  while (wait(&status) > 0) finished += status == 0;
  return finished == kRanks ? EXIT_SUCCESS : EXIT_FAILURE;
}
