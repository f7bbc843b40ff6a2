"""Hooking a module when the engine imports it. To import it sooner could be slow, fail, or initialise CUDA."""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from ...errors import Error
from .hooks import Engine

_hooks: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)  # by module


def after_import(engine: Engine, module: str, hook: Callable[[], None]) -> None:
    """Call the hook now if the module has been imported, and otherwise before its first importer gets it."""
    if module in sys.modules:
        hook()
        return
    package, *names = module.split(".")
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    if not any(Path(folder, *names).with_suffix(".py").is_file() for folder in folders or ()):
        raise engine.changed(f"{module} was not found")
    if not _hooks:
        sys.meta_path.insert(0, _Finder())
    _hooks[module].append(hook)


def replace_everywhere(engine: Engine, path: str, value: object) -> None:
    """Replace a module's class or function, also in the modules that have already imported it by name."""
    original, name = engine.find(path), path.partition(":")[2]
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get(name) is original:
            setattr(module, name, value)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _hooks else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            try:
                for hook in _hooks[name]:
                    hook()
            except Error as error:  # the engine catches Exception around many of its imports
                raise SystemExit(f"pynccl_lite: {error}") from error

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec
