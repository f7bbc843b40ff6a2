"""`broadcast_weights`: copying one rank's weights into the others', in place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ...comm import Communicator, internal
from ...comm.arguments import checked_rank
from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from ..packing import PackedBatch, PackedSlice, as_copyable, checked_buffer_bytes, pack
from ..tp_shard import TPShard
from .manifest import RootWeights, WeightManifest, agree_with_root, local_checks

# For each name that the root sends: this rank's tensors of that name, each with the shard that it holds, if any.
LocalTensors = dict[str, list[tuple[Tensor, TPShard | None]]]


def broadcast_weights(
    model_or_mapping: nn.Module | Mapping[str, Tensor], comm: Communicator, root: int = 0, *,
    buffer_bytes: int = 128 << 20,
) -> None:  # fmt: skip
    """Write the root's tensors into those of the same names on the other ranks, and return when all are in place.

    Args:
        model_or_mapping: A module, for its `state_dict()`, or tensors by name. They may be on any device, strided or
            tied. A module that `tensor_parallel` has split takes its shards of the root's full tensors.
        comm: The root and the receivers. Every rank of it calls this.
        root: The rank that sends.
        buffer_bytes: The most memory to use on the communicator's device, for the buffer that all tensors go through.

    Raises:
        ArgumentError: One of this rank's arguments is unusable. Nothing is written.
        MismatchError: The ranks' names, shapes, dtypes or options differ, or another rank's argument is unusable. Also
            if a shard would be written into another shard: `sync_weights` does that rightly. Nothing is written.
    """
    if not isinstance(comm, Communicator):
        raise ArgumentError(f"broadcast_weights: comm is {comm!r}, expected a Communicator")
    with local_checks(comm):
        root = checked_rank("root", root, comm.world_size)
        aligned_bytes = checked_buffer_bytes(buffer_bytes)
        manifest = WeightManifest(model_or_mapping, receiving=comm.rank != root)
    on_root = agree_with_root(comm, manifest, root, aligned_bytes)
    if comm.world_size == 1:
        return

    specs = on_root.specs
    if on_root.ties:  # a tied tensor is sent once, under its first name
        specs = tuple(spec for spec in specs if spec[0] not in on_root.ties)
    batches = pack(specs, aligned_bytes)
    with torch.inference_mode():  # the one mode in which a server's inference tensors can be written too
        tensors = _local_tensors(manifest, on_root)
        nbytes = max((batch.nbytes for batch in batches), default=0)
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=comm.device)
        for batch in batches:
            if comm.rank == root:
                for in_buffer, in_tensors in _paired_views(batch, buffer, tensors):
                    private_api.copy_all(in_buffer, in_tensors)
            comm.broadcast(buffer[: batch.nbytes], root, stream=ordered_stream(comm))
            if comm.rank != root:
                for in_buffer, in_tensors in _paired_views(batch, buffer, tensors):
                    private_api.copy_all(in_tensors, in_buffer)
    internal.barrier_and_compare(comm, "broadcast_weights", "done")


def _local_tensors(manifest: WeightManifest, on_root: RootWeights) -> LocalTensors:
    root_ties = on_root.ties
    shards = {} if on_root.is_split else manifest.tp_shards  # a split root sends the very shards that we hold
    tensors: LocalTensors = defaultdict(list)
    for name, x in manifest.tensors.items():
        sent_name = root_ties.get(name, name)
        tied_name = manifest.ties.get(name)
        if tied_name is not None and root_ties.get(tied_name, tied_name) == sent_name:
            continue  # it is in the list already
        tensors[sent_name].append((as_copyable(x), shards.get(name)))
    return tensors


def _paired_views(
    batch: PackedBatch, buffer: Tensor, tensors: LocalTensors
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield pairs of lists: views of the buffer, and the views of this rank's tensors that have the same elements.

    torch copies a list in one kernel only if all of it is contiguous and of one dtype, so the lists are sorted by both.
    """
    for dtype, slices in batch.slices.items():
        typed_buffer = buffer.view(dtype)
        by_contiguity: dict[bool, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for packed in slices:
            packed_view = typed_buffer.as_strided(packed.shape, packed.strides, packed.offset)
            for x, shard in tensors[packed.name]:
                pairs: Iterable[tuple[Tensor, Tensor]] = ((packed_view, x),)
                if shard or packed.starts:
                    pairs = _overlaps(packed, packed_view, x, shard)
                for in_buffer, in_tensor in pairs:
                    buffer_views, tensor_views = by_contiguity[in_tensor.is_contiguous()]
                    buffer_views.append(in_buffer)
                    tensor_views.append(in_tensor)
        yield from by_contiguity.values()


def _overlaps(
    packed: PackedSlice, packed_view: Tensor, x: Tensor, shard: TPShard | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the elements that a packed slice has in common with x, as a view of each. x holds `shard`, or else all."""
    for dim, start in enumerate(packed.starts or ()):
        if shard is None or dim != shard.dim:
            x = x.narrow(dim, start, packed.shape[dim])
    if shard is None:
        yield packed_view, x
        return
    dim = shard.dim
    slice_start = packed.starts[dim] if packed.starts else 0
    slice_stop = slice_start + packed.shape[dim]
    local_start = 0  # where the range begins in x
    for start, stop in shard.ranges:
        low, high = max(start, slice_start), min(stop, slice_stop)
        if low < high:
            in_buffer = packed_view.narrow(dim, low - slice_start, high - low)
            yield in_buffer, x.narrow(dim, local_start + low - start, high - low)
        local_start += stop - start
