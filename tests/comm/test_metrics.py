import math

import numpy as np
import pytest
import torch

import pynccl_lite as pl


def test_numbers_lists_and_dicts_in_one_collective(comm):
    def of(rank):
        return [rank, 0.1 * rank - 1, 2**40 + rank, rank == 1]

    own, everyones = of(comm.rank), np.array([of(rank) for rank in range(comm.world_size)], "f8")
    for op in ("mean", "max", "min", "sum"):
        expected = getattr(everyones, op)(0).tolist()
        assert pl.reduce_metrics(own[1], comm, op) == pytest.approx(expected[1])
        before = comm.history()[-1]["sequence"]
        metrics = {"tensor": torch.tensor([own[0]], device=comm.device), "rest": own[1:], 7: (np.int8(own[0]),)}
        reduced = pl.reduce_metrics(dict(reversed(metrics.items())) if comm.rank else metrics, comm, op)
        assert reduced == {"tensor": expected[0], "rest": pytest.approx(expected[1:], rel=1e-15), 7: (expected[0],)}
        assert comm.history()[-1]["sequence"] == before + 1
    assert pl.reduce_metrics({}, comm) == {}


@pytest.mark.sizes(3)
def test_a_nan_on_any_rank_shows(comm):
    assert math.isnan(pl.reduce_metrics(math.nan if comm.rank == 1 else 1, comm, "max"))


@pytest.mark.sizes(2)
def test_what_is_no_number_or_has_another_name_is_refused(comm):
    for value in ("1", None, torch.ones(2), 1j):
        pytest.raises(pl.ArgumentError, pl.reduce_metrics, {"a": [value]}, comm).match(r"metrics\['a'\]\[0\] is")
    pytest.raises(pl.ArgumentError, pl.reduce_metrics, 1, comm, "median").match("mean, max")
    error = pytest.raises(pl.MismatchError, pl.reduce_metrics, {["loss", "accuracy"][comm.rank]: 1}, comm)
    assert error.value.ranks == [1 - comm.rank]
    comm.barrier()
