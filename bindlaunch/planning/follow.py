"""`--follow`: the planned ranks are only places, and one process is started that has them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bindlaunch.context.model import Job
from bindlaunch.environment.providers import OF_A_WORKER, variables
from bindlaunch.environment.subject import Subject
from bindlaunch.errors import InputError
from bindlaunch.notes import Notes
from bindlaunch.options.declaration import with_defaults
from bindlaunch.options.launch import LaunchOptions, Nodes, Program
from bindlaunch.options.placement import Placement
from bindlaunch.planning.host import Role
from bindlaunch.policies.plan import Following, Memory, Plan, RankPlan
from bindlaunch.python_line import python_line
from bindlaunch.topology.model import Topology

LAUNCHERS = ("torchrun", "deepspeed", "ds", "accelerate-launch")
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")


def is_a_launcher(words: Sequence[str], options: LaunchOptions) -> bool:
    if options.program.module:
        words = ["-m", *words]
    elif line := python_line(words):
        words = [*line.program, *line.arguments]
    first, second = (*words, "", "")[:2]
    name = first.rpartition("/")[2]
    if first == "-m":
        return second in LAUNCHER_MODULES
    return name in LAUNCHERS or (name, second) == ("accelerate", "launch")


def with_follow(options: LaunchOptions, words: Sequence[str], role: Role) -> LaunchOptions:
    """A worker is expected for each device, and the target looks after its job's other nodes itself."""
    if not (options.program.follow or is_a_launcher(words, options)):
        return options
    _refuse_what_is_for_ranks(options)
    is_alone = not (options.nodes.nnodes or options.nodes.hostfile)
    implied = LaunchOptions(
        placement=Placement(nproc_per_node="auto" if role == "node" else None),
        program=Program(follow=True),
        nodes=Nodes(standalone=is_alone),
    )
    return with_defaults(options, implied)


def _refuse_what_is_for_ranks(options: LaunchOptions) -> None:
    program = options.program
    given = {
        "--local-rank-arg": program.local_rank_arg,
        f"--framework {program.framework}": program.framework not in (None, "pytorch"),
        "--msrun": options.ascend.msrun,
    }
    if option := next(filter(given.get, given), None):
        raise InputError(
            f"{option} is for ranks that bindlaunch starts, and this target starts its own", remedy="leave it out"
        )


def as_workers(plan: Plan, options: LaunchOptions, topology: Topology, job: Job, inherited: Mapping[str, str]) -> Plan:
    """Turn a plan's placed ranks into the places of workers."""
    notes = Notes(*plan.messages)
    workers = tuple(
        rank._replace(env=variables(Subject(rank, job, options, topology, inherited, notes), OF_A_WORKER))
        for rank in plan.ranks
    )
    target, area = _merged(workers, topology)
    notes.remark("the target is started once, and each worker that it starts gets the place of its device or number")
    return plan._replace(ranks=(target,), following=Following(workers, area, options), messages=tuple(notes))


def _merged(workers: Sequence[RankPlan], topology: Topology) -> tuple[RankPlan, Topology]:
    """Return the target's own place, and the part of the machine that is its workers', numbered as they see it."""
    devices = tuple(dict.fromkeys(device for worker in workers for device in worker.devices))
    visible = tuple(dict.fromkeys(device for worker in workers for device in worker.visible_devices))
    cpus = frozenset(cpu for worker in workers for cpu in worker.cpus)
    ids = tuple(visible.index(each) if visible else each.index for each in devices)
    target = workers[0]._replace(
        cpus=tuple(sorted(cpus)),
        memory=Memory(),
        devices=devices,
        device_ids=ids or (0,),
        visible_devices=visible,
        nics=(),
        cores=sum(worker.cores for worker in workers),
        threads=None,
        reason="it starts the workers",
    )
    seen = tuple(device._replace(index=index) for device, index in zip(devices, ids))
    return target, topology._replace(grant=topology.grant._replace(cpus=cpus), devices=seen)
