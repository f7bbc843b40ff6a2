"""A rank's control port and channels."""

import queue
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from pynccl_lite import timing
from pynccl_lite.cluster.address import Address, listen, parse_address
from pynccl_lite.cluster.rendezvous import framing
from pynccl_lite.cluster.rendezvous.protocol import PROTOCOL
from pynccl_lite.cluster.rendezvous.router import UNKNOWN, Loss, Router


class Peer:
    def __init__(self, key=b"key", host="127.0.0.1"):
        self.events = queue.Queue()
        self.router = Router(listen(Address(host, 0)), key, {})
        self.address = self.router.address
        self.subscription = self.router.subscribe("topic", "topic", self)
        self.router.start()

    def on_message(self, peer, message):
        self.events.put((peer, message["say"], message.get("value")))

    def on_lost(self, peer, loss):
        self.events.put((peer, loss))

    def send(self, other, value):
        self.subscription.send([other.address], "value", value=value)

    def next(self):
        return self.events.get(timeout=20)


@pytest.fixture
def peer():
    made = []
    yield lambda *arguments: made.append(Peer(*arguments)) or made[-1]
    for each in made:
        each.subscription.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_long_messages_from_both_sides_at_once_arrive_in_order_and_before_the_loss(peer, host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    first, second = peer(b"key", host), peer(b"key", host)
    values = [str(number) * (1 + 500_000 * (number % 3)) for number in range(12)]
    for value in values:
        first.send(second, value)
        second.send(first, value)
    for one, other in ((first, second), (second, first)):
        assert [one.next() for _ in values] == [(other.address, "value", value) for value in values]
    second.send(first, "last")
    second.subscription.close()
    assert [first.next(), first.next()] == [(second.address, "value", "last"), (second.address, Loss.BROKEN)]
    first.send(second, "too late")
    assert first.next() == (second.address, Loss.REFUSED)


def test_topic_without_a_subscriber_and_another_key_are_answered(peer):
    first, second, outsider = peer(), peer(), peer(b"another")
    first.router.send([second.address], {"to": "nobody", "from": "topic", "say": "value"})
    assert first.next() == (second.address, UNKNOWN, None)
    outsider.send(second, 1)
    assert outsider.next() == (second.address, Loss.OTHER_KEY)
    assert second.events.empty()


def read_to_the_end(connection):
    try:
        return b"".join(iter(lambda: connection.recv(4096), b""))
    except ConnectionResetError:
        return b""


def test_strangers_and_a_recorded_hello_are_dropped_and_delay_no_one(peer):
    port, friend = peer(), peer()
    hello = {"protocol": PROTOCOL, "from": "127.0.0.1:1", "nonce": "once"}
    value = framing.pack({"to": "topic", "say": "value", "value": "smuggled"})
    with socket.create_connection(parse_address(port.address), 20) as honest:
        honest.sendall(framing.pack(hello, b"key", port.address) + value)
        assert port.next() == ("127.0.0.1:1", "value", "smuggled")
    assert port.next() == ("127.0.0.1:1", Loss.BROKEN)
    for data in (
        b"GET / HTTP/1.1\r\n" * 5,
        framing.pack(hello, b"key", port.address) + value,
        framing.pack(hello | {"nonce": "new"}, b"key", friend.address) + value,
        framing.pack(hello | {"nonce": "newer", "from": "a.name:1"}, b"key", port.address) + value,
        value * 2,
    ):
        with socket.create_connection(parse_address(port.address), 20) as stranger:
            stranger.sendall(data)
            friend.send(port, "heard")
            assert port.next() == (friend.address, "value", "heard")
            assert b"rendezvous" not in read_to_the_end(stranger)
    assert port.events.empty()


def test_slow_hello_is_heard_until_many_others_are_slow_too(peer, monkeypatch):
    monkeypatch.setattr(timing, "HELLO_WAIT", 0)
    port = peer()
    with ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection(parse_address(port.address), 20)) for _ in range(70)]
        assert [connection.recv(1) for connection in slow[:6]] == [b""] * 6
        slow[6].sendall(framing.pack({"protocol": PROTOCOL, "from": "127.0.0.1:1", "nonce": "n"}, b"key", port.address))
        assert b"protocol" in slow[6].recv(4096)


def test_timer_runs_only_after_what_had_arrived_while_the_thread_was_busy(peer):
    slow, other = peer(), peer()
    other.send(slow, "first")
    slow.next()
    busy = threading.Event()

    def dawdle():
        slow.router.call_later(0, lambda: slow.events.put("timer"))
        busy.set()
        time.sleep(0.5)

    slow.router.call_later(0, dawdle)
    busy.wait(20)
    other.send(slow, "in time")
    assert [slow.next(), slow.next()] == [(other.address, "value", "in time"), "timer"]
