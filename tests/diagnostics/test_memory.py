import numpy as np
import pytest

import pynccl_lite as pl

SIZE = 200 << 20


@pytest.mark.gpu
@pytest.mark.sizes(1)
def test_a_report_follows_both_pools_and_releasing_empties_them(comm):
    import cupy
    import torch

    pl.release_memory()
    before = pl.memory_report()
    cycle = [torch.empty(SIZE, dtype=torch.uint8, device=comm.device), cupy.empty(SIZE, "u1")]
    cycle.append(cycle)
    during = pl.memory_report(comm.device)
    assert during["allocated"] - before["allocated"] == during["reserved"] - before["reserved"] == 2 * SIZE
    assert during["free"] < during["total"] - 2 * SIZE and during["total"] == torch.cuda.mem_get_info()[1]
    del cycle
    assert pl.release_memory() == 2 * SIZE


def test_on_the_cpu_it_is_the_processs_memory():
    pl.release_memory("cpu")
    before, cycle = pl.memory_report("cpu"), [np.ones(SIZE, "u1")]
    cycle.append(cycle)
    assert pl.memory_report("cpu")["allocated"] - before["allocated"] == pytest.approx(SIZE, rel=0.1)
    del cycle
    assert pl.release_memory("cpu") == pytest.approx(SIZE, rel=0.1)
    assert 0 < before["free"] < before["total"]
