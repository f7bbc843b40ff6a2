"""From all ranks' measurements to the study's tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import formulas
from .plan import CONFIGS, Plan

Row = dict[str, Any]
Tables = dict[str, list[Row]]

MIB = 2**20
FACTORS = "sum_local_parameter_factor", "sum_local_gradient_factor", "sum_local_optimizer_factor"
NAMES = (
    *("state_accounting", "zero_state_model", "allocations", "releases"),
    *("numeric_equivalence", "performance_summary", "performance_steps", "collectives"),
)


def of_config(rows: list[Row], name: str) -> list[Row]:
    return [row for row in rows if row["config"] == name]


def tabulate(plan: Plan, everyones: list[Tables], label: str) -> Tables:
    tables: Tables = {name: [] for name in NAMES}
    for config in CONFIGS:
        own: Tables = defaultdict(list)
        key = {"config": config.name}
        for measured in everyones:
            for name, rows in measured.items():
                own[name] += of_config(rows, config.name)
        sums = (sum(row[f"{part}_bytes"] for row in own["allocations"]) for part in formulas.State._fields)
        tables["state_accounting"].append(
            key | {name: size / plan.model_bytes for name, size in zip(FACTORS, sums, strict=True)}
        )
        tables["zero_state_model"].append(key | dict(zip(FACTORS, formulas.stored(config, plan), strict=True)))
        tables["allocations"] += own["allocations"]
        tables["releases"] += own["releases"]
        compared = {name: value for name, value in own["weights"][0].items() if name != "rank"}
        equal = len({row["digest"] for row in own["replicas"]}) == 1
        tables["numeric_equivalence"].append(compared | {"replicas_equal": equal})
        tables["performance_summary"].append(key | _performance(own["steps"]) | {"label": label})
        tables["performance_steps"] += [row | {"label": label} for row in own["steps"]]
        for traffic in own["traffic"]:
            operations = _collectives(traffic, formulas.payloads(config, plan))
            tables["collectives"] += [row | {"label": label} for row in operations]
    return tables


def _performance(steps: list[Row]) -> Row:
    """A step is as slow, and as large, as it is on its worst rank."""
    by_step = defaultdict(list)
    for row in steps:
        by_step[row["replicate"], row["cycle"]].append(row)
    summary: Row = {"steps": len(by_step)}
    for name, unit in (("step", "ms"), ("backward", "ms"), ("steady", "mib"), ("peak", "mib")):
        column, scale = (f"{name}_ms", 1) if unit == "ms" else (f"{name}_bytes", MIB)
        values = [max(row[column] for row in ranks) / scale for ranks in by_step.values()]
        summary[f"{name}_median_{unit}"] = statistics.median(values)
        summary[f"{name}_p95_{unit}"] = float(np.percentile(values, 95))
        summary[f"{name}_cv"] = statistics.stdev(values) / statistics.fmean(values)
    summary["peak_max_mib"] = max(row["peak_bytes"] for row in steps) / MIB
    summary["peak_less_workspace_mib"] = max(row["peak_bytes"] - row["workspace_bytes"] for row in steps) / MIB
    return summary


def _collectives(traffic: Row, expected: dict[str, formulas.Payload]) -> Iterator[Row]:
    """A row for each operation that the formulas, the record or the trace knows of."""
    calls, kernels = traffic["calls"], traffic["kernels"]
    for operation in sorted({*expected, *calls, *(kernels or ())}):
        sizes, payload = calls.get(operation, []), expected.get(operation, formulas.Payload(0, 0))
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
