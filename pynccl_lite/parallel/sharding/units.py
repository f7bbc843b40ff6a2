"""Which modules are units, and which parameters each one owns."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ...errors import ArgumentError
from ..plans import paths_matching

Units = Iterable[type[nn.Module] | str | tuple[str, bool]] | type[nn.Module] | str | None


def find_units(model: nn.Module, units: Units, reshard: bool) -> dict[nn.Module, bool]:
    """The root first, then the others as they stand in the model, each with its `reshard_after_forward`."""
    chosen = dict.fromkeys(_found_alone(model), reshard) if units is None else dict(_named(model, units, reshard))
    for module in model.modules():  # hooks belong outside what `torch.compile` has wrapped
        if (inner := getattr(module, "_orig_mod", None)) in chosen:
            chosen[module] = chosen.pop(inner)
    # The root is needed again as soon as its forward pass is over.
    return {model: chosen.pop(model, False)} | {each: chosen[each] for each in model.modules() if each in chosen}


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _found_alone(model: nn.Module) -> list[nn.Module]:
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [module for module in model.modules() if type(module).__name__ in names and module is not model]
    return blocks or list(_items(model))


def _items(module: nn.Module) -> Iterator[nn.Module]:
    """Those of the outermost lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and _is_callable(child):
            yield child
        elif not isinstance(child, nn.ModuleDict):  # torch keeps parametrizations in one, which are no layers
            yield from _items(child)


def _named(model: nn.Module, units: Any, reshard: bool) -> Iterator[tuple[nn.Module, bool]]:
    entries = units.items() if isinstance(units, dict) else [units] if isinstance(units, type | str) else units
    if not isinstance(entries, Iterable):
        raise ArgumentError(f"units is {units!r}, expected a list")
    paths = dict(model.named_modules(remove_duplicate=False))
    for entry in entries:
        found: list[Any]
        match entry:
            case type():
                found, own = [module for module in paths.values() if isinstance(module, entry)], reshard
            case str():
                kinds = {module: [kind.__name__ for kind in type(module).__mro__] for module in paths.values()}
                found, own = [module for module, names in kinds.items() if entry in names], reshard
            case (str(pattern), bool(own)):
                found = [paths[path] for path in paths_matching(pattern, paths)]
            case _:
                expected = "a class, a class name, or a pair of a module path and reshard_after_forward"
                raise ArgumentError(f"units has {entry!r:.80}, expected {expected}")
        if not found:
            classes = ", ".join(dict.fromkeys(type(module).__name__ for module in paths.values()))
            raise ArgumentError(f"units has {entry!r}, which matches no module. The model's classes are {classes}")
        if odd := next((module for module in found if not _is_callable(module)), None):
            raise ArgumentError(f"units has {entry!r}, but a {type(odd).__name__} is never called; name its items")
        yield from ((module, own) for module in found)


def members(unit: nn.Module, units: Iterable[nn.Module]) -> list[nn.Module]:
    """Its modules that are in no unit within it, children before their parent."""
    found: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if child not in units:
                visit(child)
        found[module] = None

    visit(unit)
    return list(found)


def owned_parameters(model: nn.Module, units: dict[nn.Module, bool]) -> dict[nn.Module, list[nn.Parameter]]:
    """One that two units use goes to the root."""
    owners: dict[nn.Parameter, nn.Module] = {}
    for unit in units:
        for module in members(unit, units):
            for parameter in module.parameters(recurse=False):
                if owners.setdefault(parameter, unit) is not unit:
                    owners[parameter] = model
    owned: dict[nn.Module, list[nn.Parameter]] = {unit: [] for unit in units}
    for parameter in model.parameters():
        owned[owners[parameter]].append(parameter)
    return owned
