"""`--rank-dir` and `--stage`: a working folder for each rank, in which a rerun loses nothing."""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence

from bindlaunch.errors import InputError, LaunchError, abridged
from bindlaunch.masking import masked_variables
from bindlaunch.options.supervision import RANK_LOG
from bindlaunch.userfile import create, draft_of, new_folder, os_errors

ENVIRONMENT_LOG = "env.log"
STAGED_LIST = ".bindlaunch-staged"  # size, time and path of what the last run copied in; it also marks a rank's folder
LOGS = (RANK_LOG, ENVIRONMENT_LOG, "scheduler.txt")
MOST_LOCKS_HELD = 64  # each costs an open file; further folders are only tested


def staged_files(patterns: Sequence[str], folders: Sequence[str] = ()) -> dict[str, str]:
    """Map each path within a rank's folder to the file that is copied there."""
    rank_folders = {os.path.realpath(folder) for folder in folders}
    files: dict[str, str] = {}
    for pattern in map(os.path.expanduser, patterns):
        is_literal = os.path.exists(pattern)
        matches = [pattern] if is_literal else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise InputError(f"--stage {pattern} matches nothing", remedy=f"it is looked for from {os.getcwd()}")
        # As with cp, `.` stands for what the folder holds. What a wildcard matched keeps its path, so src/**/*.py
        # gives the folders below src.
        fixed = pattern.rstrip("/") if is_literal else re.split(r"[*?[]", pattern)[0]
        fixed += "/" if os.path.basename(fixed) in (".", "..") and is_literal else ""
        base = os.path.abspath(os.path.dirname(fixed))
        if os.path.realpath(base) in rank_folders:
            raise InputError(f"--stage: {pattern} lies in a rank's folder already", remedy="choose another --rank-dir")
        for match in map(os.path.abspath, matches):
            for source in _walk(match, base, rank_folders):
                name = os.path.relpath(source, base)
                if files.setdefault(name, source) != source or name in LOGS:
                    other = f"the rank's own {name}" if name in LOGS else files[name]
                    raise InputError(
                        f"--stage: {source} would take the place of {other}", remedy="stage less, or rename it"
                    )
    return files


def _walk(top: str, base: str, rank_folders: set[str]) -> Iterator[str]:
    """Yield the files at or below `top`, leaving out the folders of ranks, this run's or an earlier one's."""

    def is_left_out(path: str) -> bool:
        marked = os.path.exists(os.path.join(path, STAGED_LIST))
        return marked or os.path.realpath(path) in rank_folders or os.path.basename(path) == "__pycache__"

    steps = os.path.relpath(top, base).split("/")
    if any(is_left_out(os.path.join(base, *steps[:depth])) for depth in range(1, len(steps) + 1)):
        return
    if not os.path.isdir(top):
        yield top
    for folder, subfolders, names in os.walk(top):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        subfolders[:] = [name for name in subfolders if not is_left_out(os.path.join(folder, name))]
        yield from (os.path.join(folder, name) for name in (*names, *links))


def lock_folders(folders: Sequence[str]) -> list[int]:
    """Create them, and return the descriptors that keep other jobs out of them."""
    locks: list[int] = []
    for folder in folders:
        with os_errors(f"cannot create the rank's folder {folder}"):
            os.makedirs(folder, exist_ok=True)
    if len({os.path.realpath(folder) for folder in folders}) < len(folders):
        raise InputError("--rank-dir gives two ranks one folder, by way of a link or of `..`", remedy="choose another")
    for number, folder in enumerate(folders):
        with os_errors(f"cannot prepare the rank's folder {folder}"):
            locks += _lock(folder, hold=number < MOST_LOCKS_HELD)
    return locks


