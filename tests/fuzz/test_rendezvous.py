"""What ranks read while they meet. The other side is always this test, over loopback."""

import hashlib
import hmac
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pynccl_lite as pl
from pynccl_lite.cluster.address import Address, listen
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import framing, handshake, protocol

from .tools import JSON, altered, bounded, edited, fewer

KEY, LIMIT, SECONDS = b"key", 16 << 10, 30
MESSAGES = st.dictionaries(st.text(max_size=3), JSON, max_size=3)


def framed(body, challenge=""):
    signature = hmac.new(KEY, challenge.encode(errors="replace") + body, hashlib.sha256).digest()
    return struct.pack("!I", len(body)) + signature + body


def send(connection, message, challenge=""):
    connection.sendall(framed(json.dumps(message).encode(), challenge))


def receive(connection):
    """None if the other side has hung up."""
    connection.settimeout(SECONDS)
    with connection.makefile("rb") as stream, suppress(ConnectionResetError):
        if head := stream.read(36):
            return json.loads(stream.read(struct.unpack("!I", head[:4])[0]))


class Trickle:
    """A connection that gives a few bytes at a time."""

    def __init__(self, data, most):
        self.data, self.most = data, most

    def recv(self, count):
        assert 0 < count <= LIMIT + 36
        count = min(count, self.most)
        piece, self.data = self.data[:count], self.data[count:]
        return piece

    def message(self):
        incoming = framing.MessageReader(LIMIT)
        while not incoming.read(self):
            pass
        return incoming


@fewer(2)
@given(st.lists(MESSAGES, min_size=1, max_size=3), st.integers(1, 100), st.text(max_size=3))
def test_messages_arrive_whole_however_they_are_cut(messages, most, challenge):
    connection = Trickle(b"".join(framing.pack(message, KEY, challenge) for message in messages), most)
    for message in messages:
        incoming = connection.message()
        assert json.dumps(incoming.message) == json.dumps(message)
        assert incoming.signed_with(KEY, challenge) and not incoming.signed_with(KEY, challenge + "x")


@fewer(2)
@given(MESSAGES, st.data())
def test_damaged_message_never_passes_for_signed(message, data):
    whole = framed(json.dumps(message).encode())
    damaged = data.draw(edited(st.just(whole), st.binary(max_size=3)))
    try:
        with bounded():
            signed = Trickle(damaged, LIMIT).message().signed_with(KEY, "")
    except (framing.ProtocolError, ConnectionResetError):
        signed = False
    assert signed == damaged.startswith(whole)


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"a":' * 3000, b'{"a":%b}' % (b"9" * 9000), b" " * 2 * LIMIT])
def test_body_that_is_no_bounded_object_is_a_protocol_error(body):
    with bounded():
        pytest.raises(framing.ProtocolError, Trickle(framed(body), LIMIT).message)


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def meet(endpoint, rank):
    return handshake.rendezvous(endpoint, rank, 2, {}, lambda infos: {"infos": infos}, KEY, Deadline(SECONDS))


HELLO = {"rank": 1, "world_size": 2, "card": {"name": "first"}, "patience": 30.0, "challenge": "c"}


def say_hello(address, hello):
    with socket.create_connection(address, SECONDS) as connection:
        send(connection, hello, receive(connection)["challenge"])
        answer = receive(connection)
        if answer and "decision" in answer:
            send(connection, {"address": "127.0.0.1:1"})
            assert receive(connection)["addresses"][1] == "127.0.0.1:1"
        return answer


@fewer(2)
@given(altered(HELLO))
@example(HELLO | {"rank": True})
@example(HELLO | {"world_size": 3})
def test_odd_hello_is_dropped_and_the_real_rank_still_gets_in(threads, hello):
    listener = listen(Address("127.0.0.1", 0))
    address, host = listener.getsockname(), threads.submit(meet, listener, 0)
    answer = say_hello(address, hello)
    sound = (
        all(type(hello.get(key)) is type(value) for key, value in HELLO.items())
        and 0 < hello["rank"] < hello["world_size"]
        and all(type(value) is str for value in hello["card"].values())
    )
    if not sound:
        real = answer or say_hello(address, HELLO)
        host.result().close()
        assert (answer, real["decision"]) == (None, {"infos": [{}, HELLO["card"]]})
    elif hello["world_size"] == 2:
        host.result().close()
        assert answer["decision"] == {"infos": [{}, hello["card"]]}
    else:
        assert answer["message"] == str(pytest.raises(pl.MismatchError, host.result).value)


GREETING = {"protocol": protocol.PROTOCOL, "challenge": "c"}
DECISION = {"decision": {"id": "00"}, "name": "0123abcd", "home": "127.0.0.1", "secret": ""}
ADDRESSES = {"addresses": ["127.0.0.1:1", "127.0.0.1:2"]}
REFUSAL = {"error": "MismatchError", "message": "they differ", "ranks": [0, 1]}


@fewer(2)
@given(
    st.tuples(st.just(GREETING), altered(DECISION) | altered(REFUSAL), st.just(ADDRESSES))
    | st.tuples(altered(GREETING), st.just(DECISION), st.just(ADDRESSES))
    | st.tuples(st.just(GREETING), st.just(DECISION), altered(ADDRESSES))
)
@example((GREETING, DECISION | {"name": "../x"}, ADDRESSES))
@example((GREETING, DECISION | {"home": "x"}, ADDRESSES))
@example((GREETING, DECISION, {"addresses": ["127.0.0.1:1"]}))
def test_odd_answer_of_rank_0_is_an_error_of_ours_or_fit_for_use(threads, messages):
    greeting, answer, addresses = messages
    with listen(Address("127.0.0.1", 0)) as listener:
        joining = threads.submit(meet, Address(*listener.getsockname()), 1)
        with listener.accept()[0] as connection:
            listener.close()
            send(connection, greeting)
            if hello := receive(connection):
                send(connection, answer, hello["challenge"])
                if receive(connection):
                    send(connection, addresses, hello["challenge"])
    try:
        outcome = joining.result()
    except pl.Error as error:
        assert all(isinstance(rank, int) for rank in getattr(error, "ranks", ()))
        assert "rank 0" in str(error) or str(error) == answer["message"]
        return
    outcome.close()
    assert (outcome.name, outcome.addresses) == (answer["name"], addresses["addresses"])
    assert json.dumps(outcome.decision) == json.dumps(answer["decision"])
    assert outcome.name.isalnum()  # it becomes part of a file's name
    assert list(map(type, outcome.addresses)) == [str, str]
