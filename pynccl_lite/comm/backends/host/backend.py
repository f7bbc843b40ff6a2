"""The backend for host memory: steps become messages between the ranks of one machine."""

import ctypes
import functools
import json
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ....cluster.deadline import Deadline
from ...arrays.device import HOST
from ...arrays.dtypes import to_numpy
from ...arrays.empty import checked_shape, is_torch_dtype, numpy_dtype
from ...fault.handler import FaultHandler, shared_deadline
from ...lifecycle import Lifecycle
from ..base import Backend, Bind, MakeFaultHandler, Work
from ..steps import Step, has_blocks
from .blocks import block_messages
from .reduce import reduce_parts
from .sockets import Transfer, connect_peers, exchange, private_listener

Parts = dict[int, memoryview]  # by the rank that each goes to, or comes from

_ONE_SHOT_BYTES = 256 << 10  # up to here, an all-reduce in one round trip beats two that move less
_NAMES = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AlltoAll": "all_to_all",
}
_OTHER_END = {"Send": "Recv", "Recv": "Send"}
_AnyBytes = ctypes.c_ubyte * 2**48  # one type for every length: ctypes keeps each array type for good


def _view(address: int, nbytes: int) -> memoryview:
    if not nbytes:
        return memoryview(bytearray())
    return memoryview(_AnyBytes.from_address(address)).cast("B")[:nbytes]


def _label(step: Step) -> str:
    """It travels with the step's data, so that a peer in another call is noticed."""
    if step.name in _OTHER_END:
        return f"{step.name.lower()} of {step.count} bytes"
    what = f"{step.count} bytes" if step.op is None else f"{step.count} {step.dtype.name} ({step.op.name})"
    root = "" if step.peer is None else f" with root {step.peer}"
    return f"{_NAMES.get(step.name, step.name.lower())} of {what}{root}"


def _add_and_normalize(step: Step, src: int, dst: int) -> None:
    """Like the kernels, it computes in float32 or wider, and normalizes the residual as that has been rounded."""
    assert step.norm
    address, hidden, eps, weight_offset = step.norm
    dtype = to_numpy(step.dtype)
    wide: Any = np.float64 if dtype == np.float64 else np.float32
    x, residual, weight = (
        np.frombuffer(_view(start, count * dtype.itemsize), dtype).reshape(-1, hidden)
        for start, count in ((src, step.count), (dst, step.count), (address, hidden))
    )
    with np.errstate(all="ignore"):
        residual[:] = x.astype(wide) + residual.astype(wide)
        values = residual.astype(wide)
        values /= np.sqrt(np.mean(values**2, -1, keepdims=True) + eps)
        x[:] = values * (weight_offset + weight.astype(wide))


