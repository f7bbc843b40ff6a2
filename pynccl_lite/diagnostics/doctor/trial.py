"""The communication test, and the search for the least that must be turned off for it to pass."""

import dataclasses
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...cluster import launcher
from ...cluster.placement import Placement
from ...nccl.settings import settings
from ..explain import explain_text
from .checks import Check

FALLBACKS = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}

_SLACK_SECONDS = 5.0  # for the ranks' own deadlines to come first, since they say more
_KEPT_BYTES = 1 << 20


class Attempt(NamedTuple):
    ranks: int
    setting: dict[str, str]
    passed: bool
    seconds: float = 0.0
    steps: tuple[str, ...] = ()  # that every rank passed
    error: str | None = None
    cause: str | None = None  # one of `explain`
    fix: str | None = None


def attempt(place: Placement, setting: dict[str, str]) -> Attempt:
    began, command = time.monotonic(), [sys.executable, "-m", f"{__package__}.probe", str(place.timeout)]
    warnings = {} if "NCCL_DEBUG" in settings() else {"NCCL_DEBUG": "WARN"}
    with launcher.reserved_port() as port, tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        shared = warnings | setting | {"PYNCCL_LITE_RECORD_DIR": folder}
        variables = {job.rank: launcher.variables_of(place, job) | shared for job in launcher.jobs_of(place, port)}
        outcome = launcher.run(command, variables, grace=1, timeout=place.timeout + _SLACK_SECONDS, output=output)
        if outcome.status > 128 and outcome.failed_rank is None:  # the signal was for us
            raise SystemExit(outcome.status)
        output.seek(max(0, output.tell() - _KEPT_BYTES))
        text = output.read().decode(errors="replace")
    passes = re.findall(r"^\[rank (\d+)\] passed: (.*)", text, re.MULTILINE)
    steps = [step for _, step in passes if all((str(rank), step) in passes for rank in variables)]
    made = Attempt(
        place.ranks, setting, not outcome.status, round(time.monotonic() - began, 2), tuple(dict.fromkeys(steps))
    )
    if made.passed:
        return made
    errors = re.findall(rf"^\[rank {outcome.failed_rank}\] (?:\w+\.)*(\w*Error: .*)", text, re.MULTILINE)
    first = next(iter(explain_text(text)), None)
    error = errors[-1] if errors else text.rstrip().rpartition("\n")[2].removeprefix("pynccl-lite launch: ")
    return made._replace(error=error, cause=first and first.cause, fix=first and first.fix)


def search(place: Placement, attempt: Callable[[Placement, dict[str, str]], Attempt] = attempt) -> list[Attempt]:
    """As it is; then each fallback alone; then all, less each that is not needed; and last, one GPU."""
    attempts: list[Attempt] = []

    def works(setting: dict[str, str], place: Placement = place) -> bool:
        if not (known := [each for each in attempts if (each.ranks, each.setting) == (place.ranks, setting)]):
            attempts.extend(known := [attempt(place, setting)])
        return known[0].passed

    # The ranks of another launcher's job could not agree on what to try next.
    if works({}) or place.device == "cpu" or place.launched:
        return attempts
    in_force = {name: value.text for name, value in settings().items()}
    in_force |= launcher.variables_of(place, launcher.jobs_of(place, 0)[0])
    setting = {name: value for name, value in FALLBACKS.items() if in_force.get(name) != value}
    if any(works({name: value}) for name, value in setting.items()):
        return attempts
    if works(setting):
        for name in list(setting):
            if works(fewer := {other: value for other, value in setting.items() if other != name}):
                setting = fewer
    else:
        works({}, dataclasses.replace(place, ranks=1, share_gpu=False))
    return attempts


def smallest_setting(attempts: list[Attempt]) -> dict[str, str] | None:
    working = [each.setting for each in attempts if each.passed and each.ranks == attempts[0].ranks]
    return min(working, key=len, default=None)


def check_attempts(place: Placement, attempts: list[Attempt]) -> Iterator[Check]:
    first = attempts[0]
    where = "on the CPU" if place.device == "cpu" else "sharing one GPU, over sockets" if place.share_gpu else "on GPUs"
    title = f"{place.ranks} rank{'s' * (place.ranks > 1)} {where}"
    if first.passed:
        yield Check(
            "communication", "ok", f"{title}: {', '.join(first.steps)} gave the right values in {first.seconds} s"
        )
        return
    yield Check("communication", "failure", f"{title}: {first.error}", first.cause and f"{first.cause}: {first.fix}")
    for each in attempts[1:]:
        yield Check("retry", "note", f"{_spell(each.setting) or 'one rank'}: {'works' if each.passed else 'fails'}")
    if setting := smallest_setting(attempts):
        one_machine = "; loopback serves one machine only" * ("NCCL_SOCKET_IFNAME" in setting)
        fix = f"export {_spell(setting)}, until the cause is mended{one_machine}"
        yield Check("fallback", "warning", f"the smallest setting that works is {_spell(setting)}", fix)
    elif attempts[-1].passed:
        yield Check("fallback", "warning", "no setting helps, but one rank works", "run on one GPU: --ranks 1")
    elif len(attempts) > 1:
        yield Check(
            "fallback", "failure", "no setting helps, and one rank fails too", "see the driver and libnccl above"
        )


def _spell(setting: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())
