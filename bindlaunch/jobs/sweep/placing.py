"""From a trial and a free slot to a Plan."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from bindlaunch.ascend.hccl import base_port_variable
from bindlaunch.context.model import DEFAULT_PORT, Job
from bindlaunch.errors import InputError
from bindlaunch.jobs.sweep.arguments import NO_DEVICE, OTHER_DEVICES, arguments, at_home, device_case, shell_line
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.grid import Parameters
from bindlaunch.launch.process.binding import feasible
from bindlaunch.messages import say
from bindlaunch.notes import Notes
from bindlaunch.planning.observe import read_topology
from bindlaunch.planning.request import Options, placement_from
from bindlaunch.planning.target import command_from, is_script
from bindlaunch.policies.environment import fill_words, placeholders
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.policies.planner import finish
from bindlaunch.policies.slots import Packing, Slot, plan_slots
from bindlaunch.topology.model import Device

METRICS_FILE = "metrics.json"
RANK_PLACEHOLDERS = ("{rank}", "{local_rank}", "{world_size}", "{device_id}", "{device_ids}", "{cores}")


class Placer:
    def __init__(self, sweep: Sweep, to_launch: bool) -> None:
        self._sweep, self._options, self._env = sweep, sweep.options, dict(os.environ)
        options, notes = self._options, Notes()
        self._topology, placement = read_topology(options, self._env, to_launch), placement_from(options)
        if sweep.axes and not placement.nproc_per_node:  # with no axes it is one run, whose lone rank has every device
            placement = placement._replace(nproc_per_node=1)
        self._placement = placement
        self._command = command_from([at_home(word) for word in sweep.command], options, self._env, to_launch)
        packing = Packing(sweep.count, options.get("trials_per_device"), options.get("parallel"))
        self.slots = plan_slots(self._topology, placement, packing, self._env, notes)
        _note_surprises(sweep, self.slots[0][0].devices, self._env, notes)
        ranks = tuple(rank for slot in self.slots for rank in slot)
        whole = Plan(ranks, len(ranks), binder=placement.binder, messages=(*self._topology.messages, *notes))
        self.whole = feasible(whole, placement.mem is not None) if to_launch else whole
        width = len(self.slots[0])
        self.slots = [list(self.whole.ranks[start : start + width]) for start in range(0, len(ranks), width)]

    def plan(self, trial: Trial, slot: Slot, port: int = DEFAULT_PORT) -> Plan:
        folder = os.path.abspath(os.path.join(self._options["dir"], trial.id))
        variables = {
            "BINDLAUNCH_TRIAL_ID": trial.id,
            "BINDLAUNCH_TRIAL_DIR": folder,
            "BINDLAUNCH_METRICS": os.path.join(folder, self._options.get("metrics_file", METRICS_FILE)),
        }
        if npus := [device.physical_id or 0 for rank in slot for device in rank.devices if device.vendor == "ascend"]:
            variables.update(base_port_variable(min(npus), self._env))
        job = Job(tuple(range(len(slot))), len(slot), master_port=port, run_id=trial.id, env=tuple(variables.items()))
        plan = finish(
            self._topology, self._placement, job, self._command._replace(arguments=()), slot, self._env, Notes()
        )
        ranks = []
        for rank in plan.ranks:
            words = trial_words(self._sweep, self._options, self._command.arguments, trial, rank, len(slot))
            ranks.append(rank._replace(argv=(*rank.argv, *map(at_home, words))))
        return plan._replace(ranks=tuple(ranks), messages=self.whole.messages)


def _note_surprises(sweep: Sweep, devices: Sequence[Device], env: Mapping[str, str], notes: Notes) -> None:
    cases, model = sweep.by_device, devices[0].model if devices else None
    fits = model and (device_case(cases, model, True) or OTHER_DEVICES in cases)
    if not devices and cases:
        used = f"the device parameters of `{NO_DEVICE}`" if NO_DEVICE in cases else "no device parameters"
        notes.warn(f"no accelerator can be used, so the trials run on CPUs, with {used}")
    elif not devices and env.get("SLURM_GPUS_ON_NODE"):
        notes.warn("Slurm has granted GPUs, but none can be used here", remedy="see `bindlaunch topo`")
    elif cases.keys() - {NO_DEVICE, OTHER_DEVICES} and not fits:
        name = model or "unknown"
        notes.warn(f"no case of device_parameters fits the model ({name})", remedy=f"using `{OTHER_DEVICES}`, if any")
    if env.get("RANK_TABLE_FILE") and any(device.vendor == "ascend" for device in devices):
        notes.warn("the trials inherit a RANK_TABLE_FILE that does not describe their slots", remedy="unset it")


def trial_words(
    sweep: Sweep, options: Options, start: Sequence[str], trial: Trial, rank: RankPlan | None, ranks: int
) -> list[str]:
    """Return `start` and the trial's arguments, with the placeholders filled in."""
    parameters: Parameters = trial.parameters
    if rank and sweep.by_device:
        model = rank.devices[0].model if rank.devices else None
        parameters = {**parameters, **device_case(sweep.by_device, model, bool(rank.devices))}
    words = arguments(parameters, options.get("style", "space"), options.get("booleans", "flag"))
    if not any("{" in word for word in (*start, *words)):
        return [*start, *words]
    values = {"trial_id": [trial.id], "trial_dir": [os.path.abspath(os.path.join(options["dir"], trial.id))]}
    values.update(placeholders(rank, ranks) if rank else {})
    return [*(fill_words(start, values) if "expand" in options else start), *fill_words(words, values)]


def command_lines(sweep: Sweep, shell_start: str | None = None) -> Iterator[str]:
    """Yield each trial's command as typed. What depends on the machine is filled in for its first slot."""
    options, slot = sweep.options, None
    if not (sweep.command or shell_start):
        raise no_command()
    start = () if shell_start else (*_python_for(sweep.command[0], options), *sweep.command)
    for trial in sweep.trials():
        words = [] if slot or sweep.by_device else trial_words(sweep, options, start, trial, None, 1)
        if not words or any("{" in word and any(name in word for name in RANK_PLACEHOLDERS) for word in words):
            slot = slot or _first_slot(sweep)
            words = trial_words(sweep, options, start, trial, slot[0], len(slot))
        yield " ".join(filter(None, (shell_start, shell_line(words))))


def _python_for(first_word: str, options: Options) -> tuple[str, ...]:
    return ("python", "-m") if "module" in options else ("python",) if is_script(first_word, options) else ()


def _first_slot(sweep: Sweep) -> Slot:
    placer = Placer(sweep, to_launch=False)
    for warning in placer.whole.warnings:
        say(warning)
    return placer.slots[0]


def no_command() -> InputError:
    return InputError("there is nothing to run", remedy="put `command:` in the file, or the program after `--`")
