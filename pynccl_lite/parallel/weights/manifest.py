"""The tensors that each rank brings to `broadcast_weights`, and the check that they fit the root's."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...comm import Communicator, agreement, internal
from ...errors import ArgumentError
from ..packing import TensorSpecs, bytes_of
from ..sharding.layout import ShardSpec
from ..tp_shard import TPShard, tp_shards_of
from .mismatch import digest, raise_mismatch, summarize
from .shards import LiveShards
from .tensors import by_plain_name, checked_identity, require_writable


class WeightManifest:
    """One rank's tensors, checked and sorted by name. Every sync makes one anew, so it must be cheap.

    Attributes:
        tensors: The tensors by name.
        ties: For each name whose tensor also has an earlier name, the first such name.
        tp_shards: By name, the shards of the tensors that tensor parallelism has split.
        shards_in_mapping: By name, digests of the shards that a mapping's tensor is, or on the root may be a copy of.
    """

    def __init__(self, weights: object, *, receiving: bool) -> None:
        shards: dict[Tensor, TPShard] = {}
        state = weights
        if isinstance(weights, nn.Module):
            shards, state = tp_shards_of(weights), weights.state_dict(keep_vars=True)
            if receiving:
                require_writable(weights, state)
        renamed = by_plain_name(state)
        self.tensors: dict[str, Tensor] = {name: renamed[name] for name in sorted(renamed)}

        self.ties: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name, x in self.tensors.items():
            identity = checked_identity(name, x, receiving)
            if identity and first_names.setdefault(identity, name) != name:
                self.ties[name] = first_names[identity]

        self.tp_shards: dict[str, TPShard] = {}
        if shards:
            self.tp_shards = {name: shards[x] for name, x in self.tensors.items() if x in shards}

        self.shards_in_mapping = {} if isinstance(weights, nn.Module) else _shards_in(self.tensors, receiving)

    def specs(self, *, full: bool = True) -> TensorSpecs:
        """Describe the tensors. With `full`, their shapes are those from before any tensor-parallel split."""
        full_shapes = {name: shard.full_shape for name, shard in self.tp_shards.items()} if full else {}
        return tuple([(name, x.dtype, full_shapes.get(name) or x.shape) for name, x in self.tensors.items()])


class RootWeights(NamedTuple):
    """What all ranks know of the root's tensors once they have agreed."""

    specs: TensorSpecs
    ties: dict[str, str]
    is_split: bool  # whether it holds tensor-parallel shards


def _shards_in(tensors: dict[str, Tensor], receiving: bool) -> dict[str, list[str]]:
    live, found = LiveShards(tensors), {}
    suspects: dict[object, set[ShardSpec]] = {}  # by shape
    for name, x in tensors.items():
        if shard := live.find(x):
            specs = {shard.spec} - {ShardSpec.of(x)}
        elif receiving or not x.numel():  # what is written into a copy harms no model
            continue
        else:
            if x.shape not in suspects:
                suspects[x.shape] = {shard.spec for shard in live.of_same_shape(x)}
            specs = suspects[x.shape]
        if specs:
            found[name] = sorted(map(digest, specs))
    return found


@contextmanager
def local_checks(comm: Communicator) -> Iterator[None]:
    """Wrap a rank's checks of its own arguments, just before `agree_with_root`.

    If they fail, this rank still makes the two collectives with which the others begin `agree_with_root`.
    """
    with agreement.local_checks(comm, "broadcast_weights"):
        try:
            yield
        except ArgumentError:
            internal.barrier_and_compare(comm, "broadcast_weights", f"refused by {comm.rank}")
            raise


