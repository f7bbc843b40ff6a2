"""`all_reduce_rms_norm` through NCCL or the host engine. tests/comm/backends/low_latency/ has the fused kernel."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import pynccl_lite as pl

from ...fakes.emulation import Emulated, emulated_kernels
from ...jobs import fresh
from ..backends.low_latency import checks


@pytest.mark.sizes(1, 3)
def test_it_is_the_sum_the_residual_and_the_norm(comm, xp):
    for shape in (7,), (2, 3, 1000), (0, 8), (1, 20_000):
        for dtype in (*checks.DTYPES, "float64"):
            inputs, before, weight = checks.norm_inputs(comm, shape, dtype)
            arrays = [xp.put(each) for each in (inputs[comm.rank], before, weight)]
            print(shape, dtype)  # a CUDA error names no case
            x, residual = comm.all_reduce_rms_norm(*arrays, eps=0.25, weight_offset=1)
            assert x is arrays[0] and residual is arrays[1]
            terms = np.array([*inputs, before], np.float64)
            allowed = 2 * float(ml_dtypes.finfo(weight.dtype).eps) * np.abs(terms).sum(0)
            assert (np.abs(xp.get(residual).astype(np.float64) - terms.sum(0)) <= allowed).all(), (shape, dtype)
            checks.assert_normalized(xp.get(x), xp.get(residual), weight, 0.25, 1, (shape, dtype))
            xp.expect(arrays[2], weight)
    assert comm.history()[-1]["operation"] == "all_reduce_rms_norm"


@pytest.mark.sizes(2)
def test_prepared_and_grouped_it_agrees_with_torch(comm):
    weight = torch.nn.Parameter(torch.linspace(-1, 1, 16, device=comm.device))
    start = torch.arange(48.0, device=comm.device).view(3, 16)
    x, residual, other = torch.empty_like(start), torch.empty_like(start), torch.ones(4, device=comm.device)

    def grouped():
        with comm.group():
            comm.all_reduce(other)
            result = comm.all_reduce_rms_norm(x, residual, weight, eps=1e-6)
        return result

    for call in (comm.prepare("all_reduce_rms_norm", x, residual, weight, eps=1e-6), grouped) * 2:
        x.copy_(start * (comm.rank + 1))
        residual.fill_(-5)
        expected = 3 * start - 5
        torch.testing.assert_close(call(), (torch.nn.functional.rms_norm(expected, (16,), weight, 1e-6), expected))
    assert other.tolist() == [4] * 4


@pytest.mark.host
@pytest.mark.sizes(2)
def test_on_the_cpu_it_has_any_place_in_a_group(comm):
    x, residual, weight, sent, received, parts = (torch.ones(2) for _ in range(6))
    with comm.group():
        comm.send(sent, 1 - comm.rank)
        comm.recv(received, 1 - comm.rank)
        comm.all_to_all(parts)
        comm.all_reduce_rms_norm(x, residual, weight, eps=0)
    assert residual.tolist() == [3, 3]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_check_compares_the_length_of_rows(comm):
    x = torch.ones((4, 8) if comm.rank else (8, 4))
    with fresh(comm, check=True) as own:
        error = pytest.raises(pl.MismatchError, own.all_reduce_rms_norm, x, x.clone(), x[0].clone(), eps=1)
        error.match(r"rank 0: .* in rows of 4 .*\n.*rank 1: .* in rows of 8")


@pytest.mark.host
@pytest.mark.sizes(1)
def test_refusals(comm):
    x, residual, weight = torch.ones(4, 8), torch.ones(4, 8), torch.ones(8)
    comm.all_reduce_rms_norm(x, residual, weight, eps=1)
    before = x.clone(), residual.clone()
    frozen = np.ones((4, 8), "float32")
    frozen.flags.writeable = False
    for arrays, options, why in (
        ((x, residual.view(8, 4), weight), {}, r"residual has shape \(8, 4\), expected \(4, 8\)"),
        ((x, residual.half(), weight), {}, "residual has dtype float16, expected float32"),
        ((x, residual.t(), weight), {}, "residual has strides"),
        ((x, None, weight), {}, "residual is None"),
        ((x, x, weight), {}, "residual overlaps x"),
        ((x, frozen, weight), {}, "residual is read-only"),
        ((frozen, residual, weight), {}, "x is read-only"),
        ((x, residual, weight[:4]), {}, r"weight has shape \(4,\), expected \(8,\)"),
        ((x, residual, weight.double()), {}, "weight has dtype float64"),
        ((x, residual, None), {}, "weight is None"),
        ((x, residual, [1.0] * 8), {}, "weight is a list"),
        ((x, residual, residual[3]), {}, "weight overlaps residual"),
        ((x.int(), residual.int(), weight.int()), {}, "x has dtype int32"),
        ((x[0, 0], residual[0, 0], weight[0]), {}, "expected a last dimension"),
        ((x, residual, weight), {"eps": -1}, "eps is -1.0"),
        ((x, residual, weight), {"eps": None}, "eps is None, expected a finite number"),
        ((x, residual, weight), {"eps": 10**400}, "expected a finite number"),
        ((x * torch.ones(1, requires_grad=True), residual, weight), {}, "x needs a gradient"),
        ((x[0, :1], residual[0, :1], torch.tensor([1j]).conj().imag), {}, "weight is a lazy"),
        ((x, residual, weight), {"weight_offset": float("nan")}, "weight_offset nan"),
    ):
        error = pytest.raises(pl.ArgumentError, comm.all_reduce_rms_norm, *arrays, **{"eps": 1} | options)
        error.match(f"^all_reduce_rms_norm: .*{why}")
    for written in (x, residual, weight):
        with pytest.raises(pl.ArgumentError, match="overlap where one writes"), comm.group():
            comm.all_reduce_rms_norm(x, residual, weight, eps=1)
            comm.all_reduce(written)
    assert all(map(torch.equal, (x, residual), before))


def test_a_graph_and_another_stream_keep_the_weight_alive(fake):
    with emulated_kernels(fake):
        comm = fake.comm(0, 1)

        def call(**options):
            x, residual, weight = (Emulated(comm).put(np.ones(8, "float32")) for _ in range(3))
            comm.all_reduce_rms_norm(x, residual, weight, eps=1, **options)
            return weakref.ref(weight)

        with pl.capture(comm) as graph:
            in_graph = call()
        on_another_stream = call(stream=7)
        gc.collect()
        assert in_graph() and on_another_stream()
        comm.synchronize()
        graph.close()
        gc.collect()
        assert not in_graph() and not on_another_stream()
