"""Keep what the parent has loaded out of a rank's sight until the rank imports it, and check it at that moment.

The parent's import stands in for the rank's only if all that it depended on is still the same.
"""

from __future__ import annotations

import atexit
import copy
import ctypes
import gc
import operator
import os
import random
import sys
import tempfile
import warnings
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from .protocol import READ_AT_LOAD
from .rank import machine_code
from .script import is_installed, origin
from .watch import TEMPLATES, Unsafe, Watch, is_machine_code

LISTED = ("torch", "numpy")  # the first brings in the second
COMPILER = "torch._dynamo"
ABSENT = object()
DICT_GET_ITEM = ctypes.PYFUNCTYPE(*[ctypes.c_ulong] * 3)(("PyDict_GetItem", ctypes.pythonapi))


class _PublicFunctions:
    """What an import may take from the libraries that are loaded, and what a script may replace before that."""

    def __init__(self) -> None:
        modules = {name: each for name, each in sys.modules.items() if "._" not in name and name.count(".") < 3}
        owners = {name: each for name, each in modules.items() if is_installed(_file(name.partition(".")[0]))}
        if torch := owners.get("torch"):
            owners.update({"torch.Tensor": torch.Tensor, "torch.nn.Module": torch.nn.Module})
        self._entries = [
            (f"{name}.{key}", gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner), key, value)
            for name, owner in owners.items()
            for key, value in getattr(owner, "__dict__", {}).items()
            if key[:1] != "_" and callable(value)
        ]
        # Only addresses are compared. To count a reference to each function would copy 8 MB of pages in every rank.
        self._addresses = [array("L", (id(entry[part]) for entry in self._entries)) for part in (1, 2, 3)]

    def patched(self) -> str:
        namespaces, keys, values = self._addresses
        is_other = map(operator.ne, map(DICT_GET_ITEM, namespaces, keys), values)
        return next((self._entries[place][0] for place, is_so in enumerate(is_other) if is_so), "")


class Library:
    """One import by the parent, and all that a rank would notice of it."""

    def __init__(self, name: str, watch: Watch, is_asked_for: bool) -> None:
        self.name, self.is_asked_for, self._watch = name, is_asked_for, watch
        self._path, self._cpus, self._filters = sys.path[:], len(os.sched_getaffinity(0)), list(warnings.filters)
        self._env, self._public, known = dict(os.environ), _PublicFunctions(), set(sys.modules)
        self._handlers: list[tuple[Any, ...]] = []
        register, ends = atexit.register, [os.fstat(stream).st_size for stream in (1, 2)]

        def register_later(function: Any, /, *arguments: object, **keywords: object) -> Any:
            if atexit.register is register or not is_installed(sys._getframe(1).f_code.co_filename):
                return register(function, *arguments, **keywords)  # the standard library is not hidden
            self._handlers.append((function, arguments, keywords))
            return function

        atexit.register = register_later
        watch.load(name)
        if name in LISTED and "numpy" in sys.modules:
            watch.load("numpy.random")  # which NumPy puts off
        atexit.register = register
        if name != COMPILER and (patched := self._public.patched()):
            raise Unsafe(f"patches {patched}")
        self._printed = [take_printed(stream, end) for stream, end in zip((1, 2), ends)]
        self._sets = {name: os.environ.get(name) for name, _ in os.environ.items() ^ self._env.items()}
        self._added_filters = [each for each in warnings.filters if each not in self._filters]
        self._tempdir, tempfile.tempdir = tempfile.tempdir, None
        self.modules = {
            name: module
            for name, module in sys.modules.items()
            if name not in known and is_installed(watch.origins.get(package := name.partition(".")[0], _file(package)))
        }

    def hide(self) -> None:
        """Call this on the last one first."""
        for name in self.modules:
            sys.modules.pop(name, None)
        _set_variables({name: self._env.get(name) for name in self._sets})
        _set_filters(self._filters)

    def difference(self) -> str:
        """Say why an import would now come out otherwise, if it would."""
        for name in sorted({name for name, _ in os.environ.items() ^ self._env.items()}):
            if name in self._watch.read or (self.name in (*LISTED, COMPILER) and READ_AT_LOAD.fullmatch(name)):
                return f"{name} is changed"
        if sys.path[1:] != self._path[1:] or os.path.abspath(sys.path[0]) != self._path[0]:
            for name, place in self._watch.origins.items():
                if origin(name, sys.path) != place:
                    return f"sys.path leads to another {name}"
        if patched := self._public.patched():
            return f"{patched} is patched"
        if self._printed[1] and warnings.filters != self._filters:
            return "the warning filters are changed"
        if self._tempdir not in (None, self._tempdir and tempfile.gettempdir()):
            return "the temporary folder is changed"
        return "" if len(os.sched_getaffinity(0)) == self._cpus else "the number of CPUs is changed"

    def enter(self, name: str, start_cold: Callable[[str], NoReturn]) -> None:
        """The rank imports `name`, which is one of `modules`. Those that are dealt with are taken out."""
        package, difference = name.partition(".")[0], self.difference()
        if difference and self.name in LISTED:  # machine code cannot be loaded a second time
            start_cold(f"{difference} before {name} is imported; import it first, and set variables with --env")
        elif difference:
            self.modules = {}
        elif package == self.name.partition(".")[0]:
            self._reveal()
        else:
            self._reveal_below(package)

    def _reveal_below(self, name: str) -> None:
        for each in [each for each in self.modules if f"{each}.".startswith(f"{name}.")]:
            sys.modules[each] = self.modules.pop(each)

    def _reveal(self) -> None:
        sys.modules.update(self.modules)
        if hasattr(templates := self.modules.get(TEMPLATES), "_TEMP_DIR"):
            folder = tempfile.TemporaryDirectory()
            vars(templates).update(_TEMP_DIR=folder, INSTANTIATED_TEMPLATE_DIR_PATH=folder.name)
            sys.path.append(folder.name)
        self.modules = {}
        _set_variables(self._sets)
        _set_filters([*self._added_filters, *warnings.filters])
        for function, arguments, keywords in self._handlers:
            atexit.register(function, *arguments, **keywords)
        for stream, text in zip((sys.stdout, sys.stderr), self._printed):
            stream.write(os.fsdecode(text))


