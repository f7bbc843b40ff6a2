"""Compiling the kernels with the real NVRTC, which needs no GPU, and the cache of the results."""

import logging
import re
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm.backends.low_latency import build
from pynccl_lite.cuda.nvrtc import Nvrtc

from .machine_code import disassemble, reached_diverged

MAJOR = cuda.driver.version() // 1000 if cuda.device_count() else 13


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles_and_its_warps_reconverge(architecture, tmp_path):
    dtypes = "float16", "bfloat16", "float32"
    all_reduces = {
        f"{n}_shot_all_reduce{norm}_{dtype}" for n in ("one", "two") for norm in ("", "_rms_norm") for dtype in dtypes
    }
    for source, macros, names in (
        ("all_reduce.cu", ["-DRANK=0", "-DRANKS=2"], all_reduces),
        ("all_reduce.cu", ["-DRANK=7", "-DRANKS=8"], all_reduces),
        ("rms_norm.cu", [], {f"rms_norm_{dtype}" for dtype in (*dtypes, "float64")}),
    ):
        kernels = disassemble(build.cubin(source, architecture, MAJOR, *macros), tmp_path)
        assert kernels.keys() == names
        for name, lines in kernels.items():
            assert any(line.startswith("SHFL") for line in lines), name  # or the listing was misread
            assert not reached_diverged(lines), (name, macros)
            if architecture != "sm_80":  # it may start early, and ACQBULK waits for the kernel before it
                assert re.search(r"\b(ACQBULK|LDG|STG|ATOMG?|LD|ST)\b", "\n".join(lines))[0] == "ACQBULK", name


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernel_for_blocks_compiles_and_moves_16_bytes_at_a_time(architecture, tmp_path):
    kernels = disassemble(build.cubin("blocks.cu", architecture, MAJOR), tmp_path)
    assert re.search(r"\bSTG?\.E\.128", "\n".join(kernels["copy_blocks"]))


@pytest.mark.parametrize(
    ("before_the_shuffle", "is_diverged"),
    [("NOP", True), ("BSYNC B1", True), ("BSYNC B0", False), ("WARPSYNC.ALL", False)],
)
def test_a_shuffle_before_the_lanes_reconverge_is_found(before_the_shuffle, is_diverged):
    shuffle = "SHFL.BFLY PT, R1, R0, 0x10, 0x1f"
    lines = ["BSSY B0, `(.end)", "@P0 BRA `(.join)", "MOV R0, RZ", ".join:", before_the_shuffle, shuffle, ".end:"]
    assert reached_diverged([*lines, "EXIT"]) == [shuffle] * is_diverged


@pytest.mark.parametrize(
    ("before_the_branch", "is_diverged"),
    [
        (["VOTE.ANY P0, P1"], False),
        (["VOTE.ANY P1, P0"], True),
        (["VOTE.ANY P0, P1", ".another_way_in:"], True),
        (["VOTE.ANY R2, PT, P1", "ISETP.NE.AND P0, PT, R2, RZ, PT"], False),
        (["VOTE.ANY R2, PT, P1", "S2R R3, SR_TID.X", "ISETP.NE.AND P0, PT, R2, R3, PT"], True),
    ],
)
def test_a_branch_that_all_lanes_take_alike_does_not_part_them(before_the_branch, is_diverged):
    lines = ["BSSY B0, `(.end)", *before_the_branch, "@!P0 BRA `(.join)", ".join:", "BAR.SYNC 0x0", ".end:", "EXIT"]
    assert reached_diverged(lines) == ["BAR.SYNC 0x0"] * is_diverged


def test_the_cache_is_used_unless_it_is_damaged_or_cannot_be_written(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(build.CACHE_VARIABLE, str(folder := tmp_path / "cache"))
    expected = build.cubin("rms_norm.cu", "sm_75", MAJOR)
    (path,) = folder.iterdir()
    with mock.patch.object(Nvrtc, "compile", return_value=expected) as compiler:
        assert (build.cubin("rms_norm.cu", "sm_75", MAJOR), compiler.call_count) == (expected, 0)
        whole = path.read_bytes()
        for count, damaged in enumerate((b"", whole[:-40], b"x" + whole[1:]), 1):
            path.write_bytes(damaged)
            assert (build.cubin("rms_norm.cu", "sm_75", MAJOR), compiler.call_count) == (expected, count)
            assert path.read_bytes() == whole
        build.cubin("rms_norm.cu", "sm_86", MAJOR)
        assert compiler.call_count == 4

        monkeypatch.setenv(build.CACHE_VARIABLE, str(path / "below a file"))
        with caplog.at_level(logging.WARNING):
            assert build.cubin("rms_norm.cu", "sm_75", MAJOR) == expected
        assert "compiled at each start" in caplog.text


def test_errors_name_the_cause():
    pytest.raises(pl.Error, build.cubin, "rms_norm.cu", "sm_1", MAJOR).match(
        "cannot compile rms_norm.cu: .*architecture"
    )
    pytest.raises(pl.Error, Nvrtc, 11).match("needs one for CUDA 12 or later")
    with mock.patch("sys.path", []), mock.patch("ctypes.CDLL", side_effect=OSError("no such file")):
        pytest.raises(pl.Error, Nvrtc, 12).match("Run `pip install nvidia-cuda-nvrtc-cu12`")


def test_a_system_nvrtc_older_than_the_driver_serves():
    library = mock.MagicMock()
    library.__getitem__.return_value.return_value = 0
    with mock.patch("sys.path", []), mock.patch("ctypes.CDLL", side_effect=[OSError("no such file"), library]) as load:
        Nvrtc(13)
    assert [call.args for call in load.call_args_list] == [("libnvrtc.so.13",), ("libnvrtc.so.12",)]
