"""The reference is one process that holds every rank's tensor, and differentiates the sum of their losses."""

import pytest
import torch
from torch.distributed import ReduceOp

import pynccl_lite as pl
from pynccl_lite import parallel


def random_tensors(comm, shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(comm.device) for shape in shapes]


def cases(size):
    """A rank's shape, our call, and all ranks' results from all ranks' inputs."""
    sizes = [2, 0, 3, 1][:size]
    sent = [[(a + 2 * b) % 3 for b in range(size)] for a in range(size)]

    def exchange(xs, cuts, dim):
        parts = [x.split(cut, dim) for x, cut in zip(xs, cuts, strict=True)]
        return [torch.cat([each[rank] for each in parts], dim) for rank in range(size)]

    return {
        "sum": (lambda _: (3, 2), parallel.all_reduce, lambda xs: [sum(xs)] * size),
        "avg": (
            lambda _: (),
            lambda x, comm: parallel.all_reduce(x, comm, op="avg"),
            lambda xs: [sum(xs) / size] * size,
        ),
        "strided": (
            lambda _: (3, 2),
            lambda x, comm: parallel.all_reduce(x.t(), comm),
            lambda xs: [sum(xs).t()] * size,
        ),
        "gather": (lambda _: (2, 3), parallel.all_gather, lambda xs: [torch.cat(xs)] * size),
        "gather scalars": (lambda _: (), parallel.all_gather, lambda xs: [torch.stack(xs)] * size),
        "gather uneven": (
            lambda rank: (2, 3, sizes[rank]),
            lambda x, comm: parallel.all_gather(x, comm, dim=-1, sizes=sizes),
            lambda xs: [torch.cat(xs, -1)] * size,
        ),
        "scatter": (lambda _: (2 * size, 3), parallel.reduce_scatter, lambda xs: sum(xs).chunk(size)),
        "scatter uneven": (
            lambda _: (2, sum(sizes)),
            lambda x, comm: parallel.reduce_scatter(x, comm, op="avg", dim=1, sizes=sizes),
            lambda xs: (sum(xs) / size).split(sizes, 1),
        ),
        "exchange": (
            lambda _: (3, 2 * size),
            lambda x, comm: parallel.all_to_all(x, comm, dim=1),
            lambda xs: exchange(xs, [2] * size, 1),
        ),
        "exchange uneven": (
            lambda rank: (sum(sent[rank]), 2),
            lambda x, comm: parallel.all_to_all(
                x, comm, send_sizes=sent[comm.rank], recv_sizes=[each[comm.rank] for each in sent]
            ),
            lambda xs: exchange(xs, sent, 0),
        ),
    }


def check_all_cases(comm, wrap):
    table = cases(comm.world_size)
    all_inputs = [
        [x.requires_grad_() for x in random_tensors(comm, map(shape, range(comm.world_size)), seed)]
        for seed, (shape, _, _) in enumerate(table.values())
    ]
    calls = [call for _, call, _ in table.values()]
    local_inputs = [xs[comm.rank].detach().clone().requires_grad_() for xs in all_inputs]
    results = wrap(lambda inputs: [call(2 * x, comm) + 1 for call, x in zip(calls, inputs, strict=True)])(local_inputs)
    loss = 0
    for (name, (_, _, reference)), xs, result in zip(table.items(), all_inputs, results, strict=True):
        expected = [y + 1 for y in reference([2 * x for x in xs])]
        torch.testing.assert_close(result, expected[comm.rank], msg=name)
        weights = random_tensors(comm, [y.shape for y in expected], 99)
        sum((y * weight).sum() for y, weight in zip(expected, weights, strict=True)).backward()
        loss = loss + (result * weights[comm.rank]).sum()
    loss.backward()
    for name, xs, x in zip(table, all_inputs, local_inputs, strict=True):
        torch.testing.assert_close(x, xs[comm.rank], msg=name)
        torch.testing.assert_close(x.grad, xs[comm.rank].grad, msg=name)


def test_values_and_gradients(comm):
    check_all_cases(comm, lambda function: function)


