"""Hydra's multirun, and the searches of its Optuna sweeper. A value reaches the program as it was written."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Optional

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.axes import MAX_STEPS
from bindlaunch.jobs.grid import Axis, Parameters, Span
from bindlaunch.jobs.jobfile import Dialect, JobFile
from bindlaunch.jobs.variables import as_text
from bindlaunch.jobs.yamlfile import MAX_FILE_MIB, MAX_MERGE_DEPTH, Value, YamlFile, read_yaml
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import Given, as_given
from bindlaunch.options.jobs import MAX_TRIALS, NUMBER, SWEEP_OPTIONS
from bindlaunch.userfile import read_text

MULTIRUN = ("-m", "--multirun")
OVERRIDE = re.compile(r"(\+{0,2}[\w$][\w$./@-]*|~[\w$][\w$./@-]*(?==|\Z))(?:=(.*))?", re.DOTALL)
TOKEN = re.compile(r"""\\.|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
SWEEPING = ("glob", "sort", "shuffle", "tag", "extend_list")
SEARCH_KEYS = (
    "n_trials", "direction", "sampler", "sampler._target_", "sampler.seed", "sampler.n_startup_trials",
    "study_name", "n_jobs",  # the folder and the slots take their place
)  # fmt: skip
USUAL_TRIALS = 20
MAX_SCRIPT_LENGTH = 1 << 22
RETURN_VALUE = "return_value"
CALLBACK = "+hydra.callbacks.bindlaunch._target_=bindlaunch_hydra.SaveReturnValue"
CALLBACK_PATH = os.path.join(os.path.dirname(__file__), "hydra_path")
Entries = dict[str, tuple[Optional[str], str]]  # each key's text, and where that stands


def own_options(command: Sequence[str]) -> list[int]:
    """Return the places of the program's -m or --multirun. The -m of `python -m` is not one."""
    script = next((n for n, word in enumerate(command) if not re.fullmatch(r"(.*/)?python[0-9.]*|-.*", word)), 0)
    return [place for place, word in enumerate(command) if word in MULTIRUN and place > script]


def main_config(command: Sequence[str]) -> str | None:
    """Return the config that the program's `@hydra.main` names, as far as its text and its options tell."""
    script = next((word for word in reversed(command) if word.endswith(".py") and os.path.isfile(word)), "")
    call = None
    with contextlib.suppress(OSError), open(script, errors="replace") as file:
        call = re.search(r"hydra\.main\(([^)]*)", file.read(MAX_SCRIPT_LENGTH))
    if not call:
        return None
    found = dict(re.findall(r"""config_([pn])\w+ *= *["']([^"']*)""", call[1]))
    found.update(re.findall(r" -(?:c|-config-)([pn])\w*[= ](\S+)", " ".join(command)))
    name = found.get("n", "config").removesuffix(".yaml") + ".yaml"
    return os.path.normpath(os.path.join(os.path.dirname(script), found.get("p", "."), name))


