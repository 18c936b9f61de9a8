"""The code and settings that a trial ran with, and whether they have changed since."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.jobs.foreign import hydra
from bindlaunch.jobs.sweep import store
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.code import CONFIGS, ENDINGS, own_files, spelled
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.store import Document, TrialFolder
from bindlaunch.jobs.variables import fill_list
from bindlaunch.notes import Notes
from bindlaunch.options.launch import Program
from bindlaunch.options.supervision import FAILURE_FILE
from bindlaunch.planning.envfile import MAX_FILE_MIB, parse_env_file
from bindlaunch.planning.target import find_target

FOLDER, KEY_FILE = "versions", "key"  # within the sweep's folder
KEY_BYTES, DIGITS = 32, 16
CLOCK_TICK_S = 0.01  # by which a file's time may lag
HASHED_BYTES = 1 << 24  # of a larger file, the size and time stand for the rest


class Version(NamedTuple):
    """Each value is a digest. That of anything but code is keyed, for a plain hash gives a short secret away."""

    command: str
    settings: Mapping[str, str]  # by what a message calls them
    files: Mapping[str, str]

    def differences(self, other: Version) -> list[str]:
        """Trials may use different files, as when an axis names a config, so only those that both used count."""
        names = {**self.settings, **other.settings}
        return [
            *(name for name in names if self.settings.get(name) != other.settings.get(name)),
            *(path for path, digest in self.files.items() if other.files.get(path, digest) != digest),
        ]


class Versions:
    """The present code and settings of a sweep."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._folder = sweep, sweep.options.running.dir
        self._variables = _variables(sweep.launch.program)
        self._module = ("-m",) if sweep.launch.program.module else ()
        paths = os.pathsep.join(each.get("PYTHONPATH", "") for each in (self._variables, os.environ))
        self._python_path = list(filter(None, paths.split(os.pathsep)))
        self._files: dict[tuple[str, ...], list[str]] = {}
        self._digests: dict[tuple[object, ...], str] = {}
        self._changes: dict[object, list[str]] = {}

    def create_key(self) -> None:
        """Elements of an array may all append one. The first counts."""
        with userfile.os_errors(f"cannot write {self._key_path}"):
            descriptor = userfile.create(self._key_path, os.O_WRONLY | os.O_APPEND, private=True)
            with open(descriptor, "ab") as file:
                file.write(b"" if file.tell() else os.urandom(KEY_BYTES))

    def of(self, trial: Trial) -> Version:
        if (words := self._words(trial)) not in self._files:
            self._files[words] = own_files(words, self._python_path)
        return self._with_files(self._files[words])

    def save(self, version: Version) -> str:
        """Return the id by which an attempt refers to it."""
        name = _digest(json.dumps(version, sort_keys=True).encode())
        if not os.path.exists(path := os.path.join(self._folder, FOLDER, f"{name}.json")):
            with userfile.os_errors(f"cannot create {os.path.dirname(path)}"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            store.save(path, version._asdict())
        return name

    def changes(self, trial: Trial, attempt: Document) -> list[str]:
        """Return what has changed since an attempt, unless --keep-results has accepted that."""
        if "version" not in attempt:
            return self.inferred(trial, attempt).differences(self.of(trial))
        key = (attempt["version"], attempt.get("kept_for"), *attempt.get("wrote", ()))
        if key not in self._changes:
            old = [each for field in ("kept_for", "version") if (each := stored_version(self._folder, attempt, field))]
            lists = [each.differences(self._with_files(each.files)) for each in old]
            self._changes[key] = lists[0] if lists and all(lists) else []
        return self._changes[key]

    def inferred(self, trial: Trial, attempt: Document) -> Version:
        """Earlier releases kept only the script's digest and the plan. What these do not tell is taken as unchanged."""
        now, sweep = self.of(trial), self._sweep
        settings, files = dict(now.settings), dict(now.files)
        if (digest := str(attempt.get("script") or "")) and not files.get(self._script, digest).startswith(digest):
            files[self._script] = digest
        plan = store.load_if_there(TrialFolder(self._folder, trial.id).file("plan.json"), "ranks")
        if plan and FAILURE_FILE not in plan["ranks"][0]["env"]:  # or else its one rank is srun
            env, ranks = plan["ranks"][0]["env"], str(len(plan["ranks"]))
            for name in {*self._variables, *attempt.get("env", ())}:
                if not re.search(r"[${]|^~", self._variables.get(name, "")):  # those are filled in
                    settings.pop(_variable(name), None)
                    settings.update({_variable(name): self._keyed(env[name])} if name in env else {})
            typed = sweep.settings.get("--nproc-per-node", "1")
            if typed.isdigit() and typed != ranks and not plan.get("workers"):
                settings.pop("--nproc-per-node", None)
                settings.update({"--nproc-per-node": ranks} if ranks != "1" else {})
        return Version(now.command, settings, files)

    def written_by(self, trial: Trial, attempt: Document) -> list[str]:
        """Return the supposed configs that changed while an attempt ran, and so are rather its output."""
        version, words = stored_version(self._folder, attempt), self._words(trial)
        line, is_hydra = " ".join(words), bool(hydra.main_config(words))
        return [
            path
            for path in (version.files if version else ())
            if path.endswith(".json")
            or (path.endswith(CONFIGS) and not is_hydra and os.path.basename(path) not in line)
            if os.path.exists(path) and os.path.getmtime(path) > attempt["started"] - CLOCK_TICK_S
        ]

    def _words(self, trial: Trial) -> tuple[str, ...]:
        """Return those of a trial's words that may lead to a file."""
        items = (each for value in trial.parameters.values() for each in (value if type(value) is tuple else [value]))
        named = (each for each in items if isinstance(each, str) and each.endswith(ENDINGS))
        return (*self._module, *fill_list((*self._sweep.command, *named), trial.parameters), *trial.parameters)

    @cached_property
    def _script(self) -> str:
        words = [expand_home(word) for word in self._sweep.command]
        return spelled(find_target(words, self._sweep.launch, os.environ).program[-1])

    def _with_files(self, paths: Iterable[str]) -> Version:
        """A file that cannot be seen from here, as one within a container, is left out."""
        options = self._sweep.settings.items()
        settings = {name: text if re.fullmatch(r"\w{1,9}", text) else self._keyed(text) for name, text in options}
        settings.update({_variable(name): self._keyed(value) for name, value in self._variables.items()})
        files = {}
        for path in paths:
            with contextlib.suppress(OSError):
                files[path] = self._file_digest(path)
        return Version(self._keyed(json.dumps(self._sweep.command)), settings, files)

    def _file_digest(self, path: str) -> str:
        info = os.stat(path)
        if (key := (path, info.st_mtime_ns, info.st_ctime_ns, info.st_size)) not in self._digests:
            with open(path, "rb") as file:
                data = file.read(HASHED_BYTES)
            if path.endswith(CONFIGS):  # the settings of Hydra itself hold the axes, which may be edited
                digest = self._keyed(re.sub(r"(?m)^hydra:.*(\n([ \t#].*|\r)?)*", "", os.fsdecode(data)))
            else:
                digest = _digest(data)
            rest = f"-{info.st_size}-{int(info.st_mtime)}" if info.st_size > HASHED_BYTES else ""
            self._digests[key] = digest + rest
        return self._digests[key]

    def _keyed(self, text: str) -> str:
        return hmac.new(self._key, os.fsencode(text), "sha256").hexdigest()[:DIGITS]

    @cached_property
    def _key(self) -> bytes:
        """With no key yet, nothing is recorded that it would have to match."""
        return (store.contents(self._key_path, "key", 1) or os.urandom(KEY_BYTES))[:KEY_BYTES]

    @cached_property
    def _key_path(self) -> str:
        """Who may not read the first user's key has another, and so cannot vouch for that user's variables."""
        path = os.path.join(self._folder, KEY_FILE)
        return f"{path}.{os.getuid()}" if os.path.exists(path) and not os.access(path, os.R_OK) else path


def stored_version(folder: str, attempt: Document, field: str = "version") -> Version | None:
    if not (name := attempt.get(field)):
        return None
    return _loaded(os.path.join(folder, FOLDER, f"{name}.json"), tuple(attempt.get("wrote", ())))


@cache
def _loaded(path: str, outputs: tuple[str, ...]) -> Version | None:
    if not (document := store.load_if_there(path, *Version._fields)):
        return None
    files = {path: digest for path, digest in document["files"].items() if path not in outputs}
    return Version(document["command"], document["settings"], files)


def numbered(folder: str, attempts: Sequence[Document]) -> tuple[list[int | None], list[list[str]]]:
    """Number the attempts' versions, the oldest first. Also return how each later one differs from the one before."""
    known: list[Version] = []
    numbers: dict[object, int | None] = {}
    keys = [(attempt.get("version"), *attempt.get("wrote", ())) for attempt in attempts]

    def differences(one: Version, other: Version) -> list[str]:
        return ["the command"] * (one.command != other.command) + one.differences(other)

    for key, attempt in sorted(zip(keys, attempts), key=lambda pair: pair[1].get("started", 0)):
        if key not in numbers and (version := stored_version(folder, attempt)):
            place = next((n for n, each in enumerate(known) if not differences(each, version)), len(known))
            files = known[place].files if place < len(known) else {}
            known[place : place + 1] = [version._replace(files={**files, **version.files})]
            numbers[key] = place + 1
    return [numbers.get(key) for key in keys], [differences(*pair) for pair in zip(known, known[1:])]


def _variables(program: Program) -> dict[str, str]:
    """Return the user's variables. What a file takes from the environment stays `$NAME`, as it may differ by node."""
    values: dict[str, str] = {}
    for path in filter(os.path.isfile, program.env_file):  # under `submit`, one may exist only on the nodes
        text = userfile.read_text(path, "file of variables", MAX_FILE_MIB)
        kept = {name: f"${name}" for name in re.findall(r"\$\{?(\w+)(?![\w:])", text)}
        values.update(parse_env_file(text, path, {**kept, **values}, Notes()))
    return {**values, **dict(program.env)}


def _variable(name: str) -> str:
    return f"the variable {name}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]
