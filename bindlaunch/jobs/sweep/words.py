"""A trial's arguments and variables, with the placeholders filled in."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache

from bindlaunch.environment.placeholders import fill, fill_words, placeholders
from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.foreign import hydra, wandb_agent
from bindlaunch.jobs.grid import Parameters
from bindlaunch.jobs.sweep.arguments import arguments, device_case, expand_home
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.variables import (
    MAX_LENGTH,
    OWN_PLACEHOLDERS,
    PLACEHOLDER,
    Names,
    added_length,
    as_text,
    fill_list,
    fill_text,
    fill_value,
)
from bindlaunch.jobs.yamlfile import Value
from bindlaunch.masking import MASK, SHORTEST_SECRET, masked, masked_words, secret_values
from bindlaunch.policies.plan import RankPlan

HYDRA_FOLDER = "hydra.run.dir"  # by default it is named by the second, so trials would share it


class TrialWords:
    def __init__(self, sweep: Sweep) -> None:
        self._by_device, self._options, self._program = sweep.by_device, sweep.options, sweep.launch.program
        self._dialect, self._home = sweep.dialect, os.path.abspath(sweep.options.running.dir)
        is_hydra = self._options.grid.style == "hydra" or sweep.dialect.origin == "hydra"
        self._names_hydra_folder = is_hydra and not any(HYDRA_FOLDER in word for word in sweep.command)

    def folder(self, trial: Trial) -> str:
        return os.path.join(self._home, trial.id)

    def of(
        self, trial: Trial, start: Sequence[str], rank: RankPlan | None = None, ranks: int = 1, fills_ranks: bool = True
    ) -> list[str]:
        """Return `start` and the trial's arguments."""
        parameters = self._parameters(trial, rank)
        if self._dialect.origin == "wandb":
            return wandb_agent.words(start, wandb_agent.config(parameters, self._dialect), self.folder(trial))
        folder = self._hydra_folder(trial, parameters)
        if self._dialect.origin == "hydra":
            return [*start, *hydra.words(parameters), *folder]
        grid, expands = self._options.grid, self._program.expand
        if self._names_hydra_folder and parameters.get(HYDRA_FOLDER, "") is None:
            parameters = {name: value for name, value in parameters.items() if name != HYDRA_FOLDER}
        words = arguments(parameters, grid.style, grid.booleans)
        if not any("{" in word for word in (*start, *words)):
            return [*start, *words, *folder]
        filled, names = self._filled(trial, parameters)
        words = arguments(filled, grid.style, grid.booleans)
        values = placeholders(rank, ranks) if rank and fills_ranks else {}
        values.update(trial_id=[trial.id], trial_dir=[self.folder(trial)])  # also after $ or within more braces
        first = fill_words(fill_list(start, names), values) if expands else start
        return [*first, *fill_words(words, values), *folder]

    def env(self, trial: Trial, rank: RankPlan | None, ranks: int = 1, fills_ranks: bool = True) -> dict[str, str]:
        """Return the variables of `env` and --env."""
        if not self._program.env:
            return {}
        filled, names = self._filled(trial, self._parameters(trial, rank))
        if self._dialect.origin == "bindlaunch":  # here parameters are filled in with either format
            names = {**{short: filled[name] for name, short in _short_names(filled).items()}, **names}
        values = placeholders(rank, ranks) if rank and fills_ranks else {}
        return {name: expand_home(fill(fill_text(text, names), values)) for name, text in self._program.env}

    def files(self, trial: Trial, inherited: Mapping[str, str]) -> tuple[tuple[tuple[str, str], ...], dict[str, str]]:
        """Return the files that hand the parameters over, and the variables that name them."""
        if self._dialect.origin != "wandb":
            return (), {}
        values = wandb_agent.config(trial.parameters, self._dialect)
        return wandb_agent.handover(values, self.folder(trial), self._dialect, inherited)

    def _parameters(self, trial: Trial, rank: RankPlan | None) -> Parameters:
        if not (rank and self._by_device):
            return trial.parameters
        model = rank.devices[0].model if rank.devices else None
        return {**trial.parameters, **device_case(self._by_device, model, bool(rank.devices))}

    def _hydra_folder(self, trial: Trial, parameters: Parameters) -> list[str]:
        if not self._names_hydra_folder or any(name.endswith(HYDRA_FOLDER) for name in parameters):
            return []
        return arguments({HYDRA_FOLDER: os.path.join(self.folder(trial), "hydra")}, "hydra", "value")

    def _filled(self, trial: Trial, parameters: Parameters) -> tuple[Parameters, Names]:
        """Return the final parameters, and all that a placeholder may name. Each may use those before it in full."""
        usable = _short_names(parameters) if self._dialect.fills_parameters else {}
        names = {short: parameters[name] for name, short in usable.items()}
        names.update(trial_id=trial.id, trial_dir=self.folder(trial))
        filled = {}
        for name, value in parameters.items():
            names.pop(usable.get(name, ""), None)  # its own name is text
            if added_length(value, names) > MAX_LENGTH:
                raise InputError(f"its placeholders make {excerpt(name)} too long", remedy="pass it in a file")
            filled[name] = fill_value(value, names)
            if name in usable:
                names[usable[name]] = filled[name]
        return filled, names


class Masks:
    """The secrets that a sweep's commands and variables may hold. What an axis lists is there to be shown."""

    def __init__(self, sweep: Sweep) -> None:
        env, self._axes = dict(sweep.launch.program.env), sweep.axes
        cases = (*sweep.by_device.values(), sweep.recipe.defaults)
        words = [*sweep.command, *(f"{name}={as_text(value)}" for case in cases for name, value in case.items())]
        text = " ".join([*words, *env.values()])

        def secrets(own: Sequence[str]) -> list[str]:
            found = (value for value in secret_values({**os.environ, **env}, own, words) if value in text)
            pieces = {piece for value in found for piece in PLACEHOLDER.split(value)[::2]}
            return sorted((piece for piece in pieces if len(piece) >= SHORTEST_SECRET), key=len, reverse=True)

        self.named_secrets = secrets([])  # a printed script keeps the other variables, so that it runs
        self.secrets = secrets([name for name in env if not PLACEHOLDER.search(env[name])])
        self.command = masked_words(sweep.command, self.secrets)
        self.variables = list(env)
        self.derived_variables = [name for name in env if not PLACEHOLDER.sub("", env[name]).strip("-_./")]
        self._shown = cache(self._masked)

    def trial(self, trial: Trial) -> Trial:
        shown = {name: self._shown(name, value) for name, value in trial.parameters.items() if name not in self._axes}
        return trial._replace(parameters={**trial.parameters, **shown})

    def _masked(self, name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(masked(name, word) for word in masked_words(value, self.secrets))
        return masked(name, without_secrets([value], self.secrets)[0]) if isinstance(value, str) else value


def without_secrets(words: Sequence[str], secrets: Sequence[str]) -> list[str]:
    """Mask a command that is printed to be run, in which `--max_token 512` must stay."""
    for secret in secrets:
        words = [word.replace(secret, MASK) for word in words]
    return list(words)


def _short_names(parameters: Parameters) -> dict[str, str]:
    """Return each parameter's name in a placeholder, unless that is one of ours."""
    short = {name: name.lstrip("-") for name in parameters}
    return {name: each for name, each in short.items() if f"{{{each}}}" not in OWN_PLACEHOLDERS}