def read_overrides(command: Sequence[str], config: YamlFile | None = None) -> JobFile:
    """`config` has `hydra.sweeper`, over which the command's overrides win."""
    words, dropped, listed = [], own_options(command), 0
    overrides: Entries = {}
    script = max((place for place, word in enumerate(command) if word.endswith(".py") and "=" not in word), default=0)
    for place, word in enumerate(command):
        found = OVERRIDE.fullmatch(word)
        if found and place > script and (found[2] is not None or word[0] == "~"):
            overrides[found[1]] = (found[2], excerpt(word))
        elif place not in dropped:
            words.append(word)
    path = config.path if config else next((word for word in reversed(words) if word.endswith(".py")), "multirun")
    typed = {key: overrides.pop(key) for key in list(overrides) if re.match(r"\+*hydra[./]sweeper\b", key)}
    settings = {re.sub(r"^\+*hydra[./]sweeper[./]?", "", key): entry for key, entry in typed.items()}
    config = config or _config_of_search(command, overrides, bool(settings))
    params, axes, own, defaults = _from_config(config) if config else ({}, {}, {}, {})
    settings, notes = {**own, **settings}, Notes(*config.warnings) if config else Notes()
    if config and not (params or axes or (_is_search(settings) and overrides)):
        raise InputError(
            f"{config.path} has no hydra.sweeper.params", remedy="use --multirun, with the overrides after TARGET"
        )
    options = _search(settings, notes)
    includes_stop = bool(options) and "grid" not in _sampler(settings)
    for key, (text, origin) in {**params, **overrides}.items():
        if re.match(r"\+*hydra[./](launcher|sweeper|sweep|mode)\b", key):
            raise InputError(f"{origin}: {key} is not supported, as bindlaunch runs the sweep", remedy="remove it")
        axis = axes[key] = (True,) if text is None else _axis(text, origin, includes_stop)
        if type(axis) is tuple and len(axis) == 1:
            defaults[key] = axes.pop(key)[0]  # type: ignore[assignment]
        listed += len(axis) if type(axis) is tuple else 0
        if listed > MAX_TRIALS:
            raise InputError(f"{origin}: the overrides list more than {MAX_TRIALS} values", remedy="use interval()")
    return JobFile(path, tuple(words), axes, defaults, sweep=options, warnings=tuple(notes), dialect=Dialect("hydra"))


def words(parameters: Parameters) -> list[str]:
    return [name if value is True else f"{name}={value}" for name, value in parameters.items()]


def _config_of_search(command: Sequence[str], overrides: Entries, is_search: bool) -> YamlFile | None:
    """Find the config of a search: the program's main one, or one that an override selects from a group."""
    if not (main := main_config(command)):
        return None
    chosen = (f"{os.path.dirname(main) or '.'}/{key.lstrip('+')}/{text}.yaml" for key, (text, _) in overrides.items())
    for path in filter(os.path.isfile, (*chosen, main)):
        if "sweeper" in read_text(path, "config", MAX_FILE_MIB):
            params, _, settings, _ = _from_config(file := read_yaml(path, "config"))
            if _is_search(settings) or (is_search and params):
                return file
    return None


def _from_config(file: YamlFile) -> tuple[Entries, dict[str, Axis], Entries, dict[str, Value]]:
    """Return the sweeper's `params`, the axes of its older `search_space`, its other settings, and our overrides."""

    def section(pairs: Mapping[str, tuple[Node, Node]], key: str) -> dict[str, tuple[Node, Node]]:
        return file.pairs(pairs[key][1], key) if key in pairs else {}

    def entry(name: str, node: Node) -> tuple[str | None, str]:
        value = file.value(node, name)
        text = node.value if isinstance(node, ScalarNode) else as_text(value)
        return None if value is None else text, f"{file.path}, line {node.start_mark.line + 1}: {name}"

    top = file.pairs(file.root, "the file")
    sweeper = section(hydra := section(top, "hydra"), "sweeper")
    params: Entries = {}
    for key, (_, node) in section(sweeper, "params").items():
        if file.scalar(node, key) is None and not node.value:
            file.fail(node, f"{excerpt(key)} has no values", remedy="give it some, or remove it")
        params[key] = (as_text(file.scalar(node, key)) if type(node.value) is list else node.value, entry(key, node)[1])
    space = {} if params else section(sweeper, "search_space")
    axes = {key: _of_search_space(file, key, node) for key, (_, node) in space.items()}
    settings: Entries = {}
    for item in top["defaults"][1].value if "defaults" in top and isinstance(top["defaults"][1], SequenceNode) else ():
        for key, (_, node) in (file.pairs(item, "defaults") if isinstance(item, MappingNode) else {}).items():
            if found := re.search(r"\bhydra/sweeper/?(.*)", key):
                settings[found[1]] = entry(key, node)
    for name in sweeper.keys() - {"params", "search_space"}:
        is_nested = isinstance(sweeper[name][1], MappingNode)
        nodes = {f"{name}.{key}": pair for key, pair in section(sweeper, name).items()} if is_nested else None
        for key, (_, node) in (nodes or {name: sweeper[name]}).items():
            settings[key] = entry(f"hydra.sweeper.{key}", node) if not isinstance(node, MappingNode) else (None, key)
    return params, axes, settings, {"hydra.mode": "RUN"} if "mode" in hydra else {}


