"""`pynccl-lite zero-study`: what it measures, what makes it fail, and the command as a user runs it."""

import csv
import json
import math
import threading
from collections import defaultdict
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from pynccl_lite import ArgumentError, cuda
from pynccl_lite.bench.zero import StudyReport, StudySettings, summary
from pynccl_lite.bench.zero.checks import run_checks
from pynccl_lite.bench.zero.study import run_study
from pynccl_lite.bench.zero.tables import tabulate
from pynccl_lite.bench.zero.traces import memory_growth, nccl_kernels
from pynccl_lite.bench.zero.workload import ShardedRun
from pynccl_lite.cli import app

from ..programs import python, script, torchrun

STUDY = "-m", "pynccl_lite", "zero-study"
BRIEFLY = "--width", 64, "--layers", 2, "--cycles", 1, "--warmup", 1
CONFIGS = ["zero0_ddp", "zero1_zro", "zero2", "zero2_fsdp", "zero3_pre", "zero3_post", "zero3_none"]
AT_FOUR_RANKS = [(4, 4, 8), (4, 4, 2), (4, 1, 2), *[(1, 1, 2)] * 4]
MIB = 2**20


def small_study(comm, width=64, layers=2):
    return run_study(comm, StudySettings(comm.world_size, width, layers, cycles=1, warmup=1))


def failures(checks):
    return {check.name: check.detail for check in checks if check.status == "failed"}


def read(folder, table):
    with open(folder / f"{table}.csv") as file:
        return list(csv.DictReader(file))


def assert_factors(rows, expected):
    assert [row["config"] for row in rows] == CONFIGS
    for row, factors in zip(rows, expected, strict=True):
        names = (f"sum_local_{part}_factor" for part in ("parameter", "gradient", "optimizer"))
        assert [float(row[name]) for name in names] == pytest.approx(factors, abs=0.01)


@pytest.mark.host
@pytest.mark.sizes(4)
def test_state_traffic_weights_and_memory_at_four_ranks(ranks):
    report = ranks(small_study, 128, 3)[0]
    tables = report.tables
    layer = 128 * 128 * 4
    assert not failures(report.checks)
    assert_factors(tables["state_accounting"], AT_FOUR_RANKS)
    assert_factors(tables["zero_state_model"], AT_FOUR_RANKS)
    assert {row["other_bytes"] for row in tables["allocations"]} == {0}
    assert {row["left_bytes"] for row in tables["releases"]} == {0}
    for name, gathers in zip(CONFIGS, (0, 3, 3, 3, 5, 5, 5), strict=True):
        rows = [row for row in tables["collectives"] if (row["config"], row["rank"]) == (name, 3)]
        expected = {"all_gather": gathers, "reduce_scatter": 3} if gathers else {"all_reduce": 3}
        made = {row["operation"]: (row["calls"], row["payload_bytes"]) for row in rows}
        assert made == {operation: (calls, calls * layer) for operation, calls in expected.items()}
    assert [row["against"] for row in tables["numeric_equivalence"]] == ["one_process", *["zero0_ddp"] * 6]
    assert max(row["max_abs_difference"] for row in tables["numeric_equivalence"]) < 1e-6
    assert min(row["moved"] for row in tables["numeric_equivalence"]) > 2e-2
    assert report.manifest["replicates"] == [CONFIGS, CONFIGS[::-1]]
    # Between steps: weights, two moments and the batch. At the peak: gradients too, or gathered weights.
    model = 3 * layer
    batch = 2 * 16 * 128 * 4
    sizes = zip((3, 1.5, 1.5, 0.75, 0.75, 0.75, 0.75), (1, 1, 1 / 3, 1, 2 / 3, 2 / 3, 2 / 3), strict=True)
    for row, (steady, more) in zip(tables["performance_summary"], sizes, strict=True):
        assert row["steady_median_mib"] * MIB == pytest.approx(steady * model + batch, abs=16)
        assert more <= (row["peak_max_mib"] - row["steady_median_mib"]) * MIB / model < more + 1.5
        assert 0 < row["backward_median_ms"] < row["step_median_ms"]


