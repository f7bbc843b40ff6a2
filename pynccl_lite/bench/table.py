"""The printed table, in the columns of nccl-tests, so that its parsers read ours."""

from collections.abc import Iterable

from .. import __version__
from .report import Report, Row, Section, Timing

_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)


def _line(cells: Iterable[object]) -> str:
    return "  ".join(str(cell).rjust(width) for cell, width in zip(cells, _WIDTHS, strict=True))


def fit(value: float, width: int) -> str:
    """Two decimals, or as few as fit."""
    texts = (f"{value:.2f}", f"{value:.1f}", f"{value:.0f}", f"{value:.1e}")
    return next((text for text in texts if len(text) <= width), f"{value:.0e}")


def header(report: Report, name: str) -> str:
    settings, sizes = report.settings, report.settings.sizes
    step = f"{sizes.factor}(factor)" if sizes.factor > 1 else f"{sizes.step}(bytes)"
    library = f" nccl-library={report.nccl_version}" if report.nccl_version else ""
    lines = [
        f"pynccl-lite version {__version__}{library} array={settings.array}",
        f"Collective test starting: {name}",
        f"nThread 1 nGpus 1 minBytes {sizes.first} maxBytes {sizes.last} step: {step} "
        f"warmup iters: {settings.warmup_iters} iters: {settings.iters} agg iters: {settings.agg_iters} "
        f"validation: {settings.checks} graph: {settings.graph_launches}",
        report.label,
        *report.notes,
        "",
        "Using devices",
        *(
            " Rank {rank:2} Group {group:2} Pid {pid:6} on {hostname:>10} ".format(**device)
            + ("device {device:2} [{device_hex}] ".format(**device) if report.nccl_version else "")
            + device["device_info"]
            for device in report.devices
        ),
        "",
        f"{'':52}{'out-of-place':^31}  {'in-place':^31}",
        _line(("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2))[2:],
        _line(("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2))[2:],
    ]
    return _comment(lines)


def row(row: Row) -> str:
    return _line((*row[:5], *_cells(row.out_of_place), *_cells(row.in_place)))


def _cells(timing: Timing) -> tuple[str, ...]:
    wrong = "N/A" if timing.nwrong is None else f"{timing.nwrong:g}"
    return fit(timing.time, 7), fit(timing.alg_bw, 6), fit(timing.bus_bw, 6), wrong


def footer(report: Report, section: Section) -> str:
    verdict = "" if section.pass_mark is None else "OK" if section.fast_enough else "FAILED"
    lines = [
        f"Out of bounds values : {section.wrong} {'FAILED' if section.wrong else 'OK'}",
        f"Avg bus bandwidth    : {section.bus_bw:g} {verdict}",
        report.label,
        "",
        f"Collective test concluded: {section.name}",
    ]
    return _comment(lines)


def _comment(lines: list[str]) -> str:
    return "\n".join(f"# {line}".rstrip() for line in lines)
