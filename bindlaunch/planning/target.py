"""From TARGET to the words that start a rank."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from bindlaunch.errors import InputError, LaunchError
from bindlaunch.options.launch import Folders, LaunchOptions, Program
from bindlaunch.system.programs import NOT_EXECUTABLE, NOT_FOUND, candidates, find_program, is_program
from bindlaunch.userfile import absolute

SCRIPT_ENDINGS = (".py", ".pyc", ".pyz")
TYPESET_DASHES = ("\u2013", "\u2014", "\u2212")  # en, em, minus
# pipx and uv mark the environments that they make for one tool. PyTorch is not in those.
TOOL_MARKERS = ("pipx_metadata.json", "uv-receipt.toml")


class Target(NamedTuple):
    program: tuple[str, ...] = ()  # the interpreter and script, or the program alone
    arguments: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    python_path: Optional[str] = None
    missing: Optional[LaunchError] = None  # why it could not be started here

    @property
    def runs_python(self) -> bool:
        return bool(self.program) and (self.program[1:2] == ("-u",) or "python" in os.path.basename(self.program[0]))

    def require(self) -> None:
        if self.missing:
            raise self.missing


def interpreter(env: Mapping[str, str]) -> str:
    if chosen := env.get("PYTHON_EXEC"):
        return chosen
    if os.path.basename(sys.argv[0]) != "bindlaunch" or not _is_installed_as_a_tool():
        return sys.executable
    for name in ("python", "python3"):
        for path in filter(is_program, candidates(name)):
            if os.path.dirname(os.path.abspath(path)) != os.path.dirname(sys.executable):
                return path
    raise LaunchError("there is no `python` on PATH", NOT_FOUND, remedy="activate your environment, or set PYTHON_EXEC")


def _is_installed_as_a_tool() -> bool:
    is_from_uvx = "/archive-v0/" in sys.prefix
    return is_from_uvx or any(os.path.exists(os.path.join(sys.prefix, marker)) for marker in TOOL_MARKERS)


def is_script(word: str, program: Program) -> bool:
    return program.run_path or (word.endswith(SCRIPT_ENDINGS) and not program.no_python)


def find_target(words: Sequence[str], options: LaunchOptions, env: Mapping[str, str]) -> Target:
    python_path = None
    if options.folders.rank_dir:  # what Python would have found in this folder, it must still find from the rank's
        inherited = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        python_path = os.pathsep.join([*map(absolute, inherited), absolute(".")])
    if not words:
        return Target(python_path=python_path)
    if any("\0" in word for word in words):
        raise InputError("a program's arguments cannot hold a NUL character", remedy="remove it")
    first, *arguments = words
    paths = _Paths(options.folders)
    if options.program.module:
        program = [paths.program(interpreter(env)), "-u", "-m", first]
    elif is_script(first, options.program):
        program = [paths.program(interpreter(env)), "-u", paths.script(first)]
    else:
        program = [paths.program(first)]
        if re.fullmatch(r"python[0-9.]*|(ba|z|da)?sh|env", os.path.basename(first)):
            # The script is the first file among an interpreter's words, unless -c or -m comes before.
            ends = (place for place, word in enumerate(arguments) if word in ("-c", "-m") or paths.is_file(word))
            if (place := next(ends, None)) is not None and paths.is_file(arguments[place]):
                program += [*arguments[:place], paths.from_rank_folder(arguments[place])]
                del arguments[: place + 1]
    wrap = options.program.wrap
    wrapper = wrap and (paths.program(wrap[0]), *wrap[1:])
    return Target(tuple(program), tuple(arguments), wrapper, python_path, paths.missing)


class _Paths:
    """Looks for the files that a command names, and spells them so that a rank finds them from its own folder."""

    def __init__(self, folders: Folders) -> None:
        self._moves = bool(folders.rank_dir)
        self.missing: Optional[LaunchError] = None
        self._staged: dict[str, str] = {}
        if folders.stage:
            from bindlaunch.system.rankdir import staged_files  # with shutil and glob

            self._staged = staged_files(folders.stage)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self._source(path))

    def from_rank_folder(self, path: str) -> str:
        if not self._moves:
            return path
        source = self._source(path)
        copy = next((name for name, original in self._staged.items() if original == source), None)
        return f"./{copy}" if copy else source

    def script(self, path: str) -> str:
        if not os.path.exists(self._source(path)):
            text = f"cannot find the script {path} from {absolute('.')}"
            self.missing = self.missing or LaunchError(text, NOT_FOUND, remedy="check its name")
        spelled = self.from_rank_folder(path)
        return f"./{spelled}" if spelled.startswith("-") else spelled

    def program(self, name: str) -> str:
        path = self._source(name) if "/" in name else name
        if not find_program(path):
            self.missing = _why_it_cannot_run(name, next(candidates(path), None))
        return self.from_rank_folder(name) if "/" in name else name

    def _source(self, path: str) -> str:
        """A path may also be meant from inside the rank's folder, where it exists only after staging."""
        staged = None if os.path.exists(path) else self._staged.get(os.path.normpath(path))
        return staged or absolute(path)


def _why_it_cannot_run(name: str, found: Optional[str]) -> LaunchError:
    if found and os.path.isdir(found):
        return LaunchError(f"cannot run {name}: it is a folder", NOT_EXECUTABLE)
    if found:
        remedy = "use chmod +x, or name its interpreter"
        return LaunchError(f"cannot run {name}: it is not executable", NOT_EXECUTABLE, remedy=remedy)
    remedy = "check its name and PATH"
    if os.path.isfile(name):
        remedy = f"write ./{name} for the file in this folder"
    elif name.startswith(TYPESET_DASHES):
        remedy = "if it is an option that was pasted from a document, type two plain hyphens for its long dash"
    return LaunchError(f"cannot find the program {name or repr(name)}", NOT_FOUND, remedy=remedy)