@pytest.mark.host
@pytest.mark.sizes(3)
def test_padding_is_expected_where_the_ranks_do_not_divide_a_layer(comm):
    report = small_study(comm, 17)
    assert not failures(report.checks)
    # 289 elements take 292 when unsharded, and 3 x 100 when sharded.
    assert {row["payload_bytes"] for row in report.tables["collectives"]} == {2 * 292 * 4, 2 * 1200, 3 * 1200}
    assert report.tables["state_accounting"][1]["sum_local_parameter_factor"] == pytest.approx(900 / 289)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_wrong_gradient_scale_a_stray_buffer_and_a_leak_are_each_found(comm):
    leaked = []

    class FaultyRun(ShardedRun):
        def __init__(self, comm, config, workload):
            super().__init__(comm, config, workload)
            self.stage = config.stage
            if self.stage == 1 and comm.rank == 1:
                leaked.append(torch.zeros(1000))

        def update(self):
            if self.stage == 2:  # as if the two ranks' gradients were summed, and not averaged
                for parameter in self.model.parameters():
                    parameter.grad.mul_(2)
            super().update()

    with mock.patch("pynccl_lite.bench.zero.measure.ShardedRun", FaultyRun):
        report = small_study(comm)
    failed = failures(report.checks)
    assert list(failed) == ["memory_released", "numeric_equivalence"]
    assert failed["memory_released"].startswith("zero1_zro on rank 1 left 4000 bytes")
    wrong = {row["config"]: row["max_abs_difference"] for row in report.tables["numeric_equivalence"]}
    assert wrong.pop("zero2") > 5e-3 > 1e-6 > max(wrong.values())
    stray = [(row["config"], row["rank"], row["other_bytes"]) for row in report.tables["allocations"]]
    assert [each for each in stray if each[2]] == [("zero1_zro", 1, 4000)]


@pytest.mark.host
@pytest.mark.sizes(1)
def test_a_model_that_another_thread_holds_for_a_moment_is_no_leak(comm):
    class HeldRun(ShardedRun):
        def update(self):
            super().update()
            threading.Timer(0.2, id, [self.model]).start()

    with mock.patch("pynccl_lite.bench.zero.measure.ShardedRun", HeldRun):
        assert "memory_released" not in failures(small_study(comm).checks)


def test_a_scale_that_every_stage_shares_fails_the_command_which_still_writes_its_results(tmp_path):
    program = """
        import sys
        from pynccl_lite.cli import main

        if __name__ == "__main__":
            sys.modules["torch"] = None  # only the ranks need it
            main()
        else:
            from pynccl_lite.bench.zero.workload import ShardedRun

            def scale_and_update(self, update=ShardedRun.update):
                for parameter in self.model.parameters():
                    parameter.grad.mul_(1.1)
                update(self)

            ShardedRun.update = scale_and_update
            sys.modules["matplotlib"] = None
    """
    (tmp_path / "zero_study.png").write_text("an earlier study's")
    flags = "--ranks", 1, "--device", "cpu", "--out", tmp_path, "--json", "-", *BRIEFLY
    done = python(script(tmp_path, program), "zero-study", *flags, status=1, env={"OMP_NUM_THREADS": 1})
    assert "error: the check numeric_equivalence failed: zero0_ddp differs from one_process by" in done.stderr
    assert [check["status"] for check in json.loads(done.stdout)["checks"]] == ["ok", "ok", "failed", "ok", "skipped"]
    assert json.loads((tmp_path / "manifest.json").read_text())["ok"] is False
    assert "numeric_equivalence: **failed**" in (tmp_path / "summary.md").read_text()
    assert_factors(read(tmp_path, "state_accounting"), [(1, 1, 2)] * 7)
    assert "needs matplotlib" in done.stderr
    assert not (tmp_path / "zero_study.png").exists()


def test_it_joins_a_launchers_job_and_writes_every_file(tmp_path):
    out = tmp_path / "new" / "folder"
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:2", "A_SECRET": "hunter2"}
    output = torchrun(2, *STUDY, "--device", "cpu", "--out", out, *BRIEFLY, env=env).stdout
    assert output == f"{(out / 'summary.md').read_text()}\nWrote {out}\n"
    assert "the times say nothing of NCCL" in output
    assert "published" not in output
    assert (out / "zero_study.png").read_bytes().startswith(b"\x89PNG")
    assert_factors(read(out, "state_accounting"), [(2, 2, 4), (2, 2, 2), (2, 1, 2), *[(1, 1, 2)] * 4])
    assert len(read(out, "performance_steps")) == 7 * 2 * 2  # configs, replicates, ranks
    text = (out / "manifest.json").read_text()
    manifest = json.loads(text)
    assert (manifest["ok"], manifest["engine"], manifest["versions"]["torch"]) == (True, "host", torch.__version__)
    assert manifest["environment"]["CUBLAS_WORKSPACE_CONFIG"] == ":4096:2"
    assert "hunter2" not in text


