"""Inputs that are nearly right, since those get furthest into a parser, and a limit on what parsing may cost."""

import json
import math
import time
import tracemalloc
from contextlib import contextmanager

from hypothesis import settings
from hypothesis import strategies as st

_AWKWARD = (None, True, 0, 1, -1, 2, 2**31, 2**63, 10**400, 0.5, math.nan, math.inf, "", " ", "\0", "\ud800", "../x")
JSON = st.recursive(
    st.sampled_from(_AWKWARD) | st.integers(-3, 20) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(("", "all", "$pairs")), inner),
    max_leaves=4,
)


def fewer(divisor):
    """A share of the profile's examples, for a test whose examples are slow."""
    return settings(max_examples=settings.default.max_examples // divisor)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def altered(draw, original):
    """A JSON object or list with a few of its parts, at any depth, replaced, dropped or copied from a neighbour."""
    value = json.loads(json.dumps(original))
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(value)):
            parent, key = draw(st.sampled_from(places))
            neighbours = [each for other, each in _items(parent) if other != key]
            how = draw(st.sampled_from(("replace", "drop", "copy")))
            if how == "drop":
                del parent[key]
            else:
                new = draw(st.sampled_from(neighbours) if how == "copy" and neighbours else JSON)
                parent[key] = json.loads(json.dumps(new))
    return value


def _items(value):
    return value.items() if isinstance(value, dict) else enumerate(value)


@st.composite
def edited(draw, originals, pieces):
    """Text or bytes with a few short stretches cut out or replaced."""
    text = draw(originals)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(pieces) + text[at + draw(st.integers(0, 3)) :]
    return text


@contextmanager
def bounded(seconds=2, mebibytes=16):
    """In processor time, which other work on the machine does not lengthen."""
    tracemalloc.start()
    began = time.thread_time()
    try:
        yield
    finally:
        took, peak = time.thread_time() - began, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert took < seconds and peak < mebibytes << 20, f"{took:.1f} s and {peak >> 20} MiB"
