"""Journals of jobs that no test can wait for, or whose hosts are others."""

import os
import socket

from bindlaunch.job import events, journal


def job_start(**fields):
    name = f"20260101-000000-{os.urandom(3).hex()}"
    return events.JobStarted(1, name, ("train",), "/work", "n1", events.Rules(), (1, 1))._replace(**fields)


def stored(start, *timed):
    """Each of `timed` is a time and a record. The first time is also the start's, and the last is the file's."""
    journal.append_in_history(start.id, 0, [(timed[0][0], "", start), *((when, "0", each) for when, each in timed)])
    os.utime(f"{journal.history_folder(os.environ)}/{start.id}{journal.SUFFIX}", (timed[-1][0],) * 2)
    return start.id


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