class Compiler(Library):
    """torch._dynamo, which PyTorch imports for the first optimizer, when it is too late to start cold.

    So what that import changes in the rest of PyTorch is taken back too, and a rank can still import it for itself.
    """

    def __init__(self, watch: Watch) -> None:
        before, self._folder = [(each, _content(each)) for each in _state_of_torch()], os.getcwd()
        gc.freeze()  # so that `get_objects` has only the new ones
        super().__init__(COMPILER, watch, is_asked_for=False)
        new, library = gc.get_objects(), sys.modules["torch.library"].Library
        self._operators = [each for each in new if type(each) is library]
        self._generators = [each for each in new if type(each) is random.Random]
        self._is_given_up = False
        native = tuple(f"{name}." for name in self.modules if _file(name).endswith(".so"))
        self._native = {name: each for name, each in self.modules.items() if f"{name}.".startswith(native)}
        self._changes = [change for each, old in before for change in _changes(each, old)]

    def hide(self) -> None:
        super().hide()
        for place, key, old, _ in self._changes:
            _put(place, key, old)

    def enter(self, name: str, start_cold: Callable[[str], NoReturn]) -> None:
        if name == self.name and self._can_stand_in():
            for place, key, _, new in self._changes:
                _put(place, key, new)
            self._reveal()
            for generator in self._generators:  # SymPy's
                generator.seed()
            if dummy := getattr(sys.modules.get("sympy"), "Dummy", None):
                dummy._base_dummy_index = dummy._prng.randint(10**6, 9 * 10**6)
            return None
        modules = self.modules
        try:
            if not self._is_given_up:
                self._give_up()
            if name in self._native:  # such as Triton's, which cannot be loaded a second time
                return self._reveal_below(name)
            self.modules = self._native
            __import__(name)
        except Exception:  # a release of PyTorch may keep more in C++ than `_give_up` knows of
            start_cold(f"{name} cannot be imported a second time")
        self.modules = {each: module for each, module in modules.items() if each not in sys.modules}
        return None

    def _can_stand_in(self) -> bool:
        if self._is_given_up or os.getcwd() != self._folder or self.difference():
            return False
        return all(_is_at(place, key, old) for place, key, old, _ in self._changes)

    def _give_up(self) -> None:
        """Deal with what is registered in C++, so that it can be registered again."""
        self._is_given_up, native = True, sys.modules["torch"]._C
        for each in self._operators:
            if each.m is not None:
                each.m.reset()
        if optree := getattr(self.modules.get("torch.utils._cxx_pytree"), "optree", None):
            for kind, entry in optree.register_pytree_node.get(namespace="torch").items():
                if entry.namespace == "torch":
                    optree.unregister_pytree_node(kind, namespace="torch")
        if register := getattr(native, "_register_opaque_type", None):  # there is no way to take these back
            native._register_opaque_type = lambda name: native._is_opaque_type_registered(name) or register(name)


