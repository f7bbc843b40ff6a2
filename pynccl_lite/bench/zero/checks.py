"""Checking the tables against the formulas. Each comparison is written so that a NaN fails it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .settings import StudySettings
from .tables import FACTORS, Row, Tables

_STATE_TOLERANCE = 0.08  # as a share of the model's bytes
_WEIGHT_TOLERANCE = 1e-4
_LEAST_MOVEMENT = 1e-2  # of each layer's weights in training, or their agreement would prove nothing
_CLOCK_TOLERANCE = 1.05  # the ratio of the GPU's clock to the host's
_PROBLEMS_SHOWN = 4


class StudyCheck(NamedTuple):
    """The outcome of one check. The fields' names are keys of the manifest."""

    name: str
    status: str  # "ok", "failed" or "skipped"
    detail: str


def run_checks(settings: StudySettings, tables: Tables) -> list[StudyCheck]:
    """Check the state, released memory, weights, collectives and kernels of every config.

    Args:
        settings: The study's size.
        tables: What `tabulate` returned.

    Returns:
        One outcome for each of the five.
    """
    weights = tables["numeric_equivalence"]
    difference = max(row["max_abs_difference"] for row in weights)
    moved = min(row["moved"] for row in weights)
    left = max(row["left_bytes"] for row in tables["releases"])
    return [
        _outcome(
            "state_accounting", _state_problems(tables), f"every factor is within {_STATE_TOLERANCE} of the formula"
        ),
        _outcome("memory_released", _release_problems(tables, settings), f"a finished run leaves at most {left} bytes"),
        _outcome(
            "numeric_equivalence",
            _weight_problems(weights),
            f"weights differ by at most {difference:.2g}, each layer moved by {moved:.2g} or more, "
            "and replicas are equal",
        ),
        _outcome(
            "collectives", _payload_problems(tables["collectives"]), "every rank's calls and bytes equal the formula"
        ),
        _check_kernels(tables["collectives"], settings),
    ]


def _outcome(name: str, problems: Iterable[str], detail_if_ok: str) -> StudyCheck:
    found = list(problems)
    if not found:
        return StudyCheck(name, "ok", detail_if_ok)
    shown = found[:_PROBLEMS_SHOWN]
    if len(found) > len(shown):
        shown.append(f"and {len(found) - len(shown)} more")
    return StudyCheck(name, "failed", "; ".join(shown))


def _where(row: Row) -> str:
    return f"{row['config']} on rank {row['rank']}"


def _state_problems(tables: Tables) -> Iterator[str]:
    for row, expected in zip(tables["state_accounting"], tables["zero_state_model"], strict=True):
        for name in FACTORS:
            if not abs(row[name] - expected[name]) <= _STATE_TOLERANCE:
                yield f"{row['config']} has {name} {row[name]:.3f}, expected {expected[name]:.3f}"


def _release_problems(tables: Tables, settings: StudySettings) -> Iterator[str]:
    limit = int(_STATE_TOLERANCE * settings.model_bytes)
    for row in tables["releases"]:
        if row["left_bytes"] > limit:
            yield f"{_where(row)} left {row['left_bytes']} bytes allocated, expected at most {limit}"


def _weight_problems(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        name = row["config"]
        difference = row["max_abs_difference"]
        if not difference <= _WEIGHT_TOLERANCE:
            yield f"{name} differs from {row['against']} by {difference:.2g}, expected at most {_WEIGHT_TOLERANCE:g}"
        if not row["moved"] >= _LEAST_MOVEMENT:
            yield f"{name} moved a layer by {row['moved']:.2g}, expected {_LEAST_MOVEMENT:g} or more"
        if not row["replicas_equal"]:
            yield f"{name} has different weights on different ranks"


def _payload_problems(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        made = f"{row['calls']} of {row['payload_bytes']} bytes"
        expected = f"{row['expected_calls']} of {row['expected_payload_bytes']} bytes"
        if made != expected:
            yield f"{_where(row)} made {row['operation']} calls: {made} in all, expected {expected}"


def _check_kernels(rows: list[Row], settings: StudySettings) -> StudyCheck:
    if rows[0]["kernels"] is None:
        why = "Nsight Systems has the GPU's profiler" if settings.profile_capture else "the host engine launches none"
        return StudyCheck("nccl_kernels", "skipped", why)
    found = sum(row["kernels"] for row in rows)
    detail = f"{found} kernels over all ranks, one for each call" if settings.ranks > 1 else "none, as suits 1 rank"
    return _outcome("nccl_kernels", _kernel_problems(rows, settings.ranks), detail)


def _kernel_problems(rows: list[Row], ranks: int) -> Iterator[str]:
    # By config and rank, with the milliseconds of that traced step.
    kernel_ms: dict[tuple[str, float], float] = defaultdict(float)
    for row in rows:
        expected = row["calls"] if ranks > 1 else 0
        if row["kernels"] != expected:
            yield f"{_where(row)} ran {row['kernels']} {row['operation']} kernels, expected {expected}"
        elif expected and not row["kernel_ms"] > 0:
            yield f"{_where(row)} has {row['operation']} kernels that took {row['kernel_ms']} ms, expected more"
        kernel_ms[_where(row), row["traced_step_ms"]] += row["kernel_ms"]
    # The kernels run on one stream, so together they cannot take longer than the step.
    for (where, step_ms), total_ms in kernel_ms.items():
        if not total_ms <= step_ms * _CLOCK_TOLERANCE:
            yield f"{where} ran NCCL kernels for {total_ms:.3g} ms, expected at most the step's {step_ms:.3g} ms"
