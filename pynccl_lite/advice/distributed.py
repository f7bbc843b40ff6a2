"""The rules for what goes wrong between ranks. Any failure in `local.py` can lead to these."""

from .rule import CUDA_ERROR, NCCL_WARNING, LogPattern, Rule, ib_completion

_SECONDS = r"[\d.e+-]{1,12} s\b"
_CONNECTING = (LogPattern(": Connect to "), LogPattern(": connect to "), LogPattern("PollConnect to "))
_VIRTUAL = r"(docker|br-|veth|virbr|cni|flannel|cali|tailscale|tun|usb)[\w.-]{0,15}:"
_ON_A_VIRTUAL_INTERFACE = (
    LogPattern("NET/Socket : Using ", r"(\[[^ \n]{1,90} ){0,15}\[\d\d?\]" + _VIRTUAL, in_info=True),
    LogPattern("INFO Bootstrap", r" ?: Using (\[0\])?" + _VIRTUAL, in_info=True),
)
# NCCL 2.24 to 2.26 leave out the address. They log each retry in the same words, as INFO.
_CONNECT_RETURNED = LogPattern(": connect returned ")
_UNREACHABLE = "No route to host|Network is unreachable|Connection timed out|Software caused"
_LAST_RETRY = rf"({_UNREACHABLE}), retrying \((?P<retries>\d{{2,6}})/(?P=retries)\)"
_RETRIES = LogPattern("Connect: exceeded ", "retries|timeouts")
# torchrun kills the ranks that outlive its SIGTERM, and then their SIGKILL is not the cause.
_KILLED_BY_TORCHRUN = (LogPattern("forcefully exiting via "),)

# Signals that come from outside or from a crash.
_FATAL = r"(4|7|8|9|11)\b"
_FATAL_NAMES = r"SIG(ILL|BUS|FPE|KILL|SEGV)"
# Signals that also end a job which has failed already.
_SHUTDOWN = r"(1|6|15)\b"
_SHUTDOWN_NAMES = r"SIG(HUP|ABRT|TERM)"
# What a launcher may get itself. Ctrl-C is left out, since whoever pressed it knows. No failure leads to a hang-up.
_HANG_UP = r"(1|(Signals\.)?SIGHUP)\b"
_STOP = r"(3|10|12|15|(Signals\.)?SIG(QUIT|USR[12]|TERM))\b"
# Open MPI 5 names the signal on a line of its own.
_EXITED_ON = (LogPattern(" noticed that process rank ", r"[^\n]{1,300} exited on(?! signal)"),)


def _connecting(tail: str, requires: tuple[LogPattern, ...] = ()) -> tuple[LogPattern, ...]:
    return tuple(pattern._replace(tail=tail, requires=requires) for pattern in _CONNECTING)


def _cannot_connect(why: str, requires: tuple[LogPattern, ...] = ()) -> tuple[LogPattern, ...]:
    return (
        *_connecting(rf"\S{{1,120}} (failed :|failed with error|returned) (\d{{1,3}}\()?({why})", requires),
        _CONNECT_RETURNED._replace(tail=f"({why}), exceeded", requires=requires),
    )


def _signals(phrase: str, fatal: str = _FATAL, shutdown: str = _SHUTDOWN) -> tuple[LogPattern, LogPattern]:
    return LogPattern(phrase, fatal), LogPattern(phrase, shutdown, secondary=True)


