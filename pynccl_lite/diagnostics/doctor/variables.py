"""NCCL's variables. It ignores a name that it does not know, and reads "true" as 0, without a word."""

import difflib
import os
import re
from collections.abc import Iterator

from ...nccl.settings import ENVIRONMENT, Value, settings
from .checks import Check
from .libraries import Copy, strings_in
from .machine import NetworkInterface, infiniband_adapters

# With no library to read the names from, near misses of these are still found.
_COMMON = """
    ALGO BUFFSIZE COLLNET_ENABLE CONF_FILE CROSS_NIC CUMEM_ENABLE CUMEM_HOST_ENABLE DEBUG DEBUG_FILE DEBUG_SUBSYS
    IB_DISABLE IB_GID_INDEX IB_HCA IB_RETRY_CNT IB_SL IB_TC IB_TIMEOUT MAX_CTAS MAX_NCHANNELS MIN_CTAS MIN_NCHANNELS NET
    NET_GDR_LEVEL NET_PLUGIN NVLS_ENABLE P2P_DISABLE P2P_LEVEL PROTO RAS_ENABLE SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME
"""
# For builds, images, tests and network plug-ins.
_NOT_ITS_OWN = re.compile(
    r"NCCL_(HOME|VERSION|ROOT(_DIR)?|(INCLUDE|LIB)_DIR|(TESTS|OFI|FASTRAK|GPUDIRECTTCPX|SHARP|UCX)_.*)"
)
_REMOVED = {  # the version that dropped it, and what to use instead
    "NCCL_IB_GDR_LEVEL": ("2.4", "NCCL_NET_GDR_LEVEL"),
    "NCCL_IB_CUDA_SUPPORT": ("2.4", "NCCL_NET_GDR_LEVEL"),
    "NCCL_LL_THRESHOLD": ("2.5", "NCCL_PROTO"),
    "NCCL_TREE_THRESHOLD": ("2.5", "NCCL_ALGO"),
    "NCCL_AGG_CHANNEL_SIZE": ("2.20", None),
    "NCCL_CUDA_PATH": ("2.21", None),
    "NCCL_MNNVL": ("2.21", "NCCL_MNNVL_ENABLE"),
    "NCCL_WORK_FIFO_DEPTH": ("2.22", "NCCL_WORK_FIFO_BYTES"),
    "NCCL_PROXY_PROFILE": ("2.23", None),
    **dict.fromkeys(
        ("NCCL_CREATE_THREAD_CONTEXT", "NCCL_SHM_USE_CUDA_MEMCPY", "NCCL_SHM_MEMCPY_MODE"), ("2.30.7", None)
    ),
}
_TORCHS = "NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG", "NCCL_ENABLE_TIMING"
_ON, _ANY = "(?!0$).+", ".+"
_HARMFUL = {  # the values that are, and how
    "NCCL_P2P_DISABLE": (_ON, "GPUs do not use NVLink or PCIe directly, which is many times slower"),
    "NCCL_SHM_DISABLE": (_ON, "without peer to peer, the ranks of one machine talk through the network"),
    "NCCL_COMM_ID": (_ANY, "every communicator of a process meets at this one address, so a second may hang"),
    "NCCL_HOSTID": (_ANY, "NCCL takes ranks with equal values to be on one machine, and any others not"),
    "NCCL_ALGO": (_ANY, "NCCL cannot choose the fastest algorithm, and fails a call that this one lacks"),
    "NCCL_PROTO": ("(?i)[^^]*LL128.*", "LL128 corrupts data on hardware that does not support it"),
    "NCCL_DEBUG": ("(?i)TRACE", "logging every step slows every call"),
    "NCCL_IB_TIMEOUT": ("[1-9]|1[0-3]", "it is an exponent, and this leaves InfiniBand under 34 ms for each try"),
    "NCCL_CHECK_POINTERS": (_ON, "checking pointers slows every call"),
    "CUDA_LAUNCH_BLOCKING": (_ON, "every kernel is waited for, which is slow, and can deadlock two communicators"),
}
_NUMBER = re.compile(r"NCCL_\w+_(ENABLE|DISABLE|TIMEOUT|NCHANNELS|CTAS|GID_INDEX)|NCCL_BUFFSIZE")
_ONE, _LEVEL = "(?i){0}", "{0}|[0-9]+"  # a level in lower case is ignored
_LIST = r"(?i)(\w+:)?\^?({0})(,({0}))*,?(;\w+:\^?({0})(,({0}))*,?)*;?"  # each list after the first names a collective
_PATHS = "LOC|NVL|NVB|C2C|PIX|PXB|P2C|PXN|PHB|SYS"
_WORDS = {  # the form of a value, and the words in it
    "NCCL_DEBUG": (_ONE, "NONE|VERSION|WARN|ATTN|INFO|ABORT|TRACE"),
    "NCCL_P2P_LEVEL": (_LEVEL, _PATHS),
    "NCCL_NET_GDR_LEVEL": (_LEVEL, _PATHS),
    "NCCL_ALGO": (_LIST, "Ring|Tree|CollnetDirect|CollnetChain|NVLS|NVLSTree|PAT"),
    "NCCL_PROTO": (_LIST, "LL|LL128|Simple"),
}


