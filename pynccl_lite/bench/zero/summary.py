"""A study or an estimate as Markdown, aligned so that it reads well in a terminal too."""

from collections.abc import Iterable, Sequence

from .formulas import ring_factor
from .plan import BATCH, LAYERS, WIDTH
from .report import Report
from .tables import FACTORS, MIB, Row, of_config

# Peak MiB of the default workload in a published run: FSDP1 on 4 V100s.
_PUBLISHED = {"zero0_ddp": 784.5, "zero1_zro": 496.5, "zero2_fsdp": 273.5, "zero3_pre": 200.75}
_PUBLISHED |= {"zero3_post": 188.5, "zero3_none": 188.5}
_V100_WORKSPACES = 2 * 8.125  # MiB
_FIGURES = ("median_ms", ".2f"), ("p95_ms", ".2f"), ("cv", ".1%")


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    cells = [header.split("|"), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def summary(report: Report) -> str:
    plan, manifest = report.plan, report.manifest
    hardware = ", ".join(dict.fromkeys(device["name"] for device in manifest["hardware"]))
    versions = ", ".join(f"{name} {version}" for name, version in manifest["versions"].items() if version)
    parts = [
        "# ZeRO study",
        f"{plan.layers} x (Linear {plan.width} x {plan.width}, ReLU), fp32, batch {BATCH} a rank, AdamW. "
        f"P = {plan.model_bytes / MIB:.4g} MiB.\n{manifest['label']}.\n{hardware}; {versions}.",
        *_state(report),
        *_memory(report),
        *_traffic(report),
        *_times(report),
        "## Checks",
        "\n".join(f"- {check.name}: **{check.status}**: {check.detail}" for check in report.checks),
    ]
    return "\n\n".join(parts) + "\n"


def _state(report: Report) -> list[str]:
    tables, rows = report.tables, []
    together = (tables[name] for name in ("state_accounting", "zero_state_model", "numeric_equivalence"))
    for measured, model, weights in zip(*together, strict=True):
        other = max(row["other_bytes"] for row in of_config(tables["allocations"], measured["config"]))
        factors = (f"{measured[name]:.2f} ({model[name]:.2f})" for name in FACTORS)
        rows.append((measured["config"], *factors, other, f"{weights['max_abs_difference']:.2g}", weights["against"]))
    return [
        "## State and weights",
        "Bytes after backward, summed over the ranks, over P; the formula's value is in brackets. Other bytes are\n"
        "whatever else a rank then holds, besides its batch and cuBLAS's workspaces.",
        _table("config|parameters|gradients|optimizer|other bytes|weights differ by|from", rows),
    ]


def _memory(report: Report) -> list[str]:
    plan, performance = report.plan, report.tables["performance_summary"]
    rows = [[row["config"], f"{row['steady_median_mib']:.2f}", f"{row['peak_max_mib']:.2f}"] for row in performance]
    header = "config|steady|peak"
    if report.manifest["engine"] == "host":
        note = "MiB of torch tensors on the fullest rank: not the process's memory, nor the host engine's buffers."
        return ["## Memory", note, _table(header, rows)]
    workspace = max(report.manifest["cublas_workspace_bytes"]) / MIB
    note = (
        f"MiB from torch's allocator on the fullest rank, with {workspace:.2f} of cuBLAS workspaces and none of NCCL's."
    )
    header += "|peak less workspaces"
    for cells, row in zip(rows, performance, strict=True):
        cells.append(f"{row['peak_less_workspace_mib']:.2f}")
    if (plan.ranks, plan.width, plan.layers) == (4, WIDTH, LAYERS):
        note += (
            "\nThe published peaks are of FSDP1 on 4 V100s, whose times are not comparable. The last column\n"
            f"replaces our workspaces with a V100's, {_V100_WORKSPACES} MiB."
        )
        header += "|published|ratio|ratio, as on a V100"
        for cells, row in zip(rows, performance, strict=True):
            cells += _beside_published(row)
    return ["## Memory", note, _table(header, rows)]


def _beside_published(row: Row) -> list[str]:
    if (published := _PUBLISHED.get(row["config"])) is None:
        return ["", "", ""]
    peaks = row["peak_max_mib"], row["peak_less_workspace_mib"] + _V100_WORKSPACES
    return [f"{published:g}", *(f"{peak / published:.2f}" for peak in peaks)]


def _traffic(report: Report) -> list[str]:
    plan, firsts = report.plan, [row for row in report.tables["collectives"] if row["rank"] == 0]
    rows = []
    for name in dict.fromkeys(row["config"] for row in firsts):
        own = of_config(firsts, name)
        calls = ", ".join(f"{row['calls']} {row['operation']}" for row in own)
        payload = sum(row["payload_bytes"] for row in own)
        sent = sum(row["payload_bytes"] * ring_factor(row["operation"], plan.ranks) for row in own)
        rows.append((name, calls, f"{payload / plan.model_bytes:.3f}", f"{sent / plan.model_bytes:.3f}"))
    return [
        "## Collectives in a step",
        _table("config|calls|payload / P|a rank sends in a ring / P", rows),
        "zero1_zro reduce-scatters gradients and all-gathers weights, which is 2P of traffic, as for zero0_ddp.\n"
        "torch's ZeroRedundancyOptimizer all-reduces (2P) and then broadcasts (P), which is 3P.",
    ]


def _times(report: Report) -> list[str]:
    performance = report.tables["performance_summary"]
    columns = [(f"{name}_{figure}", form) for name in ("step", "backward") for figure, form in _FIGURES]
    rows = [(row["config"], *(format(row[name], form) for name, form in columns)) for row in performance]
    return [
        "## Time",
        f"Milliseconds on the slowest rank, over {performance[0]['steps']} steps.\n{report.manifest['label']}.",
        _table("config|step median|p95|CV|backward median|p95|CV", rows),
    ]


def estimate_text(rows: list[Row], parameters: float, ranks: int, units: int) -> str:
    cells = [(row["config"], *(f"{size / 2**30:,.3f}" for size in list(row.values())[1:])) for row in rows]
    return (
        f"An estimate from formulas; nothing was run. {parameters:,.0f} parameters in {units} equal units, "
        f"fp32, AdamW, {ranks} rank(s).\n"
        "GiB on each rank, without activations, temporaries or gradients on their way.\n\n"
        f"{_table('config|parameters|gradients|optimizer|all three|gathered in a pass|sent a step', cells)}\n"
    )
