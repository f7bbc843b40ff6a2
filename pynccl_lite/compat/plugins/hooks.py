"""Reaching into an engine. Every name and parameter that we rely on is checked, so a changed engine is refused."""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import Error
from . import VARIABLE


class Engine(NamedTuple):
    """An installed engine. A path such as "vllm.v1.worker.gpu_worker:Worker.load_model" names a place in it."""

    name: str  # for messages
    package: str
    supported: str  # the version that the plugin was written for

    def __str__(self) -> str:
        try:
            return f"{self.name} {importlib.metadata.version(self.package)}"
        except importlib.metadata.PackageNotFoundError:  # a checkout on the path
            return self.name

    def changed(self, problem: str) -> Error:
        """The error for an engine that is not as the plugin expects."""
        return Error(
            f"the plugin cannot hook into {self}: {problem}. It was written for {self.name} {self.supported}. "
            f"Install that, or unset {VARIABLE}."
        )

    def find(self, path: str, *parameters: str) -> Any:
        """The object at the path. If it is a function or a class, it must take parameters of these names."""
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self.changed(f"{path} was not found ({error})") from error
        for name in parameters:
            if name not in inspect.signature(found).parameters:
                raise self.changed(f"{path} has no parameter {name!r}")
        return found

    def replace(self, path: str, value: object) -> None:
        """Put a value in place of what is there. Modules that have imported the old one by name keep it."""
        self.find(path)
        module, _, attributes = path.partition(":")
        owner, _, name = attributes.rpartition(".")
        setattr(self.find(f"{module}:{owner}"), name, value)

    def wrap(self, path: str, around: Callable[..., Any], *parameters: str) -> None:
        """Have a function's or a method's callers call `around(original, *args, **kwargs)` instead."""
        original = self.find(path, *parameters)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.replace(path, wrapper)

    def require_drop_in(self, path: str, ours: type) -> None:
        """Check that our class has each public method of theirs, with their parameters first and in their order."""
        for name, theirs in inspect.getmembers(self.find(path), inspect.isroutine):
            if name.startswith("_") and name != "__init__":
                continue
            if not hasattr(ours, name):
                raise self.changed(f"{path} has a method {name} that ours lacks")
            expected = list(inspect.signature(theirs).parameters)
            if list(inspect.signature(getattr(ours, name)).parameters)[: len(expected)] != expected:
                raise self.changed(f"{path}.{name} takes ({', '.join(expected)}), unlike ours")
