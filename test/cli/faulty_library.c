/* Tutti with an all-reduce and a put that misbehave at 1024 elements, in the way that FAULT names. The bench
 * finds the other functions in the library that this one links. */
#include <nccl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* fault_at(size_t count) { return count == 1024 && getenv("FAULT") ? getenv("FAULT") : ""; }

ncclResult_t ncclPutSignal(const void* input, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int index, int context, unsigned flags,
                           ncclComm_t comm, tuttiStream_t stream) {
  if (strcmp(fault_at(count), "error") == 0) return ncclInvalidArgument;
  if (strcmp(fault_at(count), "idle") == 0) count = 0;
  return pncclPutSignal(input, count, type, peer, window, offset, index, context, flags, comm, stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream) {
  const char* fault = fault_at(count);
  if (strcmp(fault, "hang") == 0) pause();
  if (strcmp(fault, "crash") == 0) raise(SIGKILL);
  if (strcmp(fault, "error") == 0) return ncclInternalError;
  if (strcmp(fault, "idle") == 0) return ncclSuccess;
  const ncclResult_t result = pncclAllReduce(input, output, count, type, op, comm, stream);
  if (strcmp(fault, "flip") == 0) ((unsigned char*)output)[(count - 1) * sizeof(float)] ^= 1;
  return result;
}
