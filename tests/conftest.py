"""A test that takes `comm` runs on every rank, on each engine, at each size of world.

Narrow that with `@pytest.mark.sizes(2, 4)`, `@pytest.mark.gpu` or `@pytest.mark.host`. `xp` makes its arrays, in
torch and in NumPy or CuPy. A test that takes `ranks` runs here, and sends the ranks functions to run.
A test that takes `fake` runs in a process whose libcuda and libnccl only record what they are given.
"""

import fcntl
import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from pynccl_lite import cuda
from pynccl_lite.cluster.environment import is_job_variable

from . import fakes
from .arrays import Arrays
from .pool import Pool

os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["NCCL_RAS_ENABLE"] = "0"
os.environ.update(
    OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1"
)  # idle threads would spin on cores that ranks need
for name in ("NCCL_COMM_ID", "NCCL_TESTS_MIN_BW", "PYNCCL_LITE_TOKEN", *filter(is_job_variable, os.environ)):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes compiles the package anew

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile(
    "stress", settings.get_profile("seeded"), derandomize=False, max_examples=5000, print_blob=True
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker
    if "place" in metafunc.fixturenames:
        sizes = marker("sizes").args if marker("sizes") else (1, 2, 3, 4)
        devices = ["cuda"] if marker("gpu") else ["cpu"] if marker("host") else ["cpu", "cuda"]
        places = [
            pytest.param((device, size), id=f"{device}-{size}", marks=[pytest.mark.gpu] if device == "cuda" else [])
            for device in devices
            for size in sizes
        ]
        metafunc.parametrize("place", places)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.device_count():
        pytest.skip("no GPU")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Tests in other processes wait while one that is marked `alone` has the GPU."""
    with open(__file__) as gpu, open(fakes.__file__) as queue:
        if item.get_closest_marker("gpu") and cuda.device_count():
            fcntl.flock(queue, fcntl.LOCK_EX)  # or those that share the GPU would never all be done
            fcntl.flock(gpu, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    for name in ("comm", "fake"):
        if name in arguments:
            arguments.pop(name)(pyfuncitem.obj, **arguments)
            return True


@pytest.fixture(scope="session", autouse=True)
def folders_of_our_own(tmp_path_factory):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))  # or it may test older code
    os.environ["PYNCCL_LITE_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
    os.environ["PYNCCL_LITE_RECORD_DIR"] = str(tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="session")
def pools():
    made = {
        "cpu": Pool(4, device="cpu"),
        # Each of NCCL's channels takes GPU memory, and pytest may run several pools at once.
        "cuda": Pool(4, device="cuda", share_gpu=cuda.device_count() < 4, max_ctas=4),
        "fake": Pool(1, device="cpu"),
    }
    yield made
    for pool in made.values():
        pool.stop()


@pytest.fixture
def ranks(pools, place):
    return functools.partial(pools[place[0]].run, place[1])


@pytest.fixture
def comm(ranks):
    return ranks


@pytest.fixture(params=["torch", "numpy_or_cupy"])
def xp(request, place):
    return Arrays("torch" if request.param == "torch" else "cupy" if place[0] == "cuda" else "numpy", place[0])


@pytest.fixture(scope="session")
def fake_libraries(tmp_path_factory):
    return fakes.build(tmp_path_factory.mktemp("fakes"))


@pytest.fixture
def fake(pools, fake_libraries):
    return lambda test, **arguments: pools["fake"].run(1, fakes.run_test, fake_libraries, test, arguments)