def fill_folders(folders: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Move the last run's files aside and copy the staged ones in. Return what the user should know."""
    files, kept = staged_files(patterns, folders), set[str]()
    for folder in folders:
        with os_errors(f"cannot prepare the rank's folder {folder}"):
            kept |= _renew(folder, files)
    return [f"the ranks have changed their copies of {abridged(sorted(kept))}, which stay as they are"] if kept else []


def _lock(folder: str, hold: bool) -> list[int]:
    """Hold the folder until this process ends: a rerun must not pull the code from under a running job."""
    descriptor = os.open(os.path.join(folder, STAGED_LIST), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LaunchError(
            f"a job is still running in {folder}", remedy="stop it, or choose another --rank-dir"
        ) from None
    except OSError:  # the file system has no locks
        hold = False
    if not hold:
        os.close(descriptor)
    return [descriptor] if hold else []


def _renew(folder: str, files: Mapping[str, str]) -> set[str]:
    """Go file by file, so that a checkpoint in a staged folder stays. Return the staged files that stay too."""
    listing = os.path.join(folder, STAGED_LIST)
    with open(listing, "rb") as file:
        entries = (entry.partition(" ") for entry in os.fsdecode(file.read()).split("\0"))
    earlier = {name: stamp for stamp, _, name in entries if name and name[0] != "/" and ".." not in name.split("/")}
    # A copy that a rank has written to, such as a checkpoint, is newer than its source, unless that has changed too.
    kept = {
        name: stamp
        for name, stamp in earlier.items()
        if _stamp(os.path.join(folder, name)) not in (stamp, "") and (name not in files or _stamp(files[name]) == stamp)
    }
    fresh = {name: source for name, source in files.items() if name not in kept}
    # What stands where a staged folder must go is in the way too: a link would lead the copy elsewhere.
    parents = {name[:at] for name in fresh for at, letter in enumerate(name) if letter == "/"}
    blocking = [name for name in parents if os.path.islink(path := os.path.join(folder, name)) or os.path.isfile(path)]
    _move_aside(folder, {*LOGS, *earlier, *fresh, *blocking} - kept.keys())
    stamps = {**{name: stamp for name, stamp in kept.items() if name in files}, **dict.fromkeys(fresh, "")}
    for name, source in fresh.items():
        target = os.path.join(folder, name)
        _make_parents(name, source, folder)
        if os.path.isfile(source):
            with draft_of(target) as draft:  # the next run would take half a copy for the ranks' work
                os.close(create(draft, private=True))
                shutil.copyfile(source, draft)
                status = os.stat(source)
                os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
                os.chmod(draft, _mode_of_copy(source, name, folder))
        elif os.path.islink(source):  # to a data set, or to nothing
            os.symlink(os.path.realpath(source), target)
        stamps[name] = _stamp(target)
    with open(listing, "wb") as file:
        file.write(os.fsencode("\0".join(f"{stamp} {name}" for name, stamp in stamps.items())))
    return kept.keys() & files.keys()


def _make_parents(name: str, source: str, folder: str) -> None:
    """Give `folder` the folders above `name`, with the modes of those above `source`. None is ever widened."""
    if not (parent := os.path.dirname(name)):
        return
    original, path = os.path.dirname(source), os.path.join(folder, parent)
    _make_parents(parent, original, folder)
    mode = _mode_of_copy(original, parent, folder) | stat.S_IRWXU  # we must be able to fill it
    try:
        os.mkdir(path, stat.S_IRWXU)
        os.chmod(path, mode | os.stat(path).st_mode & stat.S_ISGID)
    except FileExistsError:
        if (old := os.stat(path)).st_mode & 0o777 & ~mode and old.st_uid == os.geteuid():
            os.chmod(path, old.st_mode & (mode | stat.S_ISGID))


def _mode_of_copy(source: str, name: str, folder: str) -> int:
    """Return the source's mode, less the rights of those whom a folder keeps out that is not copied with it."""
    mode = stat.S_IMODE(os.stat(source).st_mode)
    if "/" in name and not os.path.islink(source):
        return mode
    above, destination = os.path.dirname(os.path.realpath(source)), os.path.realpath(folder)
    while os.path.commonpath([above, destination]) != above:
        if not (entry := os.stat(above).st_mode) & stat.S_IXOTH:
            mode &= ~(stat.S_IRWXO if entry & stat.S_IXGRP else stat.S_IRWXO | stat.S_IRWXG)
        above = os.path.dirname(above)
    return mode


def _stamp(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    status = os.stat(path)
    return f"{status.st_size}@{status.st_mtime_ns}"


def _move_aside(folder: str, names: set[str]) -> None:
    aside = None
    for name in sorted(names):
        if os.path.lexists(path := os.path.join(folder, name)):
            aside = aside or new_folder(os.path.join(folder, "earlier", "run"))
            _make_parents(name, path, aside)
            os.rename(path, os.path.join(aside, name))


def write_environment(folder: str, env: Mapping[str, str]) -> None:
    lines = (f"{name}={value}\n" for name, value in sorted(masked_variables(env).items()))
    with open(create(os.path.join(folder, ENVIRONMENT_LOG), os.O_WRONLY | os.O_TRUNC, private=True), "wb") as file:
        file.write(os.fsencode("".join(lines)))
