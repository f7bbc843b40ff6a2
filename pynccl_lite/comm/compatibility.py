"""Whether ranks can form one communicator. Each describes itself at the rendezvous, and rank 0 decides."""

import functools
import os
import re
import socket
from collections import defaultdict
from contextlib import suppress

from ..cluster.rendezvous.framing import Message
from ..cluster.rendezvous.protocol import RankInfo
from ..cluster.sharing import MULTI_RANK_SINCE, MULTI_RANK_VARIABLE
from ..cuda import Gpu
from ..errors import MismatchError, name_ranks
from ..nccl import Library
from ..nccl.settings import settings, switch
from .options import Options

# Ranks that differ in these choose different algorithms or transports, and may hang or fail without saying why.
PROTOCOL_VARIABLES = tuple(
    f"NCCL_{name}"
    for names in (
        "ALGO PROTO BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS MIN_CTAS MAX_CTAS P2P_NET_CHUNKSIZE",
        "NET IB_DISABLE P2P_DISABLE P2P_LEVEL SHM_DISABLE PXN_DISABLE CROSS_NIC",
        "NVLS_ENABLE COLLNET_ENABLE MNNVL_ENABLE CUMEM_ENABLE CUMEM_HOST_ENABLE WIN_ENABLE RUNTIME_CONNECT",
    )
    for name in names.split()
)

_RULES = {
    "engine": "ranks must all be on GPUs or all on the CPU",
    "machine": "the host engine joins the ranks of one machine only",
    "nccl": "ranks must use one version of NCCL",
    **dict.fromkeys(("check", "watch"), "ranks must agree on whether to compare and to watch their calls"),
}

# On every rank


def describe_process(library: Library | None) -> RankInfo:
    """The part that a newcomer can compare with any one rank. With no library, it is for the host engine."""
    if library is None:
        return {"engine": "host", "machine": _machine()}
    interface = nccl_interface(library.path)
    return {
        "engine": "nccl",
        "machine": _machine(),
        "nccl": library.version,
        "interface": interface,
        "network": _network(),
    }


def describe_host_rank(options: Options, socket_path: str) -> RankInfo:
    return describe_process(None) | _describe_settings(options) | {"door": socket_path}


def describe_nccl_rank(options: Options, library: Library, gpu: Gpu) -> RankInfo:
    host_id = settings().get("NCCL_HOSTID")
    own = {"gpu": gpu.uuid, "host id": host_id.text if host_id else ""}
    if library.version_code >= MULTI_RANK_SINCE and switch(MULTI_RANK_VARIABLE, False):
        own["may share"] = "yes"
    return describe_process(library) | _describe_settings(options) | own


@functools.cache
def nccl_interface(library_path: str) -> str:
    """Each copy of NCCL reads the variable for its first communicator, and keeps that interface for all later ones."""
    value = settings().get("NCCL_SOCKET_IFNAME")
    return value.text[:200] if value else ""


def _describe_settings(options: Options) -> RankInfo:
    variables = {name: value.text[:200] for name, value in settings().items() if name in PROTOCOL_VARIABLES}
    return {"check": str(options.check), "watch": str(options.watch), **variables}


def _machine() -> str:
    """With the boot id, since containers on different machines may have one host name."""
    boot_id = _boot_id()
    return f"{socket.gethostname()} (boot {boot_id})" if boot_id else socket.gethostname()


def _network() -> str:
    """The same for all processes that share a loopback interface, whatever their containers' host names."""
    with suppress(OSError):
        return f"{_boot_id()} {os.stat('/proc/self/ns/net').st_ino}"
    return _machine()


def _boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read(8)
    return ""


# On a newcomer


def require_newcomer_fits(job: RankInfo, own: RankInfo) -> None:
    for key in ("engine", "machine" if own["engine"] == "host" else "nccl"):
        if job.get(key) != own[key]:
            raise MismatchError(f"join: {_RULES[key]}, but the {key} is {job.get(key)} in the job, and {own[key]} here")


# On rank 0. They raise a MismatchError, or return the decision that all ranks get.


def decide_for_host(infos: list[RankInfo]) -> Message:
    """The decision has "warnings", and under "doors" the path of each rank's socket."""
    warnings = _check_common(infos)
    _require_same(infos, "machine")
    return {"warnings": warnings, "doors": [info.get("door", "") for info in infos]}


def decide_for_nccl(library: Library, infos: list[RankInfo]) -> Message:
    """The decision has "warnings", and NCCL's unique "id" in hex."""
    warnings = _check_common(infos)
    _require_same(infos, "nccl")
    for (gpu, _), ranks in _ranks_by(infos, "gpu", "host id").items():
        if len(ranks) > 1 and not all("may share" in infos[rank] for rank in ranks):
            raise MismatchError(
                f"{name_ranks(ranks)} are on the same GPU ({gpu}), expected one each. "
                "Give each its own device, or test on one GPU with share_gpu=True (--share-gpu).",
                ranks,
            )
    _refuse_loopback_between_machines(infos)
    return {"warnings": warnings, "id": library.unique_id().hex()}


def _refuse_loopback_between_machines(infos: list[RankInfo]) -> None:
    """NCCL would tell the other machines to connect to 127.0.0.1, and report that as a peer's death."""
    ranks = [rank for rank, info in enumerate(infos) if re.fullmatch(r"=?lo(,.*)?", info.get("interface", ""))]
    if ranks and len({info["network"] for info in infos if "network" in info}) > 1:
        raise MismatchError(
            f"NCCL is on loopback in {name_ranks(ranks)}, but the ranks are on different machines or in different "
            f"containers: {_spell(_ranks_by(infos, 'machine'))}. spawn, launch and share_gpu set NCCL_SOCKET_IFNAME=lo "
            "unless it is set, and NCCL keeps its first interface for the life of a process. "
            "Start that job with NCCL_SOCKET_IFNAME set to an interface that the others reach, such as eth0.",
            ranks,
        )


def _check_common(infos: list[RankInfo]) -> list[str]:
    """Raise for what must be the same, and return warnings for what should be."""
    for key in ("engine", "check", "watch"):
        _require_same(infos, key)
    warnings = []
    for name in PROTOCOL_VARIABLES:
        groups = _ranks_by(infos, name)
        if len(groups) > 1:
            warnings.append(f"{name} differs between ranks: {_spell(groups)}")
    return warnings


def _require_same(infos: list[RankInfo], key: str) -> None:
    groups = _ranks_by(infos, key)
    if len(groups) > 1:
        _, *unlike_rank_0 = groups.values()
        ranks = [rank for group in unlike_rank_0 for rank in group]
        raise MismatchError(f"{_RULES[key]}, but the {key} is {_spell(groups)}", ranks)


def _ranks_by(infos: list[RankInfo], *keys: str) -> dict[tuple[str, ...], list[int]]:
    ranks = defaultdict(list)
    for rank, info in enumerate(infos):
        ranks[tuple(info.get(key, "unset") for key in keys)].append(rank)
    return ranks


def _spell(groups: dict[tuple[str, ...], list[int]]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for (value,), ranks in list(groups.items())[:16])
