"""Copying one rank's weights into the others', in place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..comm import Communicator, internal
from ..comm.arguments import checked_rank, integer
from ..errors import ArgumentError
from .manifest import Manifest, agree, local_checks
from .ops import current_stream
from .packing import ALIGNMENT, Batch, Piece, as_copyable, lay_out
from .shares import Share

# By the name that the root sends: this rank's tensors for it, each with its share if it holds only that.
Targets = dict[str, list[tuple[Tensor, Share | None]]]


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
    with local_checks(comm):
        root = checked_rank("root", root, comm.world_size)
        if integer(buffer_bytes) < ALIGNMENT:
            raise ArgumentError(f"buffer_bytes is {buffer_bytes!r}, expected at least {ALIGNMENT}")
        manifest = Manifest(model_or_mapping, receiving=comm.rank != root)
    limit = integer(buffer_bytes) // ALIGNMENT * ALIGNMENT
    specs, ties, root_is_split = agree(comm, manifest, root, limit)
    if comm.world_size == 1:
        return
    batches = lay_out(tuple(spec for spec in specs if spec[0] not in ties) if ties else specs, limit)
    with torch.inference_mode():  # the one mode in which a server's inference tensors can be written too
        targets = _targets(manifest, ties, {} if root_is_split else manifest.shares)
        buffer = torch.empty(max((each.nbytes for each in batches), default=0), dtype=torch.uint8, device=comm.device)
        for batch in batches:
            if comm.rank == root:
                for packed, parts in _views(batch, buffer, targets):
                    torch._foreach_copy_(packed, parts)
            comm.broadcast(buffer[: batch.nbytes], root, stream=current_stream(comm))
            if comm.rank != root:
                for packed, parts in _views(batch, buffer, targets):
                    torch._foreach_copy_(parts, packed)
    internal.barrier_and_compare(comm, "broadcast_weights", "done")


def _targets(manifest: Manifest, roots_ties: dict[str, str], shares: dict[str, Share]) -> Targets:
    targets: Targets = defaultdict(list)
    for name, x in manifest.tensors.items():
        sent, twin = roots_ties.get(name, name), manifest.ties.get(name)
        if twin is None or roots_ties.get(twin, twin) != sent:  # or else it is among them already
            targets[sent].append((as_copyable(x), shares.get(name)))
    return targets


def _views(batch: Batch, buffer: Tensor, targets: Targets) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Views of the buffer, and of this rank's tensors, that stand for the same elements.

    torch copies a whole list in one kernel if it is of one dtype and contiguous, so the others have their own.
    """
    for dtype, pieces in batch.pieces.items():
        typed = buffer.view(dtype)
        lists: dict[bool, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for piece in pieces:
            box = typed.as_strided(piece.shape, piece.strides, piece.offset)
            for x, share in targets[piece.name]:
                for packed, part in _overlaps(piece, box, x, share) if share or piece.starts else ((box, x),):
                    own = lists[part.is_contiguous()]
                    own[0].append(packed)
                    own[1].append(part)
        yield from lists.values()


def _overlaps(piece: Piece, box: Tensor, x: Tensor, share: Share | None) -> Iterator[tuple[Tensor, Tensor]]:
    for dim, start in enumerate(piece.starts or ()):
        if share is None or dim != share.dim:
            x = x.narrow(dim, start, piece.shape[dim])
    if share is None:
        yield box, x
        return
    dim, first, held = share.dim, piece.starts[share.dim] if piece.starts else 0, 0
    for start, stop in share.ranges:
        low, high = max(start, first), min(stop, first + piece.shape[dim])
        if low < high:
            yield box.narrow(dim, low - first, high - low), x.narrow(dim, held + low - start, high - low)
        held += stop - start