def _of_search_space(file: YamlFile, name: str, node: Node) -> Axis:
    form = {key: value for key, (_, value) in file.pairs(node, name).items()}
    kind, origin = file.scalar(form["type"], "type") if "type" in form else None, f"{file.path}: {name}"
    if kind == "categorical" and isinstance(choices := file.value(form.get("choices", node), "choices"), tuple):
        return _choices(choices or [""], origin)
    if kind not in ("int", "float") or not form.keys() >= {"low", "high"}:
        file.fail(
            node, f"{excerpt(name)} needs `type: int` or `float` with low and high, or `categorical` with choices"
        )
    ends = ",".join(file.number(form[key], key) for key in ("low", "high"))
    text = f"int(interval({ends}))" if kind == "int" else f"interval({ends})"
    if "log" in form and file.scalar(form["log"], "log") is True:
        return _axis(f"tag(log,{text})", origin)
    step = "step" in form and file.scalar(form["step"], "step") and file.number(form["step"], "step")
    return _axis(f"range({ends},{step})" if step else text, origin, includes_stop=True)


def _is_search(settings: Entries) -> bool:
    """Say whether the settings are those of Optuna's sweeper. Its name stands under the empty key."""
    name = settings.get("", settings.get("_target_", ("", "")))[0]
    return "optuna" in name.lower() if name else bool(settings.keys() & {"n_trials", "direction"})


def _sampler(settings: Entries) -> str:
    return (settings.get("sampler._target_", settings.get("sampler", ("", "")))[0] or "tpe").lower()


def _search(settings: Entries, notes: Notes) -> Given:
    """Return our options for the search of Optuna's sweeper, or nothing for Hydra's own grid."""
    texts = {key: text for key, (text, _) in settings.items() if text not in (None, "null")}
    is_search = _is_search(settings)
    for key in sorted(texts.keys() - {*SEARCH_KEYS * is_search, "", "_target_"}):
        if key == "custom_search_space":
            raise InputError(f"{settings[key][1]} is code that only Hydra's sweeper can run", remedy="use `params`")
        notes.warn(f"{settings[key][1]} has no effect, as bindlaunch runs the sweep")
    if not is_search:
        for key in texts.keys() & {"", "_target_"}:
            if "basic" not in str(texts[key]).lower():
                raise InputError(f"{settings[key][1]}: this sweeper is not supported", remedy="use Optuna's, or none")
        return {}
    sampler, directions = _sampler(settings), re.findall(r"\w+", texts.get("direction") or "minimize")
    if not directions or set(directions) - {"minimize", "maximize"}:
        raise InputError(f"{settings['direction'][1]} must be minimize or maximize")
    if not re.search(r"\b(tpe|random|grid)", sampler):
        notes.warn(f"the sampler {excerpt(sampler)} is not supported", remedy="searching with TPE")
    names = [f"{RETURN_VALUE}.{n}" for n in range(len(directions))] if directions[1:] else [RETURN_VALUE]
    if directions[1:]:
        notes.warn("of several directions, the first guides the search and says which trial is best")
    options = {
        "search_type": "random" if "random" in sampler or "grid" in sampler else "bayes",  # a grid in random order
        "trials": texts.get("n_trials", USUAL_TRIALS),
        "goal": [f"{name}={direction[:3]}" for name, direction in zip(names, directions)],
        "seed": texts.get("sampler.seed"),
        "random_starts": texts.get("sampler.n_startup_trials"),
    }
    return as_given(options, SWEEP_OPTIONS)


