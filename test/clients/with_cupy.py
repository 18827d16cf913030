"""Unmodified CuPy: cupyx.distributed, and the NCCL bindings beneath it."""

import contextlib
import itertools
import os

import harness
from harness import RANK, RANKS, check, expect

PEER = 1 - RANK
COUNTS = [1001, 1_000_003]
seeds = itertools.count()


@contextlib.contextmanager
def session(options):
    global cupy, nccl, np  # noqa: PLW0603 (only ranks pay for the import)
    import cupy
    import cupyx.distributed
    import numpy as np
    from cupy.cuda import nccl

    if not cupy.is_available():
        harness.skip("CuPy finds no GPU")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    group = cupyx.distributed.init_process_group(RANKS, RANK, host=host, port=port)
    yield group
    group.stop()


# Arrays are made and compared on the host, so that CuPy compiles no kernel.
def inputs(*shape, dtype="float32"):
    """Every rank's input, and this rank's on the GPU."""
    data = np.random.default_rng(next(seeds)).integers(1, 12, (RANKS, *shape)).astype(dtype)
    return data, cupy.asarray(data[RANK])


def blank(*shape, dtype="float32"):
    return cupy.asarray(np.zeros(shape, dtype))


def same(actual, expected, what=""):
    actual = actual.get()
    expect(
        np.array_equal(actual, expected), f"{what} {actual.dtype} {actual.shape}: {actual}, not {expected}"
    )


@check
def all_reduce(group):
    types = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
    cases = [*itertools.product([1001], types, ["sum", "prod", "min", "max"])]
    for count, dtype, op in [*cases, (COUNTS[-1], "complex64", "sum")]:
        data, own = inputs(count, dtype=dtype)
        result = blank(count, dtype=dtype)
        group.all_reduce(own, result, op)
        same(result, getattr(data, op)(axis=0), op)


@check
def broadcast_and_reduce(group):
    for root, count in itertools.product(range(RANKS), COUNTS):
        data, own = inputs(count)
        result = blank(count)
        group.reduce(own, result, root)
        group.broadcast(own, root)
        same(own, data[root], "broadcast")
        if root == RANK:
            same(result, data.sum(0), "reduce")


@check
def all_gather_and_reduce_scatter(group):
    for count in COUNTS:
        data, own = inputs(RANKS, count)
        gathered, share = blank(RANKS, RANKS, count), blank(count)
        group.all_gather(own, gathered, own.size)
        group.reduce_scatter(own, share, count)
        same(gathered, data, "all_gather")
        same(share, data.sum(0)[RANK], "reduce_scatter")


@check
def send_and_receive(group):
    for sender, count in itertools.product(range(RANKS), COUNTS):
        data, own = inputs(count)
        swapped = blank(count)
        group.send_recv(own, swapped, PEER)
        (group.send if sender == RANK else group.recv)(own, PEER)
        same(swapped, data[PEER], "send_recv")
        same(own, data[sender], "send")


@check
def gather_scatter_and_all_to_all(group):
    for root, count in zip(range(RANKS), COUNTS, strict=True):
        data, own = inputs(RANKS, count)
        gathered, share, exchanged = blank(RANKS, RANKS, count), blank(count), blank(RANKS, count)
        group.gather(own, gathered, root)
        group.scatter(own, share, root)
        group.all_to_all(own, exchanged)
        same(share, data[root, RANK], "scatter")
        same(exchanged, data[:, RANK], "all_to_all")
        if root == RANK:
            same(gathered, data, "gather")


@check
def bindings_on_a_stream(group):
    identifier = cupy.asarray(np.frombuffer(nccl.get_unique_id(), np.uint8))
    group.broadcast(identifier, 0)
    comm = nccl.NcclCommunicator(RANKS, identifier.get().tobytes(), RANK)
    expect((comm.rank_id(), comm.size(), comm.device_id()) == (RANK, RANKS, 0), "the queries are wrong")
    data, own = inputs(COUNTS[-1])
    result = blank(own.size)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    comm.allReduce(own.data.ptr, result.data.ptr, own.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    comm.bcast(own.data.ptr, own.size, nccl.NCCL_FLOAT32, 1, stream.ptr)
    stream.synchronize()
    comm.check_async_error()
    comm.destroy()
    same(result, data.sum(0), "allReduce")
    same(own, data[1], "bcast")


if __name__ == "__main__":
    harness.main(__doc__, "cupy", session)
