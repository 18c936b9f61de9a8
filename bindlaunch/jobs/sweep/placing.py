"""From a trial and a free slot to a Plan."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence

from bindlaunch.ascend.hccl import npus
from bindlaunch.context.model import DEFAULT_PORT, Master, TrialPlace
from bindlaunch.jobs.foreign import hydra
from bindlaunch.jobs.sweep.arguments import NO_DEVICE, OTHER_DEVICES, device_case, expand_home
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.words import Masks, TrialWords
from bindlaunch.notes import Notes
from bindlaunch.planning.host import Host, linked
from bindlaunch.planning.launch import Launch, followed, with_commands
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan_side_by_side
from bindlaunch.policies.plan import Plan, RankPlan, Variables
from bindlaunch.policies.slots import Packing, Slot
from bindlaunch.topology.model import Device, Topology


def plan_sweep(sweep: Sweep, topology: Topology) -> Launch:
    """Plan the ranks of all slots. Trials are jobs of their own, whatever job the sweep itself is part of."""
    options, running = sweep.launch, sweep.options.running
    if sweep.axes and not options.placement.nproc_per_node:  # with no axes, the one run's lone rank has every device
        options = options._replace(placement=options.placement._replace(nproc_per_node=1))
    if options.placement.nproc_per_node not in (None, 1) or options.placement.devices_per_rank:
        topology = linked(topology, options.machine)
    observed = observe(options, [expand_home(word) for word in sweep.command], Host(topology))
    launch = plan_side_by_side(observed, Packing(sweep.count, running.trials_per_device, running.parallel))
    notes = Notes(*launch.plan.messages)
    _note_surprises(sweep, launch.plan.ranks[0].devices, observed.env, notes)
    return launch._replace(plan=launch.plan._replace(messages=tuple(notes)))


class Placer:
    def __init__(self, sweep: Sweep, launch: Launch) -> None:
        self._words, self._options, self._job, self.whole = TrialWords(sweep), sweep.options, launch.job, launch.plan
        goals = (name.partition(".")[0] for name, _ in sweep.options.results.goal)
        self._needs_callback = hydra.RETURN_VALUE in goals and "hydra" in (
            sweep.dialect.origin,
            sweep.options.grid.style,
        )
        self._shown_variables = Masks(sweep).derived_variables
        # The arguments are added for each trial, as they hold its placeholders too.
        self._arguments = launch.observed.target.arguments
        self._observed = launch.observed._replace(target=launch.observed.target._replace(arguments=()))
        width, ranks = len(launch.job.ranks), launch.plan.ranks
        self.slots: list[Slot] = [list(ranks[start : start + width]) for start in range(0, len(ranks), width)]
        supervision, is_followed = launch.observed.options.supervision, launch.observed.options.program.follow
        self.supervision = supervision._replace(
            output=supervision.output._replace(label=supervision.output.label or (width > 1 and not is_followed))
        )

    def plan(self, trial: Trial, slot: Slot, port: int = DEFAULT_PORT) -> Plan:
        folder = self._words.folder(trial)
        job = self._job._replace(
            master=Master(port=port),
            devices=tuple(device for rank in slot for device in rank.devices),
            trial=TrialPlace(trial.id, folder, os.path.join(folder, self._options.results.metrics_file)),
        )
        numbered = tuple(rank._replace(rank=rank.local_rank) for rank in slot)
        placed = followed(self.whole._replace(ranks=numbered), self._observed, job)
        plan, ranks = with_commands(placed, self._observed, job), []
        files, told = self._words.files(trial, {**self._observed.env, **dict(self._observed.options.program.env)})
        if plan.following and "PET_MASTER_PORT" not in self._observed.env:  # or each trial's torchrun takes the same
            told["PET_MASTER_PORT"] = str(port)
        for rank in plan.ranks:
            words = self._words.of(trial, self._arguments, rank, len(slot))
            env = {**told, **rank.env, **self._words.env(trial, rank, len(slot))}
            words, env = self._with_callback(words, env)
            argv, own = (*rank.argv, *map(expand_home, words)), self._own(rank)
            ranks.append(rank._replace(argv=argv, env=Variables(env), own=own))
        return plan._replace(ranks=tuple(ranks), files=files)

    def _with_callback(self, words: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Have Hydra tell what its task returns, if that is a goal."""
        if not self._needs_callback:
            return words, env
        paths = (env.get("PYTHONPATH", self._observed.env.get("PYTHONPATH")), hydra.CALLBACK_PATH)
        return [*words, hydra.CALLBACK], {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def _own(self, rank: RankPlan) -> tuple[str, ...]:
        return tuple(name for name in rank.own if name not in self._shown_variables)

    def stop(self, supervisor: int) -> None:
        os.kill(supervisor, signal.SIGTERM)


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
    if env.get("RANK_TABLE_FILE") and npus(devices):
        notes.warn("the trials inherit a RANK_TABLE_FILE that does not describe their slots", remedy="unset it")
