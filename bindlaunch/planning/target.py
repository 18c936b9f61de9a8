"""From TARGET to the words that start a rank."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence

from bindlaunch.errors import InputError, LaunchError
from bindlaunch.launch.process.programs import NOT_EXECUTABLE, NOT_FOUND, candidates, find_program, is_program
from bindlaunch.options.placement import Command
from bindlaunch.planning.request import Options

SCRIPT_ENDINGS = (".py", ".pyc", ".pyz")
# pipx and uv mark the environments that they make for one tool. PyTorch is not in those.
TOOL_MARKERS = ("pipx_metadata.json", "uv-receipt.toml")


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


def is_script(word: str, options: Options) -> bool:
    return "run_path" in options or (word.endswith(SCRIPT_ENDINGS) and "no_python" not in options)


def command_from(target: Sequence[str], options: Options, env: Mapping[str, str], must_exist: bool) -> Command:
    command = Command((), (), "expand" in options, options.get("local_rank_arg"), options.get("rank_dir"))
    if not target:
        return command
    if "module" in options and "no_python" in options:
        raise InputError("-m runs a Python module and --no-python a program", remedy="give only one of the two")
    if any("\0" in word for word in target):
        raise InputError("a program's arguments cannot hold a NUL character", remedy="remove it")
    first, *arguments = target
    paths = _Paths(options, must_exist)
    if "module" in options:
        program = [paths.program(interpreter(env)), "-u", "-m", first]
    elif is_script(first, options):
        program = [paths.program(interpreter(env)), "-u", paths.script(first)]
    else:
        program = [paths.program(first)]
        if re.fullmatch(r"python[0-9.]*|(ba|z|da)?sh|env", os.path.basename(first)):
            # The script is the first file among an interpreter's words, unless -c or -m comes before.
            ends = (place for place, word in enumerate(arguments) if word in ("-c", "-m") or paths.is_file(word))
            if (place := next(ends, None)) is not None and paths.is_file(arguments[place]):
                program += [*arguments[:place], paths.from_rank_folder(arguments[place])]
                del arguments[: place + 1]
    return command._replace(program=tuple(program), arguments=tuple(arguments))


class _Paths:
    """Checks the files that a command names, and spells them so that a rank finds them from its own folder."""

    def __init__(self, options: Options, must_exist: bool) -> None:
        self._moves, self._must_exist = "rank_dir" in options, must_exist
        self._staged: dict[str, str] = {}
        if options.get("stage"):
            from bindlaunch.launch.rankdir import staged_files

            self._staged = staged_files(options["stage"])

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self._source(path))

    def from_rank_folder(self, path: str) -> str:
        if not self._moves:
            return path
        source = self._source(path)
        copy = next((name for name, original in self._staged.items() if original == source), None)
        return f"./{copy}" if copy else source

    def script(self, path: str) -> str:
        if self._must_exist and not os.path.exists(self._source(path)):
            raise LaunchError(f"cannot find the script {path} from {os.getcwd()}", NOT_FOUND, remedy="check its name")
        spelled = self.from_rank_folder(path)
        return f"./{spelled}" if spelled.startswith("-") else spelled

    def program(self, name: str) -> str:
        path = self._source(name) if "/" in name else name
        if self._must_exist and not find_program(path):
            found = next(candidates(path), None)
            if found and os.path.isdir(found):
                raise LaunchError(f"cannot run {name}: it is a folder", NOT_EXECUTABLE)
            if found:
                raise LaunchError(
                    f"cannot run {name}: it is not executable",
                    NOT_EXECUTABLE,
                    remedy="use chmod +x, or name its interpreter",
                )
            hint = f"write ./{name} for the file in this folder" if os.path.isfile(name) else "check its name and PATH"
            raise LaunchError(f"cannot find the program {name or repr(name)}", NOT_FOUND, remedy=f"{hint}")
        return self.from_rank_folder(name) if "/" in name else name

    def _source(self, path: str) -> str:
        """A path may also be meant from inside the rank's folder, where it exists only after staging."""
        staged = None if os.path.exists(path) else self._staged.get(os.path.normpath(path))
        return staged or os.path.abspath(path)