class Finder:
    """It is first on sys.meta_path for as long as anything is hidden."""

    is_ours = True

    def __init__(self, libraries: list[Library], start_cold: Callable[[str], NoReturn]) -> None:
        self._libraries, self._start_cold, self._machine_code = libraries, start_cold, machine_code()
        # A shared library takes its symbols from those that were loaded before it, so their order counts.
        self._listed = next((each for each in libraries if not each.is_asked_for and each.name in LISTED), None)
        self._output: Any = sys.stdout
        self._itself = self  # so that it is never freed, which would copy the pages of all that it refers to
        for library in reversed(libraries):
            library.hide()
        if libraries:
            sys.meta_path.insert(0, self)

    def hold_output(self) -> None:
        """Call this in a new rank. If it has to start cold, what the imports have printed by then is dropped."""
        if self._listed:
            self._buffering = {name: getattr(sys.stdout, name) for name in ("line_buffering", "write_through")}
            self._output.reconfigure(line_buffering=False, write_through=False)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        for library in self._libraries:
            if spec := getattr(library.modules.get(name), "__spec__", None):
                spec = copy.copy(spec)
                spec.name, spec.loader = name, _Loader(spec.loader, lambda: self._enter(library, name))  # noqa: B023
                return spec  # type: ignore[no-any-return]
        if self._listed and self._listed.modules and is_machine_code(name, path):
            first = self._listed.name
            self._start_cold(f"the machine code of {name} is loaded before {first}; import {first} first")
        return None

    def _enter(self, library: Library, name: str) -> None:
        if library is self._listed and name == library.name and (other := machine_code() - self._machine_code):
            self._start_cold(f"{min(other)} is loaded before {name}; import {name} first")
        del sys.modules[name]
        library.enter(name, self._start_cold)
        if library is self._listed and not library.modules:
            self._output.reconfigure(**self._buffering)
        if not any(each.modules for each in self._libraries) and self in sys.meta_path:
            sys.meta_path.remove(self)
        __import__(name)


class _Loader:
    """An import gives whatever is in sys.modules when `exec_module` has returned."""

    def __init__(self, real: object, enter: Callable[[], None]) -> None:
        self._real, self._enter = real, enter

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        self._enter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def take_printed(stream: int, start: int) -> bytes:
    """Cut off the end of what the parent has printed."""
    sys.stdout.flush()
    sys.stderr.flush()
    text = os.pread(stream, os.fstat(stream).st_size, start)
    os.ftruncate(stream, os.lseek(stream, start, os.SEEK_SET))
    return text


def _file(name: str) -> str:
    return str(getattr(sys.modules.get(name), "__file__", ""))


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def _set_filters(filters: Iterable[Any]) -> None:
    warnings.filters[:] = dict.fromkeys(filters)  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]


def _state_of_torch() -> list[Any]:
    """Return the classes, dictionaries, lists and sets that can be reached from PyTorch's modules."""
    waiting: list[Any] = [vars(each) for name, each in sys.modules.items() if name.partition(".")[0] == "torch"]
    seen: dict[int, Any] = {id(each): None for each in (sys.modules, vars(sys.modules["builtins"]), warnings.filters)}
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        kind, seen[id(each)] = type(each), None
        if kind in (dict, defaultdict, OrderedDict, list, set):
            seen[id(each)] = each
            waiting += each.values() if kind not in (list, set) else each
        elif issubclass(kind, type) and str(each.__module__).startswith("torch"):
            seen[id(each)] = each
            waiting += vars(each).values()
        elif kind.__dictoffset__ and str(kind.__module__).startswith(("torch", "weakref", "_weakrefset")):
            waiting.append(object.__getattribute__(each, "__dict__"))
    return [each for each in seen.values() if each is not None]


def _content(place: Any) -> Any:
    return dict(vars(place)) if isinstance(place, type) else place.copy()


def _same(some: Any, other: Any) -> bool:
    return len(some) == len(other) and all(map(operator.is_, some, other))


def _changes(place: Any, old: Any) -> list[tuple[Any, Any, Any, Any]]:
    """Return (place, key, old value, new value) for each. A list counts as one value, under the key ABSENT."""
    new: Any = vars(place) if isinstance(place, type) else place
    if type(place) is set:
        return [(place, key, *((True, ABSENT) if key in old else (ABSENT, True))) for key in old ^ new]
    if type(place) is list:
        return [] if _same(old, new) else [(place, ABSENT, old, new[:])]
    if _same(old.values(), new.values()):
        return []
    pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in {**old, **new})
    return [(place, key, was, now) for key, was, now in pairs if was is not now]


def _is_at(place: Any, key: Any, value: Any) -> bool:
    if type(place) is list:
        return _same(place, value)
    if type(place) is set:
        return (key in place) == (value is not ABSENT)
    return (vars(place) if isinstance(place, type) else place).get(key, ABSENT) is value


def _put(place: Any, key: Any, value: Any) -> None:
    if isinstance(place, list):
        place[:] = value
    elif type(place) is set:
        (place.remove if value is ABSENT else place.add)(key)
    elif isinstance(place, type):
        type.__delattr__(place, key) if value is ABSENT else type.__setattr__(place, key, value)
    elif value is ABSENT:
        del place[key]
    else:
        place[key] = value
