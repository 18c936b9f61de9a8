"""The text of an sbatch script. Users' text is quoted once for sbatch's parser and once for the shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.submit.programs import first_on_path, ranks_python
from bindlaunch.jobs.submit.resources import Directives
from bindlaunch.jobs.submit.rounds import PREAMBLE, round_lines
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.supervision import FAILURE_FILE


class Commands(NamedTuple):
    main: Sequence[str]  # in an array, the element's index follows
    starts_steps: bool = False  # it runs in the script, and starts srun itself
    blame: Sequence[str] = ()  # prints the host at fault since the time that follows


def option_words(directives: Directives) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in directives.items()]


def script_text(directives: Directives, slurm: Slurm, commands: Commands, job_folder: str) -> str:
    modules, is_array = [name for names in slurm.modules for name in names], "array" in directives
    lines = ["#!/bin/bash -l" if modules else "#!/bin/bash"]  # `module` is defined in login shells
    lines += [
        f"#SBATCH --{name}{'' if value is None else '=' + _for_sbatch(value)}" for name, value in directives.items()
    ]
    lines += [
        "set -e",
        *(PREAMBLE if slurm.continue_ else []),
        "unset MASTER_ADDR MASTER_PORT",
        f"cd {shlex.quote(os.getcwd())}",
        *(f"module load {shlex.quote(name)}" for name in modules),
    ]
    if folder := first_on_path(slurm):
        lines.append(f'export PATH={shlex.quote(folder)}:"$PATH"')
    if python := ranks_python(slurm):
        lines.append(f"export PYTHON_EXEC={shlex.quote(python)}")
    lines += slurm.setup
    if directives["nodes"] != "1" and not (slurm.mpi or commands.starts_steps):
        name = '"$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"'
        lines.append(f"export {FAILURE_FILE}={shlex.quote(job_folder + '/failure.')}{name}")
    command = shlex.join(commands.main) + (' "$SLURM_ARRAY_TASK_ID"' if is_array else "")
    if not commands.starts_steps:
        command = f"{shlex.join(step_words(directives, slurm))} \\\n    {command}"
    if slurm.continue_:
        lines += round_lines(command, slurm, is_array, commands.starts_steps, shlex.join(commands.blame))
    else:
        lines.append(f"exec {command}")
    return "\n".join([*lines, ""])


def step_words(directives: Directives, slurm: Slurm) -> list[str]:
    nodes, tasks = int(directives["nodes"] or 1), int(directives["ntasks-per-node"] or 1)
    on_loss = "--no-kill" if "no-kill" in directives else "--kill-on-bad-exit"
    step = ["srun", f"--ntasks={nodes * tasks}", f"--ntasks-per-node={tasks}", on_loss, "--export=ALL"]
    step += ["--cpu-bind=none", *([f"--mpi={slurm.mpi}"] if slurm.mpi else [])]
    if cpus := directives.get("cpus-per-task"):  # some releases of srun do not inherit the job's count
        step.append(f"--cpus-per-task={cpus}")
    if slurm.container_image:
        folder = os.getcwd()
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
