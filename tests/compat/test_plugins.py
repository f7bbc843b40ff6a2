"""What both engines' plugins share, with no engine."""

import importlib.metadata
import math
import os
import re
import sys
import threading
import time
import types
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.comm.fault.announce import log
from pynccl_lite.compat import plugins, vllm
from pynccl_lite.compat.plugins.communicator import EngineCommunicator, run_patiently
from pynccl_lite.compat.plugins.hooks import Engine

from ..fakes import Array
from ..jobs import ends_with, let_the_watchdog_look, until
from ..programs import python
from .groups import StatelessGroup, fake_group

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}

# Loading


@pytest.fixture(params=GROUPS)
def plugin(request, monkeypatch):
    """One engine's entry point, as the engine finds it, with a mock for the `install` behind it."""
    (entry,) = importlib.metadata.entry_points(group=GROUPS[request.param], name="pynccl_lite")
    plugin = types.SimpleNamespace(load=entry.load(), install=mock.Mock())
    monkeypatch.setitem(sys.modules, f"{plugins.__name__}.{request.param}", plugin)
    monkeypatch.setattr(plugins, "_installed", set())
    return plugin


@pytest.mark.parametrize("text", [None, " "])
def test_unless_asked_for_the_entry_points_do_nothing_and_import_nothing_heavy(text):
    program = f"""
import importlib.metadata, sys
for group in {list(GROUPS.values())}:
    (entry,) = importlib.metadata.entry_points(group=group, name="pynccl_lite")
    entry.load()()
print(*sys.modules)
"""
    env = {"PYNCCL_LITE_TIMEOUT": "wrong"} | ({"PYNCCL_LITE_PLUGIN": text} if text else {})
    imported = set(python("-c", program, env=env).stdout.split())
    assert "pynccl_lite.compat.plugins" in imported
    assert not imported & {"torch", "numpy", "cupy", "vllm", "sglang", "pynccl_lite.comm"}


@pytest.mark.parametrize(
    ("text", "mode"), [("watch", "WATCH"), ("low-latency", "LOW_LATENCY"), (" Low-Latency\n", "LOW_LATENCY")]
)
def test_a_mode_is_installed_once(plugin, monkeypatch, text, mode):
    monkeypatch.setenv("PYNCCL_LITE_PLUGIN", text)
    plugin.load()
    plugin.load()
    plugin.install.assert_called_once_with(plugins.Mode[mode])


@pytest.mark.parametrize(
    ("name", "text"),
    [("PLUGIN", "1"), ("PLUGIN", "fast"), ("TIMEOUT", "2m"), ("ON_FAILURE", "abort"), ("STARTUP_TIMEOUT", "0")],
)
def test_a_wrong_variable_stops_the_engine(plugin, monkeypatch, name, text):
    """By SystemExit, since an engine may catch an Exception."""
    monkeypatch.setenv("PYNCCL_LITE_PLUGIN", "watch")
    monkeypatch.setenv(f"PYNCCL_LITE_{name}", text)
    pytest.raises(SystemExit, plugin.load).match(f"^pynccl_lite: PYNCCL_LITE_{name} is '{text}', expected ")
    plugin.install.assert_not_called()


def test_an_engine_that_has_changed_is_stopped_each_time(plugin, monkeypatch):
    monkeypatch.setenv("PYNCCL_LITE_PLUGIN", "watch")
    plugin.install.side_effect = pl.Error("it has changed")
    for _ in range(2):
        pytest.raises(SystemExit, plugin.load).match("^pynccl_lite: it has changed")


# Hooks

MADE_UP = """
def double(x, *, times=2):
    return x * times

class Worker:
    def __init__(self, rank):
        self.rank = rank

    def load(self, name, lazily=False):
        return self.rank, name, lazily

    def _private(self):
        pass
"""
ENGINE = Engine("Made-up", "made-up-engine", "1.0")


@pytest.fixture
def made_up(monkeypatch):
    module = types.ModuleType("made_up")
    exec(MADE_UP, vars(module))
    monkeypatch.setitem(sys.modules, "made_up", module)
    return module


def test_hooks_replace_and_wrap(made_up):
    assert ENGINE.find("made_up:Worker", "rank") is made_up.Worker
    worker = made_up.Worker(3)
    ENGINE.wrap("made_up:double", lambda original, x, **options: original(x + 1, **options), "x", "times")
    ENGINE.wrap("made_up:Worker.load", lambda original, *args, **options: ["ours", original(*args, **options)], "name")
    assert (made_up.double(4, times=3), worker.load("a", lazily=True)) == (15, ["ours", (3, "a", True)])
    assert ENGINE.find("made_up:Worker.load", "lazily").__name__ == "load"
    ENGINE.replace("made_up:Worker", dict)
    assert made_up.Worker is dict


