"""Test data: made and compared in NumPy, and copied bit for bit to the library under test."""

import importlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_bits(seed, shape, dtype):
    """Any bit pattern, NaNs included."""
    dtype = dtype_named(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(seed)
        .integers(2 if dtype.kind == "b" else 256, size=size, dtype="u1")
        .view(dtype)
        .reshape(shape)
    )


def everyones(comm, shape, dtype="int32", seed=0):
    """Each rank's input, which every rank can work out by itself. `shape` may be a function of the rank."""
    shapes = [shape(rank) if callable(shape) else shape for rank in range(comm.world_size)]
    return [random_bits([seed, rank], each, dtype) for rank, each in enumerate(shapes)]


def total(inputs):
    return np.sum(inputs, axis=0, dtype=inputs[0].dtype)


@dataclass(frozen=True)
class Arrays:
    library: str
    device: str

    @property
    def module(self):
        return importlib.import_module(self.library)

    def put(self, array):
        array = np.asarray(array)
        raw = np.frombuffer(array.tobytes(), "u1").copy()
        if self.library == "numpy":
            return array.copy()
        if self.library == "cupy":
            return self.module.ndarray(array.shape, array.dtype, self.module.asarray(raw).data)
        tensor = self.module.empty(array.shape, dtype=getattr(self.module, array.dtype.name), device=self.device)
        if raw.size:
            tensor.view(-1).view(self.module.uint8).copy_(self.module.from_numpy(raw))
        return tensor

    def get(self, array):
        assert type(array).__module__.startswith(self.library), type(array)
        if self.library == "numpy":
            return array
        dtype = dtype_named(str(array.dtype).removeprefix("torch."))
        if 0 in array.shape:
            return np.empty(array.shape, dtype)
        if self.library == "cupy":
            raw = self.module.ndarray(array.nbytes, "u1", array.data).get()
        else:
            raw = array.detach().view(-1).view(self.module.uint8).cpu().numpy()
        return raw.view(dtype).reshape(array.shape)

    def blank(self, shape, dtype="int32"):
        return self.put(random_bits(99, shape, dtype))

    def expect(self, array, expected, note=""):
        actual, expected = self.get(array), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (note, actual, expected)
        assert actual.tobytes() == expected.tobytes(), (note, actual, expected)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyOldDLPack(OnlyDLPack):
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__ | self.changes
