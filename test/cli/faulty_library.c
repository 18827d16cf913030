/* Tutti with an all-reduce that misbehaves at 1024 elements, in the way that FAULT names. The bench finds
 * the other functions in the library that this one links. */
#include <nccl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream) {
  const char* fault = count == 1024 && getenv("FAULT") ? getenv("FAULT") : "";
  if (strcmp(fault, "hang") == 0) pause();
  if (strcmp(fault, "crash") == 0) raise(SIGKILL);
  if (strcmp(fault, "error") == 0) return ncclInternalError;
  if (strcmp(fault, "idle") == 0) return ncclSuccess;
  const ncclResult_t result = pncclAllReduce(input, output, count, type, op, comm, stream);
  if (strcmp(fault, "flip") == 0) ((unsigned char*)output)[(count - 1) * sizeof(float)] ^= 1;
  return result;
}