def gpu_study(folder, ranks, *flags):
    placement = ["--ranks", ranks, "--device", "cuda"]
    if cuda.device_count() < ranks:
        placement.append("--share-gpu")
    python(*STUDY, *placement, "--out", folder, *BRIEFLY, *flags)
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_nccls_kernels_match_the_record_on_each_rank(tmp_path, size):
    manifest = gpu_study(tmp_path, size)
    assert {check["status"] for check in manifest["checks"]} == {"ok"}
    rows = [row for row in read(tmp_path, "collectives") if row["config"] == "zero3_pre"]
    expected = {"all_gather": "3", "reduce_scatter": "2"} if size > 1 else {"all_gather": "0", "reduce_scatter": "0"}
    assert [(row["operation"], row["kernels"]) for row in rows] == [*expected.items()] * size
    assert min(manifest["cublas_workspace_bytes"]) > 0
    assert all(0 <= int(row["other_bytes"]) <= 2048 for row in read(tmp_path, "allocations"))


@pytest.mark.gpu
def test_profile_capture_brackets_one_step_of_each_config_and_starts_no_other_profiler(tmp_path):
    program = """
        import torch
        from pynccl_lite.cli import main

        def announce(module, name):
            function = getattr(module, name)
            setattr(module, name, lambda *args: (print("mark", name, *args, flush=True), function(*args))[1])

        announce(torch.cuda.profiler, "start")
        announce(torch.cuda.profiler, "stop")
        announce(torch.cuda.nvtx, "range_push")
        torch.profiler.profile.start = None
        if __name__ == "__main__":
            main()
    """
    flags = "--ranks", 1, "--out", tmp_path, "--profile-capture", *BRIEFLY
    output = python(script(tmp_path, program), "zero-study", *flags).stdout
    marks = [line.split()[-1] for line in output.splitlines() if line.startswith("mark ")]
    assert marks == [mark for name in CONFIGS for mark in ("start", name, "forward", "backward", "optimizer", "stop")]
    assert "nccl_kernels: **skipped**" in output


def test_traces_are_read_for_nccls_kernels_and_for_memory():
    kernels = {
        "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)": 1500,
        "ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)": 250,
        "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)": 2000,
        "ncclDevKernel_AllReduce_Sum_f32_TREE_LL": 125,
        "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)": 500,
        "void cutlass::Kernel2<cutlass_80_simt_sgemm_128x32_8x5_tn_align1>": 7,
    }
    events = [{"cat": "kernel", "name": name, "dur": time} for name, time in kernels.items()]
    events += [{"cat": "gpu_user_annotation", "name": "ncclDevKernel_AllGather", "dur": 9}, {"ph": "M"}]
    events += [{"name": "[memory]", "ts": ts, "args": {"Bytes": n}} for ts, n in ((3, 30), (1, 100), (2, -60), (4, 50))]
    assert nccl_kernels(events) == {
        "all_gather": [1.5, 0.25],
        "reduce_scatter": [2],
        "all_reduce": [0.125],
        "generic": [0.5],
    }
    assert memory_growth(events) == 120


