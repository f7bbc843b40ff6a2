"""A study or an estimate as Markdown, aligned so that it reads well in a terminal too."""

from collections.abc import Iterable, Sequence

from .formulas import ring_factor
from .report import StudyReport
from .settings import BATCH, LAYERS, WIDTH
from .tables import FACTORS, MIB, Row, of_config

# Peak MiB of the default workload in a published run: FSDP1 on 4 V100s.
_PUBLISHED_PEAKS = {
    "zero0_ddp": 784.5,
    "zero1_zro": 496.5,
    "zero2_fsdp": 273.5,
    "zero3_pre": 200.75,
    "zero3_post": 188.5,
    "zero3_none": 188.5,
}
_V100_WORKSPACES = 2 * 8.125  # MiB


def summary(report: StudyReport) -> str:
    """Format a study's results.

    Args:
        report: The results.

    Returns:
        The text of summary.md, which the command also prints.
    """
    settings, manifest = report.settings, report.manifest
    hardware = ", ".join(dict.fromkeys(device["name"] for device in manifest["hardware"]))
    versions = ", ".join(f"{name} {version}" for name, version in manifest["versions"].items() if version)
    paragraphs = [
        "# ZeRO study",
        f"{settings.layers} x (Linear {settings.width} x {settings.width}, ReLU), fp32, batch {BATCH} a rank, AdamW. "
        f"P = {settings.model_bytes / MIB:.4g} MiB.\n{manifest['label']}.\n{hardware}; {versions}.",
        *_state_section(report),
        *_memory_section(report),
        *_traffic_section(report),
        *_time_section(report),
        "## Checks",
        "\n".join(f"- {check.name}: **{check.status}**: {check.detail}" for check in report.checks),
    ]
    return "\n\n".join(paragraphs) + "\n"


def estimate_text(rows: list[Row], parameters: float, ranks: int, units: int) -> str:
    """Format an estimate.

    Args:
        rows: What `estimate` returned for the next three arguments.
        parameters: The model's number of parameters.
        ranks: The number of ranks.
        units: The number of units.

    Returns:
        A few lines on what was assumed, and a table in GiB.
    """
    cells = []
    for row in rows:
        config, *sizes = row.values()
        cells.append([config, *(f"{size / 2**30:,.3f}" for size in sizes)])
    header = ["config", "parameters", "gradients", "optimizer", "all three", "gathered in a pass", "sent a step"]
    return (
        f"An estimate from formulas; nothing was run. {parameters:,.0f} parameters in {units} equal units, "
        f"fp32, AdamW, {ranks} rank(s).\n"
        "GiB on each rank, without activations, temporaries or gradients on their way.\n\n"
        f"{_table(header, cells)}\n"
    )


def _table(header: list[str], rows: Iterable[Sequence[object]]) -> str:
    body = [[str(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * width for width in widths]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in (header, rule, *body)]
    return "\n".join(f"| {line} |" for line in lines)


def _state_section(report: StudyReport) -> list[str]:
    tables = report.tables
    rows = []
    for measured, expected, weights in zip(
        tables["state_accounting"], tables["zero_state_model"], tables["numeric_equivalence"], strict=True
    ):
        other = max(row["other_bytes"] for row in of_config(tables["allocations"], measured["config"]))
        factors = [f"{measured[name]:.2f} ({expected[name]:.2f})" for name in FACTORS]
        rows.append((measured["config"], *factors, other, f"{weights['max_abs_difference']:.2g}", weights["against"]))
    return [
        "## State and weights",
        "Bytes after backward, summed over the ranks, over P; the formula's value is in brackets. Other bytes are\n"
        "whatever else a rank then holds, besides its batch and cuBLAS's workspaces.",
        _table(["config", "parameters", "gradients", "optimizer", "other bytes", "weights differ by", "from"], rows),
    ]


def _memory_section(report: StudyReport) -> list[str]:
    settings = report.settings
    performance = report.tables["performance_summary"]
    header = ["config", "steady", "peak"]
    rows = [[row["config"], f"{row['steady_median_mib']:.2f}", f"{row['peak_max_mib']:.2f}"] for row in performance]
    if report.manifest["engine"] == "host":
        note = "MiB of torch tensors on the fullest rank: not the process's memory, nor the host engine's buffers."
        return ["## Memory", note, _table(header, rows)]
    workspace = max(report.manifest["cublas_workspace_bytes"]) / MIB
    note = (
        f"MiB from torch's allocator on the fullest rank, with {workspace:.2f} of cuBLAS workspaces and none of NCCL's."
    )
    header.append("peak less workspaces")
    for cells, row in zip(rows, performance, strict=True):
        cells.append(f"{row['peak_less_workspace_mib']:.2f}")
    if (settings.ranks, settings.width, settings.layers) == (4, WIDTH, LAYERS):
        note += (
            "\nThe published peaks are of FSDP1 on 4 V100s, whose times are not comparable. The last column\n"
            f"replaces our workspaces with a V100's, {_V100_WORKSPACES} MiB."
        )
        header += ["published", "ratio", "ratio, as on a V100"]
        for cells, row in zip(rows, performance, strict=True):
            cells.extend(_published_cells(row))
    return ["## Memory", note, _table(header, rows)]


def _published_cells(row: Row) -> list[str]:
    published = _PUBLISHED_PEAKS.get(row["config"])
    if published is None:
        return ["", "", ""]
    peak_on_a_v100 = row["peak_less_workspace_mib"] + _V100_WORKSPACES
    return [f"{published:g}", f"{row['peak_max_mib'] / published:.2f}", f"{peak_on_a_v100 / published:.2f}"]


def _traffic_section(report: StudyReport) -> list[str]:
    settings = report.settings
    on_rank_0 = [row for row in report.tables["collectives"] if row["rank"] == 0]
    rows = []
    for name in dict.fromkeys(row["config"] for row in on_rank_0):
        operations = of_config(on_rank_0, name)
        calls = ", ".join(f"{row['calls']} {row['operation']}" for row in operations)
        payload = sum(row["payload_bytes"] for row in operations)
        sent = sum(row["payload_bytes"] * ring_factor(row["operation"], settings.ranks) for row in operations)
        rows.append((name, calls, f"{payload / settings.model_bytes:.3f}", f"{sent / settings.model_bytes:.3f}"))
    return [
        "## Collectives in a step",
        _table(["config", "calls", "payload / P", "a rank sends in a ring / P"], rows),
        "zero1_zro reduce-scatters gradients and all-gathers weights, which is 2P of traffic, as for zero0_ddp.\n"
        "torch's ZeroRedundancyOptimizer all-reduces (2P) and then broadcasts (P), which is 3P.",
    ]


def _time_section(report: StudyReport) -> list[str]:
    performance = report.tables["performance_summary"]
    rows = [(row["config"], *_time_cells(row, "step"), *_time_cells(row, "backward")) for row in performance]
    return [
        "## Time",
        f"Milliseconds on the slowest rank, over {performance[0]['steps']} steps.\n{report.manifest['label']}.",
        _table(["config", "step median", "p95", "CV", "backward median", "p95", "CV"], rows),
    ]


def _time_cells(row: Row, phase: str) -> list[str]:
    return [f"{row[f'{phase}_median_ms']:.2f}", f"{row[f'{phase}_p95_ms']:.2f}", f"{row[f'{phase}_cv']:.1%}"]
