"""`sync_weights`: from the ranks that hold a model in one layout to those that hold it in another."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Communicator, agreement, internal
from ...comm.arguments import checked_rank
from ...errors import ArgumentError, Error, name_ranks
from ..packing import checked_buffer_bytes, checked_cast
from . import transfer
from .inventory import Inventory, LocalWeights, Names, digest_of, dtype_named
from .matching import match, raise_if_any
from .schedule import Schedule, make_schedule
from .transfer import LoadFunction

_MAX_SCHEDULES = 16  # for a communicator

# The key has every rank's digest, and all ranks add and drop alike. So either all find a schedule here, or none does.
_schedules: "weakref.WeakKeyDictionary[Communicator, dict[object, Schedule]]" = weakref.WeakKeyDictionary()


def sync_weights(
    model: nn.Module | Mapping[str, Tensor] | LoadFunction,
    comm: Communicator,
    *,
    senders: int | Iterable[int],
    dtype: torch.dtype | None = None,
    names: Names | None = None,
    buffer_bytes: int = 2**27,
) -> None:
    """Write the senders' weights into the other ranks', whatever the two layouts, and return when all are in place.

    Each receiver gets only what it keeps, from the ranks that hold it. Addresses stay, so graphs see the new weights.

    Args:
        model: A module, sharded or split in any way, for its `state_dict()`; or tensors by name. On a receiver it may
            be a function, which is called with lists of (name, whole tensor) and may keep them.
        comm: The senders and the receivers. Every rank of it calls this.
        senders: The ranks that together hold the weights. All others receive.
        dtype: What to cast floating-point tensors to on the way. Receivers may leave it out.
        names: On the senders, a function from each name to the receivers' name, or to None to leave the tensor out.
            A mapping does the same for the names that it has.
        buffer_bytes: The size of each of the two buffers that a rank uses, on the communicator's device.

    Raises:
        ArgumentError: One of this rank's arguments is unusable. Nothing is written.
        MismatchError: The ranks' names, shapes, dtypes or options differ, or another rank's argument is unusable.
            Nothing is written.
        Error: A receiver's function raised. That rank raises the function's own error, and the others are in sync.
    """
    if not isinstance(comm, Communicator):
        raise ArgumentError(f"sync_weights: comm is {comm!r}, expected a Communicator")
    try:
        ranks = _checked_senders(senders, comm.world_size)
        dtype, buffer_bytes = checked_cast("dtype", dtype), checked_buffer_bytes(buffer_bytes)
        is_sender = comm.rank in ranks
        local = _local_weights(model, names, is_sender)
        fingerprints = local.fingerprints() if local and is_sender and len(ranks) > 1 else {}
    except Exception as error:  # also one from `names`, or from the model's own communicators
        agreement.refuse(comm, f"{type(error).__name__}: {error}")
        if isinstance(error, ArgumentError):
            raise ArgumentError(f"sync_weights: {error}") from None
        raise
    inventory = local.inventory if local else Inventory(None)
    summary = {
        "senders": ranks,
        "buffer_bytes": buffer_bytes,
        "dtype": dtype and str(dtype),
        "names": names is not None,
    }
    summaries, refusals = agreement.gather(comm, summary | {"digest": digest_of(inventory), "samples": fingerprints})
    raise_if_any({rank: [refusal] for rank, refusal in refusals.items()})
    _require_same_options(summaries)
    _require_equal_replicas(summaries)
    schedule = _schedule(comm, inventory, summaries)

    load_error = None
    try:
        if local is None:
            assert callable(model)
            load_error = transfer.receive_whole(comm, schedule, model, buffer_bytes)
        elif is_sender:
            transfer.send(comm, schedule, local.tensors)
        else:
            for engine in local.engines:
                engine.unsharder.invalidate(frozen_too=True)
            transfer.receive(comm, schedule, local.tensors)
    except BaseException as error:  # such as a lack of memory. The peers would wait, or take our next call for theirs.
        internal.fail_quietly(comm, error)
        raise
    _finish(comm, load_error)


def _checked_senders(senders: int | Iterable[int], world_size: int) -> list[int]:
    listed = senders if isinstance(senders, Iterable) else [senders]
    ranks = sorted({checked_rank("a sender", rank, world_size) for rank in listed})
    if not 0 < len(ranks) < world_size:
        raise ArgumentError(f"senders is {senders!r}, expected some of the {world_size} ranks, and others to receive")
    return ranks


def _local_weights(model: object, names: Names | None, is_sender: bool) -> LocalWeights | None:
    """None for a function."""
    if not (names is None or callable(names) or isinstance(names, Mapping)):
        raise ArgumentError(f"names is a {type(names).__name__}, expected a function or a mapping of names to names")
    if callable(model) and not isinstance(model, nn.Module | Mapping):
        if is_sender:
            raise ArgumentError("got a function, which only a receiver can give, but this rank is one of the senders")
        return None
    local = LocalWeights(model, names if is_sender else None, receiving=not is_sender)
    local.wait_for_model()
    return local


def _require_same_options(summaries: list[dict[str, Any]]) -> None:
    first = summaries[0]["senders"][0]
    expected = summaries[first]
    problems: dict[int, list[str]] = {rank: [] for rank in range(len(summaries))}
    for rank, summary in enumerate(summaries):
        for key in ("senders", "buffer_bytes", "dtype"):
            is_left_out = summary[key] is None and rank not in expected["senders"]
            if summary[key] != expected[key] and not is_left_out:
                problems[rank].append(f"{key} is {summary[key]}, and on rank {first} {expected[key]}")
        if summary["names"] and not expected["names"] and rank not in expected["senders"]:
            problems[rank].append(f"it has names, which only the senders apply, and rank {first} has none")
    raise_if_any(problems)


def _require_equal_replicas(summaries: list[dict[str, Any]]) -> None:
    """A copy of a shard looks like a whole tensor. But then the senders' values for it differ."""
    first_seen: dict[str, tuple[int, int]] = {}
    for rank, summary in enumerate(summaries):
        for name, fingerprint in summary["samples"].items():
            first, expected = first_seen.setdefault(name, (rank, fingerprint))
            if fingerprint != expected:
                advice = "If it is a copy of a shard, pass the model itself, with dtype= and names="
                raise_if_any({rank: [f"{name} has other values than on rank {first}. {advice}"]})


