"""What one rank brings to `sync_weights`, and the description of it that the other ranks get."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...comm import internal
from ...errors import ArgumentError
from ..packing import bytes_of
from ..sharding.engine import ShardingEngine
from ..sharding.full_weights import local_state_dict
from ..sharding.layout import ShardSpec
from ..sharding.registry import engines, engines_of, shard_specs_of, tp_comm_of
from ..tp_shard import TPShard
from .tensors import by_plain_name, checked_identity, owners_of, require_writable

Names = Callable[[str], str | None] | Mapping[str, str | None]

_SAMPLE = slice(8)  # of each dimension


class Entry(NamedTuple):
    """One of a rank's tensors."""

    names: tuple[str, ...]  # as the receivers know it; several if it is tied
    dtype: torch.dtype
    spec: ShardSpec
    is_parameter: bool


class Inventory(NamedTuple):
    """All that the schedule depends on, of one rank's tensors. Their addresses and strides are no part of it."""

    entries: tuple[Entry, ...] | None  # None for a function, which takes whatever is sent
    left_out: tuple[str, ...] = ()  # by a sender's `names`
    is_renamed: bool = False

    def to_json(self) -> list[Any]:
        """What `from_json` takes."""
        entries = None if self.entries is None else list(map(_entry_to_json, self.entries))
        return [entries, self.left_out, self.is_renamed]

    @classmethod
    def from_json(cls, value: list[Any]) -> "Inventory":
        """Rebuild another rank's."""
        entries, left_out, is_renamed = value
        return cls(None if entries is None else tuple(map(_entry_from_json, entries)), tuple(left_out), is_renamed)


def _entry_to_json(entry: Entry) -> list[Any]:
    shape, tp_shard, start, stop = entry.spec
    tp = tp_shard and (tp_shard.dim, tp_shard.ranges)
    return [entry.names, str(entry.dtype), shape, tp, start, stop, entry.is_parameter]


def _entry_from_json(value: list[Any]) -> Entry:
    names, dtype, shape, tp, start, stop, is_parameter = value
    tp_shard = tp and TPShard(tuple(shape), tp[0], tuple(map(tuple, tp[1])))
    spec = ShardSpec(tuple(shape), tp_shard, start, stop)
    return Entry(tuple(names), dtype_named(dtype), spec, is_parameter)


def dtype_named(text: str) -> torch.dtype:
    """The reverse of `str(dtype)`."""
    return getattr(torch, text.removeprefix("torch."))  # type: ignore[no-any-return]


@functools.lru_cache(8)
def digest_of(inventory: Inventory) -> str:
    """A short text that is equal only for equal inventories."""
    return hashlib.sha256(repr(inventory.to_json()).encode()).hexdigest()[:32]


class LocalWeights:
    """A rank's module or mapping, checked. Every sync makes one anew, so that it never uses a tensor that was replaced.

    Attributes:
        tensors: By the receivers' names.
        inventory: Their description.
        engines: Those of the sharded models that they are from.
    """

    def __init__(self, weights: object, names: Names | None, *, receiving: bool) -> None:
        state = weights
        if isinstance(weights, nn.Module):
            for engine in engines:
                if engine.model in weights.modules() or weights in engine.model.modules():
                    engine.ensure_idle("the model is sharded")
            state = local_state_dict(weights)
            if receiving:
                require_writable(weights, state)
        state = by_plain_name(state)
        new_names = _new_names(state, names)
        kept = {name: x for name, x in state.items() if name in new_names}
        tied_names: dict[object, list[str]] = {}
        for name, x in kept.items():
            tied_names.setdefault(checked_identity(name, x, receiving) or id(x), []).append(name)

        if isinstance(weights, nn.Module):
            specs = shard_specs_of(weights)
            owners = {weights: {name: specs[x] for name, x in kept.items() if x in specs}}
        else:
            owners = owners_of(kept)
        shards = {name: spec for of_model in owners.values() for name, spec in of_model.items()}

        entries = []
        for tied in tied_names.values():
            x = kept[tied[0]]
            spec = shards.get(tied[0]) or ShardSpec.of(x)
            entries.append(Entry(tuple(new_names[name] for name in tied), x.dtype, spec, isinstance(x, nn.Parameter)))
        left_out = tuple(name for name in state if name not in kept)
        is_renamed = any(name != new_name for name, new_name in new_names.items())
        self.inventory = Inventory(tuple(entries), left_out, is_renamed)
        self.tensors: dict[str, Tensor] = {new_names[name]: x for name, x in kept.items()}
        self.engines: list[ShardingEngine] = engines_of(x for model in owners for x in model.parameters())
        self._tp_comms = [comm for model in owners if (comm := tp_comm_of(model))]
        self._unowned = [] if isinstance(weights, nn.Module) else [new_names[name] for name in kept.keys() - shards]
        self._receiving = receiving

    def wait_for_model(self) -> None:
        """Wait for the model's own calls and replays. If those have failed, a sender raises: it may hold garbage."""
        comms = [*self._tp_comms, *(comm for engine in self.engines for comm in engine.comms.distinct)]
        for comm in dict.fromkeys(comms):
            if comm.failure and not self._receiving:
                raise comm.failure
            if internal.is_running(comm) and not comm.disabled:
                comm.synchronize()

    def fingerprints(self) -> dict[str, int]:
        """A checksum of a corner of each tensor in a mapping that is not known as a shard, and so passes for whole."""
        corners = [bytes_of(self.tensors[name][(_SAMPLE,) * self.tensors[name].ndim]) for name in self._unowned]
        if not corners:
            return {}
        on_cpu = torch.cat([corner.to(corners[0].device) for corner in corners]).cpu()
        parts = on_cpu.split([len(corner) for corner in corners])
        return {name: zlib.crc32(bytes(part.tolist())) for name, part in zip(self._unowned, parts, strict=True)}


def _new_names(state: Mapping[str, Any], names: Names | None) -> dict[str, str]:
    """The receivers' name for each tensor that is sent."""
    if names is None:
        return {name: name for name in state}
    if isinstance(names, Mapping):
        if unknown := [name for name in names if name not in state]:
            raise ArgumentError(f"names has {unknown[0]!r}, which the model does not")
        new_names = {name: names.get(name, name) for name in state}
    else:
        new_names = {name: names(name) for name in state}

    old_names: dict[str, str] = {}
    for name, new_name in new_names.items():
        if new_name is None:
            continue
        if not isinstance(new_name, str):
            raise ArgumentError(f"names gives {new_name!r} for {name}, expected a name, or None to leave it out")
        other = old_names.setdefault(new_name, name)
        if state[other] is not state[name]:
            raise ArgumentError(f"names gives {new_name} for both {other} and {name}; a function can fuse them")
    return {name: new_name for new_name, name in old_names.items()}
