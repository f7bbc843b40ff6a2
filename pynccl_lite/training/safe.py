"""`--safe`: making sure that the ranks can talk before they train, and giving up what it takes."""

import dataclasses
import os
from collections.abc import Callable

from ..cluster.environment import preset
from ..diagnostics.doctor import gpus, trial
from ..diagnostics.explain import printable
from ..diagnostics.memory import release_memory
from ..errors import Error, spell_bytes
from .config.draft import Draft
from .config.plan import Plan, plan_of, recut

_FLAG, _SECONDS = "--safe", 30.0


def safely(draft: Draft, plan: Plan, say: Callable[[str], None]) -> Plan:
    place = dataclasses.replace(plan.place, timeout=min(_SECONDS, plan.place.timeout))
    # On a GPU this would open a context that no rank could use. Each rank empties its own cache once it is set up.
    say(f"{_FLAG}: freed {spell_bytes(release_memory('cpu'))} of cached memory")
    if place.device == "cuda":
        _report_competitors(say)

    def works(name: str, setting: dict[str, str], ranks: int = place.ranks) -> bool:
        result = trial.attempt(dataclasses.replace(place, ranks=ranks), setting)
        outcome = "passed" if result.passed else f"failed: {result.error}" + f" ({result.fix})" * bool(result.fix)
        say(f"{_FLAG}: the communication test {name} {printable(outcome)}")
        return result.passed

    if works(f"of {place.ranks} rank(s)", {}):
        return plan
    if place.launched:  # its ranks could not agree on what to try next
        raise Error(f"{_FLAG} cannot change a job that a launcher has started; try `env: safe` in the config")
    setting = {name: value for name, value, _ in preset("safe")}
    if place.device == "cuda" and works("with the safe preset", setting):
        say(f"{_FLAG}: falling back to the safe preset: {' '.join(map('='.join, setting.items()))}")
        os.environ.update(setting)
        return plan
    if place.ranks == 1 or not works("of one rank", {}, 1):
        raise Error(f"{_FLAG} has found no setting that works; `pynccl-lite doctor` says more")
    say(f"{_FLAG}: falling back to one {'GPU' if place.device == 'cuda' else 'rank'}, with the same global batch")
    recut(draft, plan.batch, plan.batch.micro, _FLAG)
    for axis in ("dp_replicate", "dp_shard", "tp_size"):
        draft.set(f"distributed.{axis}", 1, _FLAG)
    return plan_of(draft, dataclasses.replace(plan.place, ranks=1, share_gpu=False))


def _report_competitors(say: Callable[[str], None]) -> None:
    found = gpus.survey()
    visible = [gpu for gpu in found.gpus if gpu.device]
    checks = gpus.check_gpus(found._replace(gpus=visible, links=[]))
    for check in checks:
        say(f"{_FLAG}: {check.name}: {printable(check.detail)}" + f"; {check.fix}" * bool(check.fix))
    if found.problem:
        say(f"{_FLAG}: other processes cannot be listed: {found.problem}")
    elif not any(gpu.processes for gpu in visible):
        say(f"{_FLAG}: no other process is listed on the GPUs")