def agree_with_root(comm: Communicator, manifest: WeightManifest, root: int, buffer_bytes: int) -> RootWeights:
    """Check that every rank can take what the root has, or raise a MismatchError on all."""
    specs = manifest.specs()
    summary: dict[str, Any] = {
        "settings": {"root": root, "buffer_bytes": buffer_bytes},
        "specs": _digest_of_specs(specs),
        "ties": manifest.ties,
        "shards_in_mapping": manifest.shards_in_mapping,
    }
    # Nearly always the summaries are alike, and one barrier shows that. A root that is split makes its digest differ
    # on purpose, because then the ranks' shards must be compared too.
    is_split_root = comm.rank == root and bool(manifest.tp_shards)
    if internal.barrier_and_compare(comm, "broadcast_weights", digest([summary, is_split_root])):
        return RootWeights(specs, manifest.ties, is_split=False)

    summary["shares"] = digest(sorted(manifest.tp_shards.items())) if manifest.tp_shards else None
    summaries, refusals = agreement.gather(comm, summary)
    _raise_if_any(refusals)
    _require_same(summaries, "settings", 0, "it has {own}, and rank 0 has {other}")
    _require_same_shards([each["shards_in_mapping"] for each in summaries], root)
    if any(each["specs"] != summaries[root]["specs"] for each in summaries):
        _raise_differences(comm, specs, root)
    is_split = summaries[root]["shares"] is not None
    if is_split:
        _require_same(summaries, "shares", root, "the root holds a tensor-parallel share, and not the one needed here")
    _check_ties(comm, manifest, [each["ties"] for each in summaries], root)
    return RootWeights(manifest.specs(full=not is_split), summaries[root]["ties"], is_split)


def _require_same(summaries: list[dict[str, Any]], key: str, reference_rank: int, template: str) -> None:
    values = [summary[key] for summary in summaries]
    other = values[reference_rank]
    _raise_if_any({rank: template.format(own=own, other=other) for rank, own in enumerate(values) if own != other})


def _require_same_shards(shards_by_rank: list[dict[str, list[str]]], root: int) -> None:
    """Every rank gets the same bytes, so those that hold a tensor as a shard must all hold the same one."""
    last_seen = {name: (root, shards) for name, shards in shards_by_rank[root].items()}
    problems: dict[int, str] = {}
    for rank, shards_by_name in enumerate(shards_by_rank):
        for name, shards in shards_by_name.items():
            other, expected = last_seen.get(name, (rank, shards))
            if set(shards).isdisjoint(expected):
                holder = "the root" if other == root else f"rank {other}"
                problem = f"{holder} holds a tensor-parallel share or a shard of {name}, and not the one needed here"
                problems.setdefault(rank, f"{problem}; sync_weights sends each rank its own")
            elif rank != root:
                last_seen[name] = rank, shards
    _raise_if_any(problems)


def _raise_differences(comm: Communicator, specs: TensorSpecs, root: int) -> None:
    """Each rank compares its tensors with the root's, and all raise with what was found."""
    described = {name: f"{dtype} {tuple(shape)}" for name, dtype, shape in specs}
    differences = list(_differences(described, comm.broadcast_json(described, root)))
    _raise_if_any(agreement.gather_problems(comm, summarize(differences)))


def _differences(local: dict[str, str], on_root: dict[str, str]) -> Iterator[str]:
    for name in sorted(local.keys() | on_root.keys()):
        if name not in local:
            yield f"{name} is missing"
        elif name not in on_root:
            yield f"{name} is not on the root"
        elif local[name] != on_root[name]:
            yield f"{name} is {local[name]}, and on the root {on_root[name]}"


def _check_ties(comm: Communicator, manifest: WeightManifest, ties_by_rank: list[dict[str, str]], root: int) -> None:
    """Where a receiver ties two tensors that the root does not, the root's two must have equal values."""
    root_ties = ties_by_rank[root]
    untied_on_root = [
        (rank, name, other)
        for rank, ties in enumerate(ties_by_rank)
        for name, other in ties.items()
        if root_ties.get(name, name) != root_ties.get(other, other)
    ]
    if not untied_on_root:
        return
    problems = []
    if comm.rank == root:
        for rank, name, other in untied_on_root:
            if not _same_bits(manifest.tensors[name], manifest.tensors[other]):
                problems.append((rank, f"{name} is tied to {other}, and on the root their values differ"))
    _raise_if_any(dict(comm.broadcast_json(problems, root)))


def _same_bits(x: Tensor, y: Tensor) -> bool:
    """Unlike `torch.equal`, it finds a NaN equal to its copy."""
    return torch.equal(bytes_of(x), bytes_of(y.to(x.device)))


def _raise_if_any(problems: dict[int, str]) -> None:
    raise_mismatch("broadcast_weights", problems)


@functools.lru_cache(4)
def _digest_of_specs(specs: TensorSpecs) -> str:
    return digest([(name, dtype, tuple(shape)) for name, dtype, shape in specs])
