"""The first stage, run as a script. It replaces itself with the job's command only if that will reach our hook.

Shims, such as pyenv's, have done their work by now and cannot take the hook off the path.
"""

import ctypes
import json
import os
import sys


def _refuse(reason: str) -> None:
    """As `protocol` would, which an old Python cannot import."""
    body = json.dumps({"refusal": reason}).encode()
    os.write(json.loads(os.environ["BINDLAUNCH_WARM_ORDERS"])["channel"], len(body).to_bytes(4, "big") + body)
    os._exit(0)


if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036
        _refuse("their Python is older than 3.9")
    if sys.flags.ignore_environment or sys.flags.no_site or sys.flags.inspect:
        _refuse("their Python is started with -E, -I, -S or -i")
    with open("/proc/self/cmdline", "rb") as words, open("/proc/self/environ", "rb") as entries:
        python = words.read().split(b"\0")[: -len(sys.argv) - 1]
        env = dict(entry.split(b"=", 1) for entry in entries.read().split(b"\0") if b"=" in entry)
    for stream in (1, 2):  # what the libraries print is kept for the ranks
        os.dup2(ctypes.CDLL(None).memfd_create(b"output", 1), stream)
    hook, path = os.fsencode(os.path.dirname(__file__)), env.get(b"PYTHONPATH")
    env[b"PYTHONPATH"] = hook if path is None else hook + b":" + path
    os.execve(sys.executable, [*python, *map(os.fsencode, sys.argv[1:])], env)
