"""Ask Slurm about nodes and jobs, submit a script, and start or signal a job's steps."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import LaunchError

JOB_ID = r"[0-9]{1,10}(_[0-9]{1,10})?"  # with the index of an array's element
LISTED_JOB = r"([0-9]{1,10})\|([A-Z_]+)[^|]*\|([0-9]{1,9})[^|]*\|([^\0]*)"  # sacct says CANCELLED by 1000
LIMIT_S = 30
DEAD = r"\bDOWN|NOT_RESPONDING|\*"  # in a node's state
UNUSABLE = rf"{DEAD}|DRAIN|FAIL|FUTURE|INVAL|MAINT|RESERVED"
CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
# These would add to what a script asks for. The others can only replace a directive, and options outrank them.
ADDING_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_GRES", "SBATCH_GPUS", "SBATCH_WAIT")
# Within a job, Slurm's other variables describe that job, and the new job's srun would take them for options.
SITE_VARIABLES = (
    "SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE", "SLURM_EXPORT_ENV", "SLURM_EXIT_",
    "SLURM_TIME_FORMAT",
)  # fmt: skip


class UnknownJobError(LaunchError):
    """Slurm shows no such job of this user's."""


class Job(NamedTuple):
    number: str  # its SLURM_JOB_ID; each element of an array has its own
    state: str
    nodes: int
    folder: str


class Reply(NamedTuple):
    lines: list[str]
    complaint: str  # empty unless the command failed


class Submitted(NamedTuple):
    job: str
    cluster: str  # empty unless the site has several
    sbatch: subprocess.Popen[str]  # with --wait, it ends when the job does


def is_configured() -> bool:
    """Ask this before a call that the user has not asked for: without a configuration, Slurm searches the network."""
    if not (program := shutil.which("scontrol") or shutil.which("squeue")):
        return False
    beside_programs = os.path.join(os.path.dirname(os.path.realpath(program)), "../etc/slurm.conf")
    named = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
    return bool(named) or any(map(os.path.exists, (*CONFIGURATIONS, beside_programs)))


def own_job() -> str:
    """Return the id of the job that we run in. One element of an array has the SLURM_JOB_ID of the whole."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID", "")


def nodes() -> list[dict[str, str]]:
    """Return each node's fields, or nothing if Slurm does not answer."""
    return listed_nodes(_call("scontrol", "--oneliner", "show", "nodes").lines)


def listed_nodes(lines: Sequence[str]) -> list[dict[str, str]]:
    """Of two fields of one name, the later is part of a comment."""
    return [dict(reversed(re.findall(r"\b(\w+)=(\S+)", line))) for line in lines if line]


def find_job(job_id: str) -> Job:
    """squeue forgets a job minutes after its end. sacct then knows it, if the site keeps accounts."""
    mine = ("--noheader", f"--jobs={job_id}", f"--user={os.getuid()}")
    complaints = []
    for command in (
        ("squeue", *mine, "--states=all", "--format=%A|%T|%D|%Z"),
        ("sacct", *mine, "--allocations", "--parsable2", "--format=JobIDRaw,State,NNodes,WorkDir"),
    ):
        reply = _call(*command)
        if jobs := listed_jobs(reply.lines):  # an array's id lists all its elements
            return next((job for job in jobs if job.number == job_id), jobs[0])
        complaints += [reply.complaint] if reply.complaint else []
    raise UnknownJobError(
        f"Slurm shows no job {job_id} of yours" + (f" ({'; '.join(complaints)})" if complaints else "")
    )


def listed_jobs(lines: Sequence[str]) -> list[Job]:
    matches = filter(None, (re.fullmatch(LISTED_JOB, line) for line in lines))
    return [Job(match[1], match[2], int(match[3]), match[4]) for match in matches]


def fields(job: str) -> dict[str, str]:
    """Return what scontrol shows of a job, or nothing if it does not answer."""
    return next(iter(listed_nodes(_call("scontrol", "--oneliner", "show", "job", job).lines)), {})


def own_nodes(hosts: Sequence[str]) -> list[str]:
    """Return Slurm's names for those of our job's nodes that have these host names."""
    own = _expanded(os.environ.get("SLURM_JOB_NODELIST")) if hosts else []
    names = {node.get("NodeHostName"): node.get("NodeName") for node in nodes()} if own else {}
    spellings = (each for host in hosts for each in (host, host.partition(".")[0]))
    return [name for name in dict.fromkeys(names.get(each) or each for each in spellings) if name in own]


def dead_nodes() -> list[str]:
    """Return those of our job's nodes that do not answer Slurm."""
    own = os.environ.get("SLURM_JOB_NODELIST")
    listed = listed_nodes(_call("scontrol", "--oneliner", "show", "nodes", own).lines) if own else []
    return [node.get("NodeName", "") for node in listed if re.search(DEAD, node.get("State", ""))]


def spare_nodes(job: str) -> list[str]:
    """Return the working nodes that could take the place of one of the job's, now or when they are free."""
    shown = fields(job)
    if _expanded(shown.get("ReqNodeList")):
        return []
    own, left_out = _expanded(shown.get("NodeList")), _expanded(shown.get("ExcNodeList"))
    return nodes_alike(nodes(), own, left_out, shown.get("Partition", ""))


