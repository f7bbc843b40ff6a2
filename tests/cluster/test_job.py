import pytest

import pynccl_lite as pl
from pynccl_lite.cluster.job import detect
from pynccl_lite.cluster.venue import venue_of

from ..programs import free_port

JOB = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "node", "MASTER_PORT": "29500"}


@pytest.fixture
def variables(monkeypatch):
    return lambda **changes: [monkeypatch.setenv(name, str(value)) for name, value in (JOB | changes).items()]


@pytest.mark.parametrize(("given", "host"), [("node", "node"), ("::1", "::1"), ("[::1]", "::1")])
def test_torchrun_variables(variables, given, host):
    variables(MASTER_ADDR=given)
    assert detect() == (5, 1, 8, host, 29500, "torchrun", False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RANK", "8"),
        ("RANK", ""),
        ("WORLD_SIZE", "two"),
        ("LOCAL_RANK", "-1"),
        ("MASTER_ADDR", ""),
        ("MASTER_PORT", "0"),
    ],
)
def test_bad_variable_is_named(variables, name, value):
    variables(**{name: value})
    pytest.raises(pl.ArgumentError, pl.init).match(f"^{name} is")


def test_job_on_one_machine_listens_on_loopback_whatever_its_master_is_called(variables):
    variables(RANK=0, LOCAL_WORLD_SIZE=8, MASTER_ADDR="localhost", MASTER_PORT=free_port())
    with venue_of(detect(), None) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
