"""The text of an sbatch script. Users' text is quoted once for sbatch's parser and once for the shell."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.submit.rounds import PREAMBLE, round_lines
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.supervision import FAILURE_FILE


class Body(NamedTuple):
    folder: str
    job_folder: str
    variables: Mapping[str, str]
    command: Sequence[str]
    is_array: bool = False  # its last word is then followed by the array index
    starts_steps: bool = False  # the command runs in the script, and starts srun itself
    first_on_path: str | None = None
    blame: Sequence[str] = ()


def option_words(directives: Mapping[str, str | None]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in directives.items()]


def script_text(directives: Mapping[str, str | None], slurm: Slurm, body: Body) -> str:
    modules = [name for names in slurm.modules for name in names]
    lines = ["#!/bin/bash -l" if modules else "#!/bin/bash"]  # `module` is defined in login shells
    lines += [
        f"#SBATCH --{name}{'' if value is None else '=' + _for_sbatch(value)}" for name, value in directives.items()
    ]
    lines += [
        "set -e",
        *(PREAMBLE if slurm.continue_ else []),
        "unset MASTER_ADDR MASTER_PORT",
        f"cd {shlex.quote(body.folder)}",
        *(f"module load {shlex.quote(name)}" for name in modules),
        *([f'export PATH={shlex.quote(body.first_on_path)}:"$PATH"'] if body.first_on_path else []),
    ]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in body.variables.items()]
    lines += slurm.setup
    if directives["nodes"] != "1" and not (slurm.mpi or body.starts_steps):
        name = '"$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"'
        lines.append(f"export {FAILURE_FILE}={shlex.quote(body.job_folder + '/failure.')}{name}")
    command = shlex.join(body.command) + (' "$SLURM_ARRAY_TASK_ID"' if body.is_array else "")
    if not body.starts_steps:
        command = f"{shlex.join(step_words(directives, slurm, body.folder))} \\\n    {command}"
    ending = (
        round_lines(command, slurm, body.is_array, body.starts_steps, shlex.join(body.blame))
        if slurm.continue_
        else [f"exec {command}"]
    )
    return "\n".join([*lines, *ending, ""])


def step_words(directives: Mapping[str, str | None], slurm: Slurm, folder: str) -> list[str]:
    nodes, tasks = int(directives["nodes"] or 1), int(directives["ntasks-per-node"] or 1)
    on_loss = "--no-kill" if "no-kill" in directives else "--kill-on-bad-exit"
    step = ["srun", f"--ntasks={nodes * tasks}", f"--ntasks-per-node={tasks}", on_loss, "--export=ALL"]
    step += ["--cpu-bind=none", *([f"--mpi={slurm.mpi}"] if slurm.mpi else [])]
    # Some releases of srun do not inherit the job's count.
    step += option_words({name: directives[name] for name in directives.keys() & {"cpus-per-task"}})
    if slurm.container_image:
        mounts = ",".join([*slurm.container_mounts, f"{folder}:{folder}"])
        step += [f"--container-image={slurm.container_image}", f"--container-mounts={mounts}"]
        step += [f"--container-workdir={folder}"]
    elif slurm.container_mounts:
        raise InputError("--container-mounts needs --container-image", remedy="add it")
    return step


def _for_sbatch(value: str) -> str:
    if not value.isprintable():
        raise InputError(
            f"{excerpt(value)} has a line end or a control character, which an #SBATCH line cannot hold",
            remedy="remove it",
        )
    return value if re.fullmatch(r"[\w%@:,./+=-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
