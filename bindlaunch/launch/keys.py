"""A job's keys, which derive from a secret and the job's identity. Reading a home may block, so a fork does this."""

import contextlib
import os
import time
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.errors import LaunchError
from bindlaunch.job.spec import Joining
from bindlaunch.options.supervision import KEY_VARIABLE

SHOW_UP_S = 65  # NFS may cache for a minute that a file does not exist


class Keys(NamedTuple):
    """The two secret keys, in hexadecimal. Every node has both, since any may be the one that coordinates."""

    server: str
    client: str
    source: str  # of the secret: the variable, a file's path, or nothing for a platform's


def job_keys(joining: Joining) -> Keys:
    import hmac

    secret, source = _secret(joining)
    keys = (hmac.digest(secret, os.fsencode(f"bindlaunch 1 {role} {joining.identity}"), "sha256") for role in "sc")
    return Keys(*(key.hex() for key in keys), source)  # type: ignore[call-arg]


def key_file() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "bindlaunch", "key")


def _secret(joining: Joining) -> tuple[bytes, str]:
    """Blanks around it do not count, so that `BINDLAUNCH_KEY=$(cat key)` and a mounted Secret agree with the file."""
    if typed := os.environ.get(KEY_VARIABLE, "").strip():
        return os.fsencode(typed), KEY_VARIABLE
    path = key_file()
    if joining.pod_secret and not os.path.exists(path):
        return os.fsencode(joining.pod_secret), ""
    way_out = f"set {KEY_VARIABLE} to the same long random text on all nodes"
    try:
        if not os.path.exists(path):
            _create(path)
        with open(path, "rb") as file:
            secret, status = file.read(userfile.SMALL_FILE_BYTES).strip(), os.fstat(file.fileno())
    except OSError as error:
        raise LaunchError(f"the nodes need a key, and {path} cannot be had: {error.strerror}", remedy=way_out) from None
    if not secret:
        raise LaunchError(f"the key file {path} is empty", remedy=f"delete it, or {way_out}")
    if status.st_mode & 0o077 and not joining.pod_secret:
        with contextlib.suppress(OSError):  # as after a copy. Some file systems have no modes
            os.chmod(path, userfile.PRIVATE)
    return secret, path


def _create(path: str) -> None:
    """Of many nodes that do this at once on a shared home, one wins: link() is atomic, on NFS too."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(userfile.create(draft, private=True), "w") as file:
            file.write(os.urandom(32).hex() + "\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    deadline = time.monotonic() + SHOW_UP_S
    while not os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
