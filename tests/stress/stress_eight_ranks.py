"""Twice the ranks that the other tests have, on the CPU."""

from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl

from ..arrays import everyones, total
from ..parallel import training
from ..parallel.models import PLAN, hugging_face
from ..parallel.test_kv_heads import assert_decodes_and_learns_alike
from ..pool import Pool

RANKS = 8
pytestmark = [pytest.mark.host, pytest.mark.sizes(RANKS)]


@pytest.fixture(scope="module")
def pools():
    pool = Pool(RANKS, device="cpu")
    yield {"cpu": pool}
    pool.stop()


@pytest.mark.parametrize("width", [1, 1001, 100_003])
def test_every_collective_at_every_root(comm, xp, width):
    rank = comm.rank
    for root in range(RANKS):
        inputs = everyones(comm, (RANKS, width), seed=root)
        x, summed, joined = xp.put(inputs[rank]), total(inputs), np.concatenate(inputs)
        xp.expect(comm.all_reduce(xp.put(inputs[rank])), summed)
        xp.expect(comm.all_reduce(xp.put(inputs[rank]), op="max"), np.max(inputs, axis=0))
        xp.expect(comm.broadcast(xp.put(inputs[rank]), root), inputs[root])
        xp.expect(comm.all_gather(x), joined)
        xp.expect(comm.reduce_scatter(x), summed[rank : rank + 1])
        xp.expect(comm.all_to_all(x), np.stack(inputs)[:, rank])
        xp.expect(comm.scatter(x if rank == root else None, root, out=xp.blank((width,))), inputs[root][rank])
        uneven = comm.all_gather(x[:rank], sizes=range(RANKS))
        xp.expect(uneven, np.concatenate([each[:rows] for rows, each in enumerate(inputs)]))
        reduced, gathered = comm.reduce(xp.put(inputs[rank]), root), comm.gather(x, root)
        if rank == root:
            xp.expect(reduced, summed)
            xp.expect(gathered, joined)
        received = xp.blank((RANKS, width))
        with comm.group():
            comm.send(x, (rank + root) % RANKS)
            comm.recv(received, (rank - root) % RANKS)
        xp.expect(received, inputs[rank - root])


@pytest.mark.parametrize(("replicate", "tp"), [(1, 1), (2, 1), (2, 2)])
def test_each_stage_trains_as_one_process_does(comm, replicate, tp):
    with pl.Mesh(comm, dp_replicate=replicate, tp=tp) as mesh, mock.patch.object(training, "ROWS", 2 * RANKS):
        prepare = (lambda model: pl.tensor_parallel(model, mesh, PLAN)) if tp > 1 else None
        training.assert_trains_alike(training.tiny(), mesh, optimizer=training.ADAMW, prepare=prepare)


def test_a_qwen3_with_four_key_value_heads(comm):
    assert_decodes_and_learns_alike(comm, hugging_face("qwen3", num_attention_heads=16, num_key_value_heads=4))
