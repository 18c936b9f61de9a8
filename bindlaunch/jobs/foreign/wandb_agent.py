"""What W&B's agent would hand to each run.

W&B knows the types of values, so a parameter holds the value in Python's spelling, or else plain text.
"""

from __future__ import annotations

import ast
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from bindlaunch.jobs.grid import Parameters
from bindlaunch.jobs.jobfile import Dialect
from bindlaunch.jobs.yamlfile import Value
from bindlaunch.options.jobs import NUMBER

PREFIXES = {"args": "--", "args_no_hyphens": "", "args_append_hydra": "+", "args_override_hydra": "++"}
MACROS = (*PREFIXES, "args_no_boolean_flags", "args_no_equals", "args_json", "args_json_file")
JSON_FILE, YAML_FILE = "config.json", "wandb-config.yaml"
OFFLINE_MODES = ("offline", "dryrun", "disabled")
Config = dict[str, Any]


def config(parameters: Parameters, dialect: Dialect) -> Config:
    found: Config = {}
    for name, path in dialect.nested.items():
        inner = found
        for part in path[:-1]:
            inner = inner.setdefault(part, {})
        inner[path[-1]] = _typed(parameters[name])
    return found


def words(command: Sequence[str], values: Config, folder: str) -> list[str]:
    """Spell the macros out."""
    macros = {name: [f"{prefix}{key}={value}" for key, value in values.items()] for name, prefix in PREFIXES.items()}
    macros.update(
        args_no_boolean_flags=[f"--{k}" if v is True else f"--{k}={v}" for k, v in values.items() if v is not False],
        args_no_equals=[word for key, value in values.items() for word in (f"--{key}", str(value))],
        args_json=[json.dumps(values)],
        args_json_file=[os.path.join(folder, JSON_FILE)],
    )
    spelled = {f"${{{name}}}": found for name, found in macros.items()}
    return [word for each in command for word in spelled.get(each, [each])]


def with_arguments(target: Sequence[str]) -> tuple[str, ...]:
    """A command that was typed in place of the file's gets the usual arguments at its end."""
    return (*target, *([] if any(word[2:-1] in MACROS for word in target) else ["${args}"]))


def handover(
    values: Config, folder: str, dialect: Dialect, inherited: Mapping[str, str]
) -> tuple[tuple[tuple[str, str], ...], dict[str, str]]:
    """Return the files from which `wandb.init()` fills `wandb.config`, and the run's variables."""
    path, entries = os.path.join(folder, YAML_FILE), {key: {"value": value} for key, value in values.items()}
    files = (
        (path, yaml.safe_dump({"wandb_version": 1, **entries}, sort_keys=False)),
        (os.path.join(folder, JSON_FILE), json.dumps(values)),
    )
    mode = inherited.get("WANDB_MODE") or "offline"
    env = {"WANDB_SWEEP_PARAM_PATH": path, "WANDB_DIR": folder, "WANDB_MODE": mode, "WANDB_RUN_ID": os.urandom(4).hex()}
    if mode in OFFLINE_MODES:  # a server refuses the runs of a sweep that it does not know
        env["WANDB_SWEEP_ID"] = sweep_id(os.path.dirname(folder))
    if inherited.get("WANDB_SERVICE"):  # that of a parent, which the agent keeps from its runs too
        env["WANDB_SERVICE"] = ""
    return files, {**env, **dialect.env}


def sweep_id(sweep_folder: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.abspath(sweep_folder))).hexdigest()[:8]


def as_parameter(value: object) -> Value:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and _typed(value) == value):
        return value
    return repr(value)


def _typed(value: Value) -> object:
    if not isinstance(value, str) or not re.fullmatch(rf"""(?s){NUMBER}|-?[0-9.e+-]+|[\[{{'"].*""", value):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
