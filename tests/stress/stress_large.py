"""More elements than a C int can count. Each rank needs 7 GiB of GPU memory."""

import numpy as np
import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.sizes(2)]

COUNT = 2**31 + 2**20 + 3
PERIOD = 251  # a prime, so an index that has wrapped finds another value
REPEATS = 2**18
INPUTS = [((np.arange(PERIOD) * (2 * rank + 1) + rank) % PERIOD + 1).astype("uint8") for rank in range(2)]  # never 0


def pieces(x, period):
    """Each with what it holds if x repeats that period. They are small, so that torch is not on trial."""
    expected = torch.from_numpy(period).to(x.device).repeat(REPEATS)
    return [(piece, expected[: len(piece)]) for piece in x.split(len(expected))]


def own_input(comm):
    x = torch.empty(COUNT, dtype=torch.uint8, device=comm.device)
    for piece, values in pieces(x, INPUTS[comm.rank]):
        piece.copy_(values)
    return x


def assert_repeats(x, period):
    assert x.shape == (COUNT,)
    wrong = [number for number, (piece, values) in enumerate(pieces(x, period)) if not torch.equal(piece, values)]
    assert not wrong, f"wrong from element {wrong[0] * PERIOD * REPEATS} or a little later"
    assert x[-1].item() == period[(COUNT - 1) % PERIOD]


def test_all_reduce(comm):
    assert_repeats(comm.all_reduce(own_input(comm)), INPUTS[0] + INPUTS[1])
    assert comm.history()[-1]["count"] == COUNT


def test_broadcast(comm):
    assert_repeats(comm.broadcast(own_input(comm), 1), INPUTS[1])


def test_send_and_recv(comm):
    x = own_input(comm)
    if comm.rank == 0:
        comm.send(x, 1)
    else:
        comm.recv(x, 0)
    assert_repeats(x, INPUTS[0])


def test_all_gather(comm):
    out = comm.all_gather(own_input(comm))
    for part, period in zip(out.split(COUNT), INPUTS, strict=True):
        assert_repeats(part, period)