def nodes_alike(
    listed: Sequence[Mapping[str, str]], own: Sequence[str], left_out: Sequence[str], partition: str
) -> list[str]:
    def kind(node: Mapping[str, str]) -> list[str]:
        return [re.sub(r"\(.*?\)", "", node.get(key, "")) for key in ("Gres", "AvailableFeatures", "CPUTot")]

    kinds = [kind(node) for node in listed if node.get("NodeName") in own]
    return [
        name
        for node in listed
        if (name := node.get("NodeName", "")) not in (*own, *left_out)
        and kind(node) in kinds
        and partition in node.get("Partitions", "").split(",")
        and not re.search(UNUSABLE, node.get("State", ""))
    ]


def update(job: str, setting: str) -> Reply:
    return _call("scontrol", "update", f"job={job}", setting)


def requeue(job: str, left_out: Sequence[str]) -> str:
    """Return Slurm's complaint, if any. Only a job that is pending again can be kept from further nodes."""
    earlier = _expanded(fields(job).get("ExcNodeList")) if left_out else []
    if (complaint := _call("scontrol", "requeue", job).complaint) or not left_out:
        return complaint
    return update(job, f"ExcNodeList={','.join([*earlier, *left_out])}").complaint


def queued_elements() -> set[tuple[str, str]]:
    """Return the array and the index of each of this user's array elements that is pending or running."""
    return _queue("--array", "--format=%F %K")


def states(job: str, cluster: str = "") -> set[str]:
    """Return the state of a job that runs or has just ended, or those of an array's elements."""
    where = [f"--clusters={cluster}"] if cluster else []
    return {state for listed, state in _queue("--states=all", "--format=%F %T", *where) if listed == job}


def run_on_nodes(job: Job, command: Sequence[str], expected_s: float) -> Reply:
    """Run a command once on each node, beside the job's own steps. Each line begins with `TASK: `."""
    step = [f"--jobid={job.number}", "--overlap", "--mem=0", "--chdir=/", "--label"]
    step += [f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1"]
    return _call("srun", *step, *command, limit_s=expected_s + LIMIT_S)


def signal_steps(job: str, name: str) -> Reply:
    """Send a signal to a job's steps, and not to its script. srun itself answers TERM by killing its tasks."""
    return _call("scancel", f"--signal={name}", job)


@contextlib.contextmanager
def submitted(script: str, options: Sequence[str], wait: bool) -> Iterator[Submitted]:
    """Queue a saved script. What sbatch objects to goes to our standard error."""
    if not shutil.which("sbatch"):
        raise LaunchError(
            "sbatch is not on PATH", remedy=f"the script is saved as {script}, to be submitted from a login node"
        )
    command = ["sbatch", "--parsable", *(["--wait"] if wait else []), *options, script]
    if wait and shutil.which("stdbuf"):  # sbatch would keep the id in its buffer until the job ends
        command = ["stdbuf", "-oL", *command]
    env = _for_new_job(os.environ)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env, text=True, errors="replace"
    ) as sbatch:
        # Submit plugins may print lines of their own first.
        job, _, cluster = next(
            (line.strip() for line in sbatch.stdout or () if line.partition(";")[0].strip().isdigit()), ""
        ).partition(";")
        if not job:
            raise LaunchError(f"sbatch did not accept {script}", remedy="correct what it says above")
        yield Submitted(job, cluster, sbatch)


def _expanded(names: str | None) -> list[str]:
    is_empty = not names or names == "(null)"
    return [] if is_empty else list(filter(None, _call("scontrol", "show", "hostnames", names or "").lines))


def _for_new_job(env: Mapping[str, str]) -> dict[str, str]:
    dropped = (*ADDING_VARIABLES, *(("SLURM_", "SLURMD_") if "SLURM_JOB_ID" in env else ()))
    return {
        name: value for name, value in env.items() if name.startswith(SITE_VARIABLES) or not name.startswith(dropped)
    }


def _queue(*options: str) -> set[tuple[str, str]]:
    """Return the two fields of each of this user's jobs. A failure must not pass for an empty queue."""
    reply = _call("squeue", "--noheader", "--all", f"--user={os.getuid()}", *options)
    if reply.complaint:
        raise LaunchError(f"cannot learn what is queued ({reply.complaint})", remedy="try again once Slurm answers")
    return {(first, second.strip()) for first, _, second in (line.partition(" ") for line in reply.lines)}


def _call(program: str, *arguments: str, limit_s: float = LIMIT_S) -> Reply:
    # A profile's SQUEUE_PARTITION or SQUEUE_STATES would hide jobs from us.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=limit_s
        )
    except OSError as error:
        return Reply([], f"{program}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Reply([], f"{program}: no answer in {limit_s:g} s")
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or f"status {done.returncode}"
    complaint = f"{program}: {said.removeprefix(program + ': ')}" if done.returncode else ""
    return Reply(os.fsdecode(done.stdout).split("\n"), complaint)
