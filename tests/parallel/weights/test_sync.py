"""`sync_weights`. A receiver must end with the bits of one that was built from the senders' seed."""

import contextlib
import math
import os
import signal
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import pynccl_lite as pl
from pynccl_lite.parallel.sharding.layout import ShardSpec
from pynccl_lite.parallel.weights import sync, transfer
from pynccl_lite.parallel.weights.inventory import Entry, Inventory
from pynccl_lite.parallel.weights.matching import match
from pynccl_lite.parallel.weights.schedule import make_schedule

from ...jobs import ON_EACH_DEVICE, ends_with, fresh, run_job
from ..models import PLAN, Tiny, hugging_face, tokens
from ..sharding.test_equality import Awkward
from ..training import causal, on_shards
from .test_broadcast import assert_same, captured_model, mixed


@contextlib.contextmanager
def side(comm, senders, **axes):
    """The mesh of this rank's side: the first `senders` ranks, or the rest."""
    with comm.split(int(comm.rank >= senders)) as part, pl.Mesh(part, **axes) as mesh:
        yield mesh


def laid_out(model, mesh, stage=None, plan=PLAN):
    model.to(mesh.comm.device)
    if mesh["tp"].world_size > 1:
        pl.tensor_parallel(model, mesh, plan)
    return model if stage is None else pl.shard(model, mesh, stage=stage)


def state_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@contextlib.contextmanager
def received_bytes(comm):
    sizes = []

    def recv(x, *args, **kwargs):
        sizes.append(x.nbytes)
        return pl.Communicator.recv(comm, x, *args, **kwargs)

    with mock.patch.object(comm, "recv", recv):
        yield sizes


def assert_syncs(comm, make, senders, sender_layout, receiver_layout, plan=PLAN, dtype=None, **options):
    is_sender = comm.rank < senders
    stage, axes = sender_layout if is_sender else receiver_layout
    with side(comm, senders, **axes) as mesh:
        expected = laid_out(make(1).to(None if is_sender else dtype), mesh, stage, plan)
        model = laid_out(make(int(is_sender)).to(None if is_sender else dtype), mesh, stage, plan)
        addresses = [x.data_ptr() for x in state_of(model).values()]
        with received_bytes(comm) as sizes:
            pl.sync_weights(model, comm, senders=range(senders), dtype=dtype, **options)
        assert_same(state_of(model), state_of(expected))
        assert [x.data_ptr() for x in state_of(model).values()] == addresses
        kept = [*model.parameters(), *(x for name, x in model.named_buffers() if "inv_freq" not in name)]
        with on_shards():
            assert sum(sizes) == (0 if is_sender else sum(x.nbytes for x in kept))


WHOLE = None, {}
LAYOUTS = {  # the number of senders, and each side's stage and axes
    "stage 3 to tp": (2, (3, {}), (None, {"tp": 2})),
    "tp to replicas": (2, (None, {"tp": 2}), WHOLE),
    "tp 3 to whole": (3, (None, {"tp": 3}), WHOLE),
    "whole to tp 3": (1, WHOLE, (None, {"tp": 3})),
    "stage 0 to stage 3": (2, (0, {}), (3, {})),
    "stage 1 to whole": (3, (1, {}), WHOLE),
    "stage 2 to stage 1": (2, (2, {}), (1, {})),
}


@pytest.mark.sizes(4)
@pytest.mark.parametrize("layouts", LAYOUTS)
def test_any_layout_goes_to_any_other_and_each_receiver_gets_only_what_it_keeps(comm, layouts):
    assert_syncs(comm, Tiny, *LAYOUTS[layouts], dtype=torch.bfloat16, buffer_bytes=8000)


@pytest.mark.host
@pytest.mark.sizes(4)
@pytest.mark.parametrize("buffer_bytes", [16, 100, 1 << 20])
def test_scalars_and_empty_shards_through_any_buffer(comm, buffer_bytes):
    def make(seed):
        model = Awkward()
        for x in model.parameters():
            x.data += seed
        return model

    assert_syncs(comm, make, 2, (3, {}), (2, {}), buffer_bytes=buffer_bytes)


