"""`pynccl-lite bench` as a user runs it."""

import csv
import json

import pytest

from pynccl_lite import cuda

from ..programs import python, torchrun

BENCH = "-m", "pynccl_lite", "bench"
# nccl-tests' README, for 3 ranks.
FACTORS = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1}
FACTORS |= dict.fromkeys(("all_gather", "reduce_scatter", "alltoall", "gather", "scatter"), 2 / 3)


def bench(flags, *more, **options):
    return python(*BENCH, *flags.split(), *more, **options)


def rows(output):
    return [line.split() for line in output.splitlines() if not line.startswith("#")]


def test_no_arguments_sweeps_whatever_the_machine_has():
    output, gpus = bench("-n 2" if cuda.device_count() else "").stdout, cuda.device_count()
    assert [int(row[0]) for row in rows(output)][:8] == [1024 * 4**power for power in range(8)]
    assert {0: "host engine, 2 CPU rank", 1: "2 ranks on a shared GPU"}.get(gpus, "one GPU each") in output
    assert "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : " in output


def test_table_json_csv_and_plot_agree_and_follow_nccl_tests(tmp_path):
    kept = tmp_path / "out.json"
    kept.write_text("earlier")
    files = "-J", kept, "--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"
    output = bench("all -g 3 --device cpu -b 1000 -e 0.5M -f 512 -n 3 -r 2", *files, env={"A_SECRET": "hunter2"}).stdout
    text = (tmp_path / "out.json.0").read_text()
    report = json.loads(text)
    assert kept.read_text() == "earlier"
    assert "hunter2" not in text
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert (report["version"], report["engine"], report["nccl_version"]) == (3, "host", None)
    assert (report["config"]["step_factor"], report["config"]["iterations"]) == (512, 3)
    assert report["out_of_bounds"] == {"count": 0, "okay": True}
    assert report["average_bus_bandwidth"]["okay"] == "unchecked"
    assert {result["experiment_name"] for result in report["results"]} == set(FACTORS)
    assert {len(line) for line in output.splitlines() if not line.startswith("#")} == {118}
    for result, row in zip(report["results"], rows(output), strict=True):
        name = result["experiment_name"]
        # Parts are rounded down to 16 bytes: 1000 / 3 gives 320.
        sizes = {(960, 80), (511968, 42664)} if FACTORS[name] == 2 / 3 else {(1000, 250), (512000, 128000)}
        assert (result["size"], result["count"]) in sizes
        assert result["root"] == ("     2" if name in ("broadcast", "reduce", "gather", "scatter") else "    -1")
        assert result["redop"] == ("sum" if "reduce" in name or name == "sendrecv" else "none")
        assert row[:3] == [str(result["size"]), str(result["count"]), "float"]
        for timing, cells in ((result["out_of_place"], row[5:9]), (result["in_place"], row[9:])):
            assert timing["alg_bw"] == pytest.approx(result["size"] / timing["time"] / 1000)
            assert timing["bus_bw"] == pytest.approx(timing["alg_bw"] * FACTORS[name])
            assert float(cells[0]) == pytest.approx(timing["time"], abs=0.5)
        assert (row[8], row[12]) == ("0", "N/A" if name in ("alltoall", "sendrecv") else "0")
    with open(tmp_path / "out.csv") as file:
        lines = list(csv.DictReader(file))
    bandwidths = [
        result[placement]["bus_bw"] for result in report["results"] for placement in ("out_of_place", "in_place")
    ]
    assert [float(line["bus_bw"]) for line in lines] == bandwidths
    assert {line["engine"] for line in lines} == {"host"}
    assert report["average_bus_bandwidth"]["bandwidth"] == pytest.approx(sum(bandwidths) / len(bandwidths))


def test_steps_cycles_and_no_check():
    table = rows(bench("broadcast --device cpu -b 0 -e 16 -i 8 -N 2 -c 0 -a 3 -m 3 -w 0 -d float16").stdout)
    assert [(row[0], row[1], row[2], row[8]) for row in table] == [
        (str(2 * n), str(n), "half", "N/A") for n in (0, 4, 8)
    ] * 2


@pytest.mark.parametrize(
    ("flags", "env", "status"),
    [("--min-busbw 1e6", {}, 1), ("--min-busbw 1e-9", {}, 0), ("", {"NCCL_TESTS_MIN_BW": "1e6"}, 1)],
)
def test_pass_mark_sets_the_exit_status(tmp_path, flags, env, status):
    output = bench(f"--device cpu -e 1K {flags} --json", tmp_path / "out.json", env=env, status=status).stdout
    assert ("FAILED" in output) == bool(status)
    assert json.loads((tmp_path / "out.json").read_text())["average_bus_bandwidth"]["okay"] is (not status)


@pytest.mark.parametrize("cycles", [1, 0])
def test_one_wrong_element_a_rank_is_counted_and_fails_the_run(tmp_path, cycles):
    fault = """if True:
        from pynccl_lite.comm import host_engine
        right = host_engine.combine

        def wrong(parts, own, out, *more):
            right(parts, own, out, *more)
            out[-4] ^= 1

        host_engine.combine = wrong
    """
    (tmp_path / "sitecustomize.py").write_text(fault)
    output = bench(f"--device cpu -e 100K -N {cycles}", first_on_path=tmp_path, status=1).stdout
    assert [(row[8], row[12]) for row in rows(output)] == [("2", "2")]
    assert "# Out of bounds values : 4 FAILED" in output


def test_under_torchrun_it_joins_the_job():
    output = torchrun(3, *BENCH, "--device=cpu", "--maxbytes=4K").stdout
    assert len(rows(output)) == 1
    assert "host engine, 3 CPU rank" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("allreduce", "the collective is 'allreduce', expected all_reduce, all_gather"),
        ("-b 1T", "-b is '1T', expected a size"),
        ("-b 2M -e 1M", "expected at most -e"),
        ("-b 1K -i 0", "-i is 0"),
        ("-b 100000G", "fits in memory"),
        ("-d int16", "-d is 'int16', expected int8"),
        ("-o mulsum", "-o is 'mulsum'"),
        ("-r 2", "-r is '2', expected 0, 1 or all"),
        ("-G 2", "-G replays CUDA graphs"),
        ("-T -1", "timeout is -1"),
        ("--array cupy", "expected numpy or torch"),
        ("--share-gpu", "--share-gpu needs a GPU"),
        ("--min-busbw nan", "expected a bandwidth"),
        ("--csv no/such/folder.csv", "cannot write no/such/folder.csv"),
        ("--plot figure.txt", "ends in .png"),
        ("-N 0 -J out.json", "never ends"),
    ],
)
def test_bad_flags_are_explained_without_a_traceback(flags, message):
    result = bench(f"{flags} --device cpu", status=2)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
