"""Making drop-ins for tests."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from pynccl_lite.compat import aphrodite, sglang, vllm

from .groups import StatelessGroup, thread_groups

DIALECTS = {"aphrodite": aphrodite, "vllm": vllm, "sglang": sglang}
IN_EACH_DIALECT = pytest.mark.parametrize("dialect", DIALECTS)


@contextlib.contextmanager
def drop_in(comm, dialect, **options):
    made = DIALECTS[dialect].PyNcclCommunicator(StatelessGroup(comm), device=comm.device, **options)
    with made.communicator:
        yield made


@contextlib.contextmanager
def enabled(comm, dialect, timeout=30):
    with drop_in(comm, dialect, timeout=timeout) as made:
        made.disabled = False
        yield made


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as threads:
        return [future.result() for future in [threads.submit(function) for function in functions]]


def join_as_threads(fake, *ways, family=4):
    """With `fake`: each rank joins in its own way, a function of its group and its GPU. Gives results and groups."""
    fake.set(FAKE_THREADS=1, FAKE_ID_FAMILY=family)
    groups = thread_groups(len(ways))
    return in_threads(*(functools.partial(way, group, 0) for way, group in zip(ways, groups, strict=True))), groups
