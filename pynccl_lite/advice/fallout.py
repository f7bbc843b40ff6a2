"""What goes wrong between ranks. Any of the faults can bring these about."""

from .rule import WARNING, Rule, Sign, completion

_SECONDS = r"[\d.e+-]{1,12} s\b"
_CONNECTING = (Sign(": Connect to "), Sign(": connect to "), Sign("PollConnect to "))
_VIRTUAL = r"(docker|br-|veth|virbr|cni|flannel|cali|tailscale|tun|usb)[\w.-]{0,15}:"
_ON_A_VIRTUAL_INTERFACE = (
    Sign("NET/Socket : Using ", r"(\[[^ \n]{1,90} ){0,15}\[\d\d?\]" + _VIRTUAL, info=True),
    Sign("INFO Bootstrap", r" ?: Using (\[0\])?" + _VIRTUAL, info=True),
)
_RETRIES = Sign("Connect: exceeded ", "retries|timeouts")
_FORCED = (Sign("forcefully exiting via "),)  # torchrun kills the ranks that outlive its SIGTERM

# Signals that come from outside or from a crash, and those that end a job which has failed already.
_FATAL, _FATAL_NAMES = r"(4|7|8|9|11)\b", r"SIG(ILL|BUS|FPE|KILL|SEGV)"
_AFTER, _AFTER_NAMES = r"(1|6|15)\b", r"SIG(HUP|ABRT|TERM)"
# Open MPI 5 names the signal on a line of its own.
_EXITED_ON = (Sign(" noticed that process rank ", r"[^\n]{1,300} exited on(?! signal)"),)


def _connecting(tail: str, given: tuple[Sign, ...] = ()) -> tuple[Sign, ...]:
    return tuple(sign._replace(tail=tail, given=given) for sign in _CONNECTING)


def _cannot_connect(why: str, given: tuple[Sign, ...] = ()) -> tuple[Sign, ...]:
    return _connecting(rf"\S{{1,120}} (failed :|failed with error|returned) (\d{{1,3}}\()?({why})", given)


def _signals(phrase: str, fatal: str = _FATAL, after: str = _AFTER) -> tuple[Sign, Sign]:
    return Sign(phrase, fatal), Sign(phrase, after, echo=True)