def test_a_missing_name_or_parameter_is_refused_with_what_to_do(made_up):
    before, load = dict(vars(made_up)), made_up.Worker.load
    pytest.raises(pl.Error, ENGINE.find, "made_up_too:Worker").match("made_up_too:Worker was not found")
    pytest.raises(pl.Error, ENGINE.replace, "made_up:triple", 3).match("made_up:triple was not found")
    refused = pytest.raises(pl.Error, ENGINE.wrap, "made_up:Worker.load", print, "name", "eagerly")
    assert str(refused.value) == (
        "the plugin cannot hook into Made-up: made_up:Worker.load has no parameter 'eagerly'. "
        "It was written for Made-up 1.0. Install that, or unset PYNCCL_LITE_PLUGIN."
    )
    assert (vars(made_up), made_up.Worker.load) == (before, load)
    assert f"into Tester {pytest.__version__}: " in str(Engine("Tester", "pytest", "1.0").changed(""))


def test_our_class_must_take_all_that_theirs_does(made_up):
    def require(**methods):
        ENGINE.require_drop_in("made_up:Worker", type("Ours", (), {"__init__": lambda self, rank: None} | methods))

    require(load=lambda self, name, lazily=False, timeout=None: None)
    pytest.raises(pl.Error, require).match("a method load that ours lacks")
    pytest.raises(pl.Error, require, load=lambda self, lazily, name: None).match(r"takes \(self, name, lazily\)")
    pytest.raises(pl.Error, require, load=made_up.Worker.load, __init__=lambda self: None).match("__init__ takes")


# Timeouts


class InAnEngine(EngineCommunicator, vllm.PyNcclCommunicator):
    pass


def options_of(pynccl):
    return pynccl.communicator._core.faults.options


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (120, 3600, "exit")),
        ({"TIMEOUT": "", "STARTUP_TIMEOUT": " ", "ON_FAILURE": ""}, (120, 3600, "exit")),
        ({"TIMEOUT": "30", "STARTUP_TIMEOUT": " 900.0\n", "ON_FAILURE": "raise"}, (30, 900, "raise")),
        ({"STARTUP_TIMEOUT": "inf"}, (120, math.inf, "exit")),
        ({"STARTUP_TIMEOUT": "5"}, (120, 120, "exit")),
        ({"TIMEOUT": "7200"}, (7200, 7200, "exit")),
    ],
)
def test_the_defaults_in_an_engine_and_their_variables(fake, variables, expected):
    fake.set(**{f"PYNCCL_LITE_{name}": text for name, text in variables.items()})
    pynccl = InAnEngine(fake_group(), 0)
    starting = run_patiently(options_of, pynccl).timeout
    assert (options_of(pynccl).timeout, starting, options_of(pynccl).on_failure) == expected


def test_slow_phases_nest_cover_new_communicators_and_end_with_an_error_too(fake):
    def load(how):
        made.append(InAnEngine(fake_group(), 0))
        assert run_patiently(int, "11", base=2) == 3
        assert [options_of(each).timeout for each in (*made, outside)] == [3600, 3600, 600]
        raise KeyError(how)

    made, outside = [InAnEngine(fake_group(), 0)], vllm.PyNcclCommunicator(fake_group(), 0)
    pytest.raises(KeyError, run_patiently, load, how="badly").match("badly")
    assert [options_of(each).timeout for each in made] == [120, 120]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_ranks_may_be_further_apart_than_the_timeout_only_while_they_start(comm):
    def late(function, *args, **options):
        time.sleep(comm.rank * 0.6)
        return function(*args, **options)

    x = torch.ones(2)
    pynccl = late(InAnEngine, StatelessGroup(comm), "cpu", timeout=0.2, on_failure="raise")
    assert run_patiently(late, pynccl.all_reduce, x).tolist() == [2, 2]
    comm.barrier()
    if comm.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, 10, [1], "within 0.2 s"):
            pynccl.all_reduce(x)
    comm.barrier()
    pynccl.destroy()


@pytest.mark.host
@pytest.mark.sizes(3)
def test_a_rank_that_stays_out_of_an_engines_exchange_is_named_with_its_process(comm):
    pids = comm.all_gather_json(os.getpid())
    pynccl = InAnEngine(StatelessGroup(comm), "cpu", timeout=0.2, on_failure="raise")
    pynccl.identify_ranks("the tp group", needs_plugin=True)
    with pynccl.watch_exchange("a slow start", math.inf):
        time.sleep(0.8)
    assert pynccl.failure is None
    with mock.patch.object(log, "error") as logged:
        comm.barrier()
        with pynccl.watch_exchange("a broadcast", 0) if comm.rank != 1 else nullcontext():
            time.sleep(0.3)
            until(lambda: logged.called)
    assert pynccl.failure.ranks == [1]
    message, *arguments = logged.call_args.args
    expected = rf"a broadcast did not finish within 0.2 s\n.*\nrank 1 is process {pids[1]} on .*, in the tp group\n"
    assert re.search(expected, message % tuple(arguments))
    pynccl.destroy()


def test_a_call_that_outlasts_its_slow_phase_on_the_gpu_is_no_failure(fake):
    pynccl = InAnEngine(fake_group(), 0, timeout=0.05, on_failure="raise")
    fake.set(FAKE_BUSY=1)
    peer_arrives = threading.Timer(1.5, fake.set, kwargs={"FAKE_BUSY": 0})  # a call may be queued for 10 timeouts
    peer_arrives.start()
    run_patiently(pynccl.broadcast, Array(0x7100000000, (4,)), 0)
    peer_arrives.join()
    let_the_watchdog_look(pynccl.communicator)
    assert pynccl.failure is None
