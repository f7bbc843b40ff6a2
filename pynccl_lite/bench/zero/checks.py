"""Judging the tables. Each comparison is written so that a NaN fails it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .plan import Plan
from .tables import FACTORS, Row, Tables

_STATE_TOLERANCE = 0.08  # of P
_WEIGHT_TOLERANCE = 1e-4
_LEAST_MOVEMENT = 1e-2
_CLOCK_TOLERANCE = 1.05  # between the GPU's and the host's
_FAULTS_SHOWN = 4


class Check(NamedTuple):
    name: str
    status: str  # "ok", "failed" or "skipped"
    detail: str


def judge(plan: Plan, tables: Tables) -> list[Check]:
    weights, collectives = tables["numeric_equivalence"], tables["collectives"]
    largest, least = max(row["max_abs_difference"] for row in weights), min(row["moved"] for row in weights)
    left = max(row["left_bytes"] for row in tables["releases"])
    if collectives[0]["kernels"] is None:
        why = "Nsight Systems has the GPU's profiler" if plan.profile_capture else "the host engine launches none"
        kernels = Check("nccl_kernels", "skipped", why)
    else:
        found = sum(row["kernels"] for row in collectives)
        passing = f"{found} kernels over all ranks, one for each call" if plan.ranks > 1 else "none, as suits 1 rank"
        kernels = _check("nccl_kernels", _kernel_faults(collectives, plan.ranks), passing)
    return [
        _check("state_accounting", _state_faults(tables), f"every factor is within {_STATE_TOLERANCE} of the formula"),
        _check("memory_released", _release_faults(tables, plan), f"a finished run leaves at most {left} bytes"),
        _check(
            "numeric_equivalence",
            _weight_faults(weights),
            f"weights differ by at most {largest:.2g}, each layer moved by {least:.2g} or more, and replicas are equal",
        ),
        _check("collectives", _payload_faults(collectives), "every rank's calls and bytes equal the formula"),
        kernels,
    ]


def _check(name: str, faults: Iterable[str], passing: str) -> Check:
    if not (found := list(faults)):
        return Check(name, "ok", passing)
    more = [f"and {len(found) - _FAULTS_SHOWN} more"] * (len(found) > _FAULTS_SHOWN)
    return Check(name, "failed", "; ".join(found[:_FAULTS_SHOWN] + more))


def _where(row: Row) -> str:
    return f"{row['config']} on rank {row['rank']}"


def _state_faults(tables: Tables) -> Iterator[str]:
    for row, model in zip(tables["state_accounting"], tables["zero_state_model"], strict=True):
        for name in FACTORS:
            if not abs(row[name] - model[name]) <= _STATE_TOLERANCE:
                yield f"{row['config']} has {name} {row[name]:.3f}, expected {model[name]:.3f}"


def _release_faults(tables: Tables, plan: Plan) -> Iterator[str]:
    most = int(_STATE_TOLERANCE * plan.model_bytes)
    for row in tables["releases"]:
        if row["left_bytes"] > most:
            yield f"{_where(row)} left {row['left_bytes']} bytes allocated, expected at most {most}"


def _weight_faults(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        name, difference = row["config"], row["max_abs_difference"]
        if not difference <= _WEIGHT_TOLERANCE:
            yield f"{name} differs from {row['against']} by {difference:.2g}, expected at most {_WEIGHT_TOLERANCE:g}"
        if not row["moved"] >= _LEAST_MOVEMENT:
            yield f"{name} moved a layer by {row['moved']:.2g}, expected {_LEAST_MOVEMENT:g} or more"
        if not row["replicas_equal"]:
            yield f"{name} has different weights on different ranks"


def _payload_faults(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        made, expected = (f"{row[f'{kind}calls']} of {row[f'{kind}payload_bytes']} bytes" for kind in ("", "expected_"))
        if made != expected:
            yield f"{_where(row)} made {row['operation']} calls: {made} in all, expected {expected}"


def _kernel_faults(rows: list[Row], ranks: int) -> Iterator[str]:
    busy: dict[tuple[str, float], float] = defaultdict(float)
    for row in rows:
        expected = row["calls"] if ranks > 1 else 0
        if row["kernels"] != expected:
            yield f"{_where(row)} ran {row['kernels']} {row['operation']} kernels, expected {expected}"
        elif expected and not row["kernel_ms"] > 0:
            yield f"{_where(row)} has {row['operation']} kernels that took {row['kernel_ms']} ms, expected more"
        busy[_where(row), row["traced_step_ms"]] += row["kernel_ms"]
    for (where, step), total in busy.items():
        if not total <= step * _CLOCK_TOLERANCE:  # they run on one stream
            yield f"{where} ran NCCL kernels for {total:.3g} ms, expected at most the step's {step:.3g} ms"
