"""`--rank-dir` and `--stage`: a working folder for each rank, in which a rerun loses nothing."""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence

from bindlaunch.errors import InputError, LaunchError
from bindlaunch.launch.routes import RANK_LOG
from bindlaunch.userfile import new_folder, os_errors

ENVIRONMENT_LOG = "env.log"
STAGED_LIST = ".bindlaunch-staged"  # the paths that the last run copied in; it also marks a rank's folder
LOGS = (RANK_LOG, ENVIRONMENT_LOG, "scheduler.txt")
SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZER)|PASSW|PASSPHRASE|CREDENTIAL|PRIVATE|COOKIE|APIKEY|AUTH|JWT|(^|_)(KEYS?|PASS|AK|SK|PAT|DSN)(_|$)|_PWD$",
    re.IGNORECASE,
)
PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def staged_files(patterns: Sequence[str], folders: Sequence[str] = ()) -> dict[str, str]:
    """Map each path within a rank's folder to the file that is copied there."""
    rank_folders = {os.path.realpath(folder) for folder in folders}
    files: dict[str, str] = {}
    for pattern in patterns:
        expanded = os.path.expanduser(pattern)
        matches = [expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded, recursive=True))
        if not matches:
            raise InputError(f"--stage {pattern} matches nothing; it is looked for from {os.getcwd()}")
        for match in matches:
            for name, source in _walk(os.path.abspath(match), rank_folders):
                if files.setdefault(name, source) != source or name in LOGS:
                    other = f"the rank's own {name}" if name in LOGS else files[name]
                    raise InputError(f"--stage: {source} would take the place of {other}; stage less, or rename it")
    return files


def _walk(top: str, rank_folders: set[str]) -> Iterator[tuple[str, str]]:
    def is_rank_folder(path: str) -> bool:
        return os.path.realpath(path) in rank_folders or os.path.exists(os.path.join(path, STAGED_LIST))

    if not os.path.isdir(top):
        if os.path.realpath(os.path.dirname(top)) in rank_folders:
            raise InputError(f"--stage: {top} lies in a rank's folder already; choose another --rank-dir")
        yield os.path.basename(top), top
        return
    for folder, subfolders, names in [] if is_rank_folder(top) else os.walk(top):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        subfolders[:] = [
            name for name in subfolders if name != "__pycache__" and not is_rank_folder(os.path.join(folder, name))
        ]
        for path in (os.path.join(folder, name) for name in (*names, *links)):
            yield os.path.relpath(path, os.path.dirname(top)), path


def prepare_folders(folders: Sequence[str], patterns: Sequence[str]) -> None:
    files = staged_files(patterns, folders)
    for folder in folders:
        with os_errors(f"cannot create the rank's folder {folder}"):
            os.makedirs(folder, exist_ok=True)
    if len({os.path.realpath(folder) for folder in folders}) < len(folders):
        raise InputError("--rank-dir gives two ranks one folder, by way of a link or of `..`; choose another")
    with os_errors(f"cannot prepare the rank's folder {folders[0]}"):
        _lock(folders[0])
    for folder in folders:
        with os_errors(f"cannot prepare the rank's folder {folder}"):
            _move_aside(folder, files)
            _stage(folder, files)


def _lock(folder: str) -> None:
    """Hold the folder until this process ends: a rerun must not pull the code from under a running job."""
    try:
        fcntl.flock(
            os.open(os.path.join(folder, STAGED_LIST), os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise LaunchError(f"a job is still running in {folder}; stop it, or choose another --rank-dir") from None
    except OSError as error:
        if error.filename:  # otherwise the file system has no locks
            raise


def _move_aside(folder: str, files: Mapping[str, str]) -> None:
    """Go file by file, so that a checkpoint written into a staged folder stays where it is."""
    with open(os.path.join(folder, STAGED_LIST), "ab+") as listing:
        listing.seek(0)
        earlier = [name for name in os.fsdecode(listing.read()).split("\0") if name and ".." not in name.split("/")]
    # What stands where a staged folder must go is in the way too: a link would lead the copy elsewhere.
    parents = {name[:at] for name in files for at, letter in enumerate(name) if letter == "/"}
    blocking = [name for name in parents if os.path.islink(path := os.path.join(folder, name)) or os.path.isfile(path)]
    aside = None
    for name in sorted({*LOGS, *earlier, *files, *blocking}):
        if not os.path.isabs(name) and os.path.lexists(path := os.path.join(folder, name)):
            aside = aside or new_folder(os.path.join(folder, "earlier", "run"))
            os.makedirs(os.path.dirname(os.path.join(aside, name)), exist_ok=True)
            os.rename(path, os.path.join(aside, name))


def _stage(folder: str, files: Mapping[str, str]) -> None:
    with open(os.path.join(folder, STAGED_LIST), "wb") as listing:
        listing.write(os.fsencode("\0".join(files)))
    for name, source in files.items():
        target = os.path.join(folder, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.isfile(source):
            shutil.copy2(source, target)
        elif os.path.islink(source):  # to a data set, or to nothing
            os.symlink(os.path.realpath(source), target)


def write_environment(folder: str, env: Mapping[str, str]) -> None:
    lines = (
        f"{name}={'***' if SECRET_NAME.search(name) else PASSWORD_IN_URL.sub('***', env[name])}\n"
        for name in sorted(env)
    )
    with open(os.path.join(folder, ENVIRONMENT_LOG), "wb") as file:
        file.write(os.fsencode("".join(lines)))
