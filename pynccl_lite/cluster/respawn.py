"""How a rank that `launch --respawn` has started again finds the others: through a private folder of the launcher's.

The folder has a file with each rank's address, and one that says that a rank has finished.
"""

import os
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "PYNCCL_LITE_RESPAWN_DIR"
COUNT_VARIABLE = "PYNCCL_LITE_RESPAWNS"  # set only in a process that was started again
VARIABLES = FOLDER_VARIABLE, COUNT_VARIABLE

_FINISHED = "finished"


def _address_file(folder: str, rank: int) -> Path:
    return Path(folder, f"{rank}.address")


# In a rank


def publish(rank: int, address: str) -> None:
    """Leave this rank's address for later newcomers, atomically. Without --respawn it does nothing.

    Args:
        rank: This process's rank as the launcher counts, which is `RANK`.
        address: Where a newcomer reaches it. It replaces an earlier one.

    Raises:
        OSError: The folder cannot be written.
    """
    if folder := os.environ.get(FOLDER_VARIABLE):
        path = _address_file(folder, rank)
        temporary = path.with_suffix(".new")
        temporary.write_text(address)
        temporary.replace(path)


def is_newcomer() -> bool:
    """Tell whether this process must join ranks that are running already.

    Returns:
        True if it was started again, and has not published yet.
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or COUNT_VARIABLE not in os.environ:
        return False
    return not _address_file(folder, int(os.environ["RANK"])).exists()


def addresses() -> list[str]:
    """Read what the ranks have published.

    Returns:
        The addresses in the order of the ranks, without those of ranks that the supervisor has seen die.
    """
    found = []
    if folder := os.environ.get(FOLDER_VARIABLE):
        for path in sorted(Path(folder).glob("*.address"), key=lambda path: int(path.stem)):
            with suppress(FileNotFoundError):  # that rank has just died
                found.append(path.read_text())
    return found


def job_has_finished() -> bool:
    """Tell whether it is too late to join.

    Returns:
        True if some rank has exited with status 0. Without --respawn, False.
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    return bool(folder and Path(folder, _FINISHED).exists())


# In the supervisor


def record_exit(folder: str, rank: int, status: int) -> None:
    """Remove the address of a rank that has died, or note that it has finished.

    Args:
        folder: The job's folder.
        rank: The rank whose process has ended.
        status: Its exit status, negative for a signal.
    """
    with suppress(OSError):  # it had not published, or the disk is full, which is no reason to end the job
        if status == 0:
            Path(folder, _FINISHED).touch()
        else:
            _address_file(folder, rank).unlink()
