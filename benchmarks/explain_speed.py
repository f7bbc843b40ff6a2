"""How fast `pynccl-lite explain` reads large logs of several kinds, and in how much memory.

python benchmarks/explain_speed.py [--megabytes 1000] [KIND ...]
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = range(8)
FAILURE = "a:1:1 [0] init.cc:1 NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000\n"
PEER = "socketProgress: Connection closed by remote peer gpu-17.cluster<51234>"


def nccl(rank, text):
    return f"gpu-16:{7000 + rank}:{7100 + rank} [{rank}] {text}\n"


def init(rank):
    where = f"comm 0x55d0{rank}000 rank {rank} nranks 8 cudaDev {rank} nvmlDev {rank} busId {rank}000"
    return nccl(rank, f"NCCL INFO ncclCommInitRank {where} commId 0xfeed - Init COMPLETE")


def training(step):
    return f"[rank{step % 8}]: 2025-03-01 12:00:{step % 60:02} INFO step {step} loss {1 / (step + 1):.5f} lr 3e-04\n"


def set_up(step):
    channels = (f"NCCL INFO Channel {i:02}/0 : {step % 8}[0] -> 1[1] via P2P/CUMEM" for i in range(6))
    lines = [*channels, "NCCL INFO NCCL version 2.28.9+cuda12.9", "NCCL INFO Connected all rings"]
    return "".join(nccl(step % 8, line) for line in lines) + init(step % 8)


def calls(step):
    buffers = f"sendbuff 0x7f{step:010x} recvbuff 0x7f{step:010x}"
    call = f"NCCL INFO AllReduce: opCount {step:x} {buffers} count {1024 << step % 9} datatype 7 op 0 root 0"
    return "".join(nccl(rank, f"{call} comm 0x55d0{rank}000 [nranks=8] stream 0x55e0{rank}000") for rank in RANKS)


# For each kind of log: its first lines, a function that gives the text of one step, and how that is encoded.
KINDS = {
    "training": ("", training, str.encode),
    "set-up": ("", set_up, str.encode),
    "trace": ("".join(map(init, RANKS)), calls, str.encode),
    "trace-excerpt": ("", calls, str.encode),
    "warnings": ("", lambda step: nccl(step % 8, f"misc/socket.cc:50 NCCL WARN {PEER}"), str.encode),
    "harmless": ("", lambda step: nccl(step % 8, f"NCCL INFO {PEER}"), str.encode),
    "colours": ("", lambda step: f"\x1b[36m(Worker pid=71)\x1b[0m {training(step)}", str.encode),
    "one-line": ("", lambda step: training(step).replace("\n", " "), str.encode),
    "one-line-warnings": ("", lambda step: f"NCCL WARN {PEER} ", str.encode),
    "utf-16": ("", training, lambda text: text.replace("\n", "\r\n").encode("utf-16-le")),
    "gzip": ("", training, str.encode),
}


def measure(kind, megabytes, folder):
    """Write a log of one kind with a failure at its end, and print how fast the command finds that."""
    opening, step, encode = KINDS[kind]
    steps = encode("".join(map(step, range(2000))))
    log = folder / "job.log"
    size = 0
    with gzip.open(log, "wb", 1) if kind == "gzip" else open(log, "wb") as file:
        file.write(encode(opening))
        while size < megabytes * 1e6:
            size += file.write(steps)
        file.write(encode(FAILURE))
    command = [sys.executable, "-m", "pynccl_lite", "explain", log, "--json", "-"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        findings = json.load(process.stdout)["findings"]
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    assert findings[0]["cause"] == "duplicate-gpu", "the failure at the log's end was missed"
    busy = (usage.ru_utime + usage.ru_stime) / seconds
    print(
        f"{kind:18} {size / 1e6 / seconds:5.0f} MB/s on {busy:4.0%} of a core, {usage.ru_maxrss / 1024:5.0f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.kinds:
            measure(kind, options.megabytes, Path(folder))
