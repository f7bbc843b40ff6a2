"""For `install-check nccl`: the installed package against the one NCCL wheel beside it. It needs no GPU."""

import importlib.metadata
import sys
from pathlib import Path

import pytest

import pynccl_lite as pl
from pynccl_lite.nccl import Library, Result, abi

[wheel] = (each for each in importlib.metadata.distributions() if each.name.replace("_", "-").startswith("nvidia-nccl"))
library = Library()
assert Path(library.path) == wheel.locate_file("nvidia/nccl/lib/libnccl.so.2"), library
assert library.version == wheel.version.partition(".post")[0], library

meanings = [library.ncclGetErrorString(code) for code in range(Result.ncclInProgress + 1)]
assert meanings[0] == b"no error" and len(set(meanings)) == len(meanings), meanings

lacking = [name for name in abi.SIGNATURES if not library.has(name)]
for name in lacking:
    pytest.raises(pl.Error, getattr, library, name).match(rf"^{name} needs NCCL 2\.\d+\.\d+ or later; .* is 2\.")
print(f"{wheel.name} {wheel.version} lacks {len(lacking)} of {len(abi.SIGNATURES)} functions:", *lacking, flush=True)

chosen = "test_abi or test_real_"
if library.version_code < abi.FLOAT8_SINCE:  # one names the float8 types, and one expects over 30 functions
    chosen = f"({chosen}) and not test_enums_and_constants and not test_no_function_is_missing"
sys.exit(pytest.main(["--quiet", "--noconftest", "-k", chosen, f"{sys.argv[1]}/tests/nccl"]))
