"""The public face of a communicator. Its methods check their plain arguments, and hand over to its `Core`."""

import itertools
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
from . import agreement, bootstrap, low_latency, recovery
from .arguments import checked_rank_and_size, integer
from .arrays.device import Device, choose_device, device_at, spell_device
from .arrays.layout import Array
from .backends.steps import BARRIER
from .core import Core
from .fault.announce import save_record
from .fault.flight_recorder import OpInfo
from .fault.handler import MeshLink
from .membership.protocol import MAX_EXTRA_RANKS
from .ops import blocks, fused, groups, messages, plans, prepared
from .ops.blocking import blocking_call, require_eager
from .ops.reductions import reduce_op_name
from .options import OnFailure, checked_options
from .registration import Registration

Sizes = Sequence[int] | None

_DATA_CALLS = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather"),
    *("reduce_scatter", "scatter", "all_to_all", "send", "recv", "all_reduce_rms_norm"),
)

# A compiled graph can hold a string, but no communicator.
by_key: "weakref.WeakValueDictionary[str, Communicator]" = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())


def unique_id() -> bytes:
    """Make an id for one new communicator, to hand to `Communicator` on every rank.

    This process must live until all the ranks have joined.

    Returns:
        NCCL's 128 bytes.

    Raises:
        Error: libnccl cannot be loaded, or fails.
    """
    return Library().unique_id()


