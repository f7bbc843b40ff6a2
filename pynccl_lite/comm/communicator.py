"""The public face of a communicator."""

import itertools
import json
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from .. import cuda
from ..cluster.deadline import Deadline, checked_timeout
from ..errors import ArgumentError, Error
from ..nccl import Library, UniqueId
from ..timing import DEFAULT_TIMEOUT
from . import bootstrap
from .arguments import checked_rank, checked_rank_and_size, integer
from .arrays.device import Device, choose_device, device_at, spell_device
from .arrays.layout import Array
from .backends.base import Backend
from .backends.steps import BARRIER
from .fault.flight_recorder import OpInfo
from .ops import groups, plans, prepared
from .ops.dispatch import Dispatcher
from .ops.reductions import reduce_op_name
from .options import OnFailure, checked_options
from .registration import Registration
from .shutdown import Lifetime

Sizes = Sequence[int] | None

_DATA_CALLS = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather"),
    *("reduce_scatter", "scatter", "all_to_all", "send", "recv"),
)

# A compiled graph can hold a string, but no communicator.
by_key: "weakref.WeakValueDictionary[str, Communicator]" = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())


def unique_id() -> bytes:
    """128 bytes that name one new communicator: make them on one rank, and hand them to the others."""
    return Library().unique_id()


