"""The communication test, and the search for the least that must be turned off for it to pass."""

import dataclasses
import re
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

from ...cluster.launch import launcher
from ...cluster.launch.placement import Placement
from ...cluster.launch.process_tree import python_running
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
    began, command = time.monotonic(), python_running(f"from {__package__}.probe import main; main()", place.timeout)
    warnings = {} if "NCCL_DEBUG" in settings() else {"NCCL_DEBUG": "WARN"}
    with launcher.planned(place) as jobs, tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        shared = warnings | setting | {"PYNCCL_LITE_RECORD_DIR": folder}
        variables = {job.rank: own | shared for job, own in jobs.items()}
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
    first = next((each for each in explain_text(text) if each.cause != "peer-died"), None)  # any failure ends so
    error = errors[-1] if errors else text.rstrip().rpartition("\n")[2].removeprefix("pynccl-lite launch: ")
    return made._replace(error=error, cause=first and first.cause, fix=first and first.fix)


def search(place: Placement, attempt: Callable[[Placement, dict[str, str]], Attempt] = attempt) -> Iterator[Attempt]:
    """As it is; then each fallback alone; then all, less each that is not needed; and if none helps, one GPU."""
    known: dict[tuple[str, ...], bool] = {}

    def works(names: Iterable[str]) -> Generator[Attempt, None, bool]:
        if (key := tuple(names)) not in known:
            yield (made := attempt(place, {name: FALLBACKS[name] for name in key}))
            known[key] = made.passed
        return known[key]

    # The ranks of another launcher's job could not agree on what to try next.
    if (yield from works([])) or place.device == "cpu" or place.launched:
        return
    in_force = {name: value.text for name, value in settings().items()} | launcher.device_variables(place, 0)
    needed = [name for name, value in FALLBACKS.items() if in_force.get(name) != value]
    for name in needed:
        if (yield from works([name])):
            break
    else:
        if not (yield from works(needed)):
            yield attempt(dataclasses.replace(place, ranks=1, share_gpu=False), {})
            return
        for name in list(needed):
            if (yield from works(fewer := [other for other in needed if other != name])):
                needed = fewer
    yield attempt(place, {})  # or a failure that happened once would be put down to the first fallback


def smallest_setting(attempts: list[Attempt]) -> dict[str, str] | None:
    working = [each.setting for each in attempts if each.passed and each.ranks == attempts[0].ranks]
    return min(working, key=len, default=None)


def check_attempts(place: Placement, coming: Iterable[Attempt], attempts: list[Attempt]) -> Iterator[Check]:
    """Tell of each as it comes, and add it to `attempts`."""
    where = "on the CPU" if place.device == "cpu" else "sharing one GPU, over sockets" if place.share_gpu else "on GPUs"
    title = f"{place.ranks} rank{'s' * (place.ranks > 1)} {where}"
    for each in coming:
        attempts.append(each)
        if len(attempts) > 1:
            what = _spell(each.setting) or ("as it is, again" if each.ranks == place.ranks else "one rank")
            yield Check("retry", "note", f"{what}: {'works' if each.passed else 'fails'}")
        elif each.passed:
            yield Check("communication", "ok", f"{title}: {', '.join(each.steps)} passed in {each.seconds} s")
        else:
            yield Check(
                "communication", "failure", f"{title}: {each.error}", each.cause and f"{each.cause}: {each.fix}"
            )
    if len(attempts) == 1:
        return
    if setting := smallest_setting(attempts):
        one_machine = "; loopback serves one machine only" * ("NCCL_SOCKET_IFNAME" in setting)
        fix = f"export {_spell(setting)}, until the cause is mended{one_machine}"
        yield Check("fallback", "warning", f"the smallest setting that works is {_spell(setting)}", fix)
    elif setting is not None:
        yield Check("fallback", "warning", "it fails only now and then", "run this again, perhaps with more --timeout")
    elif attempts[-1].passed:
        yield Check("fallback", "warning", "no setting helps, but one rank works", "run on one GPU: --ranks 1")
    else:
        yield Check("fallback", "failure", "no setting helps, and one rank fails too", "see the driver and libnccl")


def _spell(setting: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())
