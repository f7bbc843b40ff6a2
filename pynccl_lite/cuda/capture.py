"""Editing a graph while it is being captured. All of it must be called inside `Gpu.entered()`."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_void_p

from .driver import call, create

_SET_DEPENDENCIES = 1
_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1


def last_nodes(stream: int) -> list[int]:
    """The nodes that the stream's next one would follow."""
    nodes, count = POINTER(c_void_p)(), c_size_t()
    call("cuStreamGetCaptureInfo_v2", stream, c_int(), None, None, nodes, count)
    return [nodes[index] for index in range(count.value)]


def set_last_nodes(stream: int, nodes: list[int]) -> None:
    """The stream goes on from these. Those that it leaves behind still run before the graph ends."""
    call("cuStreamUpdateCaptureDependencies", stream, _array(nodes), len(nodes), _SET_DEPENDENCIES)


def move_node(stream: int, node: int, old: list[int], new: list[int]) -> None:
    """Have a node of the stream's graph follow the `new` nodes, and no longer the `old` ones."""
    graph = _graph_of(stream)
    for function, nodes in (("cuGraphRemoveDependencies", old), ("cuGraphAddDependencies", new)):
        call(function, graph, _array(nodes), _array([node] * len(nodes)), len(nodes))


def note_destruction(stream: int, address: int) -> None:
    """Have CUDA write the time to these 8 bytes once the stream's graph, and every copy of it, can never run again."""
    # CUDA calls it on a thread of its own, perhaps during the exit, so it must not be a Python function.
    destructor = ctypes.cast(ctypes.CDLL(None).time, c_void_p)
    user_object = create("cuUserObjectCreate", address, destructor, 1, _NO_DESTRUCTOR_SYNC)
    call("cuGraphRetainUserObject", _graph_of(stream), user_object, 1, _MOVE_REFERENCE)


def _graph_of(stream: int) -> c_void_p:
    call("cuStreamGetCaptureInfo_v2", stream, c_int(), None, graph := c_void_p(), None, None)
    return graph


def _array(nodes: list[int]) -> "ctypes.Array[c_void_p]":
    return (c_void_p * len(nodes))(*nodes)