class HostBackend(Backend):
    """A Unix socket to each other rank. Its calls return when they are done, so nothing is ever outstanding."""

    name = "host"
    device = HOST

    def __init__(self, listener: socket.socket, paths: list[str], faults: FaultHandler, deadline: Deadline) -> None:
        """`paths` are those of all ranks' listeners."""
        super().__init__(faults)
        self.peers = connect_peers(listener, paths, self.rank, deadline)

    def split(
        self, color: int | None, key: int, lifecycle: Lifecycle, make_faults: MakeFaultHandler
    ) -> "HostBackend | None":
        with private_listener(self.world_size) as listener:
            own = json.dumps([color, key, self.rank, listener.getsockname()]).encode()
            everyone = [json.loads(data) for data in self.all_gather_bytes(own)]
            if color is None:
                return None
            paths = [path for *_, path in sorted(entry for entry in everyone if entry[0] == color)]
            faults = make_faults(paths.index(listener.getsockname()), len(paths))
            return HostBackend(listener, paths, faults, self.faults.deadline())

    def empty(self, shape: object, dtype: object) -> Any:
        lengths = checked_shape(shape)
        if is_torch_dtype(dtype):
            return sys.modules["torch"].empty(lengths, dtype=dtype, device="cpu")
        return np.empty(lengths, numpy_dtype(dtype))

    def close(self) -> None:
        for peer in self.peers.values():
            peer.connection.close()

    def compile(self, steps: list[Step]) -> Bind:
        if has_blocks(steps):
            return self.compile_blocks(steps)
        return lambda src, dst, stream: functools.partial(self.launch_together, [(self, Work(steps, src, dst, stream))])

    def block_messages(self, step: Step, stream: int, buffer_number: int) -> Iterator[Work]:
        return block_messages(step)

    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        source = np.frombuffer(data, np.uint8)
        result = np.empty(nbytes, np.uint8)
        self.run_collective(step, source.ctypes.data, result.ctypes.data, deadline)
        return result.tobytes()

    def launch_together(self, batch: Sequence[tuple[Backend, Work]]) -> None:
        """Collectives one after another, as every rank has them in one order; then all sends and receives at once."""
        deadline = shared_deadline([backend.faults for backend, _ in batch])
        transfers: dict[str, list[Transfer]] = {"Send": [], "Recv": []}
        to_self: dict[Backend, dict[str, list[memoryview]]] = {}
        for backend, work in batch:
            assert isinstance(backend, HostBackend)
            for step in work.steps:
                src, dst = work.src + step.src, work.dst + step.dst
                if step.norm:
                    backend.run_collective(step, src, src, deadline)
                    _add_and_normalize(step, src, dst)
                    continue
                if step.name not in _OTHER_END:
                    backend.run_collective(step, src, dst, deadline)
                    continue
                assert step.peer is not None
                data = _view(src if step.name == "Send" else dst, step.count)
                if step.peer == backend.rank:
                    to_self.setdefault(backend, {"Send": [], "Recv": []})[step.name].append(data)
                else:
                    peers_label = _label(step._replace(name=_OTHER_END[step.name]))
                    transfers[step.name].append(Transfer(backend.peers[step.peer], _label(step), peers_label, data))
        for own in to_self.values():
            for source, target in zip(own["Send"], own["Recv"], strict=True):
                target[:] = source
        if transfers["Send"] or transfers["Recv"]:
            exchange(transfers["Send"], transfers["Recv"], deadline)

    def run_collective(self, step: Step, src: int, dst: int, deadline: Deadline) -> None:
        nbytes = step.count * to_numpy(step.dtype).itemsize
        everyone = range(self.world_size)
        root = [] if step.peer is None else [step.peer]
        everyone_if_root = everyone if self.rank == step.peer else []

        def same(address: int, ranks: Iterable[int]) -> Parts:
            return dict.fromkeys(ranks, _view(address, nbytes))

        def split(address: int, ranks: Iterable[int]) -> Parts:
            return {rank: _view(address + rank * nbytes, nbytes) for rank in ranks}

        match step.name:
            case "Broadcast":
                self._swap(step, same(src, everyone_if_root), same(dst, root), deadline, in_place=src == dst)
            case "AllGather":
                self._swap(step, same(src, everyone), split(dst, everyone), deadline)
            case "Gather":
                self._swap(step, same(src, root), split(dst, everyone_if_root), deadline)
            case "Scatter":
                self._swap(step, split(src, everyone_if_root), same(dst, root), deadline)
            case "AlltoAll":
                self._swap(step, split(src, everyone), split(dst, everyone), deadline)
            case "Reduce":
                self._reduce(step, same(src, root), _view(dst, nbytes), deadline)
            case "ReduceScatter":
                self._reduce(step, split(src, everyone), _view(dst, nbytes), deadline)
            case "AllReduce" if nbytes * self.world_size <= _ONE_SHOT_BYTES:
                self._reduce(step, same(src, everyone), _view(dst, nbytes), deadline)
            case "AllReduce":  # each rank reduces one slice, then all gather the slices
                result = self._slices(step, dst)
                self._reduce(step, self._slices(step, src), result[self.rank], deadline)
                self._swap(step, dict.fromkeys(everyone, result[self.rank]), result, deadline, in_place=True)

    def _slices(self, step: Step, address: int) -> Parts:
        """The step's elements, in one slice a rank, as even as they come."""
        itemsize = to_numpy(step.dtype).itemsize
        edges = [step.count * rank // self.world_size * itemsize for rank in range(self.world_size + 1)]
        return {rank: _view(address + edges[rank], edges[rank + 1] - edges[rank]) for rank in range(self.world_size)}

    def _swap(self, step: Step, outgoing: Parts, incoming: Parts, deadline: Deadline, in_place: bool = False) -> None:
        # In place nothing is copied: the root of a broadcast may hold read-only memory.
        if not in_place and self.rank in outgoing and self.rank in incoming:
            incoming[self.rank][:] = outgoing[self.rank]
        label = _label(step)

        def transfers(parts: Parts) -> list[Transfer]:
            return [Transfer(self.peers[rank], label, label, data) for rank, data in parts.items() if rank != self.rank]

        exchange(transfers(outgoing), transfers(incoming), deadline)

    def _reduce(self, step: Step, outgoing: Parts, result: memoryview, deadline: Deadline) -> None:
        """Send each rank its part. If one is this rank's, reduce it with the others' into `result`."""
        if self.rank not in outgoing:
            self._swap(step, outgoing, {}, deadline)
            return
        parts = [
            outgoing[rank] if rank == self.rank else np.empty(len(result), np.uint8).data
            for rank in range(self.world_size)
        ]
        self._swap(step, outgoing, dict(enumerate(parts)), deadline, in_place=True)
        assert step.op is not None
        reduce_parts(parts, self.rank, result, step.dtype, step.op)
