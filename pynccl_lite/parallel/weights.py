"""Copying one rank's weights into the others', in place."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..comm import Communicator
from ..comm.plans import checked_rank, integer
from ..errors import ArgumentError
from .manifest import Manifest, agree, as_integers
from .ops import current_stream
from .shares import Share

_ALIGNMENT = 16  # the widest element


class _Piece(NamedTuple):
    """A box of one of the root's tensors."""

    name: str
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    nbytes: int


class _Target(NamedTuple):
    """A tensor of this rank. With a share, it holds only that of the root's."""

    tensor: Tensor
    share: Share | None


def broadcast_weights(
    model_or_mapping: nn.Module | Mapping[str, Tensor], comm: Communicator, root: int = 0, *,
    buffer_bytes: int = 128 << 20,
) -> None:  # fmt: skip
    """Write the root's tensors into those of the same names on the other ranks, and return when all are in place.

    Tensors may be on any device, strided or tied. A model that `tensor_parallel` has split takes its share of a whole
    one. If names, shapes or dtypes differ, every rank raises and nothing is written. It needs `buffer_bytes` of memory.
    """
    if not isinstance(comm, Communicator):
        raise ArgumentError(f"broadcast_weights: comm is {comm!r}, expected a Communicator")
    manifest: Manifest | ArgumentError
    try:
        root = checked_rank("root", root, comm.world_size)
        if integer(buffer_bytes) < _ALIGNMENT:
            raise ArgumentError(f"buffer_bytes is {buffer_bytes!r}, expected at least {_ALIGNMENT}")
        manifest = Manifest(model_or_mapping, receiving=comm.rank != root)
    except ArgumentError as error:
        manifest = error
    limit = integer(buffer_bytes) // _ALIGNMENT * _ALIGNMENT
    ties, root_is_split = agree(comm, manifest, root, {"root": root, "buffer_bytes": limit})
    assert isinstance(manifest, Manifest)
    if comm.world_size == 1:
        return
    with torch.inference_mode():  # the one mode in which a server's inference tensors can be written too
        targets: dict[str, list[_Target]] = {}  # by the name that the root sends
        for name, x in manifest.tensors.items():
            sent = ties.get(name, name)
            twin = manifest.ties.get(name)
            if twin is None or ties.get(twin, twin) != sent:  # or else it is among them already
                share = None if root_is_split else manifest.shares.get(name)
                targets.setdefault(sent, []).append(_Target(as_integers(x), share))
        batches = list(_batches((piece for name, own in targets.items() for piece in _cut(name, own[0], limit)), limit))
        buffer = torch.empty(max(map(_room, batches), default=0), dtype=torch.uint8, device=comm.device)
        for batch in batches:
            _transfer(comm, root, batch, targets, buffer)
    comm.barrier()


def _cut(name: str, target: _Target, limit: int) -> Iterator[_Piece]:
    """Along the outermost dimensions, into as few pieces as fit."""
    itemsize = target.tensor.itemsize

    def cut(starts: tuple[int, ...], shape: tuple[int, ...], dim: int) -> Iterator[_Piece]:
        if (nbytes := math.prod(shape) * itemsize) <= limit:
            yield from [_Piece(name, starts, shape, nbytes)] if nbytes else []
            return
        step = max(1, limit // (nbytes // shape[dim]))
        for at in range(0, shape[dim], step):
            yield from cut(_put(starts, dim, at), _put(shape, dim, min(step, shape[dim] - at)), dim + 1)

    shape = target.share.shape if target.share else tuple(target.tensor.shape)
    return cut((0,) * len(shape), shape, 0)


def _put(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _padded(piece: _Piece) -> int:
    return piece.nbytes + -piece.nbytes % _ALIGNMENT


def _room(batch: list[_Piece]) -> int:
    return sum(map(_padded, batch))


def _batches(pieces: Iterable[_Piece], limit: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    room = limit
    for piece in pieces:
        if _padded(piece) > room:
            yield batch
            batch, room = [], limit
        batch.append(piece)
        room -= _padded(piece)
    if batch:
        yield batch


def _transfer(
    comm: Communicator, root: int, batch: list[_Piece], targets: dict[str, list[_Target]], buffer: Tensor
) -> None:
    pairs, offset = [], 0
    for piece in batch:
        own = targets[piece.name]
        packed = buffer[offset : offset + piece.nbytes].view(own[0].tensor.dtype).view(piece.shape)
        pairs += [pair for target in own for pair in _overlaps(piece, packed, target)]
        offset += _padded(piece)
    for packed, part in pairs if comm.rank == root else ():
        packed.copy_(part)
    comm.broadcast(buffer[:offset], root, stream=current_stream(comm))
    for packed, part in pairs if comm.rank != root else ():
        part.copy_(packed)


def _overlaps(piece: _Piece, packed: Tensor, target: _Target) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the buffer and of this rank's tensor that stand for the same elements."""
    x, share = target
    if share is None and piece.shape == x.shape:
        yield packed, x
        return
    for dim, (start, length) in enumerate(zip(piece.starts, piece.shape, strict=True)):
        if share is None or dim != share.dim:
            x = x.narrow(dim, start, length)
    if share is None:
        yield packed, x
        return
    dim, first, held = share.dim, piece.starts[share.dim], 0
    for start, stop in share.ranges:
        low, high = max(start, first), min(stop, first + piece.shape[dim])
        if low < high:
            yield packed.narrow(dim, low - first, high - low), x.narrow(dim, held + low - start, high - low)
        held += stop - start