@pytest.fixture
def measured():
    """What 4 GPUs might measure on the default workload. Step i takes i ms on rank 3, and less on the others."""
    ranks = [defaultdict(list) for _ in range(4)]
    for rank, tables in enumerate(ranks):
        for name, factors, gathers in zip(CONFIGS, AT_FOUR_RANKS, (0, 8, 8, 8, 15, 15, 15), strict=True):
            key = {"config": name, "rank": rank}
            sizes = zip(("parameters", "gradients", "optimizer", "other"), (*factors, 0), strict=True)
            tables["allocations"].append(key | {f"{part}_bytes": factor * 32 * MIB for part, factor in sizes})
            tables["releases"].append(key | {"replicate": 1, "left_bytes": 0})
            tables["weights"].append(key | {"against": "zero0_ddp", "max_abs_difference": 9e-5, "moved": 0.011})
            tables["replicas"].append(key | {"digest": "same"})
            for i in range(1, 6):
                times = {"replicate": 1 + i // 4, "cycle": i % 4, "step_ms": i * rank / 3, "backward_ms": 0.5}
                memory = {"steady_bytes": MIB, "peak_bytes": (374 + rank) * MIB, "workspace_bytes": 64 * MIB}
                tables["steps"].append(key | times | memory)
            counts = {"all_gather": gathers, "reduce_scatter": 8} if gathers else {"all_reduce": 8}
            calls = {operation: [16 * MIB] * count for operation, count in counts.items()}
            kernels = {operation: [1.0] * count for operation, count in counts.items()}
            tables["traffic"].append(key | {"calls": calls, "kernels": kernels, "window_ms": 30})
    return ranks


def report_of(measured):
    settings = StudySettings(ranks=4, width=2048, layers=8, cycles=3, warmup=1)
    label = "on a shared GPU"
    manifest = {"label": label, "engine": "nccl", "hardware": [{"name": "a GPU"}], "versions": {}}
    manifest["cublas_workspace_bytes"] = [64 * MIB] * 4
    tables = tabulate(settings, measured, label)
    return StudyReport(settings, manifest, tables, run_checks(settings, tables))


def test_statistics_follow_the_slowest_rank_and_published_peaks_stand_beside_ours(measured):
    report = report_of(measured)
    assert {check.status for check in report.checks} == {"ok"}
    row = report.tables["performance_summary"][0]
    assert [row["step_median_ms"], row["step_p95_ms"], row["step_cv"]] == pytest.approx([3, 4.8, 2.5**0.5 / 3])
    lines = [line.replace("|", " ").split() for line in summary(report).splitlines()]
    assert ["zero3_none", "1.00", "377.00", "313.00", "188.5", "2.00", "1.75"] in lines
    assert ["zero2", "1.00", "377.00", "313.00"] in lines


@pytest.mark.parametrize(
    ("table", "rank", "change", "check", "words"),
    [
        ("allocations", 2, {"gradients_bytes": 43 * MIB}, "state_accounting", "factor 1.086, expected 1.000"),
        ("weights", 0, {"max_abs_difference": 1.1e-4}, "numeric_equivalence", "by 0.00011"),
        ("weights", 0, {"max_abs_difference": math.nan}, "numeric_equivalence", "by nan"),
        ("weights", 0, {"moved": 0.009}, "numeric_equivalence", "moved a layer by 0.009"),
        ("replicas", 3, {"digest": "other"}, "numeric_equivalence", "different weights on different ranks"),
        (
            "traffic",
            1,
            {"calls": {"all_gather": [1] * 15, "reduce_scatter": [16 * MIB] * 8}},
            "collectives",
            "15 of 15 b",
        ),
        ("traffic", 1, {"kernels": {}}, "nccl_kernels", "rank 1 ran 0 all_gather kernels, expected 15"),
        ("traffic", 1, {"kernels": {"all_reduce": [1]}}, "nccl_kernels", "1 all_reduce kernels, expected 0"),
        ("traffic", 1, {"kernels": {"all_gather": [0] * 15}}, "nccl_kernels", "took 0 ms"),
        ("traffic", 1, {"window_ms": 20}, "nccl_kernels", "for 23 ms, expected at most the step's 20 ms"),
    ],
)
def test_each_fault_fails_its_own_check(measured, table, rank, change, check, words):
    measured[rank][table][-1] |= change
    report = report_of(measured)
    failed = failures(report.checks)
    assert list(failed) == [check]
    assert failed[check].startswith("zero3_none")
    assert words in failed[check]
    assert json.loads(json.dumps(report.as_json(), allow_nan=False))["ok"] is False


def test_an_estimate_is_labelled_follows_zeros_arithmetic_and_loads_no_torch(tmp_path):
    flags = "--estimate", "7e9", "--ranks", 512, "--layers", 32, "--json", tmp_path / "out.json"
    done = python("-X", "importtime", *STUDY, *flags)
    assert done.stdout.startswith("An estimate")
    assert "104.308" in done.stdout  # 16 bytes a parameter, in GiB
    assert " torch\n" not in done.stderr
    assert " ml_dtypes\n" not in done.stderr
    rows = {row.pop("config"): row for row in json.loads((tmp_path / "out.json").read_text())["configs"]}
    per_parameter = [16, 8 + 8 / 512, 4 + 12 / 512, *[16 / 512] * 4]
    assert [rows[name]["state_bytes"] / 7e9 for name in CONFIGS] == pytest.approx(per_parameter)
    assert [rows[name]["gathered_bytes"] for name in CONFIGS] == [0, 0, 0, 28e9, *[1.75e9] * 3]
    sent = [rows[name]["sent_bytes"] / 28e9 / (511 / 512) for name in CONFIGS]
    assert sent == pytest.approx([2, 2, 2, 2, *[3 - 1 / 32] * 3])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--out is missing"),
        ("--out file/folder", "--out is file/folder, expected a folder"),
        ("--out taken", "cannot write taken/summary.md"),
        ("--out new --json missing/out.json", "cannot write missing/out.json"),
        ("--out new --width 15", "--width is 15, expected at least 16"),
        ("--out new --width 20 --layers 21", "--width is 20, expected at least 21"),
        ("--out new --layers 65", "--layers is 65, expected at most 64"),
        ("--out new --device cpu --profile-capture", "--profile-capture needs a GPU"),
        ("--estimate 7e9", "--estimate needs --ranks"),
        ("--estimate nan --ranks 2", "--estimate is nan"),
        ("--estimate 7e9 --ranks 2 --width 64", "--width has no effect"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pynccl_lite.bench.zero.start_or_join", None)
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "summary.md").mkdir(parents=True)
    with pytest.raises(ArgumentError, match=words):
        CliRunner().invoke(app, ["zero-study", *flags.split()], catch_exceptions=False)