def _schedule(comm: Communicator, inventory: Inventory, summaries: list[dict[str, Any]]) -> Schedule:
    """This rank's schedule. The ranks exchange their inventories only for the first sync between two layouts."""
    senders = summaries[0]["senders"]
    buffer_bytes, dtype_name = summaries[senders[0]]["buffer_bytes"], summaries[senders[0]]["dtype"]
    digests = [summary["digest"] for summary in summaries]
    key = tuple(digests), tuple(senders), buffer_bytes, dtype_name
    known = _schedules.setdefault(comm, {})
    if key not in known:
        is_first_replica = digests.index(digests[comm.rank]) == comm.rank
        described = comm.all_gather_json(inventory.to_json() if is_first_replica else None)
        by_digest = {digest: Inventory.from_json(each) for digest, each in zip(digests, described, strict=True) if each}
        dtype = dtype_name and dtype_named(dtype_name)
        matched = match([by_digest[digest] for digest in digests], senders, dtype)
        known[key] = make_schedule(matched, comm.rank, buffer_bytes)
        if len(known) > _MAX_SCHEDULES:
            del known[next(iter(known))]
    return known[key]


def _finish(comm: Communicator, load_error: Exception | None) -> None:
    """Wait until every rank's weights are in place, and raise on all if a function could not load them."""
    own_problem = f"{type(load_error).__name__}: {load_error}" if load_error else ""
    if internal.barrier_and_compare(comm, "sync_weights", f"failed on {comm.rank}" if load_error else "done"):
        return
    problems = agreement.gather_problems(comm, own_problem)
    if load_error:
        raise load_error
    error = Error(f"sync_weights: the function on {name_ranks(list(problems))} raised {problems[min(problems)]}")
    raise agreement.due_to(problems, comm, error)
