"""Which bindlaunch and which Python a batch job runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from bindlaunch.errors import InputError
from bindlaunch.jobs.jobfile import split_command
from bindlaunch.options.jobs import Slurm
from bindlaunch.options.values import nonempty
from bindlaunch.planning.target import interpreter

OUR_LAUNCHER = (sys.executable, "-m", "bindlaunch")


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


def ranks_python(slurm: Slurm) -> str | None:
    """Scripts run with the Python that modules, setup lines or the image bring, or else as they would here."""
    if slurm.modules or slurm.setup or slurm.container_image:
        return os.environ.get("PYTHON_EXEC") or "python3"
    python = interpreter(os.environ)
    return None if python == sys.executable else python


def first_on_path(slurm: Slurm) -> str | None:
    """A login shell and its modules would put their own Python before the environment that is active here."""
    conda = os.environ.get("CONDA_PREFIX") if os.environ.get("CONDA_DEFAULT_ENV") != "base" else None
    active = os.environ.get("VIRTUAL_ENV") or conda
    return os.path.join(active, "bin") if active and slurm.modules and not slurm.container_image else None
