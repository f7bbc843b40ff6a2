"""The variables that stand for keywords, since the engines pass none."""

import math

import pytest

import pynccl_lite as pl
from pynccl_lite.compat import vllm

from ..fakes import UID
from .drop_ins import DIALECTS, IN_EACH_DIALECT
from .groups import fake_group


def options_of(pynccl):
    options = pynccl.communicator._core.faults.options
    return options.timeout, options.on_failure


@IN_EACH_DIALECT
def test_a_keyword_comes_before_its_variable_and_that_before_the_default(fake, dialect):
    make = DIALECTS[dialect].PyNcclCommunicator
    assert options_of(make(fake_group(), 0)) == (600, "raise")
    fake.set(PYNCCL_LITE_TIMEOUT=45, PYNCCL_LITE_ON_FAILURE="exit")
    assert options_of(make(fake_group(), 0)) == (45, "exit")
    assert options_of(vllm.PyNcclCommunicator.from_unique_id_bytes(UID, 0, 2, 0)) == (45, "exit")
    fake.set(PYNCCL_LITE_TIMEOUT="wrong", PYNCCL_LITE_ON_FAILURE="wrong")
    assert options_of(make(fake_group(), 0, timeout=70, on_failure="raise")) == (70, "raise")


@pytest.mark.parametrize(
    ("timeout", "on_failure", "expected"),
    [
        ("", "", (600, "raise")),
        (" ", "\n", (600, "raise")),
        (" 30.5\n", " Exit ", (30.5, "exit")),
        ("1e3", "RAISE", (1000, "raise")),
        ("Inf", "exit", (math.inf, "exit")),
    ],
)
def test_sloppy_values_are_taken(fake, timeout, on_failure, expected):
    fake.set(PYNCCL_LITE_TIMEOUT=timeout, PYNCCL_LITE_ON_FAILURE=on_failure)
    assert options_of(vllm.PyNcclCommunicator(fake_group(), 0)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [("TIMEOUT", text) for text in ("0", "-1", "nan", "2m", "1,5")] + [("ON_FAILURE", text) for text in ("1", "abort")],
)
def test_a_wrong_value_is_refused_by_name_before_any_peer_is_involved(monkeypatch, name, text):
    monkeypatch.setenv(f"PYNCCL_LITE_{name}", text)
    group = fake_group()
    refused = pytest.raises(pl.ArgumentError, vllm.PyNcclCommunicator, group, "cpu")
    assert refused.match(f"^PYNCCL_LITE_{name} is '{text}', expected ") and not group.sent


def test_the_timeout_bounds_joining_too(monkeypatch):
    monkeypatch.setenv("PYNCCL_LITE_TIMEOUT", "0.05")
    refused = pytest.raises(pl.CollectiveTimeoutError, vllm.PyNcclCommunicator, fake_group(), "cpu")
    refused.match("rank 1 of 2 did not arrive within 0.05 s")
