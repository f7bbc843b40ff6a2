"""Pairing the senders' tensors with the receivers'. Every rank does it for all, and so all raise alike."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..packing import Shape, cast_dtype
from ..sharding.layout import ShardSpec
from ..sharding.resharding import Rectangle, Subarray, subarrays_of, without_overlaps
from .inventory import Entry, Inventory
from .mismatch import raise_mismatch, summarize

COPY_ADVICE = "If it is a copy of a shard, pass the model itself, with dtype= and names="

Replicas = list[tuple[int, Subarray]]  # the ranks that can send a rectangle, each with its subarray that has it


class Source(NamedTuple):
    """A whole tensor on the senders' side."""

    names: list[str]  # several if it is tied
    dtype: torch.dtype
    shape: Shape
    parts: list[tuple[Rectangle, Replicas]]  # which have each element once


class Match(NamedTuple):
    """What is sent, and where it goes."""

    sources: dict[str, Source]  # by their first name, in the senders' order
    targets: dict[int, dict[str, list[Entry]]]  # by receiver and source: the tensors that get it, in the dtype to send
    functions: list[int]  # the receivers that take whole tensors


def match(inventories: Sequence[Inventory], senders: Sequence[int], dtype: torch.dtype | None) -> Match:
    """Pair the tensors of these inventories, which are by rank.

    Raises:
        MismatchError: The senders do not fit each other, or a receiver does not fit them.
    """
    sources = _sources({rank: inventories[rank] for rank in senders})
    if not sources:
        raise_if_any({rank: ["it has no tensor to send, or names leaves them all out"] for rank in senders})
    functions = [rank for rank, inventory in enumerate(inventories) if inventory.entries is None]
    if functions:  # any other receiver would find the shape wrong
        suspects = {rank: name for rank in senders if (name := inventories[rank].suspected_copy)}
        raise_if_any({rank: [f"{name} has a shard's name and shape. {COPY_ADVICE}"] for rank, name in suspects.items()})
    left_out = {each for rank in senders for each in inventories[rank].left_out}
    is_renamed = any(inventories[rank].is_renamed for rank in senders)

    @functools.cache  # for replicas
    def fit(entries: tuple[Entry, ...] | None) -> tuple[dict[str, list[Entry]], list[str]]:
        if entries is None:
            return {name: [_whole(source, dtype)] for name, source in sources.items()}, []
        targets, problems = _targets(entries, sources, dtype)
        written = {entry for of_source in targets.values() for entry in of_source}
        unwritten = [entry for entry in entries if entry not in written]
        return targets, [*problems, *_unexpected(unwritten, left_out, is_renamed)]

    fits = {rank: fit(inventory.entries) for rank, inventory in enumerate(inventories) if rank not in senders}
    raise_if_any({rank: problems for rank, (_, problems) in fits.items()})
    return Match(sources, {rank: targets for rank, (targets, _) in fits.items()}, functions)


def _unexpected(unwritten: list[Entry], left_out: set[tuple[str, Shape]], is_renamed: bool) -> Iterator[str]:
    """A receiver's tensor may get nothing only if it was left out. Under new names, only its shape can tell."""
    names = {name for name, _ in left_out}
    shapes = Counter(shape for _, shape in left_out if is_renamed)
    for entry in unwritten:
        shapes[entry.spec.full_shape] -= 1
        if names.isdisjoint(entry.names) and shapes[entry.spec.full_shape] < 0:
            hint = ", nor was it left out; to keep it, pass a mapping without it" if left_out else ""
            yield f"{entry.names[0]} is on no sender{hint}"


def raise_if_any(problems_by_rank: dict[int, list[str]]) -> None:
    """Raise a MismatchError that lists the first few problems of the first few ranks that have any."""
    raise_mismatch("sync_weights", {rank: summarize(problems) for rank, problems in problems_by_rank.items()})


