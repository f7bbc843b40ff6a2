"""Checking and making a call of `send_blocks` or `recv_blocks`. Each has other indices, so nothing is cached."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ..arguments import checked_rank
from ..arrays.device import HOST
from ..arrays.layout import Buffer, checked_buffer, is_lazy, read_argument, row_stride
from ..arrays.streams import current_streams
from ..backends.blocks import Blocks, Pool, overlap
from ..backends.steps import Step
from ..fault.flight_recorder import OpInfo
from .cache import compile_plan
from .dispatch import Dispatcher
from .plans import OpPlan


class _CheckedPool(NamedTuple):
    """One of a call's pools."""

    memory: Pool
    length: int
    first_row: Any  # as a view, which keeps the pool alive
    layout: Buffer  # of that


def move(dispatcher: Dispatcher, op_name: str, pools: Any, indices: Any, peer: object, stream: Any) -> None:
    """`op_name` is "send_blocks" or "recv_blocks"."""
    receives = op_name == "recv_blocks"
    backend = dispatcher.backend
    dispatcher.require_enabled(op_name)
    stream = dispatcher.stream if stream is None else stream
    chosen = None if stream is None else dispatcher.stream_handle(stream, op_name)
    with dispatcher.claim(op_name):
        try:
            peer = checked_rank("src" if receives else "dst", peer, backend.world_size)
            if peer == backend.rank and dispatcher.collector is None:
                raise ArgumentError(f"the peer is this rank, {peer}, expected another, or both calls in one group()")
            _refuse_capture(dispatcher, chosen)
            checked = _checked_pools(pools, backend.device, receives)
            _wait_for_indices(dispatcher, indices, chosen)
            dtypes = [pool.layout.dtype for pool in checked]
            blocks = Blocks([pool.memory for pool in checked], dtypes, _checked_indices(indices, checked))
            if receives:
                _require_separate_rows(blocks)
        except ArgumentError as error:
            raise type(error)(f"{op_name}: {error}") from None
        plan = _plan(op_name, "Recv" if receives else "Send", blocks, checked, peer)
        op = compile_plan(backend, op_name, plan, source=checked[0].layout, target=None, recipe=None)
        dispatcher.submit_uncached(op, tuple(pool.first_row for pool in checked), stream)


def _plan(op_name: str, direction: str, blocks: Blocks, pools: list[_CheckedPool], peer: int) -> OpPlan:
    first = pools[0].layout
    is_mixed = len(set(blocks.dtypes)) > 1
    dtype, itemsize = ("uint8", 1) if is_mixed else (first.dtype, first.itemsize or 1)
    nbytes, row_length = blocks.nbytes, sum(pool.row_bytes for pool in blocks.pools) // itemsize
    track = f"{direction.lower()} {peer}"
    info = OpInfo(op_name, nbytes // itemsize, dtype, nbytes, peer=peer, track=track, row_length=row_length)
    return OpPlan(info, [Step(direction, nbytes, peer=peer, blocks=blocks)], reads=0, writes=0, returns=False)


def _refuse_capture(dispatcher: Dispatcher, chosen: int | None) -> None:
    if streams := dispatcher.backend.streams:
        handles = current_streams(dispatcher.backend.device) + ([] if chosen is None else [chosen])
        if dispatcher.capture or any(map(streams.capturing, handles)):
            raise ArgumentError("the host reads its indices at each call, so it cannot be inside a graph capture")


# Pools


def _checked_pools(pools: Any, device: int, written: bool) -> list[_CheckedPool]:
    if hasattr(pools, "shape") or isinstance(pools, Mapping) or not isinstance(pools, Iterable):
        return [_checked_pool("pools", pools, device, written)]
    checked = [_checked_pool(f"pools[{number}]", pool, device, written) for number, pool in enumerate(pools)]
    if not checked:
        raise ArgumentError("pools is empty, expected an array, or a sequence of them")
    for pool in checked:
        if device != HOST and pool.layout.library is not checked[0].layout.library:
            raise ArgumentError(f"{pool.layout.name} is of another library than pools[0], and so of another stream")
    return checked


def _checked_pool(name: str, pool: Any, device: int, written: bool) -> _CheckedPool:
    stride = row_stride(name, pool)
    if is_lazy(pool):
        raise ArgumentError(f"{name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()")
    first_row = pool[:1]
    address, own_layout = read_argument(name, first_row)
    layout = checked_buffer(name, own_layout, device)
    assert layout
    if written and not layout.writable:
        raise ArgumentError(f"{name} is read-only, expected an array that the blocks can be written to")
    memory = Pool(address, stride, math.prod(layout.shape[1:]) * layout.itemsize)
    return _CheckedPool(memory, pool.shape[0], first_row, layout)


# Indices


def _wait_for_indices(dispatcher: Dispatcher, indices: Any, chosen: int | None) -> None:
    """Indices on a GPU are copied on their library's current stream, though the chosen one may be computing them."""
    streams = dispatcher.backend.streams
    is_on_a_gpu = indices.is_cuda if hasattr(indices, "is_cuda") else hasattr(indices, "__cuda_array_interface__")
    if streams and chosen is not None and is_on_a_gpu:
        for current in set(current_streams(dispatcher.backend.device)) - {chosen}:
            streams.order(chosen, current)


def _checked_indices(indices: Any, pools: list[_CheckedPool]) -> Any:
    """As an array of our own, so the caller may change its indices at once."""
    import numpy

    try:
        values = numpy.array(indices.tolist() if hasattr(indices, "tolist") else indices)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"indices cannot be read as a list of integers: {error}") from None
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        found = f"a {type(indices).__name__}"
        if values.ndim or hasattr(indices, "shape"):  # NumPy takes a set, a generator or a slice for one object
            found += f" with shape {values.shape} and dtype {values.dtype}"
        raise ArgumentError(f"indices is {found}, expected a list or an array of integers, with one dimension")
    shortest = min(pools, key=lambda pool: pool.length)
    if (wrong := numpy.flatnonzero((values < 0) | (values >= shortest.length))).size:
        raise ArgumentError(
            f"indices[{wrong[0]}] is {values[wrong[0]]}, expected one from 0 and below {shortest.length} "
            f"(the rows of {shortest.layout.name})"
        )
    return values.astype(numpy.int64)


def _require_separate_rows(blocks: Blocks) -> None:
    import numpy

    if not overlap([blocks], []):
        return
    values, counts = numpy.unique(blocks.indices, return_counts=True)
    if counts.max() > 1:
        raise ArgumentError(f"indices has {values[counts.argmax()]} more than once, expected a row for each block")
    raise ArgumentError("the chosen rows of the pools overlap, expected separate memory; pass a shared pool only once")
