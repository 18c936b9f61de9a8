"""The user's own files that a command runs: its scripts, the modules that they import, and their configs.

The files are searched as text. Finding one too many costs the user an option; missing one would mix results.
"""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from bindlaunch.jobs.foreign import hydra

MAX_FILES, MAX_SOURCE_BYTES = 5000, 1 << 22
CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".json")
ENDINGS = (".py", ".sh", *CONFIGS)
FILE_NAME = rf"(?<![\w.~+-])[\w./~+-]{{1,300}}(?:{'|'.join(map(re.escape, ENDINGS))})(?![\w.])"
IMPORT = r"(?m)(?:^|[;:])[ \t]*(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|(?:.*\\\n)*[^;#\n]*)"
NAMED_MODULE = r"""(?:import_module\(f?|__import__\(f?|_target_: *|class_path: *|(?<!\S)-m +)["']?([\w.]+)"""


def own_files(words: Sequence[str], python_path: Sequence[str]) -> list[str]:
    """`words` are those of a command, and the names and values of its parameters."""
    found: dict[str, None] = {}
    roots = dict.fromkeys([".", "src", *python_path])
    line = " ".join(words)
    paths = [word for word in words[:1] if "/" in word]
    paths += [word for word in words if word.endswith(ENDINGS)]
    paths += [*re.findall(FILE_NAME, line), *_modules_named_in(line, tuple(roots))]
    if config := hydra.main_config(words):
        paths += [config, *_groups(os.path.dirname(config), re.findall(r"[\w-]+", line))]
    seen = set(paths)
    for path in map(spelled, paths):  # which grows meanwhile
        if path not in found and len(found) < MAX_FILES and os.path.isfile(path):
            found[path] = None
            paths += sorted(new := set() if _is_installed(path) else set(_used_by(path, roots)) - seen)
            seen |= new
    return list(found)


def source(path: str) -> str:
    """Return a file's text without its lines of comment, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), open(path, errors="replace", encoding="utf-8-sig") as file:
        return re.sub(r"(?m)^[ \t]*#.*", "", file.read(MAX_SOURCE_BYTES))
    return ""


def _used_by(path: str, roots: dict[str, None]) -> Iterator[str]:
    """Yield the files that this one may use. `roots` are the folders to import from, and gains this one's."""
    text, folder = source(path), os.path.dirname(path) or "."
    if path.endswith(".py") or re.search(r"(?m)^(import|from) \w", text):
        added = re.findall(r"""["']([\w./-]+)["']""", " ".join(re.findall(r"sys\.path\..*", text)))
        if not os.path.exists(f"{folder}/__init__.py") or "sys.path" in text:
            roots.update(dict.fromkeys([folder, *added, *(os.path.join(folder, each) for each in added)]))
            roots.update(dict.fromkeys([f"{folder}/.."] if "sys.path" in text or "setup_root" in text else []))
        for dots, parent, names in re.findall(IMPORT, text):
            for name in re.findall(r"(?:^|,)[\s(\\]*([\w.*]+)", re.sub("#.*", "", names)):
                places = (os.path.join(folder, *[".."] * (len(dots) - 1)),) if dots else (folder, *roots)
                yield from _module(f"{parent}.{name}".lstrip("."), places)
        quoted = re.findall(rf"""["']({FILE_NAME})["']""", text)  # JSON that code names is mostly its output
        yield from _files([name for name in quoted if not name.endswith(".json")], folder)
    elif path.endswith(CONFIGS):
        defaults = re.search(r"(?m)^defaults:.*(\n([ \t-].*)?)*", text)
        yield from _groups(folder, re.findall(r"[\w-]+", defaults[0]) if defaults else ())
    elif "\0" not in text:
        yield from _files(re.findall(FILE_NAME, re.sub(r"\$\w+", "", text)), folder)
    yield from _modules_named_in(text, (folder, *roots))


def _files(names: Iterable[str], folder: str) -> Iterator[str]:
    for name in names:
        yield from (name, inner := name.lstrip("/"), os.path.join(folder, inner))  # as in "$HERE/train.py"


def _modules_named_in(text: str, roots: tuple[str, ...]) -> Iterator[str]:
    return (path for name in re.findall(NAMED_MODULE, text) for path in _module(name, roots))


def _groups(folder: str, names: Iterable[str]) -> Iterator[str]:
    """Yield the configs of Hydra that these words may select."""
    for name in set(names) - {"hydra"}:
        for pattern in (".yaml", "/*.yaml", "/*/*.yaml"):
            yield from glob.glob(glob.escape(os.path.join(folder, name)) + pattern)


def _module(name: str, roots: tuple[str, ...]) -> Iterator[str]:
    """Yield a module's file. A package counts whole, as does a folder from which a name is chosen at run time."""
    top, *parts = name.split(".")
    for path in _places(top, roots) if top else ():
        rest = list(parts)
        while rest and rest[0] and os.path.isdir(path) and not os.path.exists(f"{path}/__init__.py"):
            path = os.path.join(path, rest.pop(0))
        yield f"{path}.py"
        yield from _package(path) if rest or os.path.exists(f"{path}/__init__.py") else ()


@cache
def _places(top: str, roots: tuple[str, ...]) -> list[str]:
    paths = [os.path.join(root, top) for root in roots]
    with contextlib.suppress(ImportError, ValueError):  # an editable installation; this imports nothing
        if (spec := importlib.util.find_spec(top)) and spec.has_location:
            paths += spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
    return [path for path in paths if (os.path.isdir(path) or os.path.exists(f"{path}.py")) and not _is_installed(path)]


@cache
def _package(folder: str) -> list[str]:
    inner = glob.glob(os.path.join(glob.escape(folder), "*", "__init__.py"))
    deeper = (each for path in inner if not os.path.islink(path[:-12]) for each in _package(os.path.dirname(path)))
    return [*glob.glob(os.path.join(glob.escape(folder), "*.py")), *deeper]


def _is_installed(path: str) -> bool:
    return bool(re.search(r"/((site|dist)-packages|lib(64)?/python3[.0-9]*t?)/", os.path.abspath(path)))


def spelled(path: str) -> str:
    """A file below the current folder gets a relative path, so that the folder can be moved."""
    return os.path.abspath(os.path.expanduser(path)).removeprefix(os.path.join(os.getcwd(), ""))
