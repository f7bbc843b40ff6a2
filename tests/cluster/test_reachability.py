"""Where rank 0 listens, and the addresses that ranks give each other, on a network that is only pretended."""

import errno
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pynccl_lite as pl
from pynccl_lite.cluster import Job
from pynccl_lite.cluster.address import Address, listen
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import endpoint, handshake

from ..programs import free_port

ALL_INTERFACES = "::"
# Rank 0's machine has two networks, and only the second reaches the other machine. All are loopback in truth.
BRIDGE, ETHERNET, OTHER_MACHINE = "127.1.0.1", "127.2.0.1", "127.2.0.2"


class Network(threading.local):
    """The names that this thread's machine resolves, and its address if it is not rank 0's."""

    names: dict
    source = None


@pytest.fixture
def network(monkeypatch):
    network, bound = Network(), []
    network.bound = bound
    getaddrinfo, bind, connect = socket.getaddrinfo, socket.socket.bind, socket.socket.connect

    def resolve(host, port, *_, **__):
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [entry for each in network.names.get(host, [host]) for entry in getaddrinfo(each, port, **numeric)]

    def bind_on_loopback(self, where):
        if where[0].startswith("192.0.2."):
            raise OSError(errno.EADDRNOTAVAIL, "")
        everywhere = where[0] in ("", "0.0.0.0", "::")
        if everywhere:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        if self.type == socket.SOCK_STREAM:
            bound.append(ALL_INTERFACES if everywhere else where[0])
        bind(self, where)

    def connect_from_this_machine(self, where):
        # Linux connects to a machine's own outward address from that same address.
        bind(self, (network.source or ("127.0.0.1" if where[0].startswith("127.0.") else where[0]), 0))
        connect(self, where)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    monkeypatch.setattr(socket.socket, "bind", bind_on_loopback)
    monkeypatch.setattr(socket.socket, "connect", connect_from_this_machine)
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", property(lambda self: str(self).startswith("127.0.")))
    return network


@pytest.mark.parametrize(
    ("host", "resolved", "expected"),
    [
        ("node1", ["127.0.1.1"], ALL_INTERFACES),
        ("node1.cluster.example", ["127.0.1.1"], ALL_INTERFACES),
        ("slurms-name", ["127.0.0.1"], ALL_INTERFACES),
        ("localhost-7", ["127.0.1.1"], ALL_INTERFACES),
        ("node1", [BRIDGE, ETHERNET], ALL_INTERFACES),
        ("node1", ["192.0.2.1", ETHERNET], ALL_INTERFACES),
        ("node1", [ETHERNET], ETHERNET),
        ("node1", [ETHERNET, ETHERNET], ETHERNET),
        (ETHERNET, [ETHERNET], ETHERNET),
        ("127.0.0.1", ["127.0.0.1"], "127.0.0.1"),
        ("127.1", ["127.0.0.1"], "127.0.0.1"),
        ("127.0.1.1", ["127.0.1.1"], "127.0.1.1"),
        ("localhost", ["::1", "127.0.0.1"], "127.0.0.1"),
        ("LocalHost.", ["127.0.0.1"], "127.0.0.1"),
        ("localhost.localdomain", ["127.0.0.1"], "127.0.0.1"),
        ("job.localhost", ["127.0.0.1"], "127.0.0.1"),
    ],
)
def test_rank_0_listens_wherever_other_machines_may_take_its_name_to_be(network, host, resolved, expected):
    network.names = {host: resolved}
    listen(Address(host, 0)).close()
    assert network.bound == [expected]


@pytest.mark.parametrize("resolved", [["192.0.2.1"], ["192.0.2.1", "192.0.2.2"]])
def test_rank_0_does_not_listen_under_another_machines_name(network, resolved):
    network.names = {"node2": resolved}
    pytest.raises(pl.Error, listen, Address("node2", 1)).match("listen on node2:1: Cannot assign requested address")


def test_a_job_on_one_machine_stays_on_loopback(network):
    network.names = {"node1.example": ["127.0.1.1"]}
    endpoint.endpoint_of(Job(0, 0, 2, "node1.example", 0, "torchrun", 2), None).close()
    assert network.bound == ["127.0.0.1"]


@pytest.mark.parametrize("ipv6", [True, False])
@pytest.mark.parametrize("at_home", [["127.0.1.1"], [BRIDGE, ETHERNET]])
def test_another_machine_gets_in_and_can_reach_each_rank_for_split_and_recover(network, monkeypatch, at_home, ipv6):
    if not ipv6:
        monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    address = Address("node1.example", free_port())

    def meet(rank):
        network.names = {address.host: [ETHERNET] if rank == 2 else at_home}
        network.source = OTHER_MACHINE if rank == 2 else None
        met = handshake.rendezvous(endpoint.endpoint_at(address, rank), rank, 3, {}, lambda _: {}, b"", Deadline(5))
        met.close()
        return met.addresses[rank].partition(":")[0]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(meet, range(3))) == [ETHERNET, ETHERNET, OTHER_MACHINE]


@pytest.fixture
def agent_port(monkeypatch):
    """torchrun's store, as a dict. Each call of `endpoint_of` is another process's first."""
    values = {}

    class Store:
        def __init__(self, *_, **__):
            self.check = lambda keys: values.keys() >= set(keys)
            self.get = lambda key: values[key].encode()
            self.set = values.__setitem__

    monkeypatch.setattr("torch.distributed.TCPStore", Store)
    monkeypatch.setattr(endpoint, "_rendezvous_numbers", itertools.repeat(0))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    return 29500


def meet_under_torchrun(network, port, master_addrs, seconds):
    def meet(rank):
        network.names = {} if rank else {"node1": ["127.0.1.1"]}
        deadline = Deadline(seconds)
        where = endpoint.endpoint_of(Job(rank, 0, 2, master_addrs[rank], port, "torchrun", 1), deadline)
        met = handshake.rendezvous(where, rank, 2, {}, lambda _: {}, b"", deadline)
        met.close()
        return met.name

    with ThreadPoolExecutor(2) as threads:
        return [threads.submit(meet, rank) for rank in range(2)]


def test_under_torchrun_each_machine_goes_by_its_own_master_addr(agent_port, network):
    first, second = meet_under_torchrun(network, agent_port, ["node1", ETHERNET], 5)
    assert first.result() == second.result()


def test_under_torchrun_a_rank_0_on_loopback_is_named_as_the_cause(agent_port, network):
    _, second = meet_under_torchrun(network, agent_port, ["127.0.0.1", ETHERNET], 1.5)
    error = pytest.raises(pl.CollectiveTimeoutError, second.result)
    error.match(rf"listens on 127.0.0.1:(\d+), and does not answer at {ETHERNET}:\1")
