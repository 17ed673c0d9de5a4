"""Keeps the shared memory of a job that failed from harming later ones.

MPICH 5 puts a machine's message queues in a file that only ``MPI_Finalize`` removes, and reuses one that it finds.
Under mpiexec.gforker the name follows from the launcher's process id alone. So a job would read the messages of a
dead one that had the same id, and crash in ``MPI_Init``.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

_FOLDER = Path("/dev/shm")
_MAPS = Path("/proc/self/maps")


def unlink_own() -> None:
    """Have this process's queues go with the last rank that maps them, however it ends. All must have opened them."""
    maps = _MAPS.read_bytes() if _MAPS.exists() else b""
    _unlink(_FOLDER / name.decode() for name in re.findall(rb"/(mpich_shm_\w+)$", maps, re.MULTILINE))


def unlink_of_launcher(pid: int) -> None:
    """Remove the queues of any job whose mpiexec.gforker had this process id."""
    _unlink(_FOLDER.glob(f"{_stem(pid)}_*"))


def _stem(pid: int) -> str:
    digest = 0x811C9DC5  # FNV-1a, of the launcher's name for its job
    for byte in f"kvs_{pid}_0".encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return f"mpich_shm_{digest:x}"


def _unlink(files: Iterable[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # another rank was first, or the file is another user's
            file.unlink()
