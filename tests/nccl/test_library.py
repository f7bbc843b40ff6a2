import ctypes
import pickle
import shutil

import pytest

import pynccl_lite as pl
from pynccl_lite.nccl import Library, UniqueId, abi

from .. import fakes
from ..programs import python
from .test_abi import VERSION

WHEEL = fakes.wheel_folder() / "lib/libnccl.so.2"
FIND = "from pynccl_lite.nccl import Library; print(Library().path)"


@pytest.fixture
def old(fake_libraries):
    return Library(fake_libraries / "old.so")


def test_real_library_gives_its_version_and_ids():
    library = Library(WHEEL)
    assert library.version_code == VERSION
    first, second = library.unique_id(), library.unique_id()
    assert (type(first), len(first)) == (bytes, 128)
    assert first != second
    assert bytes([127, 0, 0, 1]) in first  # where its maker listens


def test_real_library_has_exactly_the_functions_of_its_version():
    library = Library(WHEEL)
    assert [name for name, entry in abi.SIGNATURES.items() if library.has(name) != (entry.since <= VERSION)] == []


def test_real_error_has_code_name_and_warning():
    with pytest.raises(pl.NcclError, match=r"ncclCommCount: ncclInvalidArgument \(4\)") as caught:
        Library(WHEEL).ncclCommCount(None, ctypes.c_int())
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.name) == (4, "ncclInvalidArgument")
    assert "NULL" in error.warning
    assert error.warning in str(error)


def test_id_keeps_zeros_and_high_bytes(old):
    assert old.unique_id() == fakes.UID == bytes(UniqueId.from_bytes(bytearray(fakes.UID)))


@pytest.mark.parametrize(("uid", "message"), [(bytes(127), "127 bytes"), (bytes(129), "129 bytes"), ("x" * 128, "str")])
def test_id_of_another_length_or_type_is_refused(uid, message):
    with pytest.raises(pl.ArgumentError, match=f"{message}, expected 128"):
        pl.Communicator(uid, 0, 1)


def test_missing_function_fails_on_use_and_names_its_version(old):
    assert old.ncclGroupStart() == 0
    with pytest.raises(pl.Error, match=r"ncclCommShrink needs NCCL 2\.27\.3 or later; .*old.so is 2\.18\.1"):
        old.ncclCommShrink()
    with pytest.raises(AttributeError, match="ncclNonsense"):
        old.ncclNonsense()


def test_unknown_result_code_is_reported(old):
    with pytest.raises(pl.NcclError, match=r"unknown result \(42\)"):
        old.check(42, "test")


def test_config_refuses_what_the_library_would_drop(old):
    config = old.config(maxCTAs=4, blocking=0, netName="Socket")
    assert (config.maxCTAs, config.blocking, config.netName, config.minCTAs) == (4, 0, b"Socket", -(2**31))
    for options, message in (
        ({"trafficClass": 1}, r"needs NCCL 2\.26\.2"),
        ({"maxCtas": 1}, "expected one of"),
        ({"maxCTAs": 2**32}, "32-bit"),
        ({"netName": 1}, "a string"),
    ):
        with pytest.raises(pl.ArgumentError, match=message):
            old.config(**options)


def test_too_old_a_library_is_refused(fake_libraries, monkeypatch):
    monkeypatch.setenv("FAKE_VERSION", "21701")
    with pytest.raises(pl.Error, match=r"needs NCCL 2\.18\.1 or later; .* is 2\.17\.1"):
        Library(fake_libraries / "old.so")


def test_named_library_that_is_wrong_is_not_replaced_by_another(fake_libraries, monkeypatch):
    monkeypatch.setenv("PYNCCL_LITE_NCCL_PATH", "/no/such/libnccl.so")
    with pytest.raises(pl.Error, match="from PYNCCL_LITE_NCCL_PATH: /no/such/libnccl"):
        Library()
    with pytest.raises(pl.Error, match="is not libnccl"):
        Library("libc.so.6")
    assert Library(fake_libraries / "new.so").version == "2.28.9"  # the argument comes first


def test_search_order_is_variable_then_loaded_then_wheel_then_system(fake_libraries, tmp_path):
    copy = shutil.copy(fake_libraries / "old.so", tmp_path / "libnccl.so.2")
    load = f"import ctypes; ctypes.CDLL({str(copy)!r}); "
    system = {"LD_LIBRARY_PATH": tmp_path}
    named = {"PYNCCL_LITE_NCCL_PATH": fake_libraries / "new.so"}
    assert python("-c", load + FIND, env=named).stdout.strip() == str(fake_libraries / "new.so")
    assert python("-c", load + FIND).stdout.strip() == str(copy)
    assert python("-c", FIND, env=system).stdout.strip() == str(WHEEL)
    assert python("-S", "-c", FIND, env=system).stdout.strip() == str(copy)


def test_absent_library_says_where_it_looked_and_what_to_install():
    hide = "from pynccl_lite.nccl import locate; locate.SONAME = 'libnccl.so.absent'; "
    message = python("-c", hide + FIND, status=1).stderr
    for part in (
        "PYNCCL_LITE_NCCL_PATH",
        "loaded in this process",
        "site-packages",
        "system",
        "pip install nvidia-nccl",
    ):
        assert part in message