class Communicator:
    """A set of ranks that exchange arrays. `init`, `connect` and `spawn` give one. Use it from one thread at a time.

    Every rank makes the same collective calls in the same order. The data calls, from `all_reduce` to `recv`, take
    contiguous arrays on its device: torch's, CuPy's, NumPy's, and any with `__cuda_array_interface__` or `__dlpack__`.
    On a GPU they only enqueue: on `stream`, else on `change_state`'s, else on the array library's current one. A
    `stream` is torch's or CuPy's, an object with `__cuda_stream__`, or a raw handle.

    While one thread is in a call, a `group()` or a capture, another's call raises `ArgumentError` and does nothing. Any
    thread may use `synchronize`, `failure`, `history`, `abort` and `close`.

    Beside the errors that a method lists, any that communicates raises `ClosedError` after the end, `DisabledError`
    while disabled, and the communicator's `failure` once it has one: a `CollectiveTimeoutError`, `PeerLostError`,
    `MismatchError` or `NcclError`.

    As a context manager it closes at the end of the block, or aborts after an exception other than `sys.exit(0)`.

    Attributes:
        rank: This rank's number, from 0.
        world_size: The number of ranks.
        device: "cpu" or "cuda:N", with the `type` and `index` of a torch device.
        engine: "nccl" on a GPU, and "host" on the CPU.
        address: What a newcomer gives `join`. It outlasts the death of any one rank. None from a bare id, or with
            watch=False.
        generation: 0, and then one more after each `recover` or `grow`.
        previous_ranks: Each rank's number in the communicator before, or None for a newcomer, which needs the weights.
            In generation 0, each rank's own number.
    """

    rank: int
    world_size: int
    device: Device
    engine: str
    address: str | None
    generation: int
    previous_ranks: list[int | None]

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        world_size: int,
        *,
        device: object = None,
        timeout: float = DEFAULT_TIMEOUT,
        check: bool = False,
        on_failure: OnFailure = "raise",
        watch: bool = True,
        nvtx: bool = False,
        **config: int | str,
    ) -> None:
        """Join through NCCL alone, so the peers need not be pynccl_lite programs. Its errors then name no ranks.

        Args:
            unique_id: What `unique_id()` gave on one rank.
            rank: This rank's number.
            world_size: The number of ranks.
            device: The GPU. None is the thread's current one, or else the rank modulo the number of GPUs.
            timeout: Seconds that a call may be outstanding, or `math.inf`.
            check: Must be False, since comparing calls needs a rendezvous.
            on_failure: "raise", "exit" to end the process, or a function to call with the error.
            watch: False drops the call record and the watchdog, for a cheaper call.
            nvtx: Whether to put an NVTX range round each call.
            **config: Fields of NCCL's ncclConfig_t, as NCCL spells them or in snake case.

        Raises:
            ArgumentError: An argument is wrong, or there is no GPU.
            CollectiveTimeoutError: Not all ranks came within the timeout.
            NcclError: NCCL could not connect them.
        """
        uid = UniqueId.from_bytes(unique_id)
        options = checked_options(timeout, check, on_failure, watch, nvtx, config)
        rank, world_size = checked_rank_and_size(rank, world_size)
        if check:
            raise ArgumentError("check is True, but ranks compare calls over a rendezvous; use connect or init")
        if spell_device(device) == "cpu" or (device is None and not cuda.device_count()):
            raise ArgumentError("a unique id needs a GPU, and there is none in use; on the CPU use connect or init")
        index = choose_device(device, preferred=rank, keep_current=True)
        self._attach(bootstrap.from_unique_id(uid, rank, world_size, index, options))

    def _attach(self, core: Core) -> None:
        self.rank = core.backend.rank
        self.world_size = core.backend.world_size
        self.device = device_at(core.backend.device)
        self.engine = core.backend.name
        self.address = core.address
        self.generation = core.generation
        self.previous_ranks = list(core.view.previous_ranks if core.view else range(self.world_size))
        self._core = core
        self._dispatcher = core.dispatcher
        self._key = next(_keys)
        by_key[self._key] = self

    def __repr__(self) -> str:
        state = ""
        if self._core.faults.lifecycle.is_closed():
            state = ", closed"
        elif self.failure is not None:
            state = ", failed"
        elif self._dispatcher.suspended:
            state = ", suspended"
        return f"<Communicator rank {self.rank} of {self.world_size} on {self.device}, {self.engine} engine{state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator belongs to one process, and cannot be pickled or copied")

    @property
    def stream(self) -> Any:
        """A side stream fit for capture: torch's if torch is imported, else CuPy's. None on the CPU."""
        streams = self._core.backend.streams
        return streams.own.for_user() if streams else None

    @property
    def disabled(self) -> bool:
        """Whether `change_state(enable=False)` is in force."""
        return not self._dispatcher.enabled

    @property
    def failure(self) -> BaseException | None:
        """None, or the error that the communicator failed with. It stays after closing.

        Any thread may read it, and it never waits. So None does not mean that enqueued calls have finished well.
        """
        return self._core.faults.lifecycle.failure

    # Data calls. A string as `op`, and None as `sizes`, are the usual cases, and are spared a function call.

    def all_reduce(
        self, x: Array, *, op: object = "sum", out: Array | None = None, stream: Any = None, algorithm: str = "auto"
    ) -> Array:
        """Reduce x over all ranks, and give each the result.

        Args:
            x: This rank's values. Without `out`, the result replaces them.
            op: "sum", "prod", "max", "min", "avg", or torch's ReduceOp for one.
            out: For the result, with x's dtype and number of elements.
            stream: The stream to enqueue on.
            algorithm: "nccl", "low_latency", or "auto" for the latter where `enable_low_latency` allows it.

        Returns:
            `out`, or else x.

        Raises:
            ArgumentError: An argument is wrong, or rules out "low_latency". Nothing is enqueued.
        """
        options = op if type(op) is str and algorithm == "auto" else (reduce_op_name(op), algorithm)
        return self._dispatcher.run(plans.all_reduce, x, out, options, stream)

    def all_reduce_rms_norm(
        self, x: Array, residual: Array, weight: Array, *, eps: float, weight_offset: float = 0.0, stream: Any = None
    ) -> tuple[Array, Array]:
        """Add the ranks' sum of x to the residual, and replace x by the residual's weighted RMS norm.

        After `enable_low_latency` that is one kernel, for up to `max_bytes` and rows of up to 16,384 elements.

        Args:
            x: This rank's values, in float16, bfloat16, float32 or float64. The last dimension is normalized.
            residual: Of x's shape and dtype. It is updated in place.
            weight: One row, of x's dtype.
            eps: Added to the mean of the squares.
            weight_offset: Added to the weight. Gemma's is 1.
            stream: The stream to enqueue on.

        Returns:
            x and the residual.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
            Error: It is on a GPU, and NVRTC is missing.
        """
        fused.all_reduce_rms_norm(self._dispatcher, x, residual, weight, eps, weight_offset, stream)
        return x, residual

    def reduce(
        self, x: Array, root: int = 0, *, op: object = "sum", out: Array | None = None, stream: Any = None
    ) -> Array | None:
        """Reduce x over all ranks, and give the root the result.

        Args:
            x: This rank's values. On the root, without `out`, the result replaces them.
            root: The rank that gets the result.
            op: As for `all_reduce`.
            out: For the result, with x's dtype and number of elements.
            stream: The stream to enqueue on.

        Returns:
            On the root `out`, or else x. None on the other ranks, where nothing is written.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        return self._dispatcher.run(plans.reduce, x, out, (root, op if type(op) is str else reduce_op_name(op)), stream)

    def broadcast(self, x: Array, root: int = 0, *, out: Array | None = None, stream: Any = None) -> Array:
        """Copy the root's x to every rank.

        Args:
            x: On the root, the values. Elsewhere, without `out`, they are written here.
            root: The rank that has the values.
            out: For the copy, with x's dtype and number of elements.
            stream: The stream to enqueue on.

        Returns:
            `out`, or else x.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        return self._dispatcher.run(plans.broadcast, x, out, root, stream)

    def all_gather(self, x: Array, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None) -> Array:
        """Join all ranks' x in rank order: (k, ...) gives (n * k, ...), and a scalar gives (n,).

        Args:
            x: This rank's rows.
            out: For the result. x may be this rank's own part of it.
            sizes: Each rank's number of rows, if they differ. It is the same list on all ranks.
            stream: The stream to enqueue on.

        Returns:
            `out`, or else a new array of x's library.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        return self._dispatcher.run(plans.all_gather, x, out, None if sizes is None else _as_tuple(sizes), stream)

    def gather(
        self, x: Array, root: int = 0, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array | None:
        """Join all ranks' x in rank order, on the root alone.

        Args:
            x: This rank's rows.
            root: The rank that gets the result.
            out: For the result, on the root.
            sizes: Each rank's number of rows, if they differ. It is the same list on all ranks.
            stream: The stream to enqueue on.

        Returns:
            On the root `out`, or else a new array of x's library. None on the other ranks.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        options = root, None if sizes is None else _as_tuple(sizes)
        return self._dispatcher.run(plans.gather, x, out, options, stream)

    def reduce_scatter(
        self, x: Array, *, op: object = "sum", out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array:
        """Reduce x over all ranks, and give each its rows of the result: (n * k, ...) gives (k, ...).

        Args:
            x: This rank's values.
            op: As for `all_reduce`.
            out: For this rank's rows. It may be this rank's own part of x.
            sizes: Each rank's number of rows, if they differ. It is the same list on all ranks.
            stream: The stream to enqueue on.

        Returns:
            `out`, or else a new array of x's library.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        options = op if type(op) is str else reduce_op_name(op), None if sizes is None else _as_tuple(sizes)
        return self._dispatcher.run(plans.reduce_scatter, x, out, options, stream)

    def scatter(
        self, x: Array | None, root: int = 0, *, out: Array | None = None, sizes: Sizes = None, stream: Any = None
    ) -> Array:
        """Give each rank its rows of the root's x: (n * k, ...) gives (k, ...).

        Args:
            x: The values on the root, and None elsewhere.
            root: The rank that has the values.
            out: For this rank's rows. Only the root can do without it.
            sizes: Each rank's number of rows, if they differ. It is the same list on all ranks.
            stream: The stream to enqueue on.

        Returns:
            `out`, or else a new array of x's library.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        options = root, None if sizes is None else _as_tuple(sizes)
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
        """Send rank r the r-th part of x, and join the parts received in rank order.

        Args:
            x: The rows to send.
            out: For the rows received. It may not overlap x. With `recv_sizes` it may be larger than they need: they
                then fill its start, and the rest is untouched.
            send_sizes: The number of rows for each rank. Without it, the parts are equal.
            recv_sizes: The number of rows from each rank. It goes together with `send_sizes`.
            stream: The stream to enqueue on.

        Returns:
            All of `out`, or else a new array of x's library.

        Raises:
            ArgumentError: An argument is wrong. Nothing is enqueued.
        """
        even = send_sizes is None and recv_sizes is None
        options = (None, None) if even else (_as_tuple(send_sizes), _as_tuple(recv_sizes))
        return self._dispatcher.run(plans.all_to_all, x, out, options, stream)

    def send(self, x: object, dst: int, *, stream: Any = None) -> None:
        """Send x to one rank. Sends and receives that depend on each other belong in one `group()`.

        Args:
            x: The values.
            dst: The rank that calls `recv`.
            stream: The stream to enqueue on.

        Raises:
            ArgumentError: An argument is wrong, or `dst` is this rank outside a group. Nothing is enqueued.
        """
        self._dispatcher.run(plans.send, x, None, dst, stream)

    def recv(self, x: Array, src: int, *, stream: Any = None) -> Array:
        """Receive what one rank sends.

        Args:
            x: For the values. It has as many bytes as are sent.
            src: The rank that calls `send`.
            stream: The stream to enqueue on.

        Returns:
            x.

        Raises:
            ArgumentError: An argument is wrong, or `src` is this rank outside a group. Nothing is enqueued.
        """
        return self._dispatcher.run(plans.recv, x, None, src, stream)

    def send_blocks(self, pools: Any, indices: Any, dst: int, *, stream: Any = None) -> None:
        """Send some rows of each pool to one rank, such as the pages of a KV cache, through a buffer of 16 MiB.

        A `group()` of blocks moves with all its peers in step, like a collective. Each peer must meet it with one call
        or one group, and all ranks must come to such groups in the same order.

        Args:
            pools: A torch, CuPy or NumPy array, or a sequence of them, one for each layer. Each row of the first
                dimension must be contiguous, and rows may lie apart.
            indices: The rows to take from each pool: a list or an array of integers. One on a GPU is waited for.
            dst: The rank that calls `recv_blocks`.
            stream: The stream to enqueue on.

        Raises:
            ArgumentError: An argument is wrong, `dst` is this rank outside a group, or this is inside a capture.
                Nothing is enqueued.
            Error: It is on a GPU, and NVRTC is missing.
        """
        blocks.move(self._dispatcher, "send_blocks", pools, indices, dst, stream)

    def recv_blocks(self, pools: Any, indices: Any, src: int, *, stream: Any = None) -> None:
        """Receive the rows that one rank sends with `send_blocks`. Other rows are untouched.

        Args:
            pools: As many as the sender has, with the same dtypes and sizes of rows. Lengths and strides may differ.
            indices: The row of each pool that each block goes to: as many as the sender has, and none twice.
            src: The rank that calls `send_blocks`.
            stream: The stream to enqueue on.

        Raises:
            ArgumentError: As for `send_blocks`.
            MismatchError: The sender has other numbers of indices or pools, or other rows or dtypes. Nothing is
                written, and the communicator has failed. On a GPU a later call raises this, such as `synchronize`.
            Error: It is on a GPU, and NVRTC is missing.
        """
        blocks.move(self._dispatcher, "recv_blocks", pools, indices, src, stream)

    def prepare(self, name: str, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Check a data call once, to make it many times on the same memory and stream.

        Args:
            name: The data call, such as "all_reduce".
            *args: Its arguments. Do not resize the arrays afterwards, or replace their storage.
            **kwargs: Its keywords.

        Returns:
            A function that makes the call and returns its result. It keeps the arrays alive.

        Raises:
            ArgumentError: `name` is no data call, or that call would refuse the arguments.
        """
        if name not in _DATA_CALLS:
            raise ArgumentError(f"prepare: name is {name!r}, expected one of {', '.join(_DATA_CALLS)}")
        call = prepared.collect(self._dispatcher, getattr(self, name), *args, **kwargs)
        return prepared.repeatable(self._dispatcher, call)

    def group(self) -> AbstractContextManager[None]:
        """Launch a block's data calls as one, at its end. After an exception in the block, none is launched.

        Returns:
            A context manager. Groups nest, across communicators too, and the outermost launches.

        Raises:
            ArgumentError: One call writes memory that another uses, or a send to oneself has no matching recv.
        """
        return groups.group(self._dispatcher)

    @contextmanager
    def change_state(self, enable: bool | None = True, stream: Any = None) -> Iterator[None]:
        """Enable or disable the communicator for a block, and choose its stream. It holds for all threads.

        Args:
            enable: While False, calls raise `DisabledError`. None keeps it as it is.
            stream: For calls that name no stream of their own. None keeps it as it is.

        Returns:
            A context manager.

        Raises:
            ArgumentError: `stream` is no stream of this communicator's GPU.
        """
        self._core.faults.require_open("change_state")
        if stream is None:
            stream = self._dispatcher.stream
        else:
            self._dispatcher.stream_handle(stream, "change_state")  # only to check it
        enabled = self._dispatcher.enabled if enable is None else bool(enable)
        with self._dispatcher.override(enabled=enabled, stream=stream):
            yield

    # Calls that wait. Each begins with what `synchronize` does.

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for this communicator's calls and replays, its own stream, and the thread's current stream.

        Once it has returned, their results can be trusted.

        Args:
            timeout: Seconds to wait. Without it, each call has the communicator's timeout.

        Raises:
            ArgumentError: This is inside `group()` or a capture.
            CollectiveTimeoutError: They did not finish in time. The communicator has then failed.
        """
        with blocking_call(self._dispatcher, "synchronize", deadline=self._deadline("synchronize", timeout)):
            self._core.backend.free_dropped_memory()

    def barrier(self, timeout: float | None = None) -> None:
        """Return when every rank has called it, and has finished what `synchronize` waits for.

        Args:
            timeout: Seconds to wait, in place of the communicator's timeout.

        Raises:
            ArgumentError: This is inside `group()` or a capture.
            CollectiveTimeoutError: Not all ranks came in time. The communicator has then failed.
        """
        own_deadline = self._deadline("barrier", timeout)
        with blocking_call(self._dispatcher, "barrier", OpInfo("barrier"), own_deadline) as deadline:
            self._core.backend.run_on_bytes(BARRIER, bytes(4), 4, deadline)

    def broadcast_bytes(
        self, data: bytes | bytearray | memoryview | None, root: int = 0, timeout: float | None = None
    ) -> bytes:
        """Give every rank the root's bytes, and wait for that.

        Args:
            data: On the root, up to 1 GiB. Elsewhere it is ignored.
            root: The rank that has the bytes.
            timeout: Seconds that this rank waits, in place of the communicator's timeout, or `math.inf`. It then sleeps
                until the root comes, using neither a CPU core nor the GPU. Each rank chooses its own. `math.inf`
                covers only that sleep: the transfer, and all of the root's call, then have the communicator's timeout.
                If it expires, the communicator fails.

        Returns:
            The bytes.

        Raises:
            ArgumentError: An argument is wrong, or this is inside `group()` or a capture. Too many bytes are refused on
                all ranks.
            CollectiveTimeoutError: The root did not come in time. The communicator has then failed.
            MismatchError: The root is in `broadcast_json`. The communicator has then failed.
        """
        return messages.broadcast_bytes(self._dispatcher, data, root, timeout)

    def broadcast_json(self, value: object, root: int = 0, timeout: float | None = None) -> Any:
        """Give every rank the root's value, and wait for that.

        Args:
            value: On the root, anything that `json.dumps` takes, in up to 1 GiB. Elsewhere it is ignored. A dict's key
                that is no string becomes one, with a `RuntimeWarning`.
            root: The rank that has the value.
            timeout: As for `broadcast_bytes`.

        Returns:
            The value, as it comes back from JSON.

        Raises:
            ArgumentError: The value is no JSON, or as for `broadcast_bytes`.
            CollectiveTimeoutError: The root did not come in time. The communicator has then failed.
            MismatchError: The root is in `broadcast_bytes`. The communicator has then failed.
        """
        return messages.broadcast_json(self._dispatcher, value, root, timeout)

    def all_gather_json(self, value: object, timeout: float | None = None) -> list[Any]:
        """Give every rank each rank's value, and wait for that.

        Args:
            value: As for the root of `broadcast_json`.
            timeout: As for `broadcast_bytes`, but it sleeps until all ranks have come.

        Returns:
            The values in rank order, as they come back from JSON.

        Raises:
            ArgumentError: The value is no JSON, or as for `broadcast_bytes`.
            CollectiveTimeoutError: Not all ranks came in time. The communicator has then failed.
        """
        return messages.all_gather_json(self._dispatcher, value, timeout)

    def split(self, color: int | None, key: int | None = None) -> "Communicator | None":
        """Make a new communicator for each color, with this one's options. Every rank calls it.

        Args:
            color: Ranks that give the same number from 0 up go together. With None, this rank joins none.
            key: Orders the ranks of a color. Ties, and ranks without one, go by their rank here.

        Returns:
            This rank's new communicator, which needs its own `close`, or None.

        Raises:
            ArgumentError: `color` or `key` is out of range, or this is inside `group()` or a capture.
        """
        if color is not None and not 0 <= integer(color) < 2**31:
            raise ArgumentError(f"split: color is {color!r}, expected None or an integer from 0 to 2**31 - 1")
        if key is not None and not (isinstance(key, numbers.Integral) and abs(key) < 2**31):
            raise ArgumentError(f"split: key is {key!r}, expected None or a 32-bit integer")
        return split(self._core, None if color is None else int(color), self.rank if key is None else int(key))

    def enable_low_latency(self, max_bytes: int | None = None) -> None:
        """Test our own kernels on these GPUs, and from then on use them for small sums. Every rank calls it.

        They take float16, bfloat16 and float32. Calling it again changes `max_bytes`.

        Args:
            max_bytes: The largest message for them, with NCCL beyond. None is 512 KiB.

        Raises:
            ArgumentError: `max_bytes` is wrong, or this is inside `group()` or a capture.
            MismatchError: The ranks' `max_bytes` differ.
            Error: The kernels cannot run here, or gave wrong values. It is raised on all ranks, and NCCL still works.
        """
        low_latency.enable(self, self._core, max_bytes)

    def _deadline(self, op_name: str, timeout: float | None) -> Deadline | None:
        return None if timeout is None else self._core.faults.deadline(self._seconds(op_name, timeout))

    # Memory

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Allocate an array with NCCL's allocator, as a symmetric window needs.

        Args:
            shape: A length, or a sequence of them.
            dtype: torch's or NumPy's.

        Returns:
            A tensor for a torch dtype, and else a CuPy array, or NumPy's on the CPU. It may outlive the communicator.

        Raises:
            ArgumentError: An argument is wrong, this NCCL has no allocator, or this is inside `group()` or a capture.
        """
        self._core.faults.require_open("empty")
        require_eager(self._dispatcher, "empty", "it may wait for the GPU")
        return self._core.backend.empty(shape, dtype)

    def register(self, x: object, *, symmetric: bool = False) -> Registration:
        """Let NCCL use x's memory directly, where the hardware allows.

        Args:
            x: The array.
            symmetric: Whether to make a window. Every rank then calls this, on the same part of an array from `empty`.
                A collective's arrays must be in the same window on all ranks, at the same offset.

        Returns:
            The registration, which keeps x alive until it is closed.

        Raises:
            ArgumentError: x cannot be registered or is in a window already, this NCCL is too old, or this is inside
                `group()` or a capture.
            MismatchError: The ranks' windows would differ. Nothing is registered.
        """
        return Registration(self._core, x, bool(symmetric))

    def mem_pool(self) -> Any:
        """Give the pool for `torch.cuda.use_mem_pool`, whose tensors then lie in symmetric windows.

        All ranks allocate and drop its tensors alike. A segment of it becomes a window at its first collective.

        Returns:
            A `torch.cuda.MemPool`, the same each time. Its tensors may outlive the communicator.

        Raises:
            ArgumentError: The communicator is on the CPU, torch is not imported, or NCCL is older than 2.27.3.
        """
        self._core.faults.require_open("mem_pool")
        return self._core.backend.mem_pool(self._dispatcher.windows.add_segment)

    def suspend(self) -> None:
        """Free NCCL's buffers on the GPU until `resume`. Every rank calls it, and suspending again does nothing.

        It waits for the whole GPU. Meanwhile calls and replays raise `DisabledError`.

        Raises:
            ArgumentError: NCCL is older than 2.29.7, it shares its resources, or this is inside `group()` or a capture.
        """
        self._core.faults.require_open("suspend")
        self._core.backend.require_suspending("suspend")
        if not self._dispatcher.suspended:
            with blocking_call(self._dispatcher, "suspend", OpInfo("suspend")) as deadline:
                self._core.backend.suspend(deadline)
            self._dispatcher.set_modes({"suspended": True})

    def resume(self) -> None:
        """Undo `suspend`, if it is suspended. Every rank calls it. Graphs, prepared calls and windows work as before.

        Raises:
            ArgumentError: NCCL is older than 2.29.7, it shares its resources, or this is inside `group()` or a capture.
        """
        self._core.faults.require_open("resume")
        self._core.backend.require_suspending("resume")
        if self._dispatcher.suspended:
            with (
                self._dispatcher.override(suspended=False),
                blocking_call(self._dispatcher, "resume", OpInfo("resume")) as deadline,
            ):
                self._core.backend.resume(deadline)
            self._dispatcher.set_modes({"suspended": False})

    def memory_stats(self) -> dict[str, int]:
        """Tell how much GPU memory NCCL holds for this communicator. It does not wait, and works while suspended.

        Returns:
            Bytes under "suspendable", "persistent" and their sum "total", which stay as they are while it is
            suspended; and under "suspended" whether it is. On the CPU the bytes are 0.

        Raises:
            ArgumentError: NCCL is older than 2.29.7.
        """
        self._core.faults.require_open("memory_stats")
        return self._core.backend.memory_stats() | {"suspended": self._dispatcher.suspended}

    # Failing and ending

    def history(self) -> list[dict[str, Any]]:
        """Tell what this rank has called. It also works after a failure, and after the end.

        Returns:
            The last 2,000 calls, oldest first, with the keys that docs/failures.md lists. Empty with watch=False.
        """
        recorder = self._core.faults.recorder
        return recorder.history() if recorder else []

    def save_history(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write the history and the failure to a new JSON file, which `pynccl-lite explain` reads.

        Args:
            folder: Where to. None is $PYNCCL_LITE_RECORD_DIR, or else the temporary folder.

        Returns:
            The file's path.

        Raises:
            ArgumentError: There is no history, with watch=False.
            Error: The file cannot be written.
        """
        faults = self._core.faults
        if faults.recorder is None:
            raise ArgumentError("save_history: there is no record with watch=False")
        try:
            return save_record(faults.identity, faults.recorder, self.failure, folder)
        except OSError as error:
            raise Error(f"save_history: {error}") from None

    def recover(self, timeout: float | None = None, *, replace: bool = False, quorum: bool = False) -> "Communicator":
        """Close this communicator, failed or not, and go on with the ranks that call this too.

        Any ranks may have died, and more may die meanwhile. After an error it can be called again, unless the others
        have gone on without this rank.

        Args:
            timeout: Seconds to wait for newcomers, and for ranks that are alive and not at fault. None is the
                communicator's timeout.
            replace: Whether to keep all rank numbers, and wait for newcomers to `join` in the place of those lost.
            quorum: Whether a majority goes on, even without a rank 0 that is stopped or cut off. Otherwise rank 0's
                side does, or that of the lowest rank that has not exited.

        Returns:
            A new communicator. Without `replace` it has the survivors, renumbered in order.

        Raises:
            ArgumentError: It was made from a bare id or with watch=False, `replace` lacks a token, or this is inside
                `group()` or a capture.
            ClosedError: It is closed already.
            CollectiveTimeoutError: A newcomer, or a rank that is alive and not at fault, did not come.
            MismatchError: The ranks differ in `replace` or `quorum`.
            PeerLostError: Ranks that do not answer may be going on, so this side must not.
            Error: The others went on without this rank.
        """
        for name, value in (("replace", replace), ("quorum", quorum)):
            if not isinstance(value, int):
                raise ArgumentError(f"recover: {name} is {value!r}, expected True or False")
        return from_core(recovery.recover(self._core, self._seconds("recover", timeout), bool(replace), bool(quorum)))

    def grow(self, count: int, timeout: float | None = None) -> "Communicator":
        """Take in newcomers that call `join`, and close this communicator. Every rank calls it.

        Args:
            count: How many. They get the next rank numbers.
            timeout: Seconds to wait for them. None is the communicator's timeout.

        Returns:
            A new communicator, in which the ranks of this one keep their numbers.

        Raises:
            ArgumentError: `count` is not positive, the job has no token, or as for `recover`.
            CollectiveTimeoutError: Too few newcomers came. This communicator stays usable.
            MismatchError: The ranks' counts differ. It stays usable then too.
        """
        seconds = self._seconds("grow", timeout)

        def agree() -> None:
            with agreement.local_checks(self, "grow"):
                if not 0 < integer(count) <= MAX_EXTRA_RANKS:
                    raise ArgumentError(f"count is {count!r}, expected a number from 1 to {MAX_EXTRA_RANKS}")
            agreement.require_same(self, "grow", f"count {integer(count)}")

        return from_core(recovery.grow(self._core, integer(count), seconds, agree))

    def _seconds(self, op_name: str, timeout: float | None) -> float:
        return self._core.faults.options.timeout if timeout is None else checked_timeout(timeout, f"{op_name}: timeout")

    def close(self) -> None:
        """Wait for what is enqueued, then free the communicator and its graphs. Closing again does nothing.

        On a GPU it also waits, up to the timeout, for its peers to finish their side of this rank's calls.

        Raises:
            ArgumentError: It is in a capture.
            Error: Its failure, if that left garbage, and no exception or `on_failure` function has told the program.
        """
        is_open = not self._core.faults.lifecycle.is_closed()
        if is_open and self._dispatcher.capture:
            raise ArgumentError("close: the communicator is in a capture, which must end first")
        try:
            if is_open:
                self._core.shutdown.close()
        finally:
            self._core.leave_job(is_open)

    def abort(self) -> None:
        """Free the communicator without waiting, from any thread. It fails on the other ranks.

        The results of unfinished calls are garbage.
        """
        is_open = not self._core.faults.lifecycle.is_closed()
        self._core.shutdown.abort()
        self._core.leave_job(is_open)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if is_clean_exit(error):
            self.close()
        else:
            self.abort()


# For the rest of comm/. The layers above it have `internal.py`.


def from_core(core: Core) -> Communicator:
    comm = Communicator.__new__(Communicator)
    comm._attach(core)  # noqa: SLF001
    return comm


def core_of(comm: Communicator) -> Core:
    return comm._core  # noqa: SLF001


def split(core: Core, color: int | None, key: int, mesh: MeshLink | None = None) -> Communicator | None:
    """`Communicator.split`, with its arguments checked. With a `mesh`, the result is one of its axes."""
    with blocking_call(core.dispatcher, "split", OpInfo("split")):
        part = bootstrap.split(core, color, key, mesh)
    return None if part is None else from_core(part)


def is_clean_exit(error: BaseException | None) -> bool:
    """Whether a `with` block has ended well: by itself, or by `sys.exit(0)`."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _as_tuple(sizes: Any) -> object:
    """Sizes as part of a cache key. What is no list of sizes is left for the planner to refuse."""
    if hasattr(sizes, "tolist"):
        sizes = sizes.tolist()
    return tuple(sizes) if isinstance(sizes, Sequence) else sizes
