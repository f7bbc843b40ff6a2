"""One rank of the communication test. It needs no torch or CuPy, which are slow to start and may be what is broken."""

import sys
from typing import Any

import numpy as np

from ...comm import Communicator, capture, init, internal
from ...cuda import Gpu

_SIZES = 256, 1 << 20  # NCCL takes other paths for large messages


class _OnTheGpu:
    def __init__(self, gpu: Gpu, values: Any) -> None:
        self._gpu, self._nbytes = gpu, values.nbytes
        with gpu.entered():
            self._pointer = gpu.allocate(values.nbytes)
            gpu.upload(self._pointer, values.tobytes(), 0)
            gpu.synchronize()
        self.__cuda_array_interface__ = {"shape": values.shape, "typestr": "<f4", "data": (self._pointer, False)}

    def __array__(self, *_: object, **__: object) -> Any:
        with self._gpu.entered():
            return np.frombuffer(self._gpu.download(self._pointer, self._nbytes, 0), "f4")


def _try_all(comm: Communicator, size: int) -> None:
    rank, ranks = comm.rank, comm.world_size

    def values_of(rank: int) -> Any:
        return (np.arange(size) % 61 + rank % 64).astype("f4")  # whose sums are exact

    def own() -> Any:
        nccl = internal.nccl_info(comm)
        return _OnTheGpu(nccl.gpu, values_of(rank)) if nccl else values_of(rank)

    def expect(step: str, array: Any, expected: Any) -> None:
        comm.synchronize()
        if wrong := np.count_nonzero(np.asarray(array) != expected):
            raise RuntimeError(f"{step} gave {wrong} wrong values of {size}")
        print(f"passed: {step}")

    total = sum(map(values_of, range(ranks)))
    expect("broadcast", comm.broadcast(own(), ranks - 1), values_of(ranks - 1))
    expect("all_reduce", comm.all_reduce(own()), total)
    x, y = own(), own()
    with comm.group():
        comm.send(x, (rank + 1) % ranks)
        comm.recv(y, (rank - 1) % ranks)
    expect("send/recv", y, values_of((rank - 1) % ranks))
    comm.barrier()
    print("passed: barrier")
    if comm.engine == "nccl":
        with capture(comm) as graph:
            comm.all_reduce(x, out=y)
        graph.replay()
        expect("graph replay", y, total)


def main() -> None:
    with init(timeout=float(sys.argv[1])) as joined:
        for each in _SIZES:
            _try_all(joined, each)
