"""Stands between mpiexec and one rank: ``rank_monitor.py SOCKET GATE STDOUT STDERR COMMAND...``.

The first four are descriptors, and the command starts when the other end of the gate closes.
mpiexec.gforker neither says which rank died nor notices one that dies before MPI starts, so the monitor reports that
on the socket. When the socket closes, the launching process is gone, and the monitor takes the job with it.
This file is run by its path and imports nothing of the package, to start quickly.
"""

import os
import signal
import subprocess
import sys
import threading


def main(arguments: list[str]) -> None:
    socket, gate, stdout, stderr = map(int, arguments[:4])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)  # unlike ignoring them, this is not inherited by the rank
    os.set_inheritable(socket, False)
    threading.Thread(target=_end_job_on_close, args=(socket,), daemon=True).start()
    os.set_inheritable(gate, False)
    os.read(gate, 1)
    # MindSpore's get_rank and get_group_size read these, perhaps before the program imports the package.
    env = {**os.environ, "RANK_ID": os.environ["PMI_RANK"], "RANK_SIZE": os.environ["PMI_SIZE"]}
    status = subprocess.call(arguments[4:], env=env, stdout=stdout, stderr=stderr, close_fds=False)
    os.write(socket, f"{os.environ['PMI_RANK']} {status}\n".encode())


def _end_job_on_close(socket: int) -> None:
    try:
        os.read(socket, 1)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