def hybrid_and_tp(rank):
    comm = rank.join(timeout=100)
    assert_syncs(comm, Tiny, 4, (3, {"tp": 2}), (None, {"tp": 3}), buffer_bytes=3000)
    assert_syncs(comm, Tiny, 4, (3, {"dp_replicate": 2}), (None, {"tp": 3}), buffer_bytes=3000)
    assert_syncs(comm, Tiny, 3, (None, {"tp": 3}), (2, {"tp": 2}), buffer_bytes=3000)
    assert_syncs(comm, Tiny, 3, (3, {}), (None, {"tp": 2}), buffer_bytes=3000)  # two replicas of it


def test_hybrid_and_tensor_parallel_meshes():
    run_job(hybrid_and_tp, 7, "cpu")


@pytest.mark.sizes(4)
@pytest.mark.parametrize("layouts", ["stage 3 to tp", "tp to replicas"])
def test_replicated_key_value_heads_on_either_side(comm, layouts):
    def make(seed):
        model = hugging_face("qwen2", num_key_value_heads=1, tie_word_embeddings=True)
        for x in model.parameters():
            x.data += seed
        return model

    assert_syncs(comm, make, *LAYOUTS[layouts], plan=None)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("buffer_bytes", [1 << 20, 1000])
def test_any_dtype_strides_and_device_arrive_bit_for_bit(comm, buffer_bytes):
    for sender in (0, 1):
        tensors, memory = mixed(comm.rank, comm.device if comm.rank else "cpu", strided=comm.rank)
        pl.sync_weights(
            dict(sorted(tensors.items(), reverse=comm.rank)), comm, senders=sender, buffer_bytes=buffer_bytes
        )
        assert_same(memory, mixed(sender, "cpu")[1])


