"""Print the host of MPI rank 0 and a free port on it.

This runs as a program of its own, so that MPI's threads and state never enter the launcher.
"""

from __future__ import annotations

import socket
import sys


def main() -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    with socket.socket() as probe:
        probe.bind(("", 0))
        host, port = world.bcast((socket.gethostname(), probe.getsockname()[1]))
    print(f"\n{host} {port} {world.size}")


if __name__ == "__main__":
    try:
        main()
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error).partition("\n")[0])
