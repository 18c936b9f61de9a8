"""The text of an sbatch script. Users' text is quoted once for sbatch's parser and once for the shell."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.errors import InputError, excerpt
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.jobs.submit.resources import Directives
from bindlaunch.options.declaration import as_words, given_by
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.supervision import FAILURE_FILE, KEY_VARIABLE
from bindlaunch.options.values import nonempty
from bindlaunch.planning.target import interpreter

OUR_LAUNCHER = (sys.executable, "-m", "bindlaunch")


class Commands(NamedTuple):
    main: list[str]  # in an array, the element's index follows
    variables: Mapping[str, str] = {}  # to export for it
    starts_steps: bool = False  # it runs in the script, and starts srun itself
    decides: Sequence[str] | None = None  # options for jobs.submit.step, if the job needs it with one round too


def script_text(directives: Directives, slurm: Slurm, commands: Commands, job_folder: str) -> str:
    modules, is_array = [name for names in slurm.modules for name in names], "array" in directives
    lines = ["#!/bin/bash -l" if modules else "#!/bin/bash"]  # `module` is defined in login shells
    lines += [
        f"#SBATCH --{name}{'' if value is None else '=' + _for_sbatch(value)}" for name, value in directives.items()
    ]
    lines += [
        "set -e",
        *(["warned=", "trap 'warned=1' USR1"] if slurm.continue_ else []),
        "unset MASTER_ADDR MASTER_PORT",
        f"cd {shlex.quote(os.getcwd())}",
        *(f"module load {shlex.quote(name)}" for name in modules),
    ]
    if folder := _first_on_path(slurm):
        lines.append(f'export PATH={shlex.quote(folder)}:"$PATH"')
    if python := _ranks_python(slurm):
        lines.append(f"export PYTHON_EXEC={shlex.quote(python)}")
    lines += slurm.setup
    lines += [f"export {name}={shlex.quote(value)}" for name, value in commands.variables.items()]
    if directives["nodes"] != "1":  # 122 random bits, in a way that `set -x` does not show
        lines.append(f"read -r {KEY_VARIABLE} < /proc/sys/kernel/random/uuid; export {KEY_VARIABLE}")
    if directives["nodes"] != "1" and not (slurm.mpi or commands.starts_steps):
        name = '"$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"'
        lines.append(f"export {FAILURE_FILE}={shlex.quote(job_folder + '/failure.')}{name}")
    command = shlex.join(commands.main) + (' "$SLURM_ARRAY_TASK_ID"' if is_array else "")
    if not commands.starts_steps:
        command = f"{shlex.join(step_words(directives, slurm))} \\\n    {command}"
    if slurm.continue_ or commands.decides is not None:
        own = given_by(
            Slurm(mpi=slurm.mpi, requeue=slurm.requeue, continue_=slurm.continue_, avoid_blamed=slurm.avoid_blamed)
        )
        words = [*launcher_outside_image(slurm), "submit", f"--in-job={job_folder}", *as_words(own)]
        line = shlex.join([*words, *(commands.decides or ())])
        if slurm.continue_ and slurm.signal:
            lines.append("trap '' USR1")  # it would kill what follows before that has set its handler
            line += f" --signal={slurm.signal.name}@{slurm.signal.lead_s} ${{warned:+--warned}}"
        command = f"{line} -- \\\n    {command}"
    return "\n".join([*lines, f"exec {command}", ""])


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


def launcher(slurm: Slurm) -> Sequence[str]:
    if not slurm.launcher:
        return ["bindlaunch"] if slurm.container_image else OUR_LAUNCHER
    try:
        return split_command(nonempty(slurm.launcher.strip()))
    except InputError as error:
        raise error.about("--launcher") from None


def launcher_outside_image(slurm: Slurm) -> Sequence[str]:
    """For what runs in the script itself, and not in a step."""
    return OUR_LAUNCHER if slurm.container_image else launcher(slurm)


def _ranks_python(slurm: Slurm) -> str | None:
    """Scripts run with the Python that modules, setup lines or the image bring, or else as they would here."""
    if slurm.modules or slurm.setup or slurm.container_image:
        return os.environ.get("PYTHON_EXEC") or "python3"
    python = interpreter(os.environ)
    return None if python == sys.executable else python


def _first_on_path(slurm: Slurm) -> str | None:
    """A login shell and its modules would put their own Python before the environment that is active here."""
    conda = os.environ.get("CONDA_PREFIX") if os.environ.get("CONDA_DEFAULT_ENV") != "base" else None
    active = os.environ.get("VIRTUAL_ENV") or conda
    return os.path.join(active, "bin") if active and slurm.modules and not slurm.container_image else None


def _for_sbatch(value: str) -> str:
    if not value.isprintable():
        raise InputError(
            f"{excerpt(value)} has a line end or a control character, which an #SBATCH line cannot hold",
            remedy="remove it",
        )
    return value if re.fullmatch(r"[\w%@:,./+=-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
