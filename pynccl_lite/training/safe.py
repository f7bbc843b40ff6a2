"""`--safe`: testing that the ranks can communicate before they train, and applying a fallback if they cannot."""

import dataclasses
import os
from collections.abc import Callable

from ..cluster.launch.placement import Placement
from ..diagnostics.doctor import fallbacks, gpus
from ..diagnostics.doctor.communication import Attempt
from ..diagnostics.explain import printable
from ..diagnostics.memory import release_memory
from ..errors import Error, spell_bytes
from .config.merge import MergedConfig
from .config.plan import RunPlan, fix_batch_sizes, make_plan

_FLAG = "--safe"
_TEST_SECONDS = 30.0


def apply_safe_mode(merged: MergedConfig, plan: RunPlan, report: Callable[[str], None]) -> RunPlan:
    """Run `doctor`'s search for a setting that works, and apply what it finds.

    A setting goes into this process's environment, which the ranks inherit.

    Args:
        merged: The run's config. A fallback to one rank changes its mesh and batch.
        plan: The run as it was asked for.
        report: Shows the user a line.

    Returns:
        `plan`, or a plan for one rank with the same global batch.

    Raises:
        Error: If nothing passes the test, or it fails in a job that another launcher has started.
    """
    placement = dataclasses.replace(plan.placement, timeout=min(_TEST_SECONDS, plan.placement.timeout))
    # On a GPU this would open a context that no rank could use. Each rank empties its own cache once it is set up.
    report(f"{_FLAG}: freed {spell_bytes(release_memory('cpu'))} of cached memory")
    if placement.device == "cuda":
        _report_other_processes(report)

    attempts: list[Attempt] = []
    for attempt in fallbacks.search(placement):
        name = _retry_name(placement, attempt) if attempts else f"of {placement.ranks} rank(s)"
        report(f"{_FLAG}: the communication test {name} {_outcome(attempt)}")
        attempts.append(attempt)
    if attempts[0].passed:
        return plan
    if placement.launched:
        raise Error(f"{_FLAG} cannot change a job that a launcher has started; try `env: safe` in the config")
    fallback = fallbacks.best_fallback(attempts)
    if fallback is None:
        raise Error(f"{_FLAG} has found no setting that works; `pynccl-lite doctor` says more")

    # A setting is kept even if the failure is intermittent, since with it the test has never failed.
    if fallback.intermittent:
        report(f"{_FLAG}: it fails only now and then")
    if fallback.setting:
        preset = "the safe preset: " if fallback.setting == fallbacks.SAFE_PRESET else ""
        report(f"{_FLAG}: falling back to {preset}{fallbacks.spell_setting(fallback.setting)}")
        os.environ.update(fallback.setting)
    if fallback.ranks == placement.ranks:
        return plan
    report(
        f"{_FLAG}: falling back to one {'GPU' if placement.device == 'cuda' else 'rank'}, with the same global batch"
    )
    return _on_one_rank(merged, plan)


def _retry_name(placement: Placement, attempt: Attempt) -> str:
    if attempt.setting == fallbacks.SAFE_PRESET:
        return "with the safe preset"
    words = []
    if attempt.ranks < placement.ranks:
        words.append("of one rank")
    if attempt.setting:
        words.append(f"with {fallbacks.spell_setting(attempt.setting)}")
    return " ".join(words) or "as it is, again,"


def _outcome(attempt: Attempt) -> str:
    if attempt.passed:
        return "passed"
    outcome = f"failed: {attempt.error}"
    if attempt.fix:
        outcome += f" ({attempt.fix})"
    return printable(outcome)


def _on_one_rank(merged: MergedConfig, plan: RunPlan) -> RunPlan:
    fix_batch_sizes(merged, plan.batch.rows, plan.batch.micro, _FLAG)
    for axis in ("dp_replicate", "dp_shard", "tp_size"):
        merged.set(f"distributed.{axis}", 1, _FLAG)
    return make_plan(merged, dataclasses.replace(plan.placement, ranks=1, share_gpu=False))


def _report_other_processes(report: Callable[[str], None]) -> None:
    survey = gpus.survey()
    visible = [gpu for gpu in survey.gpus if gpu.device]
    for check in gpus.check_gpus(survey._replace(gpus=visible, links=[])):
        line = f"{_FLAG}: {check.name}: {printable(check.detail)}"
        if check.fix:
            line += f"; {check.fix}"
        report(line)
    if survey.problem:
        report(f"{_FLAG}: other processes cannot be listed: {survey.problem}")
    elif not any(gpu.processes for gpu in visible):
        report(f"{_FLAG}: no other process is listed on the GPUs")
