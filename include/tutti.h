/* What Tutti adds to NCCL's API. These functions are in libtutti.so, which the drop-ins load. */
#ifndef TUTTI_H_
#define TUTTI_H_

#include <stdint.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Identification ---- */

/* Tutti's own version, such as "0.1.0". Only Tutti has this symbol. */
const char* tuttiGetVersion(void);
/* How many communication calls this process has made through Tutti. It proves which library carried them. */
uint64_t tuttiGetCallCount(void);
/* "cuda", "hip" or "cpu". */
ncclResult_t tuttiCommGetBackend(ncclComm_t comm, const char** name);

/* ---- Streams for CPU ranks ----
 *
 * A stream runs what is put on it in order, in the background. The null stream runs it before returning. A
 * call that fails later shows in ncclCommGetAsyncError, as it does on a GPU. */

ncclResult_t tuttiStreamCreate(tuttiStream_t* stream);
/* Waits for all that was put on the stream. */
ncclResult_t tuttiStreamSynchronize(tuttiStream_t stream);
/* ncclSuccess if all that was put on the stream has finished, else ncclInProgress. */
ncclResult_t tuttiStreamQuery(tuttiStream_t stream);
/* Puts a call of `function` on the stream. It must not wait for that stream. */
ncclResult_t tuttiStreamCallHost(tuttiStream_t stream, void (*function)(void*), void* argument);
/* Waits for the stream, then frees it. */
ncclResult_t tuttiStreamDestroy(tuttiStream_t stream);

#ifdef __cplusplus
}
#endif

#endif /* TUTTI_H_ */