@pytest.mark.sizes(2, 3)
def test_values_and_gradients_in_one_compiled_graph(comm):
    check_all_cases(comm, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))


@pytest.mark.sizes(2)
def test_the_compiler_neither_drops_nor_merges_nor_reorders_calls(comm):
    def step(a, b, c):
        first, second = parallel.all_reduce(a, comm), parallel.all_reduce(b, comm)
        again, third = parallel.all_reduce(a, comm), parallel.all_reduce(c, comm)
        return (third, second, again, first) if comm.rank else (third,)

    inputs = [torch.full((count,), comm.rank + 1.0, device=comm.device) for count in (100_000, 2, 3)]
    results = torch.compile(step, fullgraph=True)(*inputs)
    assert [call["count"] for call in comm.history()[-4:]] == [100_000, 2, 100_000, 3]
    assert all((result == 3).all() for result in results)


@pytest.mark.sizes(4)
def test_one_compiled_function_serves_other_communicators_and_lengths(comm):
    gather = torch.compile(lambda x, comm: parallel.all_gather(x, comm) * 2, fullgraph=True, backend="aot_eager")
    with comm.split(comm.rank % 2) as half:
        for over, ranks, rows in ((comm, range(4), 2), (half, range(comm.rank % 2, 4, 2), 3), (comm, range(4), 5)):
            result = gather(torch.full((rows,), comm.rank, device=comm.device), over)
            assert result.tolist() == [2 * rank for rank in ranks for _ in range(rows)]


@pytest.mark.sizes(2)
def test_operators_pass_torchs_own_checks(comm):
    x, key = torch.ones(4, 3, device=comm.device, requires_grad=True), comm._key
    operators, tests = torch.ops.pynccl_lite, ("test_schema", "test_autograd_registration", "test_faketensor")
    for operator, arguments in (
        (operators.all_reduce, ("sum",)),
        (operators.all_gather, (comm.rank, 2, None)),
        (operators.reduce_scatter, ("avg", comm.rank, 2, [1, 3])),
        (operators.all_to_all, (None, None)),
    ):
        assert set(torch.library.opcheck(operator, (x, key, *arguments), test_utils=tests).values()) == {"SUCCESS"}


@pytest.mark.sizes(2)
def test_a_second_derivative(comm):
    x = torch.tensor(comm.rank + 1.0, device=comm.device, requires_grad=True)
    (slope,) = torch.autograd.grad(parallel.all_reduce(x, comm) ** 3, x, create_graph=True)
    slope.backward()
    assert (slope.item(), x.grad.item()) == (2 * 3 * 3**2, 2 * 2 * 6 * 3)


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_calls_stay_on_torchs_stream_whatever_change_state_chose(comm):
    x = torch.zeros(4, device=comm.device)
    parallel.all_reduce(x, comm)
    with comm.change_state(stream=comm.stream):
        torch.cuda._sleep(200_000_000)
        assert parallel.all_reduce(x + 1, comm).tolist() == [2] * 4


@pytest.mark.host
@pytest.mark.sizes(2)
def test_refusals(comm):
    x = torch.ones(3, requires_grad=True)
    for call, message in (
        (lambda: parallel.all_reduce(x, comm, op="max"), "'max', which has no gradient"),
        (lambda: parallel.all_reduce(x, comm, op="mean"), "op is 'mean'"),
        (lambda: parallel.all_reduce(comm, x), "a Communicator and a Tensor, expected"),
        (lambda: parallel.all_gather(x, comm, dim=1), "dim is 1"),
        (lambda: parallel.all_gather(x, comm, sizes=[1, 2]), "x has 3 rows"),
        (lambda: parallel.all_gather(x, comm, sizes=3), "sizes are 3"),
        (lambda: parallel.reduce_scatter(x, comm), "3 rows, expected a multiple of 2"),
    ):
        pytest.raises(pl.ArgumentError, call).match(message)
    with comm.group():
        pytest.raises(pl.ArgumentError, parallel.all_gather, x, comm).match("not inside group")
    assert parallel.all_reduce(x.detach() * comm.rank, comm, op=ReduceOp.MAX).tolist() == [1] * 3