def _axis(text: str, origin: str, includes_stop: bool = False) -> Axis:
    items, call = _items(text, origin), re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text, re.DOTALL)
    if len(items) > 1 or not call:
        return _choices(items, origin) if len(items) > 1 else (text,)
    name, inner = call[1], _items(call[2], origin)
    if name == "choice":
        return _choices(inner, origin)
    if name == "range":
        numbers = _numbers(inner, ("start", "stop", "step") if len(inner) > 1 else ("stop",), origin)
        return _range(numbers, origin, includes_stop)
    if name == "interval":
        ends = _numbers(inner, ("start", "end"), origin)
        if len(ends) != 2 or ends["start"] > ends["end"]:
            raise InputError(f"{origin}: an interval needs a start and a higher end")
        return Span(ends["start"], ends["end"], None, False, False, origin)
    is_log = name == "tag" and inner[:-1] == ["log"]
    if (is_log or (name == "int" and len(inner) == 1)) and isinstance(span := _axis(inner[-1], origin), Span):
        if is_log and span.low <= 0:
            raise InputError(f"{origin}: a logarithmic interval must start above 0")
        return span._replace(log=True) if is_log else span._replace(whole=True)
    if name in SWEEPING or len(inner) > 1 or re.search(r"\b(range|choice|interval)\(", call[2]):
        raise InputError(f"{origin}: {name}() is not supported here", remedy="list the values, or use range()")
    return (text,)


def _items(text: str, origin: str) -> list[str]:
    """Split at the commas outside of quotes and brackets."""
    items: list[list[str]] = [[]]
    depth = 0
    unpaired = InputError(f"{origin}: a quote or bracket is not closed", remedy="close it, or put \\ before it")
    for token in TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if not 0 <= depth <= MAX_MERGE_DEPTH or token in ("'", '"'):
            raise unpaired
        if token == "," and not depth:
            items.append([])
        else:
            items[-1].append(token)
    if depth:
        raise unpaired
    return ["".join(item).strip() for item in items]


def _choices(items: Sequence[str], origin: str) -> tuple[str, ...]:
    if not all(items):
        raise InputError(
            f"{origin}: a value is missing", remedy="put no space after a comma, or write '' for an empty text"
        )
    return tuple(dict.fromkeys(items))


def _numbers(items: Sequence[str], names: Sequence[str], origin: str) -> dict[str, Decimal]:
    numbers = {}
    for place, item in enumerate(items):
        name, _, text = (part.strip() for part in item.replace("_", "").rpartition("="))
        if place >= len(names) or (name or names[place]) not in names or not re.fullmatch(NUMBER, text):
            raise InputError(f"{origin}: {excerpt(item)} is not a number for {', '.join(names)}")
        numbers[name or names[place]] = Decimal(text) if text.lstrip("+-").isdigit() else Decimal(repr(float(text)))
    return numbers


def _range(numbers: dict[str, Decimal], origin: str, includes_stop: bool) -> Axis:
    """Optuna's sweeper takes a range's stop too, where Hydra's own leaves it out."""
    start, stop, step = {"start": Decimal(0), "stop": Decimal(0), "step": Decimal(1), **numbers}.values()
    if includes_stop and step > 0 and 0 <= (stop - start) / step < MAX_STEPS:
        return Span(start, stop, step, False, False, origin)
    count = math.ceil((stop - start) / step) if step else 0
    if not 0 < count <= MAX_TRIALS:
        raise InputError(f"{origin}: the range must have 1 to {MAX_TRIALS} values", remedy="it leaves its stop out")
    kind = int if all(str(number).lstrip("-").isdigit() for number in numbers.values()) else float
    return tuple(repr(kind(start + place * step)) for place in range(count))
