import pytest

from .jobs import ON_EACH_DEVICE
from .programs import ROOT, finish, free_port, python, start

EXAMPLES = ROOT / "examples"


def on(device):
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


def test_all_reduce():
    assert python(EXAMPLES / "all_reduce.py").stdout == f"{[[3.0] * 4] * 2}\n"


@pytest.mark.gpu
def test_graph_replay():
    assert python(EXAMPLES / "graph_replay.py").stdout.count("3 replays match") == 2


@pytest.mark.gpu
def test_cupy_only():
    assert python(EXAMPLES / "cupy_only.py").stdout == f"ranks [0, 1], x {[10.0] * 4}, torch imported: False\n" * 2


@ON_EACH_DEVICE
def test_decode(device):
    assert python(EXAMPLES / "decode.py", env=on(device)).stdout.count("3 answers match") == 2


@ON_EACH_DEVICE
def test_weight_sync(device):
    address = f"127.0.0.1:{free_port()}"
    both = [start(EXAMPLES / "weight_sync.py", role, address, env=on(device)) for role in ("server", "trainer")]
    served, trained = ([float(line.split()[1]) for line in finish(each).stdout.splitlines()] for each in both)
    assert len(served) == 3 and served == trained and served[2] < served[0]


@ON_EACH_DEVICE
def test_train_sharded(device):
    lines = python(EXAMPLES / "train_sharded.py", env=on(device)).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["step 0 on 2", "step 15 on 2", "step 30 on 1", "step 45 on 1"]
    assert float(lines[2].split()[-1]) < float(lines[0].split()[-1]) / 4