DISTRIBUTED_RULES = (
    Rule(
        "version-mismatch",
        "Ranks, or libraries in one process, use different versions of NCCL or torch.",
        "Install one version everywhere. Look for a second copy that is loaded first: a system libnccl, or both the "
        "cu12 and the cu13 wheel. `pynccl-lite doctor` lists them.",
        (
            LogPattern("Mismatched NCCL version detected"),
            LogPattern("NCCL version mismatch with remote peer"),
            LogPattern("but is running with NCCL library version"),
            LogPattern("ranks must use one version of NCCL, "),
            LogPattern("undefined symbol: nccl"),
            LogPattern("Message truncated : received ", weak=True),
            LogPattern("sizeof(impl_) == bytes.size()", weak=True),  # Gloo's addresses differ between its versions.
            LogPattern(" is neither AF_INET(", weak=True, secondary=True),
        ),
    ),
    Rule(
        "collective-mismatch",
        "The ranks made different calls, or disagree about their communicator.",
        "Every rank must make the same collectives in the same order, with the same count, dtype, op and root. Look "
        "for branches that depend on the rank or the data. check=True, or TORCH_DISTRIBUTED_DEBUG=DETAIL in torch, "
        "stops at the first difference.",
        (
            LogPattern("the ranks first differ at ", r"\w", extra_lines=2),
            LogPattern("the ranks make different calls, so none was made:", r"(?!\\n\{)", extra_lines=2),
            LogPattern(", but rank ", r"\d{1,7} is in \w"),
            LogPattern("Mesh: rank ", r"\d{1,7} has "),
            LogPattern(" has world size ", r"\d{1,7}, rank 0 has"),
            LogPattern("two processes claim rank ", r"\d"),
            LogPattern("ranks must agree on whether to compare and to watch their calls, "),
            LogPattern("broadcast_weights: nothing was written, because", r"(?!\{)", extra_lines=2),
            LogPattern("MismatchError: ", secondary=True),
            LogPattern("Detected mismatch between collectives on ranks"),
            LogPattern("DDP expects same model across all ranks"),
            LogPattern("collective mismatch error"),
            LogPattern("message truncated : receiving "),
            LogPattern("Bootstrap Root : ", r"mismatch in|rank \d{1,7} of \d{1,7} ranks has already"),
        ),
    ),
    Rule(
        "rank-killed",
        "A signal ended a rank, or its launcher.",
        "SIGKILL (9) mostly means that the host ran out of memory: see dmesg or sacct, and ask for more or load less. "
        "SIGSEGV (11) and SIGABRT (6) are crashes: rerun with PYTHONFAULTHANDLER=1. SIGBUS (7) is often a full "
        "/dev/shm. SIGTERM (15) comes from a user or the scheduler, as at a time limit. SIGHUP (1) means that the "
        "terminal or ssh session closed, and nohup does not shield torchrun from it: use tmux or setsid.",
        (
            *_signals(" was killed by ", f"{_FATAL_NAMES}|signal {_FATAL}", rf"SIG\w|signal (?!{_FATAL})\d"),
            *_signals("failed (exitcode: -"),
            *_signals(" terminated with signal ", _FATAL_NAMES, _SHUTDOWN_NAMES),
            *_signals(" exited on signal "),
            LogPattern("signal 7 (Bus error).", requires=_EXITED_ON),
            LogPattern("signal 9 (Killed).", requires=_EXITED_ON),
            LogPattern("signal 11 (Segmentation fault).", requires=_EXITED_ON),
            *(pattern._replace(secondary=True) for pattern in _EXITED_ON),
            *_signals("EXIT STRING: ", "Killed|Segmentation fault|Bus error", "Aborted|Terminated"),
            *_signals("exits with return code = -"),
            *_signals("Fatal Python error: ", "Segmentation fault|Bus error|Illegal instruction", "Aborted"),
            *_signals(" is killed by signal: ", "Killed|Segmentation fault|Bus error", "Aborted|Terminated"),
            *_signals(
                "SignalException: Process ", rf"\d{{1,10}} got signal: {_HANG_UP}", rf"\d{{1,10}} got signal: {_STOP}"
            ),
            *(LogPattern(f"Received {name} death signal") for name in ("1", "Signals.SIGHUP")),
            *(LogPattern(f"Received {name} death signal", secondary=True) for name in ("15", "Signals.SIGTERM")),
            LogPattern(" closing signal SIGHUP"),
            LogPattern("Main process received SIGTERM", secondary=True),
            LogPattern("launch: ended on ", _STOP, secondary=True),
            LogPattern("exitcode  : -", _FATAL, unless=_KILLED_BY_TORCHRUN),
            LogPattern("exitcode  : -", r"6\b", secondary=True),
            LogPattern("traceback : Signal ", _FATAL, unless=_KILLED_BY_TORCHRUN),
            LogPattern(" exited with status ", r"13[2579]\b"),
            LogPattern("Caught signal ", r"(7|11) \("),
            LogPattern("Segmentation fault", r" {1,20}\(core dumped\)"),
            LogPattern("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: (Segmentation fault|Bus error|Out Of Memory)"),
            # srun also kills the other tasks of a step that has failed.
            LogPattern("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: (Killed|Aborted)", secondary=True),
            LogPattern("error: Detected ", r"[1-9]\d{0,5} oom[-_]kill event"),
            LogPattern(": Killed process ", r"\d"),
            LogPattern("killed due to the node running low on memory"),
            # After a task's failure, the signal only ends the others.
            LogPattern(" CANCELLED AT ", r"\S{1,30} DUE TO (?!TASK FAILURE)", secondary=True),
            LogPattern("error: *** JOB ", r"\d{1,12} ON \S{1,80} CANCELLED AT \S{1,30} \*", secondary=True),
        ),
    ),
    Rule(
        "wrong-interface",
        "NCCL or Gloo chose a network interface on which the ranks cannot reach each other.",
        "Set NCCL_SOCKET_IFNAME on every machine to the interface that joins them, such as eth0, or leave out the "
        "virtual ones: ^docker,br-,veth,lo. Gloo, which vLLM and others start beside NCCL, needs GLOO_SOCKET_IFNAME, "
        "with exact names and no ^: it takes the host name's address otherwise, which may be 127.0.1.1. If the "
        "interface is right, look for a firewall: both use any free port.",
        (
            LogPattern("NCCL is on loopback in rank", r"s? \d"),
            *_cannot_connect(_UNREACHABLE),
            # The retries take a minute, and the log may end before the warning.
            _CONNECT_RETURNED._replace(tail=_LAST_RETRY, in_info=True, weak=True),
            LogPattern(": connect to ", r"\S{1,120} returned " + _LAST_RETRY, in_info=True, weak=True),
            # A port is also closed once its rank has died, so a refused connection alone proves nothing.
            *_cannot_connect("Connection refused", _ON_A_VIRTUAL_INTERFACE),
            *_connecting(r"172\.17\.0\.1<|192\.168\.122\.1<|169\.254\.|fe80:"),
            _RETRIES._replace(requires=_ON_A_VIRTUAL_INTERFACE),
            _RETRIES._replace(tail="timeouts"),
            LogPattern("Gloo connectFullMesh failed", r"(?![^\n]{0,300}( by peer|Too many open files))"),
            LogPattern("transport/tcp/pair.cc:", r"\d{1,6}\] (connect \[|Connect timeout|address family mismatch)"),
            LogPattern("timed out connecting: ", "SO_ERROR|connect"),
            LogPattern("ss1.ss_family == ss2.ss_family"),  # One machine has chosen IPv4, and another IPv6.
        ),
        (*_ON_A_VIRTUAL_INTERFACE, LogPattern("Using the loopback address as fallback")),
    ),
    Rule(
        "ib-retry-exceeded",
        "An InfiniBand or RoCE peer did not answer.",
        "At the start of a job, the adapters cannot reach each other: test with ib_write_bw, and check NCCL_IB_HCA "
        "and, on RoCE, NCCL_IB_GID_INDEX (see show_gids). Later on, look for a dead peer or a bad link, or raise "
        "NCCL_IB_TIMEOUT to 22. NCCL_IB_DISABLE=1 uses sockets instead.",
        (
            ib_completion(12),
            LogPattern("Call to ibv_modify_qp failed with ", r"\w{1,5} (Connection timed out|Network is unreachable)"),
        ),
        (LogPattern("NET/IB : Using", in_info=True),),
    ),
    Rule(
        "peer-died",
        "A rank ended, or its connection did, and the others only report that.",
        "Find the rank that ended first, and read the end of its own output. If that shows no error, see dmesg on its "
        "machine for a lack of memory or an Xid. A rank that simply finishes early has the same effect.",
        (
            LogPattern("Connection closed by ", r"remote peer|peer \["),
            LogPattern(": Call to recv from "),
            LogPattern(": Call to send to "),
            LogPattern("Connection reset by peer", r"\. This is typically caused|(?<=\]: Connection reset by peer)"),
            LogPattern("remote process exit", "ed or there was a network error|ing prematurely"),
            LogPattern("Connection was likely closed. Did the remote server"),
            *_cannot_connect("Connection refused|Connection reset"),
            _RETRIES._replace(tail="retries"),
            LogPattern("has died: its connection ended"),
            LogPattern(" has ended or closed its communicator", '(?!")'),
            LogPattern("closed its communicator or exited"),
            LogPattern(" left before all ranks met", '(?!")'),
            LogPattern(" before it returned a result", '(?!")', secondary=True),
            LogPattern("PeerLostError: ", secondary=True),
            LogPattern("launch: rank ", r"\d{1,7} exited with status [1-9]", secondary=True),
            LogPattern("failed (exitcode: ", "[1-9]", secondary=True),
            LogPattern("srun: error: ", r"\S{1,80}: tasks? [\d,-]{1,80}: Exited with exit code", secondary=True),
        ),
        (LogPattern("Traceback (most recent call last)"), NCCL_WARNING, LogPattern("Cuda failure "), CUDA_ERROR),
    ),
    Rule(
        "p2p-hang",
        "The job may have hung in its first collective over GPU peer-to-peer. NCCL logs nothing when that happens.",
        "This is only a suspicion: a log that was cut here looks the same. If the job did hang, rerun it with "
        "NCCL_P2P_DISABLE=1. If that cures it, turn off PCIe ACS or the IOMMU, or keep the setting.",
        (),  # No message shows it, so `explain` has a detector of its own for it.
    ),
    Rule(
        "collective-timeout",
        "Ranks waited for each other until a deadline passed.",
        "Find the rank that did not arrive, and what it was doing (py-spy dump). One that did not answer is "
        "stopped, frozen or cut off. In training, often a collective runs on some ranks only, as in saving or "
        "evaluating on rank 0, or one rank has less data. Raise the timeout only if that rank is merely slow.",
        (
            LogPattern("Watchdog caught collective operation timeout"),
            # torch says this after any error of NCCL's.
            LogPattern(
                "dump signal due to a collective timeout",
                unless=(LogPattern("raised the following async"),),
                secondary=True,
            ),
            LogPattern("watchdog got stuck for "),
            LogPattern(", but didn't join collective #"),
            LogPattern(" failed to pass monitoredBarrier in "),
            LogPattern(" seconds waiting for clients. "),
            LogPattern("wait timeout after ", r"\d{1,12}ms"),
            LogPattern("store->get(", r"[^\n]{0,80} got error: (Socket Timeout|wait timeout)"),
            LogPattern("Timed out initializing process group"),
            LogPattern("client socket has timed out after "),
            LogPattern("Timed out waiting ", r"\d{1,12}ms for (send|recv) operation"),
            LogPattern("RendezvousTimeoutError", r"(?!\()"),
            LogPattern("CollectiveTimeoutError: "),
            LogPattern(" never arrived at ", "(collective|rank|replayed) (?![^\n]{0,300}closed its communicator)"),
            LogPattern("did not answer: not known to be dead"),
            LogPattern("every rank is alive and made the same calls"),
            LogPattern("rendezvous: ", rf"(no )?ranks? \d[^\n]{{0,200}} within {_SECONDS}"),
        ),
    ),
)
