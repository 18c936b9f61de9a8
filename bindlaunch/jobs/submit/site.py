"""A site's defaults for Slurm, kept in one file apart from the experiments."""

from __future__ import annotations

import os
from collections.abc import Mapping

from bindlaunch.jobs.yamlfile import read_yaml
from bindlaunch.messages import say
from bindlaunch.options.declaration import Given, among, given_by, without
from bindlaunch.options.jobs import SLURM_OPTIONS, Slurm

DEVICE_OPTIONS = given_by(Slurm(gpus="any", gres="any"))  # either replaces both


def site_defaults(env: Mapping[str, str]) -> Given:
    home = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    usual = (os.path.join(folder, "bindlaunch", "site.yaml") for folder in (home, "/etc"))
    path = env.get("BINDLAUNCH_SITE") or next(filter(os.path.exists, usual), None)
    if not path:
        return {}
    file = read_yaml(path, "site file")
    for warning in file.warnings:
        say(warning)
    return file.options(file.sections(["slurm"]).get("slurm"), "slurm", SLURM_OPTIONS)


def layered(*layers: Given) -> Given:
    """Later layers win, except that options which may be repeated add up."""
    given: dict[str, str | bool | tuple[str, ...]] = {}
    for layer in layers:
        if among(layer, DEVICE_OPTIONS):
            given = without(given, DEVICE_OPTIONS)
        for name, typed in layer.items():
            earlier = given.get(name)
            given[name] = (*earlier, *typed) if isinstance(earlier, tuple) and isinstance(typed, tuple) else typed
    return given
