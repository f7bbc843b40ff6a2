"""Stand-ins for compiled packages that the engines import and the tests never call."""

import sys
import types
from importlib.machinery import ModuleSpec


class Absent(types.ModuleType):
    """A module, or anything in one. It has every public name, and calling any of them is an error."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise RuntimeError(f"{self.__name__} is a stub, and cannot be called")


class Importer:
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def stub(*packages):
    """From now on these import as `Absent`, with all their submodules, even if they are installed."""
    sys.meta_path.insert(0, Importer(packages))
