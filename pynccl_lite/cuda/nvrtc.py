"""Compiling CUDA C++ with NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import ctypes
import glob
import os
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer

from ..errors import Error

# By CUDA's major version: the pip package, and the folder that it installs to.
_WHEELS = {13: ("nvidia-cuda-nvrtc", "cu13"), 12: ("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc")}


class Nvrtc:
    """The newest NVRTC whose code a driver for CUDA `major` runs: a pip wheel's, as torch brings, or the system's."""

    def __init__(self, major: int) -> None:
        self._dll = _open(major)
        self._dll.nvrtcGetErrorString.restype = c_char_p
        self._call("nvrtcVersion", byref(own_major := c_int()), byref(own_minor := c_int()))
        self.version = f"{own_major.value}.{own_minor.value}"

    def compile(self, files: Mapping[str, bytes], main: str, options: Sequence[str]) -> bytes:
        """The cubin of the file `main`, which may include the other files."""
        program = c_void_p()
        headers = _strings(list(files.values())), _strings([name.encode() for name in files])
        self._call("nvrtcCreateProgram", byref(program), files[main], b"main.cu", len(files), *headers)
        try:
            if self._dll.nvrtcCompileProgram(program, len(options), _strings([each.encode() for each in options])):
                log = self._read(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                raise Error(f"NVRTC {self.version} cannot compile {main}: {log}")
            return self._read(program, "CUBIN")
        finally:
            self._dll.nvrtcDestroyProgram(byref(program))

    def _read(self, program: c_void_p, what: str) -> bytes:
        self._call(f"nvrtcGet{what}Size", program, byref(size := c_size_t()))
        self._call(f"nvrtcGet{what}", program, data := create_string_buffer(size.value))
        return data.raw

    def _call(self, name: str, *arguments: object) -> None:
        if code := self._dll[name](*arguments):
            raise Error(f"{name}: {self._dll.nvrtcGetErrorString(code).decode()} ({code})")


def _strings(values: Sequence[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(values))(*values)


def _open(driver_major: int) -> ctypes.CDLL:
    usable = [major for major in _WHEELS if major <= driver_major]
    if not usable:
        raise Error(f"the driver is for CUDA {driver_major}, and compiling kernels needs one for CUDA 12 or later")
    for major in usable:
        for site in sys.path:
            folder = os.path.join(site, "nvidia", _WHEELS[major][1], "lib")
            if os.path.isfile(path := os.path.join(folder, f"libnvrtc.so.{major}")):
                # NVRTC opens this one by its bare name, and so would not find it in a wheel.
                for builtins in glob.glob(f"libnvrtc-builtins.so.{major}.*", root_dir=folder):
                    ctypes.CDLL(os.path.join(folder, builtins))
                return ctypes.CDLL(path)
    errors = []
    for major in usable:
        try:
            return ctypes.CDLL(f"libnvrtc.so.{major}")
        except OSError as error:
            errors.append(error)
    raise Error(f"NVRTC was not found ({errors[0]}). Run `pip install {_WHEELS[usable[0]][0]}`.")
