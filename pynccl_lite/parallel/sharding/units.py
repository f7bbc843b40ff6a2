"""Which modules are units, and which parameters each one owns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...errors import ArgumentError
from ..plans import paths_matching
from .bucket import Bucket

Units = Iterable[type[nn.Module] | str | tuple[str, bool]] | type[nn.Module] | str | None  # as `shard` takes them

_TINY_BYTES = 2**20  # up to which a unit's hooks take the host longer than its collectives take a GPU


@dataclass(eq=False)
class Unit:
    """A module whose parameters are gathered and reduced together. The model itself is the root unit."""

    buckets: list[Bucket]
    reshard_after_forward: bool
    active_passes: int = 0  # the forward and backward passes that are inside it now
    next_in_forward: "Unit | None" = None  # the unit that followed it last time, and so the one to prefetch
    is_gathered: bool = False  # at stage 3: whether its buckets are, or their gather has been started

    def __post_init__(self) -> None:
        self.nbytes = sum(bucket.unsharded_bytes for bucket in self.buckets)
        self.is_trainable = any(bucket.key.trainable for bucket in self.buckets)

    def replaced_name(self) -> str | None:
        """The name of a parameter whose module holds another than we last put there, if there is one."""
        for bucket in self.buckets:
            if name := bucket.replaced_name(in_pass=self.active_passes > 0):
                return name
        return None

    def following_in_forward(self) -> Iterator["Unit"]:
        """The units that followed it last time. This never ends if one of them ran twice."""
        unit = self.next_in_forward
        while unit:
            yield unit
            unit = unit.next_in_forward


def join_with_root(units: list[Unit], join_bytes: int) -> dict[Unit, Unit]:
    """For each unit, the one that it runs as. Tiny units run as part of the root, and so need no hooks.

    They keep their buckets. If they do not all fit one collective, none does, so that their reductions still overlap.
    """
    root, *others = units
    tiny = [unit for unit in others if unit.nbytes <= min(_TINY_BYTES, join_bytes // 2)]
    if not join_bytes or sum(unit.nbytes for unit in tiny) > join_bytes:
        tiny = []
    joined = Unit([bucket for unit in (root, *tiny) for bucket in unit.buckets], root.reshard_after_forward)
    return {unit: unit for unit in units} | dict.fromkeys((root, *tiny), joined)


def find_units(model: nn.Module, units: Units, reshard_after_forward: bool) -> dict[nn.Module, bool]:
    """The root, and then the other units in the model's order, each with its own `reshard_after_forward`.

    Raises:
        ArgumentError: An entry of `units` is malformed, or matches no module that can be called.
    """
    if units is None:
        chosen = dict.fromkeys(_default_units(model), reshard_after_forward)
    else:
        chosen = dict(_named_units(model, units, reshard_after_forward))
    # Hooks belong outside what `torch.compile` has wrapped, so its wrapper takes the module's place.
    for module in model.modules():
        wrapped = getattr(module, "_orig_mod", None)
        if wrapped in chosen:
            chosen[module] = chosen.pop(wrapped)
    # By default the root is not resharded, because it is needed again as soon as its forward pass is over.
    root = {model: chosen.pop(model, False)}
    return root | {module: chosen[module] for module in model.modules() if module in chosen}


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _default_units(model: nn.Module) -> list[nn.Module]:
    """The blocks that a Hugging Face model names, or else the items of the outermost lists."""
    class_names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [module for module in model.modules() if type(module).__name__ in class_names and module is not model]
    return blocks or list(_outermost_list_items(model))


def _outermost_list_items(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and _has_forward(child):
            yield child
        elif not isinstance(child, nn.ModuleDict):  # torch keeps parametrizations in one, and those are no layers
            yield from _outermost_list_items(child)


def _named_units(model: nn.Module, units: Any, default_reshard: bool) -> Iterator[tuple[nn.Module, bool]]:
    entries = units
    if isinstance(units, dict):
        entries = units.items()
    elif isinstance(units, type | str):
        entries = [units]
    if not isinstance(entries, Iterable):
        raise ArgumentError(f"units is {units!r}, expected a list")
    by_path = dict(model.named_modules(remove_duplicate=False))
    for entry in entries:
        found: list[Any]
        reshard = default_reshard
        match entry:
            case type():
                found = [module for module in by_path.values() if isinstance(module, entry)]
            case str():
                found = [module for module in by_path.values() if entry in _class_names(module)]
            case (str(pattern), bool(reshard)):
                found = [by_path[path] for path in paths_matching(pattern, by_path)]
            case _:
                expected = "a class, a class name, or a pair of a module path and reshard_after_forward"
                raise ArgumentError(f"units has {entry!r:.80}, expected {expected}")
        if not found:
            classes = ", ".join(dict.fromkeys(type(module).__name__ for module in by_path.values()))
            raise ArgumentError(f"units has {entry!r}, which matches no module. The model's classes are {classes}")
        container = next((module for module in found if not _has_forward(module)), None)
        if container:
            name = type(container).__name__
            raise ArgumentError(f"units has {entry!r}, but a {name} is never called; name its items")
        for module in found:
            yield module, reshard


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def owned_modules(unit: nn.Module, units: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules of a unit that belong to no unit within it. Children come before their parent, as in `apply`."""
    found: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if child not in units:
                visit(child)
        found[module] = None

    visit(unit)
    return list(found)


def owned_parameters(model: nn.Module, units: dict[nn.Module, bool]) -> dict[nn.Module, list[nn.Parameter]]:
    """The parameters of each unit. A parameter that two units use goes to the root."""
    owners: dict[nn.Parameter, nn.Module] = {}
    for unit in units:
        for module in owned_modules(unit, units):
            for parameter in module.parameters(recurse=False):
                if owners.setdefault(parameter, unit) is not unit:
                    owners[parameter] = model
    owned: dict[nn.Module, list[nn.Parameter]] = {unit: [] for unit in units}
    for parameter in model.parameters():
        owned[owners[parameter]].append(parameter)
    return owned
