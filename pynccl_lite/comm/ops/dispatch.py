"""Where every data call begins."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...cuda import DEFAULT_STREAMS
from ...errors import ArgumentError, DisabledError
from ..arrays.layout import CACHE_KEYS, Array, ExchangeProtocol, UnusableArray, is_lazy, read_argument
from ..arrays.streams import stream_handle
from ..backends.base import Backend, Work
from ..lifecycle import RUNNING
from .cache import BoundOp, CompiledOp, OpCache
from .calls import MemoryRange, OpCall, launch_calls
from .claim import Claim
from .launch import Launcher, PreparedModes
from .plans import SHAPE_BLIND, Planner, all_to_all, scatter
from .rms_norm import all_reduce_rms_norm
from .windows import Windows

_READ_BOTH_SHAPES = frozenset((scatter, all_to_all, all_reduce_rms_norm))  # other planners read only the size of `out`


class Dispatcher:
    """Sends one communicator's data calls down the fast or the slow path, by the modes that `with` blocks have set."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.faults = backend.faults
        self.launcher = Launcher(backend)
        # The modes. Only `override` and `set_modes` change them.
        self.enabled = True  # by `change_state`
        self.suspended = False  # from `suspend` to `resume`
        self.stream: Any = None  # by `change_state`
        self.collector: Callable[[OpCall], None] | None = None  # by `group` and `prepare`: takes calls, unlaunched
        self.capture: Callable[[OpCall], OpCall] | None = None  # by `capture`: sees each call before its launch
        self.fast = self._allows_fast_path()
        self.for_prepared = PreparedModes(self.fast)  # replaced whenever the windows or algorithms change

        self.windows = Windows(on_change=self._forget_addresses)
        self._cache = OpCache(backend, self.windows, self.launcher.record)
        self._bound = self._cache.bound
        self._noted_streams = backend.streams.current if backend.streams else {0}  # the host's one "stream"
        self._tensor_class: Any = None  # torch.Tensor, once torch is imported

    # Modes

    @contextmanager
    def override(self, **modes: Any) -> Iterator[None]:
        """Set some of the modes for a block."""
        before = {name: getattr(self, name) for name in modes}
        self.set_modes(modes)
        try:
            yield
        finally:
            self.set_modes(before)

    def set_modes(self, modes: dict[str, Any]) -> None:
        for name, value in modes.items():
            setattr(self, name, value)
        self.fast = self.for_prepared.fast = self._allows_fast_path()

    def _allows_fast_path(self) -> bool:
        always_slow = self.faults.options.check or self.launcher.annotates or self.backend.has_thread_ranks
        refuses = self.suspended or not self.enabled
        return self.collector is None and self.capture is None and not (always_slow or refuses)

    def claim(self, op_name: str) -> Claim:
        return Claim((self.backend,), op_name)

    def require_awake(self, op_name: str) -> None:
        self.faults.require_open(op_name)
        if self.suspended:
            raise DisabledError(f"{op_name}: the communicator is suspended until resume()")

    def require_enabled(self, op_name: str) -> None:
        self.require_awake(op_name)
        if not self.enabled:
            raise DisabledError(f"{op_name}: the communicator is disabled by change_state(enable=False)")

    def stream_handle(self, stream: Any, op_name: str) -> int:
        """The cudaStream_t of a `stream=` argument."""
        try:
            if self.backend.streams is None:
                raise ArgumentError(f"stream is {stream!r}, expected None: the host engine has no streams")
            return stream_handle(stream, self.backend.device)
        except ArgumentError as error:
            raise ArgumentError(f"{op_name}: {error}") from None

    # Changes to the windows, or to the algorithms

    def forget_plans(self) -> None:
        self._cache.forget_plans()
        self._forget_addresses()

    def _forget_addresses(self) -> None:
        self._bound.clear()
        self.for_prepared.fast = False  # for good: the calls that hold it must be prepared again
        self.for_prepared = PreparedModes(self.fast)

    def renewed(self, call: OpCall) -> OpCall:
        """A call that was checked before such a change, as it is to run now."""
        op = self._cache.renewed(call.op, call.work.src, call.work.dst)
        return replace(call, op=op, work=call.work._replace(steps=op.plan.steps))

    # The fast path. Each Python operation in `run` is about a percent of a call.

    def run(self, planner: Planner, x: Any, out: Array | None, options: object, stream: Any) -> Array:
        """Make one data call. It reads its arrays anew each time, and looks up all that follows from them."""
        # 1. Look the call up. For speed, the key of a torch tensor is made inline, and has `numel()` where the planner
        # ignores the shape.
        key: Hashable
        try:
            if out is None and type(x) is self._tensor_class:
                extent = x.numel() if planner in SHAPE_BLIND else x.shape
                key = planner, options, x.data_ptr(), x.dtype, extent, x.get_device(), x.is_contiguous()
            elif type(x) is self._tensor_class and type(out) is self._tensor_class:
                extent = out.shape if planner in _READ_BOTH_SHAPES else out.numel()  # type: ignore[union-attr]
                key = (
                    planner, options, x.data_ptr(), x.dtype, x.shape, x.get_device(), x.is_contiguous(),
                    out.data_ptr(), out.dtype, extent, out.get_device(), out.is_contiguous(),  # type: ignore[union-attr]
                )  # fmt: skip
            else:
                key = planner, options, CACHE_KEYS[type(x)](x), out is None or CACHE_KEYS[type(out)](out)
            bound = self._bound.get(key)
        except (KeyError, TypeError, RuntimeError, UnusableArray):  # a new type, or something for the checks to refuse
            key = bound = None

        # 2. If it is new, check it.
        if bound is None:
            if self.faults.lifecycle.state is not RUNNING:
                self.faults.require_open(planner.__name__)
            bound = self._cache.check_and_add(key, planner, x, out, options)
            self._tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
        op = bound.op
        if op.needs_preparing:
            bound, out = self._prepare_arrays(bound, x, out)
            op = bound.op

        # 3. Choose the stream, and note it for `synchronize`.
        if stream is None and (stream := self.stream) is None:
            current_stream = op.current_stream  # called as a method, it costs more
            handle = current_stream()
            noted = handle in self._noted_streams or self._note_current_stream(op, handle)
        else:
            handle = self.stream_handle(stream, op.name)
            noted = self._note_chosen_stream(op, x, out, stream, handle)

        # 4. Launch.
        if noted and op.ready and self.fast:
            if bound.stream != handle:
                bound.bind_stream(handle)
            self.launcher.launch(op, bound.enqueue, handle, stream)
        else:
            self.submit(self._make_call(bound, x, out, stream))
        if op.returns:
            return x if out is None else out
        return None  # type: ignore[return-value]

    def _prepare_arrays(self, bound: BoundOp, x: Any, out: Any) -> tuple[BoundOp, Any]:
        """What no cache can hold: refuse a lazy tensor, whose key is that of a plain one, and allocate the result."""
        op = bound.op
        if op.may_be_lazy and (is_lazy(x) or is_lazy(out)):
            name = "x" if is_lazy(x) else "out"
            raise ArgumentError(f"{op.name}: {name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()")
        if op.result_shape is None:
            return bound, out
        try:
            out = op.libraries[0].empty(x, op.result_shape)
        except UnusableArray as problem:
            raise ArgumentError(f"{op.name}: x {problem}") from None
        dst, _ = read_argument("out", out)
        if self.windows.ever_had_any:
            op = self._cache.for_windows(op, bound.src, dst)
        return BoundOp(op, bound.src, dst), out

    # These two return False if the call must take the slow path, which notes the stream itself.

    def _note_current_stream(self, op: CompiledOp, handle: int) -> bool:
        streams = self.backend.streams
        if streams and self.fast and op.ready and self.faults.lifecycle.state is RUNNING:
            streams.note_current(handle)
            return True
        return False

    def _note_chosen_stream(self, op: CompiledOp, x: Any, out: Any, stream: Any, handle: int) -> bool:
        if handle == op.current_stream():
            return handle in self._noted_streams or self._note_current_stream(op, handle)
        streams = self.backend.streams
        # With a new result, the stream must first wait for the current one.
        if streams and self.fast and op.ready and op.result_shape is None and self.faults.lifecycle.state is RUNNING:
            return streams.keep_if_room(handle, (stream, x, out), op.nbytes)
        return False

    # The slow path

    def _make_call(self, bound: BoundOp, x: Any, out: Any, stream: Any) -> OpCall:
        op, src, dst = bound.op, bound.src, bound.dst
        current = op.current_stream()
        handle = current if stream is None else self.stream_handle(stream, op.name)
        waits_for = []
        if not op.simple:  # the user cannot be expected to order an array whose stream is not in sight
            for library in op.libraries:
                if stream is None or isinstance(library, ExchangeProtocol):
                    waits_for.append(library.stream_reader(self.backend.device)())
        if op.result_shape is not None:
            waits_for.append(current)  # the result's memory may still be in use there
        arrays = tuple(array for array in (x, out) if array is not None)
        return OpCall(
            launcher=self.launcher,
            op=op,
            work=Work(op.plan.steps, src, dst, handle, is_message=op.plan.info.peer is not None),
            arrays=arrays,
            result=arrays[-1] if op.returns else None,
            chosen_stream=stream,
            current_stream_owner=self.backend.streams.current_stream_owner() if self.backend.streams else None,
            waits_for=[other for other in waits_for if other != handle],
            unprotected=handle != current or not op.simple,
            ranges=(MemoryRange(src, src + op.plan.reads, False), MemoryRange(dst, dst + op.plan.writes, True)),
        )

    def submit_uncached(self, op: CompiledOp, arrays: tuple[Any, ...], stream: Any) -> None:
        """For an op whose steps have their own addresses, in arrays of one library."""
        self.submit(replace(self._make_call(BoundOp(op, 0, 0), arrays[0], None, stream), arrays=arrays))

    def submit(self, call: OpCall) -> None:
        """Hand the call to the collector if there is one, and else launch it."""
        with self.claim(call.op.name):
            if self.collector:
                self.collector(call)
            else:
                self._launch_alone(self.admit(call))

    def _launch_alone(self, call: OpCall) -> None:
        op, work = call.op, call.work
        if op.needs_group:
            raise ArgumentError(
                f"{op.name}: the peer is this rank, {self.backend.rank}, expected another; "
                "a send to oneself needs its recv in the same group()"
            )

        def enqueue() -> None:
            if code := op.bind(work.src, work.dst, work.stream)():
                self.backend.check_result(code, op.name)

        launch_calls([call], op.name, enqueue)

    def admit(self, call: OpCall) -> OpCall:
        """Refuse a call that may not run now, or return it as it is to run: a capture may change its stream."""
        self.require_enabled(call.op.name)
        if self.capture:
            return self.capture(call)
        if self.backend.has_thread_ranks and call.work.stream in DEFAULT_STREAMS:
            raise ArgumentError(
                f"{call.op.name}: the stream is the default one, expected one of this rank's own: "
                "threads that share a GPU would wait behind each other on it"
            )
        return call
