"""`plan`."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from bindlaunch.cli.command import Command
from bindlaunch.cli.run import LAUNCH_OPTIONS, PLACEMENT_OPTIONS, checked
from bindlaunch.options.declaration import FORMAT, Given, options_of, read
from bindlaunch.options.launch import WITHOUT_WAITING, LaunchOptions
from bindlaunch.planning.host import described_host
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.policies.document import plan_document
from bindlaunch.report.picture import picture
from bindlaunch.report.plan import plan_notes, plan_place, plan_script, plan_table


class View(NamedTuple):
    format: Annotated[Literal["table", "json", "shell", "svg"], FORMAT] = "table"


def show_plan(given: Given, target: Sequence[str]) -> int:
    """Show what `run` would do, and start nothing. All its options are taken."""
    style, options = read(View, given).format, read(LaunchOptions, {**WITHOUT_WAITING, **given})
    launch = checked(plan(observe(options, target, described_host(options))))
    if style == "json":
        text = json.dumps(plan_document(launch.plan)) + "\n"
    elif style == "shell":
        text = plan_script(launch.plan)
    elif style == "svg":
        text = picture(launch.observed.host.topology, launch.plan)
    else:
        text = plan_place(launch.job, os.uname().nodename) + plan_table(launch.plan) + plan_notes(launch.plan)
    sys.stdout.write(text)
    return 0


plan_command = Command(
    show_plan,
    "[OPTIONS] [TARGET [ARGS...]]",
    {"Output": options_of(View), "Placement": PLACEMENT_OPTIONS},
    "bindlaunch plan --nproc_per_node 8 --ib single\n"
    "bindlaunch plan --topology node.tar.gz --nproc_per_node auto --format svg > plan.svg",
    also=LAUNCH_OPTIONS,
)