def check_variables(library: Copy, found: list[NetworkInterface]) -> Iterator[Check]:
    values = settings()
    for name, text in os.environ.items():
        if name == "CUDA_LAUNCH_BLOCKING" or name.upper().startswith("NCCL_"):
            values[name] = Value(text, ENVIRONMENT)
    read = set(strings_in(library.path, rb"(NCCL_[A-Z0-9_]+)\0")) if values else set()
    for name, (text, source) in sorted(values.items()):
        shown = f"{text!r}{f' in {source}' * (source != ENVIRONMENT)}"
        if problem := _of_the_name(name, read, library) or _of_the_value(name, text, found):
            yield problem._replace(detail=f"{shown}: {problem.detail}")
        else:
            yield Check(name, "ok", shown)


def _of_the_name(name: str, read: set[str], library: Copy) -> Check | None:
    common = {f"NCCL_{each}" for each in _COMMON.split()}
    if name in read or name in common or name in _HARMFUL:
        return None
    if _NOT_ITS_OWN.fullmatch(name):
        return Check(name, "note", "not NCCL's own, but a build's or a plug-in's")
    if name in _REMOVED:
        version, successor = _REMOVED[name]
        return Check(name, "warning", f"removed in NCCL {version}", f"use {successor}" if successor else "unset it")
    if name in _TORCHS:
        return Check(name, "warning", "torch.distributed's old name, which NCCL ignores", f"there, use TORCH_{name}")
    close = difflib.get_close_matches(name.upper(), sorted(read | common), n=1, cutoff=0.85)
    if not (read or close):
        return None
    return Check(
        name,
        "warning",
        f"unknown to NCCL {library.version or ''}".strip(),
        f"did you mean {close[0]}?" if close else None,
    )


def _of_the_value(name: str, text: str, found: list[NetworkInterface]) -> Check | None:
    if name == "NCCL_SOCKET_IFNAME" and text:
        usable = [each.name for each in found if each.up and each.addresses]
        return _of_a_filter(name, text, usable, "interface that is up")
    if name == "NCCL_IB_HCA" and text:
        problem = _of_a_filter(name, text, infiniband_adapters(), "adapter")
        return problem and problem._replace(status="warning")  # NCCL then uses sockets
    if _NUMBER.fullmatch(name) and text and not re.fullmatch(r"\s*[-+]?([0-9]+|0[xX][0-9a-fA-F]+)\s*", text):
        start = re.match(r"\s*[-+]?[0-9]+", text)
        return Check(name, "warning", f"NCCL reads this as {int(start[0]) if start else 0}", "write a plain number")
    if name in _WORDS and text and not re.fullmatch(_WORDS[name][0].format(_WORDS[name][1]), text):
        return Check(name, "warning", "no value that NCCL knows", f"use {_WORDS[name][1].replace('|', ', ')}")
    if name == "NCCL_IB_DISABLE" and re.fullmatch(_ON, text) and infiniband_adapters():
        return Check(name, "warning", "machines talk over sockets, beside InfiniBand", "unset it unless it is needed")
    if name in _HARMFUL and re.fullmatch(_HARMFUL[name][0], text):
        return Check(name, "warning", _HARMFUL[name][1], "unset it unless it is needed")
    return None


def _of_a_filter(name: str, text: str, present: list[str], kind: str) -> Check | None:
    """A list of prefixes; of whole names after "="; of those to leave out after "^"."""
    excluding, exact = text.startswith("^"), text.removeprefix("^").startswith("=")
    entries = [entry.partition(":")[0] for entry in text.removeprefix("^").removeprefix("=").split(",") if entry]
    matches = {
        entry: [each for each in present if each == entry or (each.startswith(entry) and not exact)]
        for entry in entries
    }
    chosen = [each for each in present if any(each in own for own in matches.values()) != excluding]
    fix = f"name one of {', '.join(present)}, or unset it" if present else "unset it"
    if not chosen:
        return Check(name, "failure", f"it selects no {kind}", fix)
    if not excluding and (missing := [entry for entry, own in matches.items() if not own]):
        return Check(name, "warning", f"there is no {kind} called {', '.join(map(repr, missing))}", fix)
    return None
