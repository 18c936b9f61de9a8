"""A batch job that has passed its checks, and of which nothing is written yet."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from bindlaunch import userfile
from bindlaunch.errors import InputError
from bindlaunch.jobs.submit.resources import Directives
from bindlaunch.jobs.submit.script import Commands, script_text
from bindlaunch.options.jobs import Slurm


class Batch(NamedTuple):
    slurm: Slurm
    asked: Directives
    name: str
    parent: str  # of the job's own folder, which has its script and its logs
    commands: Callable[[str], Commands]  # given that folder
    reserve: Callable[[str], str] = userfile.new_folder  # makes a folder of about this name, and all else that it needs

    def directives(self, folder: str) -> Directives:
        # Slurm reads % in a log's name as a pattern.
        log = f"{folder.replace('%', '%%')}/slurm-{'%A_%a' if 'array' in self.asked else '%j'}.out"
        return {"job-name": self.slurm.job_name or self.name, "output": log, **self.asked}

    def script(self, folder: str) -> str:
        return script_text(self.directives(folder), self.slurm, self.commands(folder), folder)

    def new_folder(self) -> str:
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", self.slurm.job_name or self.name)[:40]
        stem = os.path.join(self.parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
        if "\\" in (parent := os.path.abspath(self.parent)):
            raise InputError(
                f"Slurm cannot write a log below {parent}, which has a backslash", remedy="choose another --dir"
            )
        self.script(os.path.abspath(stem))  # whatever cannot be written is refused before a folder is left behind
        return self.reserve(stem)
