"""Trials that span nodes. Each is one step of the allocation, which the sweep starts from the batch script."""

from __future__ import annotations

import os

from bindlaunch.context.model import DEFAULT_PORT
from bindlaunch.environment.user import as_options
from bindlaunch.jobs.sweep.arguments import expand_home
from bindlaunch.jobs.sweep.description import Sweep, Trial
from bindlaunch.jobs.sweep.placing import Placer
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import FAILURE_FILE, Supervision
from bindlaunch.planning.host import Host
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan_side_by_side
from bindlaunch.policies.plan import Plan, Variables
from bindlaunch.policies.slots import Packing, Slot
from bindlaunch.slurm import client
from bindlaunch.topology.model import Topology

STEP_SLACK_S = 10.0


class StepPlacer(Placer):
    """The one rank here is srun. The launchers that it starts place the real ones."""

    def __init__(self, sweep: Sweep, topology: Topology) -> None:
        inner = sweep.launch.supervision
        # The devices are those of this, the first node. They choose among the device parameters, and must be there.
        placement = Placement(cpu="off", mem="off", devices_per_rank=sweep.launch.placement.devices_per_rank)
        outer = LaunchOptions(
            placement,
            sweep.launch.machine,
            supervision=Supervision(
                grace=inner.grace_s + STEP_SLACK_S,
                signals_to_handle=inner.signals_to_handle,
                give_up_on=inner.give_up_on,
            ),
        )
        super().__init__(sweep, plan_side_by_side(observe(outer, sweep.step[:1], Host(topology)), Packing(1)))
        self._sweep = sweep

    def plan(self, trial: Trial, slot: Slot, port: int = DEFAULT_PORT) -> Plan:
        plan, words = super().plan(trial, slot, port), self._words
        (rank,) = plan.ranks
        env = {
            name: value
            for name, value in rank.env.items()
            if name.startswith(("BINDLAUNCH_TRIAL", "BINDLAUNCH_METRICS", "WANDB_"))
        }
        env[FAILURE_FILE] = os.path.join(words.folder(trial), f"failure.{os.urandom(4).hex()}")
        command = words.of(trial, self._sweep.command, rank, fills_ranks=False)
        command, own = self._with_callback(command, words.env(trial, rank, fills_ranks=False))
        options, carriers = as_options(own)
        argv = (*self._sweep.step, *options, "--", *map(expand_home, command))
        return plan._replace(ranks=(rank._replace(argv=argv, env=Variables({**env, **carriers})),))

    def stop(self, supervisor: int) -> None:
        client.signal_steps(client.own_job(), "TERM")
