"""`pynccl-lite bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ArgumentError
from ..timing import DEFAULT_TIMEOUT
from .options import SHARE_GPU, way_to_share

# The parameters of `bench` that go with --pairs.
_FOR_PAIRS = {
    *("pairs", "ranks", "device", "share_gpu", "array", "timeout", "minbytes", "iters", "warmup_iters", "check"),
    *("min_busbw", "output_file", "json", "csv", "plot"),
}
# Those that do not go with --algorithm, and why.
_NOT_FOR_ALGORITHM = {
    "root": "all_reduce has no root",
    "local_register": "the algorithm 'windows' registers its own buffers, and the others run on plain ones",
    "agg_iters": "NCCL alone would merge the operations of a group",
    "min_busbw": "it compares times, and has no minimum",
}


def _option(panel: str, *names: str, help: str, **more: Any) -> Any:
    """An option that --help lists under the heading `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def bench(
    context: typer.Context,
    collective: Annotated[
        str,
        typer.Argument(
            help="all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, scatter, sendrecv, all."
        ),
    ] = "all_reduce",
    ranks: Annotated[
        int | None,
        _option("Ranks", "-g", "--ranks", "--ngpus", min=1, help="Ranks to start. Default: one a GPU, at least 2."),
    ] = None,
    device: Annotated[
        str | None, _option("Ranks", "--device", help="cuda or cpu. Default: cuda if there is a GPU.")
    ] = None,
    share_gpu: Annotated[
        str | None,
        _option(
            "Ranks",
            SHARE_GPU,
            metavar="[auto|sockets|threads]",
            help="Put all ranks on one GPU. Alone it means auto: peer-to-peer if NCCL can, else sockets.",
        ),
    ] = None,
    array: Annotated[
        str | None, _option("Ranks", "--array", help="torch, cupy or numpy. Default: torch on a GPU, else numpy.")
    ] = None,
    timeout: Annotated[
        float, _option("Ranks", "-T", "--timeout", help="Seconds that a wait may take.")
    ] = DEFAULT_TIMEOUT,
    minbytes: Annotated[
        str | None, _option("Sizes", "-b", "--minbytes", metavar="SIZE", help="First size, such as 8, 4K or 1.5G.")
    ] = None,
    maxbytes: Annotated[str | None, _option("Sizes", "-e", "--maxbytes", metavar="SIZE", help="Last size.")] = None,
    stepbytes: Annotated[
        str | None, _option("Sizes", "-i", "--stepbytes", metavar="SIZE", help="Add this each step. Default: 1M.")
    ] = None,
    stepfactor: Annotated[
        int | None, _option("Sizes", "-f", "--stepfactor", min=1, help="Or multiply by this.")
    ] = None,
    pairs: Annotated[
        bool,
        _option("Operation", "--pairs", help="Measure each pair of ranks at the size -b, and fail on a slow link."),
    ] = False,
    algorithm: Annotated[
        str | None,
        _option(
            "Operation",
            "--algorithm",
            metavar="NAMES",
            help="Compare ways to all_reduce, and recommend max_bytes: all, or some of nccl,windows,low_latency. "
            "It has its own defaults for the sizes, -n, -G and -N; -G 0 runs eagerly.",
        ),
    ] = None,
    datatype: Annotated[
        str, _option("Operation", "-d", "--datatype", help="float, half, bfloat16, int32, ... or all.")
    ] = "float",
    op: Annotated[str, _option("Operation", "-o", "--op", help="sum, prod, max, min, avg or all.")] = "sum",
    root: Annotated[str, _option("Operation", "-r", "--root", help="A rank, or all.")] = "0",
    local_register: Annotated[
        int,
        _option(
            "Operation",
            "-R",
            "--local_register",
            min=0,
            max=2,
            help="Register the buffers: 1 locally, 2 as symmetric windows.",
        ),
    ] = 0,
    iters: Annotated[int, _option("Timing", "-n", "--iters", min=1, help="Timed iterations.")] = 20,
    warmup_iters: Annotated[int, _option("Timing", "-w", "--warmup_iters", min=0, help="Warm-up iterations.")] = 1,
    agg_iters: Annotated[int, _option("Timing", "-m", "--agg_iters", min=1, help="Operations in a group.")] = 1,
    cudagraph: Annotated[
        int, _option("Timing", "-G", "--cudagraph", min=0, help="Capture the iterations, and replay them this often.")
    ] = 0,
    average: Annotated[
        int, _option("Timing", "-a", "--average", min=0, max=3, help="Time over ranks: 0 rank 0, 1 mean, 2 min, 3 max.")
    ] = 1,
    run_cycles: Annotated[int, _option("Timing", "-N", "--run_cycles", min=0, help="Sweeps; 0 is endless.")] = 1,
    check: Annotated[int, _option("Verdict", "-c", "--check", min=0, help="Checks of the values at each size.")] = 1,
    min_busbw: Annotated[
        float | None, _option("Verdict", "--min-busbw", help="Fail if the average is under this many GB/s.")
    ] = None,
    output_file: Annotated[
        Path | None, _option("Files", "-J", "--output_file", help="JSON; if the file exists, a number is appended.")
    ] = None,
    json: Annotated[Path | None, _option("Files", "--json", help="The same JSON, under exactly this name.")] = None,
    csv: Annotated[Path | None, _option("Files", "--csv", help="One row a size and placement.")] = None,
    plot: Annotated[Path | None, _option("Files", "--plot", help="The results as a figure, such as FILE.png.")] = None,
) -> None:
    """Measure bus bandwidth, with the flags and the table of nccl-tests."""
    from ..bench import OutputFiles, SizeRange, SweepSettings, run
    from ..bench.algorithms import RaceSettings
    from ..bench.algorithms import run as run_race
    from ..bench.algorithms.settings import size_range
    from ..bench.pairs import PairSettings
    from ..bench.pairs import run as run_pairs
    from ..cluster.launch.placement import choose_ranks

    if pairs:
        _refuse_flags_of_the_sweep(context)
    if algorithm is not None:
        _refuse_flags_that_spoil_a_race(context)
    files = OutputFiles(new_json=output_file, json=json, csv=csv, plot=plot)
    placement = choose_ranks(ranks, device, way_to_share(share_gpu, threads=True), timeout, fewest=2)
    if pairs:
        pair_settings = PairSettings.from_flags(
            placement,
            array=array,
            size=minbytes,
            iters=iters,
            warmup_iters=warmup_iters,
            checks=check,
            min_busbw=min_busbw,
        )
        raise typer.Exit(0 if run_pairs(pair_settings, files) else 1)
    if algorithm is not None:
        race_settings = RaceSettings.from_flags(
            placement,
            algorithm=algorithm,
            collective=collective,
            datatype=datatype,
            op=op,
            array=array,
            sizes=size_range(minbytes, maxbytes, stepbytes, stepfactor),
            iters=iters if _was_given(context, "iters") else None,
            warmup_iters=warmup_iters,
            graph_launches=cudagraph if _was_given(context, "cudagraph") else None,
            average=average,
            turns=run_cycles if _was_given(context, "run_cycles") else None,
            checks=check,
        )
        raise typer.Exit(0 if run_race(race_settings, files) else 1)
    settings = SweepSettings.from_flags(
        placement,
        collective=collective,
        datatype=datatype,
        op=op,
        root=root,
        array=array,
        min_busbw=min_busbw,
        sizes=SizeRange.from_flags(minbytes, maxbytes, stepbytes, stepfactor, large=placement.has_own_gpus),
        iters=iters,
        warmup_iters=warmup_iters,
        agg_iters=agg_iters,
        graph_launches=cudagraph,
        average=average,
        cycles=run_cycles,
        checks=check,
        register=local_register,
    )
    raise typer.Exit(0 if run(settings, files) else 1)


def _was_given(context: typer.Context, name: str | None) -> bool:
    source = context.get_parameter_source(name or "")
    return source is not None and source.name == "COMMANDLINE"


def _refuse_flags_that_spoil_a_race(context: typer.Context) -> None:
    for parameter in context.command.params:
        if (reason := _NOT_FOR_ALGORITHM.get(parameter.name or "")) and _was_given(context, parameter.name):
            raise ArgumentError(f"{parameter.opts[0]} does not go with --algorithm: {reason}; leave it out")


def _refuse_flags_of_the_sweep(context: typer.Context) -> None:
    for parameter in context.command.params:
        if parameter.name not in _FOR_PAIRS and _was_given(context, parameter.name):
            flag = "a collective" if parameter.name == "collective" else parameter.opts[0]
            raise ArgumentError(f"--pairs sends bytes at the one size -b, so {flag} has no effect; leave it out")