FALLOUT = (
    Rule(
        "version-mismatch",
        "Ranks, or libraries in one process, use different versions of NCCL.",
        "Install one version everywhere. Look for a second copy that is loaded first: a system libnccl, or both the "
        "cu12 and the cu13 wheel. `pynccl-lite doctor` lists them.",
        (
            Sign("Mismatched NCCL version detected"),
            Sign("NCCL version mismatch with remote peer"),
            Sign("but is running with NCCL library version"),
            Sign("ranks must use one version of NCCL, "),
            Sign("undefined symbol: nccl"),
            Sign("Message truncated : received ", weak=True),
            Sign(" is neither AF_INET(", weak=True, echo=True),
        ),
    ),
    Rule(
        "collective-mismatch",
        "The ranks made different calls, or disagree about their communicator.",
        "Every rank must make the same collectives in the same order, with the same count, dtype, op and root. Look "
        "for branches that depend on the rank or the data. check=True, or TORCH_DISTRIBUTED_DEBUG=DETAIL in torch, "
        "stops at the first difference.",
        (
            Sign("the ranks first differ at ", r"\w", below=2),
            Sign("the ranks make different calls, so none was made:", r"(?!\\n\{)", below=2),
            Sign(", but rank ", r"\d{1,7} is in \w"),
            Sign("Mesh: rank ", r"\d{1,7} has "),
            Sign(" has world size ", r"\d{1,7}, rank 0 has"),
            Sign("two processes claim rank ", r"\d"),
            Sign("ranks must agree on whether to compare and to watch their calls, "),
            Sign("broadcast_weights: nothing was written, because", r"(?!\{)", below=2),
            Sign("MismatchError: ", echo=True),
            Sign("Detected mismatch between collectives on ranks"),
            Sign("DDP expects same model across all ranks"),
            Sign("collective mismatch error"),
            Sign("message truncated : receiving "),
            Sign("Bootstrap Root : ", r"mismatch in|rank \d{1,7} of \d{1,7} ranks has already"),
        ),
    ),
    Rule(
        "rank-killed",
        "A signal ended a rank.",
        "SIGKILL (9) mostly means that the host ran out of memory: see dmesg or sacct, and ask for more or load less. "
        "SIGSEGV (11) and SIGABRT (6) are crashes: rerun with PYTHONFAULTHANDLER=1. SIGBUS (7) is often a full "
        "/dev/shm. SIGTERM (15) comes from a user or the scheduler, as at a time limit.",
        (
            *_signals(" was killed by ", f"{_FATAL_NAMES}|signal {_FATAL}", rf"SIG\w|signal (?!{_FATAL})\d"),
            *_signals("failed (exitcode: -"),
            *_signals(" terminated with signal ", _FATAL_NAMES, _AFTER_NAMES),
            *_signals(" exited on signal "),
            Sign("signal 7 (Bus error).", given=_EXITED_ON),
            Sign("signal 9 (Killed).", given=_EXITED_ON),
            Sign("signal 11 (Segmentation fault).", given=_EXITED_ON),
            *(sign._replace(echo=True) for sign in _EXITED_ON),
            *_signals("EXIT STRING: ", "Killed|Segmentation fault|Bus error", "Aborted|Terminated"),
            *_signals("exits with return code = -"),
            *_signals("Fatal Python error: ", "Segmentation fault|Bus error|Illegal instruction", "Aborted"),
            *_signals(" is killed by signal: ", "Killed|Segmentation fault|Bus error", "Aborted|Terminated"),
            Sign("exitcode  : -", _FATAL, unless=_FORCED),
            Sign("exitcode  : -", r"6\b", echo=True),
            Sign("traceback : Signal ", _FATAL, unless=_FORCED),
            Sign(" exited with status ", r"13[2579]\b"),
            Sign("Caught signal ", r"(7|11) \("),
            Sign("Segmentation fault", r" {1,20}\(core dumped\)"),
            Sign("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: (Segmentation fault|Bus error|Out Of Memory)"),
            # srun also kills the other tasks of a step that has failed.
            Sign("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: (Killed|Aborted)", echo=True),
            Sign("error: Detected ", r"[1-9]\d{0,5} oom[-_]kill event"),
            Sign(": Killed process ", r"\d"),
            Sign("killed due to the node running low on memory"),
            # After a task's failure, the signal only ends the others.
            Sign(" CANCELLED AT ", r"\S{1,30} DUE TO (?!TASK FAILURE)", echo=True),
        ),
    ),
    Rule(
        "wrong-interface",
        "NCCL chose a network interface on which the ranks cannot reach each other.",
        "Set NCCL_SOCKET_IFNAME on every machine to the interface that joins them, such as eth0, or leave out the "
        "virtual ones: ^docker,br-,veth,lo. If the interface is right, look for a firewall: NCCL uses any free port.",
        (
            *_cannot_connect("No route to host|Network is unreachable|Connection timed out|Software caused"),
            # A port is also closed once its rank has died, so a refusal needs more.
            *_cannot_connect("Connection refused", _ON_A_VIRTUAL_INTERFACE),
            *_connecting(r"172\.17\.0\.1<|192\.168\.122\.1<|169\.254\.|fe80:"),
            _RETRIES._replace(given=_ON_A_VIRTUAL_INTERFACE),
            _RETRIES._replace(tail="timeouts"),
        ),
        _ON_A_VIRTUAL_INTERFACE,
    ),
    Rule(
        "ib-retry-exceeded",
        "An InfiniBand or RoCE peer did not answer.",
        "At the start of a job, the adapters cannot reach each other: test with ib_write_bw, and check NCCL_IB_HCA "
        "and, on RoCE, NCCL_IB_GID_INDEX (see show_gids). Later on, look for a dead peer or a bad link, or raise "
        "NCCL_IB_TIMEOUT to 22. NCCL_IB_DISABLE=1 uses sockets instead.",
        (
            completion(12),
            Sign("Call to ibv_modify_qp failed with ", r"\w{1,5} (Connection timed out|Network is unreachable)"),
        ),
        (Sign("NET/IB : Using", info=True),),
    ),
    Rule(
        "peer-died",
        "A rank ended, or its connection did, and the others only report that.",
        "Find the rank that ended first, and read the end of its own output. If that shows no error, see dmesg on its "
        "machine for a lack of memory or an Xid. A rank that simply finishes early has the same effect.",
        (
            Sign("Connection closed by ", r"remote peer|peer \["),
            Sign(": Call to recv from "),
            Sign(": Call to send to "),
            Sign("Connection reset by peer", r"\. This is typically caused|(?<=\]: Connection reset by peer)"),
            Sign("remote process exit", "ed or there was a network error|ing prematurely"),
            Sign("Connection was likely closed. Did the remote server"),
            *_cannot_connect("Connection refused|Connection reset"),
            _RETRIES._replace(tail="retries"),
            Sign("has died: its connection ended"),
            Sign(" has ended or closed its communicator", '(?!")'),
            Sign("closed its communicator or exited"),
            Sign(" left before all ranks met", '(?!")'),
            Sign(" before it returned a result", '(?!")', echo=True),
            Sign("PeerLostError: ", echo=True),
            Sign("launch: rank ", r"\d{1,7} exited with status [1-9]", echo=True),
            Sign("failed (exitcode: ", "[1-9]", echo=True),
            Sign("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: Exited with exit code", echo=True),
        ),
        (Sign("Traceback (most recent call last)"), WARNING),
    ),
    Rule(
        "p2p-hang",
        "The job may have hung in its first collective over GPU peer-to-peer. NCCL logs nothing when that happens.",
        "This is only a suspicion: a log that was cut here looks the same. If the job did hang, rerun it with "
        "NCCL_P2P_DISABLE=1. If that cures it, turn off PCIe ACS or the IOMMU, or keep the setting.",
        (),  # known by what is not in the log
    ),
    Rule(
        "collective-timeout",
        "Ranks waited for each other until a deadline passed.",
        "Find the rank that did not arrive, and what it was doing (py-spy dump). Often a collective runs on some "
        "ranks only, as in saving or evaluating on rank 0, or one rank has less data. Raise the timeout only if that "
        "rank is merely slow.",
        (
            Sign("Watchdog caught collective operation timeout"),
            # torch says this after any error of NCCL's.
            Sign("dump signal due to a collective timeout", unless=(Sign("raised the following async"),), echo=True),
            Sign("watchdog got stuck for "),
            Sign(", but didn't join collective #"),
            Sign(" failed to pass monitoredBarrier in "),
            Sign(" seconds waiting for clients. "),
            Sign("wait timeout after ", r"\d{1,12}ms"),
            Sign("store->get(", r"[^\n]{0,80} got error: (Socket Timeout|wait timeout)"),
            Sign("Timed out initializing process group"),
            Sign("client socket has timed out after "),
            Sign("Timed out waiting ", r"\d{1,12}ms for (send|recv) operation"),
            Sign("RendezvousTimeoutError", r"(?!\()"),
            Sign("CollectiveTimeoutError: "),
            Sign(" never arrived at ", "(collective|rank) (?![^\n]{0,300}closed its communicator)"),
            Sign("did not answer: not known to be dead"),
            Sign("every rank is alive and made the same calls"),
            Sign("rendezvous: ", rf"(no )?ranks? \d[^\n]{{0,200}} within {_SECONDS}"),
        ),
    ),
)
