"""The engine for host memory, between the ranks of one machine. Its calls return when they are done."""

import ctypes
import json
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....cluster.deadline import Deadline
from ...arrays.device import HOST
from ...arrays.dtypes import DTYPES
from ...fault.handler import Health, deadline_of
from ..base import Backend, HealthOf, Work
from ..nccl import memory
from ..steps import Step
from .reduce import combine
from .sockets import Message, doorway, exchange, link_up

Parts = dict[int, memoryview]  # by rank

_DIRECT_BYTES = 256 << 10  # up to here one round trip beats two that move less
_NAMES = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AlltoAll": "all_to_all",
}
_OTHER_END = {"Send": "Recv", "Recv": "Send"}


def _view(address: int, nbytes: int) -> memoryview:
    return memoryview(_Everything.from_address(address)).cast("B")[:nbytes] if nbytes else memoryview(bytearray())


_Everything = ctypes.c_ubyte * 2**48  # one type for every length: ctypes keeps each array type for good


def _label(step: Step) -> str:
    if step.name in _OTHER_END:
        return f"{step.name.lower()} of {step.count} bytes"
    what = f"{step.count} bytes" if step.op is None else f"{step.count} {step.dtype.name} ({step.op.name})"
    root = "" if step.peer is None else f" with root {step.peer}"
    return f"{_NAMES.get(step.name, step.name.lower())} of {what}{root}"


class HostBackend(Backend):
    name = "host"
    device = HOST

    def __init__(self, door: socket.socket, paths: list[str], health: Health, deadline: Deadline) -> None:
        super().__init__(health)
        self._links = link_up(door, paths, self.rank, deadline)

    def split(self, color: int | None, key: int, health_of: HealthOf) -> "HostBackend | None":
        with doorway(self.world_size) as door:
            offer = json.dumps([color, key, self.rank, door.getsockname()]).encode()
            offers = [json.loads(data) for data in self.all_gather_bytes(offer)]
            if color is None:
                return None
            paths = [path for *_, path in sorted(offer for offer in offers if offer[0] == color)]
            health = health_of(paths.index(door.getsockname()), len(paths))
            return HostBackend(door, paths, health, self.health.deadline())

    def empty(self, shape: object, dtype: object) -> Any:
        return memory.empty(shape, dtype, None)

    def wait(self, deadline: Deadline) -> None:
        """Nothing is ever outstanding."""

    def close(self, *, abort: bool) -> None:
        for link in self._links.values():
            link.connection.close()

    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        source, result = np.frombuffer(data, np.uint8), np.empty(nbytes, np.uint8)
        self._collective(step, source.ctypes.data, result.ctypes.data, deadline)
        return result.tobytes()

    @classmethod
    def launch_together(cls, batch: Sequence[Work]) -> int:
        """Collectives one after another, as every rank has them in one order; then all sends and receives."""
        deadline = deadline_of([work.engine.health for work in batch])
        messages: dict[str, list[Message]] = {"Send": [], "Recv": []}
        to_self: dict[str, list[tuple[int, memoryview]]] = {"Send": [], "Recv": []}
        for engine, steps, src, dst, _ in batch:
            for step in steps:
                if step.name not in messages:
                    engine._collective(step, src + step.src, dst + step.dst, deadline)
                    continue
                data = _view(src + step.src if step.name == "Send" else dst + step.dst, step.count)
                if step.peer == engine.rank:
                    to_self[step.name].append((id(engine), data))
                else:
                    counterpart = _label(step._replace(name=_OTHER_END[step.name]))
                    messages[step.name].append(Message(engine._links[step.peer], _label(step), counterpart, data))
        sent, received = (sorted(queue, key=lambda entry: entry[0]) for queue in to_self.values())
        for (_, source), (_, target) in zip(sent, received, strict=True):
            target[:] = source
        if messages["Send"] or messages["Recv"]:
            exchange(messages["Send"], messages["Recv"], deadline)
        return 0

    def _collective(self, step: Step, src: int, dst: int, deadline: Deadline) -> None:
        everyone, nbytes = range(self.world_size), step.count * DTYPES[step.dtype].itemsize
        root = [] if step.peer is None else [step.peer]
        everyone_if_root = everyone if self.rank == step.peer else []

        def whole(address: int, ranks: Sequence[int]) -> Parts:
            return dict.fromkeys(ranks, _view(address, nbytes))

        def cut(address: int, ranks: Sequence[int]) -> Parts:
            return {rank: _view(address + rank * nbytes, nbytes) for rank in ranks}

        match step.name:
            case "Broadcast":
                self._swap(step, whole(src, everyone_if_root), whole(dst, root), deadline, in_place=src == dst)
            case "AllGather":
                self._swap(step, whole(src, everyone), cut(dst, everyone), deadline)
            case "Gather":
                self._swap(step, whole(src, root), cut(dst, everyone_if_root), deadline)
            case "Scatter":
                self._swap(step, cut(src, everyone_if_root), whole(dst, root), deadline)
            case "AlltoAll":
                self._swap(step, cut(src, everyone), cut(dst, everyone), deadline)
            case "Reduce":
                self._reduce(step, whole(src, root), _view(dst, nbytes), deadline)
            case "ReduceScatter":
                self._reduce(step, cut(src, everyone), _view(dst, nbytes), deadline)
            case "AllReduce" if nbytes * self.world_size <= _DIRECT_BYTES:
                self._reduce(step, whole(src, everyone), _view(dst, nbytes), deadline)
            case "AllReduce":  # each rank reduces one slice, then all gather the slices
                itemsize = DTYPES[step.dtype].itemsize
                edges = [step.count * rank // self.world_size * itemsize for rank in range(self.world_size + 1)]
                source, result = (
                    {rank: _view(address + edges[rank], edges[rank + 1] - edges[rank]) for rank in everyone}
                    for address in (src, dst)
                )
                self._reduce(step, source, result[self.rank], deadline)
                self._swap(step, dict.fromkeys(everyone, result[self.rank]), result, deadline, in_place=True)

    def _swap(self, step: Step, outgoing: Parts, incoming: Parts, deadline: Deadline, in_place: bool = False) -> None:
        # In place nothing is copied: the root of a broadcast may hold read-only memory.
        if not in_place and self.rank in outgoing and self.rank in incoming:
            incoming[self.rank][:] = outgoing[self.rank]
        label = _label(step)
        sends, receives = (
            [Message(self._links[rank], label, label, data) for rank, data in parts.items() if rank != self.rank]
            for parts in (outgoing, incoming)
        )
        exchange(sends, receives, deadline)

    def _reduce(self, step: Step, outgoing: Parts, result: memoryview, deadline: Deadline) -> None:
        """Send each rank its part. If one is this rank's, reduce it with the others' into `result`."""
        if self.rank not in outgoing:
            self._swap(step, outgoing, {}, deadline)
            return
        parts = [
            np.empty(len(result), np.uint8).data if rank != self.rank else outgoing[rank]
            for rank in range(self.world_size)
        ]
        self._swap(step, outgoing, dict(enumerate(parts)), deadline, in_place=True)
        assert step.op is not None
        combine(parts, self.rank, result, step.dtype, step.op)
