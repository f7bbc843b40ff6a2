import math
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.cluster.address import Address, listen, parse_address
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import client, framing, handshake, protocol

from ..crew import Proxy


class ThreadRanks:
    """Ranks as threads. The decision is the list of names in their info."""

    def __init__(self, threads, size, seconds=30):
        self.threads, self.size = threads, size
        listener = listen(Address("127.0.0.1", 0))
        self.address = Address(*listener.getsockname())
        self.host = threads.submit(self.meet, listener, 0, size, seconds)
        self.stranger().close()  # rank 0 has read its token once it answers

    def decide(self, infos):
        return {"names": " ".join(info["name"] for info in infos)}

    def join(self, rank, size=None, seconds=30):
        return self.threads.submit(self.meet, self.address, rank, size or self.size, seconds)

    def meet(self, endpoint, rank, size, seconds):
        met = handshake.rendezvous(
            endpoint, rank, size, {"name": str(rank)}, self.decide, framing.job_token(), Deadline(seconds)
        )
        met.close()
        return met.decision

    def stranger(self):
        connection, self.challenge = client.connect(self.address, Deadline(30))
        return connection


@pytest.fixture
def job():
    with ThreadPoolExecutor(1100) as threads:
        yield lambda *args: ThreadRanks(threads, *args)


def test_1024_ranks_meet(job):
    job = job(1024, 60)
    joins = [job.join(rank) for rank in reversed(range(1, 1024))]
    expected = {"names": " ".join(map(str, range(1024)))}
    assert all(future.result() == expected for future in (job.host, *joins))


def test_strangers_are_dropped_and_the_ranks_still_meet(job):
    job = job(2, math.inf)
    silent = [job.stranger() for _ in range(50)]
    silent[0].sendall(b"\0\0")
    hello = {"rank": 1, "world_size": 2, "card": {}, "patience": 1.0, "challenge": ""}
    for junk in (
        b"GET / HTTP/1.1\r\n" * 5,
        (1 << 30).to_bytes(4, "big"),
        (4).to_bytes(4, "big") + bytes(32) + b"\x80\x04N.",  # a pickle
        (9000).to_bytes(4, "big") + bytes(32) + b"[" * 9000,
        framing.pack(hello, b"", "an earlier challenge"),
        [],
        {},
        hello | {"rank": 5},
        hello | {"rank": "1"},
        hello | {"card": {"name": []}},
    ):
        with job.stranger() as stranger:
            stranger.sendall(junk if isinstance(junk, bytes) else framing.pack(junk, b"", job.challenge))
            try:
                assert b"decision" not in b"".join(iter(lambda: stranger.recv(4096), b""))
            except ConnectionResetError:
                continue
    assert job.join(1).result() == job.host.result() == {"names": "0 1"}
    assert [connection.recv(1) for connection in silent] == [b""] * 50


def test_silent_connection_is_dropped_while_the_rendezvous_lasts(job, monkeypatch):
    monkeypatch.setattr(timing, "HELLO_WAIT", 0.5)
    job = job(2)
    with job.stranger() as silent:
        assert silent.recv(1) == b""
    assert job.join(1).result() == {"names": "0 1"}


def test_rank_that_is_dropped_for_a_slow_hello_tries_again(job, monkeypatch):
    monkeypatch.setattr(timing, "HELLO_WAIT", 0.3)
    job = job(2, 5)
    with closing(Proxy()) as proxy:
        proxy.delay = 1
        address = Address("127.0.0.1", proxy.lead_to(job.address.port))
        assert job.meet(address, 1, 2, 5) == job.host.result() == {"names": "0 1"}


def test_token_keeps_others_out_and_is_never_sent(job, monkeypatch):
    token, sent, frame = "a long and secret token", [], framing.frame
    monkeypatch.setattr(framing, "frame", lambda *args: sent.append(frame(*args)) or sent[-1])
    monkeypatch.setenv("PYNCCL_LITE_TOKEN", token)
    job = job(2)
    for wrong in ("", "another"):
        with mock.patch.dict(os.environ, PYNCCL_LITE_TOKEN=wrong):
            pytest.raises(pl.Error, job.join(1, size=9).result).match("PYNCCL_LITE_TOKEN differs")
    assert job.join(1).result() == {"names": "0 1"}
    assert any(b"decision" in data for data in sent)
    assert not any(token.encode() in data or token.encode().hex().encode() in data for data in sent)


@pytest.mark.parametrize(
    ("greeting", "problem"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "is not a rank 0"),
        (
            framing.pack({"protocol": protocol.PROTOCOL, "challenge": ""}) + framing.pack({"decision": {}}),
            "TOKEN differs",
        ),
    ],
)
def test_rank_does_not_believe_another_server(greeting, problem, monkeypatch):
    monkeypatch.setenv("PYNCCL_LITE_TOKEN", "secret")
    with listen(Address("127.0.0.1", 0)) as listener:
        kept = []
        threading.Thread(target=lambda: kept.append(listener.accept()[0]) or kept[0].sendall(greeting)).start()
        with pytest.raises(pl.Error, match=problem):
            handshake.rendezvous(Address(*listener.getsockname()), 1, 2, {}, None, framing.job_token(), Deadline(30))


def test_everyone_learns_who_did_not_arrive(job):
    job = job(4)
    for future in (job.join(2, seconds=0.5), job.host):
        error = pytest.raises(pl.CollectiveTimeoutError, future.result)
        error.match("ranks 1, 3 of 4 did not arrive")
        assert error.value.ranks == [1, 3]


@pytest.mark.parametrize(
    ("rank", "size", "problem"), [(2, 4, "rank 2 has world size 4"), (1, 3, "two processes claim")]
)
def test_disagreement_is_an_error_on_every_rank(job, rank, size, problem):
    job = job(3)
    for future in (job.join(1), job.join(rank, size), job.host):
        pytest.raises(pl.MismatchError, future.result).match(problem)


def test_rank_that_leaves_is_named(job):
    job = job(3)
    with job.stranger() as leaver:
        hello = {"rank": 2, "world_size": 3, "card": {}, "patience": 30.0, "challenge": ""}
        leaver.sendall(framing.pack(hello, b"", job.challenge))
    assert pytest.raises(pl.PeerLostError, job.host.result).value.ranks == [2]


def test_absent_rank_0_and_busy_port_are_named():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(pl.CollectiveTimeoutError, match=f"no rank 0 at {address} within 0.2 s .*refused"):
            pl.connect(address, 1, 2, device="cpu", timeout=0.2)
        held.listen()
        with pytest.raises(pl.Error, match=f"cannot listen on {address}: Address already in use"):
            pl.connect(address, 0, 2, device="cpu")


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("node-1.lan:80", "node-1.lan", 80), ("[::1]:29500", "::1", 29500), ("10.0.0.1:1", "10.0.0.1", 1)],
)
def test_addresses(text, host, port):
    assert parse_address(text) == (host, port)
    assert str(parse_address(text)) == text


@pytest.mark.parametrize("text", ["", "host", ":80", "host:0", "host:65536", "::1", "::1:80", "[::1]", "tcp://a:1", 80])
def test_bad_addresses(text):
    pytest.raises(pl.ArgumentError, parse_address, text).match("expected 'host:port'")