def _sources(inventories: dict[int, Inventory]) -> dict[str, Source]:
    """Put the senders' shards together. Senders may have different names, as the stages of a pipeline do."""
    holders: dict[str, list[tuple[int, Entry]]] = {}
    first_names: dict[str, str] = {}
    for rank, inventory in inventories.items():
        for entry in inventory.entries or ():
            first_name = next((first_names[name] for name in entry.names if name in holders), entry.names[0])
            for name in entry.names:
                first_names.setdefault(name, first_name)
                holders.setdefault(name, []).append((rank, entry))

    sources: dict[str, Source] = {}
    problems: dict[int, list[str]] = {rank: [] for rank in inventories}
    for name, first_name in first_names.items():
        if name != first_name:
            sources[first_name].names.append(name)
            continue
        first_rank, first = holders[name][0]
        shape = first.spec.full_shape
        sources[name] = source = Source([name], first.dtype, shape, [])
        differing = [(rank, entry) for rank, entry in holders[name] if _describe(entry) != _describe(first)]
        for rank, entry in differing:
            problems[rank].append(f"{name} is {_describe(entry)}, and on rank {first_rank} {_describe(first)}")
        if differing:
            continue
        source.parts.extend(_parts(holders[name]))
        held = sum(math.prod(part_shape) for (_, part_shape), _ in source.parts)
        if held < math.prod(shape):
            problems[first_rank].append(
                f"the senders have only {held} of the {math.prod(shape)} elements of {name}; "
                "every rank that has a shard must be one"
            )
    raise_if_any(problems)
    return sources


def _describe(entry: Entry) -> str:
    return f"{entry.dtype} {entry.spec.full_shape}"


def _parts(holders: list[tuple[int, Entry]]) -> Iterator[tuple[Rectangle, Replicas]]:
    """Cut what these ranks hold into rectangles that do not overlap, so that no element is sent twice."""
    by_rectangle: dict[Rectangle, Replicas] = {}
    for rank, entry in holders:
        for subarray in subarrays_of(entry.spec):
            replicas = by_rectangle.setdefault(subarray.rectangle, [])
            if entry.is_parameter or not replicas:  # buffers can differ between replicas, so the first one's count
                replicas.append((rank, subarray))
    for rectangle, part in without_overlaps(by_rectangle):
        yield part, by_rectangle[rectangle]


def _whole(source: Source, dtype: torch.dtype | None) -> Entry:
    spec = ShardSpec(source.shape, None, 0, math.prod(source.shape))
    return Entry(tuple(source.names), cast_dtype(source.dtype, dtype), spec, is_parameter=False)


def _targets(
    entries: Sequence[Entry], sources: dict[str, Source], dtype: torch.dtype | None
) -> tuple[dict[str, list[Entry]], list[str]]:
    """A receiver's tensors by the source of each, and what does not fit."""
    source_names = {name: first_name for first_name, source in sources.items() for name in source.names}
    # A model in bfloat16 may keep some tensors in float32, such as a router's. Those lose no precision.
    has_dtype = any(entry.dtype == dtype for entry in entries)
    targets: dict[str, list[Entry]] = {}
    problems = []
    for entry in entries:
        found = list(dict.fromkeys(source_names[name] for name in entry.names if name in source_names))
        if len(found) > 1:
            problems.append(
                f"{' and '.join(found)} are tied, and on the senders they are not; leave one out with names"
            )
        for name in found:
            source = sources[name]
            sent_dtype = cast_dtype(source.dtype, dtype)
            fits = entry.dtype == sent_dtype or (
                has_dtype and entry.dtype in (source.dtype, cast_dtype(source.dtype, torch.float32))
            )
            if not fits or entry.spec.full_shape != source.shape:
                can_cast = cast_dtype(source.dtype, entry.dtype) == entry.dtype
                hint = "; dtype= casts it" if can_cast and not (fits or dtype) else ""
                problems.append(f"{name} is {_describe(entry)}, and is sent as {sent_dtype} {source.shape}{hint}")
            targets.setdefault(name, []).append(entry)
    problems += [f"{name} is missing" for name in sources if name not in targets]
    return targets, problems