@pytest.mark.host
@pytest.mark.sizes(4)
def test_buffers_are_the_first_senders_and_only_floats_are_cast(comm):
    def make(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
        for _ in range(seed + 1):
            model(torch.randn(4, 3))
        return model

    def in_bfloat16(model):
        model[:2].bfloat16()  # the last layer stays in float32
        return model

    with torch.inference_mode():
        model = (
            make(comm.rank)
            if comm.rank < 2
            else in_bfloat16(make(5).apply(lambda m: [x.zero_() for x in m.parameters()]))
        )
    pl.sync_weights(torch.compile(model), comm, senders=[1, 0], dtype=torch.bfloat16 if comm.rank < 2 else None)
    assert_same(model.state_dict(), (make(comm.rank) if comm.rank < 2 else in_bfloat16(make(0))).state_dict())


@pytest.mark.host
@pytest.mark.sizes(4)
@pytest.mark.parametrize("how", ["function", "mapping of names", "mappings of tensors"])
def test_adapters_alone(comm, how):
    def make(value):
        model = causal("lora")
        for x in model.parameters():
            x.data += value
        return model

    def adapters(model):
        return {name: x.detach() for name, x in model.named_parameters() if "lora" in name}

    with side(comm, 2) as mesh:
        model = laid_out(make(1), mesh, stage=3) if comm.rank < 2 else make(0)
        if how == "function":
            pl.sync_weights(model, comm, senders=[0, 1], names=lambda name: name if "lora" in name else None)
        elif how == "mapping of names":
            pl.sync_weights(
                model, comm, senders=[0, 1], names=dict.fromkeys(make(0).state_dict().keys() - adapters(model))
            )
        else:
            pl.sync_weights(adapters(model), comm, senders=[0, 1])
    if comm.rank >= 2:
        assert_same(model.state_dict(), make(0).state_dict() | adapters(make(1)))


@pytest.mark.host
@pytest.mark.sizes(4)
def test_a_renamed_part_of_a_sharded_model_goes_to_a_state_dict_of_shards(comm):
    with side(comm, 2, tp=1 + comm.rank // 2) as mesh:
        if comm.rank < 2:
            model = pl.shard(nn.ModuleDict({"policy": Tiny(1), "value": nn.Linear(24, 1)}), mesh)
            pl.sync_weights(model, comm, senders=[0, 1], names=lambda name: name[7:] if "policy" in name else None)
            pl.sync_weights(model.policy, comm, senders=[0, 1])
            return
        for _ in range(2):
            model = laid_out(Tiny(0), mesh)
            pl.sync_weights(model.state_dict(), comm, senders=[0, 1])
            assert_same(state_of(model), state_of(laid_out(Tiny(1), mesh)))


@pytest.mark.host
@pytest.mark.sizes(3)
def test_a_mapping_is_told_from_another_sharded_model_with_its_names(comm):
    def renamed(model):
        return {f"model.{name}": x.detach() for name, x in model.named_parameters()}

    with side(comm, 2) as mesh:
        models = [pl.shard(Tiny(1, width), mesh) if comm.rank < 2 else Tiny(0, width) for width in (8, 24)]
        pl.sync_weights(dict(models[0].named_parameters()), comm, senders=[0, 1])
        pl.sync_weights(renamed(models[1]), comm, senders=[0, 1])
        for model, width in zip(models, (8, 24), strict=True):
            assert_same(pl.full_state_dict(model), dict(Tiny(1, width).state_dict()))


@pytest.mark.host
@pytest.mark.sizes(3)
def test_senders_may_each_have_a_stage_of_a_pipeline(comm):
    state = Tiny(int(comm.rank < 2)).state_dict()
    own = {name: x for name, x in state.items() if comm.rank in (int("layers.1" in name), 2)}
    pl.sync_weights(own, comm, senders=[0, 1])
    assert_same(state, Tiny(1).state_dict())


@pytest.mark.host
@pytest.mark.sizes(2)
def test_ties_on_one_side(comm):
    one, other = torch.full((2, 5), 1.0 + comm.rank)
    pl.sync_weights({"a": one, "b": other if comm.rank else one}, comm, senders=0)
    assert one.tolist() == other.tolist() == [1] * 5
    one += comm.rank
    pl.sync_weights({"b": one} if comm.rank else {"a": one, "b": one}, comm, senders=0)
    assert one.tolist() == [1] * 5
    with pytest.raises(pl.MismatchError, match="on rank 1: a and b are tied, and on the senders they are not"):
        pl.sync_weights({"a": one, "b": one if comm.rank else other}, comm, senders=0)


@pytest.mark.host
@pytest.mark.sizes(4)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_sharded_receiver_computes_with_the_new_weights(comm, stage):
    with side(comm, 2) as mesh, torch.no_grad():
        model = Tiny(int(comm.rank < 2))
        model.layers[0].requires_grad_(False)
        pl.shard(model, mesh, stage=stage)(tokens("cpu"))
        pl.sync_weights(dict(model.named_parameters()), comm, senders=[0, 1])
        torch.testing.assert_close(model(tokens("cpu")), Tiny(1)(tokens("cpu")))


# Functions


@pytest.mark.sizes(4)
@pytest.mark.parametrize("buffer_bytes", [1000, 1 << 20])
def test_a_function_gets_whole_tensors_that_it_may_keep(comm, buffer_bytes):
    def make(seed):
        model = Tiny(seed)
        model.register_buffer("nothing", torch.ones(0, 2))
        model.register_buffer("count", torch.tensor(seed))
        return model.to(comm.device)

    lists, whole = [], make(0).half()
    with side(comm, 2, tp=2 - comm.rank // 2) as mesh:
        own = laid_out(make(1), mesh) if comm.rank < 2 else lists.append if comm.rank == 2 else whole
        pl.sync_weights(own, comm, senders=[0, 1], dtype=torch.float16, buffer_bytes=buffer_bytes)
    if comm.rank >= 2:
        got = [item for each in lists for item in each] if comm.rank == 2 else list(whole.state_dict().items())
        assert len(got) == len(dict(got))
        assert_same(dict(got), dict(make(1).half().state_dict()))
        assert not any(x.is_inference() for _, x in got)
        assert comm.rank == 3 or (len(lists) == 1) == (buffer_bytes > 1000)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_function_has_no_more_alive_than_the_largest_tensor(comm):
    alive, most = weakref.WeakValueDictionary(), []

    def load(weights):
        alive.update(weights)
        most.append(sum(x.nbytes for x in alive.values()))

    tensors = {str(index): torch.ones(4096 if index == 7 else 256) for index in range(100)}
    pl.sync_weights(load if comm.rank else tensors, comm, senders=0, buffer_bytes=1024)
    assert most == ([7168, 16384, *[16384] * 5, 12288] if comm.rank else [])


@pytest.mark.sizes(3)
def test_functions_may_wait_for_each_other(comm):
    """Each tensor fills several buffers, and each of those more than a socket holds."""
    sums = []
    with side(comm, 1) as mesh:

        def load(weights):
            sums.extend(mesh.comm.all_gather_json(weights[0][1].max().item()))

        tensors = {name: torch.full((8 << 20,), float(name), device=comm.device) for name in "12"}
        pl.sync_weights(load if comm.rank else tensors, comm, senders=0, buffer_bytes=8 << 20)
    assert sums == ([1, 1, 2, 2] if comm.rank else [])


@pytest.mark.sizes(3)
def test_a_function_that_raises_is_an_error_on_all_and_leaves_the_ranks_in_step(comm):
    load, model = mock.Mock(side_effect=KeyError("no such layer")), Tiny(comm.rank).to(comm.device)
    with pytest.raises(KeyError if comm.rank == 1 else pl.Error, match="no such layer") as caught:
        pl.sync_weights(load if comm.rank == 1 else model, comm, senders=0, buffer_bytes=4000)
    assert load.call_count == 1 if comm.rank == 1 else "the function on rank 1 raised KeyError" in str(caught.value)
    assert_same(model.state_dict(), Tiny(comm.rank % 2).state_dict())
    pl.sync_weights(model, comm, senders=0)
    assert_same(model.state_dict(), Tiny(0).state_dict())


# Refusals


@pytest.mark.host
@pytest.mark.sizes(3)
def test_what_differs_raises_on_every_rank_and_writes_nothing(comm):
    def weights():
        return {name: torch.full((2, 3), float(comm.rank // 2)) for name in "abz"}

    for odd_rank, change, options, message in (
        (2, {"z": None}, {}, "z is missing"),
        (2, {"extra": torch.ones(1)}, {}, "extra is on no sender"),
        (2, {"z": torch.ones(3, 2)}, {}, r"z is torch.float32 \(3, 2\), and is sent as torch.float32 \(2, 3\)$"),
        (2, {"z": torch.ones(2, 3).half()}, {}, "z is torch.float16 .* dtype= casts it"),
        (2, {"z": torch.ones(3).expand(2, 3)}, {}, "z is expanded"),
        (2, {"z": torch.ones(2, 3, device="meta")}, {}, "z has no memory"),
        (2, {}, {"senders": [0]}, r"senders is \(0,\), and on rank 0 \(0, 1\)"),
        (2, {}, {"dtype": torch.half}, "dtype is torch.float16, and on rank 0 None"),
        (2, {}, {"names": str.upper}, "names is given, and on rank 0 None"),
        (2, dict(zip("az", torch.ones(9).unfold(0, 6, 3).view(2, 2, 3), strict=True)), {}, "a and z overlap in memory"),
        (1, {}, {"names": {"a": None}}, "names is given, and on rank 0 None"),
        (2, {}, {"buffer_bytes": 64}, "buffer_bytes is 64, and on rank 0"),
        (1, {"z": torch.zeros(2, 3).int()}, {}, r"z is torch.int32 \(2, 3\), and on rank 0 torch.float32"),
        (1, {"z": torch.ones(2, 3)}, {}, "z has other values than on rank 0"),
        (1, {"z": 1.0}, {}, "z is a float, expected"),
        (1, {}, {"senders": [3]}, "a sender is 3"),
        (1, {}, {"senders": []}, "expected some of the 3 ranks"),
        (1, {}, {"senders": range(3)}, "and others to receive"),
        (1, {}, {"dtype": torch.int8}, "dtype is torch.int8, expected"),
        (1, {}, {"buffer_bytes": 0}, "buffer_bytes is 0, expected"),
        (1, {}, {"names": ["a"]}, "names is a list, expected"),
        (1, {}, {"names": {"y": "z"}}, "names has 'y', which the model does not"),
        (1, {}, {"names": {"a": "b"}}, "names gives b for both a and b"),
        (1, {}, {"names": lambda name: name == "a"}, "names gives True for a, expected"),
        (1, {}, {"names": {"a": "a"}.__getitem__}, "'b'"),
    ):
        own, is_odd = weights(), comm.rank == odd_rank
        given = {name: x for name, x in (own | change).items() if x is not None} if is_odd else own
        with pytest.raises((pl.MismatchError, pl.ArgumentError, KeyError), match=message) as caught:
            pl.sync_weights(given, comm, **{"senders": [0, 1]} | (options if is_odd else {}))
        assert caught.value.ranks == [odd_rank] if caught.type is pl.MismatchError else is_odd
        assert_same(own, weights())

    for options, message in (
        ({"names": lambda name: None}, "no tensor to send, or names leaves them all out"),
        ({"names": {"a": None, "b": None}, "dtype": torch.half}, "z is torch.float32 .* sent as torch.float16"),
    ):
        pytest.raises(pl.MismatchError, pl.sync_weights, own, comm, senders=[0, 1], **options).match(message)
    pytest.raises(pl.ArgumentError, pl.sync_weights, print, comm, senders=comm.rank).match("only a receiver")

    def generator(weights):
        yield weights

    pytest.raises(pl.Error, pl.sync_weights, generator if comm.rank else own, comm, senders=0).match("a generator")
    pytest.raises(pl.MismatchError, pl.sync_weights, print if comm.rank else {}, comm, senders=0).match("no tensor")


@pytest.mark.host
@pytest.mark.sizes(3)
def test_senders_with_different_models_are_no_replicas(comm):
    pytest.raises(pl.MismatchError, pl.sync_weights, Tiny(comm.rank), comm, senders=[0, 1]).match("has other values")


@pytest.mark.host
@pytest.mark.sizes(2)
def test_what_is_left_out_under_new_names_excuses_only_tensors_of_its_shape(comm):
    def sync(server):
        trainer = {"policy.a": torch.ones(3), "policy.b": torch.ones(4)}
        pl.sync_weights(server if comm.rank else trainer, comm, senders=0, names={"policy.a": "a", "policy.b": None})

    server = {"a": torch.zeros(3), "b": torch.zeros(4)}
    for shape in (3, 4):
        pytest.raises(pl.MismatchError, sync, server | {"c": torch.zeros(shape)}).match("c is on no sender, nor was")
    sync(server)
    assert [x.sum() for x in server.values()] == [3 * comm.rank, 0]


@pytest.mark.host
@pytest.mark.sizes(3)
def test_shards_that_do_not_make_a_whole_are_refused(comm):
    load = mock.Mock()
    with side(comm, 2, tp=2 - comm.rank // 2) as mesh:
        model = laid_out(nn.Sequential(nn.Linear(4, 6)), mesh, plan={"0": "colwise"})
        with pytest.raises(pl.MismatchError, match="the senders have only 12 of the 24 elements"):
            pl.sync_weights(load if comm.rank else model, comm, senders=0)
        copies = {name: x.half() for name, x in model.state_dict().items()}
        with pytest.raises(pl.MismatchError, match="If it is a copy of a shard, pass the model itself"):
            pl.sync_weights(copies if comm.rank < 2 else load, comm, senders=[0, 1])
        with pytest.raises(pl.MismatchError, match="weight has a shard's name and shape"):
            pl.sync_weights(load if comm.rank else copies, comm, senders=0)
    assert not load.called


@pytest.mark.host
@pytest.mark.sizes(3)
def test_a_trainer_that_is_gathered_or_has_failed_sends_nothing(comm):
    load = mock.Mock()
    with side(comm, 2) as mesh:
        model = pl.shard(Tiny(), mesh) if comm.rank < 2 else load
        with pl.gathered(model) if comm.rank < 2 else contextlib.nullcontext():
            pytest.raises(pl.Error, pl.sync_weights, model, comm, senders=[0, 1]).match("inside gathered")
        if comm.rank < 2:
            mesh["dp"]._core.faults.fail_quietly(pl.PeerLostError("a trainer is lost", [1]))
        pytest.raises(pl.Error, pl.sync_weights, model, comm, senders=[0, 1])
    assert not load.called


# The schedule


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_schedule_is_made_once_for_two_layouts_and_holds_no_tensor(comm):
    with fresh(comm, timeout=30) as own, mock.patch.object(sync, "make_schedule", wraps=sync.make_schedule) as make:
        for step in range(6):
            x = torch.full((3 + step % 2,), step * (1 - comm.rank))
            pl.sync_weights({"x": x}, own, senders=0)
            assert x.tolist() == [step] * (3 + step % 2)
            reference = weakref.ref(x)
            del x
            assert reference() is None
    assert make.call_count == 2


def holding(start, stop):
    return Inventory((Entry(("x",), torch.uint8, ShardSpec((4096,), None, start, stop), True),))


def bytes_by_peer(matched, rank):
    rounds = make_schedule(matched, rank, 1024)[0].rounds
    return [{peer: message.stop - message.start for peer, message in each.messages.items()} for each in rounds]


def test_all_links_work_in_every_round():
    quarters = [holding(start, start + 1024) for start in range(0, 4096, 1024)]
    matched = match([*quarters, *[holding(0, 4096)] * 4], range(4), None)
    # Each sender has 4 KiB to send and each receiver 4 KiB to get, so 1 KiB buffers need four rounds of all ranks.
    for rank in range(8):
        assert bytes_by_peer(matched, rank) == [dict.fromkeys(range(4, 8) if rank < 4 else range(4), 256)] * 4


def test_a_sender_with_more_to_send_keeps_no_other_waiting():
    matched = match([holding(0, 3072), holding(3072, 4096), holding(0, 4096)], range(2), None)
    assert bytes_by_peer(matched, 2) == [{0: 768, 1: 256}] * 4


@pytest.mark.sizes(2)
@pytest.mark.parametrize("options", [{"watch": False}, {"check": True}])
def test_with_no_rendezvous_and_with_checks(comm, options):
    x = torch.full((30,), comm.rank + 1, device=comm.device)
    with fresh(comm, timeout=30, **options) as other:
        pl.sync_weights({"a": x}, other, senders=0, buffer_bytes=64)
    assert x.tolist() == [1] * 30


# On a GPU


@pytest.mark.gpu
@pytest.mark.sizes(2)
@pytest.mark.parametrize("slow", ["copies", "calls"])
def test_a_buffer_is_not_reused_too_early_and_a_replay_sees_the_new_weights(comm, slow):
    copy_all, group = transfer.private_api.copy_all, comm.group

    def copy_late(*args):
        torch.cuda._sleep(20_000_000)
        copy_all(*args)

    def call_late():
        with torch.cuda.stream(comm.stream):
            torch.cuda._sleep(20_000_000)
        return group()

    patch = (transfer.private_api, "copy_all", copy_late) if slow == "copies" else (comm, "group", call_late)
    with captured_model(comm) as model, mock.patch.object(*patch):
        pl.sync_weights(model, comm, senders=0, buffer_bytes=6000)


@pytest.mark.gpu
@pytest.mark.sizes(3)
def test_memory_stays_within_two_buffers_and_for_a_function_one_tensor(comm):
    shape, sums = (2048, 2048), []
    dtype = torch.bfloat16 if comm.rank else torch.float32
    tensors = {name: torch.full(shape, comm.rank + 1, dtype=dtype, device=comm.device).t() for name in "abc"}
    own = tensors if comm.rank < 2 else lambda weights: sums.extend(x[-1, -1].item() for _, x in weights)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pl.sync_weights(own, comm, senders=0, dtype=torch.bfloat16, buffer_bytes=1 << 20)
    assert torch.cuda.max_memory_allocated() - before <= (2 << 20) + (2 * math.prod(shape) if comm.rank == 2 else 0)
    assert sums == [1] * 3 if comm.rank == 2 else all((x == 1).all() for x in tensors.values())


# Failures


def lose_the_trainer(rank):
    comm, load = rank.join(timeout=50), mock.Mock()
    if rank.number == 1:
        comm.send = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    with ends_with(pl.PeerLostError, 10, ranks=[1]):
        pl.sync_weights({"x": torch.ones(8, device=comm.device)} if rank.number else load, comm, senders=1)
    assert not load.called


@ON_EACH_DEVICE
def test_a_sender_that_dies_midway_is_an_error_and_no_garbage_is_loaded(device):
    run_job(lose_the_trainer, 2, device, lost=[1])


@pytest.mark.sizes(2)
def test_a_rank_that_runs_out_of_memory_leaves_no_peer_waiting(comm):
    with fresh(comm, timeout=60) as own:
        no_memory = mock.patch.object(transfer, "_Buffers", side_effect=MemoryError)
        error = pl.Error if comm.rank else MemoryError
        with contextlib.nullcontext() if comm.rank else no_memory, ends_with(error, 10):
            pl.sync_weights({"x": torch.ones(8, device=comm.device)}, own, senders=0)
        comm.barrier()
