"""`pynccl-lite doctor`: whether this machine can run a job, and if not, why."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from ...cluster.job import detect
from ...cluster.launch.placement import choose_ranks
from ...cuda import device_count
from ...errors import Error
from . import gpus, libraries, machine, trial, variables
from .checks import Check

__all__ = ["Check", "Examination"]


class Examination:
    """Its checks come one at a time, since the last can be slow. `facts` fills as they do."""

    def __init__(self, ranks: int | None, device: str | None, share_gpu: bool, timeout: float) -> None:
        self._wishes = ranks, device, share_gpu, timeout
        self._needs_a_gpu = device == "cuda" or share_gpu
        self._gpus = 0
        with suppress(Error):  # which has a check of its own
            self._gpus = device_count()
        self.is_first = True  # of a launcher's ranks
        with suppress(Error):
            self.is_first = detect().rank == 0
        self.facts: dict[str, Any] = {"gpus": [], "topology": [], "libnccl": [], "interfaces": [], "attempts": []}
        self.facts["smallest_setting"] = None

    def checks(self) -> Iterator[Check]:
        sections: dict[str, Callable[[], Iterable[Check]]] = {
            "GPUs": self._of_the_gpus,
            "libraries": self._of_the_libraries,
            "machine": self._of_the_machine,
            "variables": self._of_the_variables,
            "communication": self._of_communication,
        }
        for name, section in sections.items():
            try:
                yield from section()
            except Exception as error:  # a machine that needs a doctor breaks in ways that nobody has foreseen
                ours = isinstance(error, Error)
                yield Check(name, "failure", f"not checked: {error if ours else repr(error)}")

    def _of_the_gpus(self) -> Iterator[Check]:
        found = gpus.survey()
        self.facts |= {"gpus": found.gpus, "topology": found.links}
        yield from libraries.check_driver(found, needed=self._needs_a_gpu)
        yield from gpus.check_gpus(found)

    def _of_the_libraries(self) -> Iterator[Check]:
        self.facts["libnccl"] = libraries.find_copies()
        yield from libraries.check_copies(self.facts["libnccl"], gpus=self._gpus)

    def _of_the_machine(self) -> Iterator[Check]:
        yield from machine.check_job(self._gpus)
        self.facts["interfaces"] = machine.interfaces()
        yield from machine.check_machine(self.facts["interfaces"])

    def _of_the_variables(self) -> Iterator[Check]:
        none = libraries.Copy("", None, None, True, None)
        return variables.check_variables(next(iter(self.facts["libnccl"]), none), machine.interfaces())

    def _of_communication(self) -> Iterator[Check]:
        place = choose_ranks(*self._wishes, fewest=2)
        yield from trial.check_attempts(place, trial.search(place), self.facts["attempts"])
        self.facts["smallest_setting"] = trial.smallest_setting(self.facts["attempts"])

    def as_json(self, checks: list[Check]) -> Any:
        return _plain({"ok": all(check.status != "failure" for check in checks), "checks": checks, **self.facts})


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