class Communicator:
    """A set of ranks that exchange arrays. Use it from one thread at a time.

    Data calls take torch, CuPy and NumPy arrays, and any with `__cuda_array_interface__` or `__dlpack__`.
    On a GPU they are enqueued on `stream`, else on `change_state`'s, else on the array library's current one.
    `root`, `dst` and `src` count within this communicator, and `sizes` count rows of the first dimension.
    """

    rank: int
    world_size: int
    device: Device
    engine: str  # "nccl" or "host"

    def __init__(
        self, unique_id: bytes, rank: int, world_size: int, *, device: object = None, timeout: float = DEFAULT_TIMEOUT,
        check: bool = False, on_failure: OnFailure = "raise", watch: bool = True, nvtx: bool = False,
        **config: int | str,
    ) -> None:  # fmt: skip
        """Join through NCCL alone, with no rendezvous: the peers need not be pynccl_lite programs."""
        uid, options = UniqueId.from_bytes(unique_id), checked_options(timeout, check, on_failure, watch, nvtx, config)
        rank, world_size = checked_rank_and_size(rank, world_size)
        if check:
            raise ArgumentError("check is True, but ranks compare calls over a rendezvous; use connect or init")
        if spell_device(device) == "cpu" or (device is None and not cuda.device_count()):
            raise ArgumentError("a unique id needs a GPU, and there is none in use; on the CPU use connect or init")
        index = choose_device(device, preferred=rank, keep_current=True)
        self._adopt(bootstrap.join(uid, rank, world_size, index, options))

    @classmethod
    def _over(cls, engine: Backend) -> "Communicator":
        comm = cls.__new__(cls)
        comm._adopt(engine)
        return comm

    def _adopt(self, engine: Backend) -> None:
        self.rank, self.world_size, self.engine = engine.rank, engine.world_size, engine.name
        self.device = device_at(engine.device)
        self._engine = engine
        self._dispatcher = Dispatcher(engine)
        self._lifetime = Lifetime(self._dispatcher)
        self._key = next(_keys)
        by_key[self._key] = self
        engine.health.activity = engine.activity

    def __repr__(self) -> str:
        state = ", closed" if self._dispatcher.closed else ", failed" if self._dispatcher.failure else ""
        return f"<Communicator rank {self.rank} of {self.world_size} on {self.device}, {self.engine} engine{state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator belongs to one process, and cannot be pickled or copied")

    @property
    def stream(self) -> Any:
        """A side stream fit for capture: torch's if torch is imported, else CuPy's. None on the CPU."""
        return self._engine.streams.own.for_user() if self._engine.streams else None

    @property
    def disabled(self) -> bool:
        return not self._dispatcher.enabled

    # Data

    def all_reduce(self, x: Array, *, op: object = "sum", out: Array | None = None, stream: Any = None) -> Array:
        """Reduce x over all ranks: in place, unless `out` is given."""
        return self._dispatcher.run(plans.all_reduce, x, out, op if type(op) is str else reduce_op_name(op), stream)

    def reduce(
        self, x: Array, root: int = 0, *, op: object = "sum", out: Array | None = None, stream: Any = None
    ) -> Array | None:
        """Like `all_reduce` on the root. Elsewhere it writes nothing and returns None."""
        return self._dispatcher.run(plans.reduce, x, out, (root, op if type(op) is str else reduce_op_name(op)), stream)

    def broadcast(self, x: Array, root: int = 0, *, out: Array | None = None, stream: Any = None) -> Array:
        """Copy the root's x into every rank's x, or into its `out`."""
        return self._dispatcher.run(plans.broadcast, x, out, root, stream)

    def all_gather(self, x: Array, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None) -> Array:
        """Join all ranks' x in rank order: (k, ...) gives (n * k, ...), and a scalar gives (n,)."""
        return self._dispatcher.run(plans.all_gather, x, out, sizes if sizes is None else _frozen(sizes), stream)

    def gather(
        self, x: Array, root: int = 0, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array | None:
        """Like `all_gather` on the root. Elsewhere it writes nothing and returns None."""
        options = root, sizes if sizes is None else _frozen(sizes)
        return self._dispatcher.run(plans.gather, x, out, options, stream)

    def reduce_scatter(
        self, x: Array, *, op: object = "sum", out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array:
        """Reduce x, and give each rank its rows: (n * k, ...) gives (k, ...)."""
        options = op if type(op) is str else reduce_op_name(op), sizes if sizes is None else _frozen(sizes)
        return self._dispatcher.run(plans.reduce_scatter, x, out, options, stream)

    def scatter(
        self, x: Array | None, root: int = 0, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array:
        """Give each rank its rows of the root's x. Off the root, x is None and `out` is required."""
        options = root, sizes if sizes is None else _frozen(sizes)
        return self._dispatcher.run(plans.scatter, x, out, options, stream)

    def all_to_all(
        self,
        x: Array,
        *,
        out: Array | None = None,
        send_sizes: Sizes = None,
        recv_sizes: Sizes = None,
        stream: Any = None,
    ) -> Array:
        """Send rank r the r-th part of x, and join the parts received in rank order."""
        even = send_sizes is None and recv_sizes is None
        options = (None, None) if even else (_frozen(send_sizes), _frozen(recv_sizes))
        return self._dispatcher.run(plans.all_to_all, x, out, options, stream)

    def send(self, x: object, dst: int, *, stream: Any = None) -> None:
        """Send x. Sends and receives that depend on each other belong in one `group()`."""
        self._dispatcher.run(plans.send, x, None, dst, stream)

    def recv(self, x: Array, src: int, *, stream: Any = None) -> Array:
        """Receive into x."""
        return self._dispatcher.run(plans.recv, x, None, src, stream)

    def prepare(self, name: str, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Check a data call once, and return a function that makes it, on the same memory and stream."""
        if name not in _DATA_CALLS:
            raise ArgumentError(f"prepare: name is {name!r}, expected one of {', '.join(_DATA_CALLS)}")
        return prepared.repeatable(prepared.collect(self._dispatcher, getattr(self, name), *args, **kwargs))

    def group(self) -> AbstractContextManager[None]:
        """Launch the block's calls as one, at its end. After an exception in it, nothing is launched."""
        return groups.group(self._dispatcher)

    @contextmanager
    def change_state(self, enable: bool | None = True, stream: Any = None) -> Iterator[None]:
        """Enable or disable the communicator for a block, and choose the stream. None keeps either as it is."""
        dispatcher = self._dispatcher
        dispatcher.require_open("change_state")
        if stream is not None:
            dispatcher.handle_of(stream, "change_state")
        before = dispatcher.set(
            enabled=dispatcher.enabled if enable is None else bool(enable),
            stream=dispatcher.stream if stream is None else stream,
        )
        try:
            yield
        finally:
            dispatcher.set(**before)

    # Calls that wait

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for this communicator's calls and replays, its own stream, and the thread's current stream."""
        with self._dispatcher.waiting("synchronize", None, self._deadline(timeout)):
            self._engine.tidy()

    def barrier(self, timeout: float | None = None) -> None:
        """Return when every rank has called it, and has finished what `synchronize` waits for."""
        with self._dispatcher.waiting("barrier", OpInfo("barrier"), self._deadline(timeout)) as deadline:
            self._engine.run_on_bytes(BARRIER, bytes(4), 4, deadline)

    def all_gather_json(self, value: object) -> list[Any]:
        """Every rank's value, in rank order, after a trip through JSON."""
        data = _encoded(value, "all_gather_json")
        with self._dispatcher.waiting("all_gather_json", OpInfo("all_gather_json")):
            return [json.loads(part) for part in self._engine.all_gather_bytes(data)]

    def broadcast_json(self, value: object, root: int = 0) -> Any:
        """The root's value, after a trip through JSON."""
        root = checked_rank("broadcast_json: root", root, self.world_size)
        data = _encoded(value, "broadcast_json") if self.rank == root else b""
        with self._dispatcher.waiting("broadcast_json", OpInfo("broadcast_json", root=root)):
            return json.loads(self._engine.broadcast_bytes(data, root))

    def split(self, color: int | None, key: int | None = None) -> "Communicator | None":
        """A new communicator for each color, ordered by key, then rank. Every rank calls it; None gets None."""
        if color is not None and not 0 <= integer(color) < 2**31:
            raise ArgumentError(f"split: color is {color!r}, expected None or an integer from 0 to 2**31 - 1")
        if key is not None and not (isinstance(key, numbers.Integral) and abs(key) < 2**31):
            raise ArgumentError(f"split: key is {key!r}, expected None or a 32-bit integer")
        with self._dispatcher.waiting("split", OpInfo("split")):
            engine = bootstrap.split(
                self._engine, None if color is None else int(color), int(self.rank if key is None else key)
            )
        return None if engine is None else Communicator._over(engine)

    def _deadline(self, timeout: float | None) -> Deadline | None:
        return None if timeout is None else self._engine.health.deadline(checked_timeout(timeout))

    # Memory

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An array from NCCL's allocator: a tensor for a torch dtype, else a CuPy array, or NumPy's on the CPU."""
        self._dispatcher.require_open("empty")
        self._dispatcher.require_eager("empty", "it may wait for the GPU")
        return self._engine.empty(shape, dtype)

    def register(self, x: object, *, symmetric: bool = False) -> Registration:
        """Let NCCL use x's memory directly. A `symmetric` window is a collective, and needs memory from `empty`."""
        return Registration(self._dispatcher, self._lifetime, x, bool(symmetric))

    # Failing and ending

    def history(self) -> list[dict[str, Any]]:
        """The last 2,000 calls, oldest first. It also works after a failure, and after the end."""
        return record.history() if (record := self._engine.health.record) else []

    def save_history(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write the history to a new JSON file, and return its path."""
        if self._engine.health.record is None:
            raise ArgumentError("save_history: there is no record with watch=False")
        try:
            return self._engine.health.save(folder)
        except OSError as error:
            raise Error(f"save_history: {error}") from None

    def recover(self, timeout: float | None = None) -> "Communicator":
        """End this communicator, and return a new one of the ranks that call this, renumbered in order."""
        seconds = self._engine.health.options.timeout if timeout is None else checked_timeout(timeout)
        return Communicator._over(bootstrap.recover(self._dispatcher, self._lifetime, seconds))

    def close(self) -> None:
        """Wait for what is enqueued, then free the communicator and its graphs. Closing again does nothing."""
        self._lifetime.close()

    def abort(self) -> None:
        """Free the communicator without waiting. It fails on the other ranks, and unfinished results are garbage."""
        self._lifetime.abort()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close() if error is None or (isinstance(error, SystemExit) and not error.code) else self.abort()


def _frozen(sizes: Any) -> object:
    """Sizes as a key for the fast path. What is no list of sizes is left for the planner to refuse."""
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    return tuple(sizes) if isinstance(sizes, Sequence) else sizes


def _encoded(value: object, doing: str) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{doing}: the value cannot be written as JSON: {error}") from None
