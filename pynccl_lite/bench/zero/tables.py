"""Turning all ranks' measurements into the study's tables. docs/zero-study.md lists their columns."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import formulas
from .settings import CONFIGS, StudySettings

Row = dict[str, Any]
Tables = dict[str, list[Row]]

MIB = 2**20
# The columns for the fields of `formulas.StateFactors`, in the same order.
FACTORS = ("sum_local_parameter_factor", "sum_local_gradient_factor", "sum_local_optimizer_factor")
TABLE_NAMES = (
    *("state_accounting", "zero_state_model", "allocations", "releases"),
    *("numeric_equivalence", "performance_summary", "performance_steps", "collectives"),
)
# What performance_summary has statistics of: the name and unit there, a step's column, and what to divide that by.
_QUANTITIES = (
    ("step", "ms", "step_ms", 1),
    ("backward", "ms", "backward_ms", 1),
    ("steady", "mib", "steady_bytes", MIB),
    ("peak", "mib", "peak_bytes", MIB),
)


def of_config(rows: list[Row], name: str) -> list[Row]:
    """Select one config's rows.

    Args:
        rows: A table.
        name: The config's name.

    Returns:
        Its rows, in the table's order.
    """
    return [row for row in rows if row["config"] == name]


def tabulate(settings: StudySettings, measured_by_rank: list[Tables], label: str) -> Tables:
    """Join the ranks' measurements, and set the formulas' values beside them.

    Args:
        settings: The study's size.
        measured_by_rank: What `measure` returned on each rank.
        label: What the figures were measured on. Every row that holds a time carries it.

    Returns:
        The tables of TABLE_NAMES, each in the order of the configs.
    """
    tables: Tables = {name: [] for name in TABLE_NAMES}
    for config in CONFIGS:
        measured: Tables = defaultdict(list)  # this config's rows, of all ranks
        for rank_tables in measured_by_rank:
            for name, rows in rank_tables.items():
                measured[name] += of_config(rows, config.name)
        key = {"config": config.name}
        expected_state = formulas.expected_state(config, settings)
        tables["state_accounting"].append(key | _measured_factors(measured["allocations"], settings))
        tables["zero_state_model"].append(key | dict(zip(FACTORS, expected_state, strict=True)))
        tables["allocations"] += measured["allocations"]
        tables["releases"] += measured["releases"]
        tables["numeric_equivalence"].append(_equivalence(measured["weights"][0], measured["replicas"]))
        tables["performance_summary"].append(key | _performance(measured["steps"]) | {"label": label})
        tables["performance_steps"] += [row | {"label": label} for row in measured["steps"]]
        for traffic in measured["traffic"]:
            operations = _collectives(traffic, formulas.expected_payloads(config, settings))
            tables["collectives"] += [row | {"label": label} for row in operations]
    return tables


def _measured_factors(allocations: list[Row], settings: StudySettings) -> Row:
    factors = {}
    for column, kind in zip(FACTORS, formulas.StateFactors._fields, strict=True):
        factors[column] = sum(row[f"{kind}_bytes"] for row in allocations) / settings.model_bytes
    return factors


def _equivalence(comparison: Row, replicas: list[Row]) -> Row:
    """Rank 0's comparison of the weights, and whether all ranks ended with the same ones."""
    row = {name: value for name, value in comparison.items() if name != "rank"}
    row["replicas_equal"] = len({replica["digest"] for replica in replicas}) == 1
    return row


def _performance(steps: list[Row]) -> Row:
    """Statistics over the steps. A step counts with its time on the slowest rank, and its memory on the fullest."""
    by_step = defaultdict(list)
    for row in steps:
        by_step[row["replicate"], row["cycle"]].append(row)
    summary: Row = {"steps": len(by_step)}
    for name, unit, column, divisor in _QUANTITIES:
        values = [max(row[column] for row in rank_rows) / divisor for rank_rows in by_step.values()]
        summary[f"{name}_median_{unit}"] = statistics.median(values)
        summary[f"{name}_p95_{unit}"] = float(np.percentile(values, 95))
        summary[f"{name}_cv"] = statistics.stdev(values) / statistics.fmean(values)
    summary["peak_max_mib"] = max(row["peak_bytes"] for row in steps) / MIB
    summary["peak_less_workspace_mib"] = max(row["peak_bytes"] - row["workspace_bytes"] for row in steps) / MIB
    return summary


def _collectives(traffic: Row, expected: dict[str, formulas.Payload]) -> Iterator[Row]:
    """One rank's row for each operation that is in the formulas, the communicator's history or the trace."""
    calls = traffic["calls"]
    kernels = traffic["kernels"]  # None if the step was not traced
    for operation in sorted({*expected, *calls, *(kernels or ())}):
        sizes = calls.get(operation, [])
        payload = expected.get(operation, formulas.Payload(0, 0))
        yield {
            "config": traffic["config"],
            "rank": traffic["rank"],
            "operation": operation,
            "calls": len(sizes),
            "payload_bytes": sum(sizes),
            "expected_calls": payload.calls,
            "expected_payload_bytes": payload.nbytes,
            "kernels": None if kernels is None else len(kernels.get(operation, ())),
            "kernel_ms": None if kernels is None else sum(kernels.get(operation, ())),
            "traced_step_ms": traffic["window_ms"],
        }
