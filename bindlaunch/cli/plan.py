"""`plan`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

from bindlaunch.cli.command import Command, without
from bindlaunch.cli.run import VERBOSE
from bindlaunch.options.launch import OPTIONS, SECTIONS, Given, format_option, parse_own
from bindlaunch.planning.launch import prepare
from bindlaunch.policies.document import plan_document
from bindlaunch.report.plan import plan_notes, plan_script, plan_table

FORMAT = format_option("table", "json", "shell", "svg")


def plan(given: Given, target: Sequence[str]) -> int:
    """Show what `run` would do, and start nothing. All its options are taken."""
    style = parse_own(given, [FORMAT]).get("format", "table")
    launch = prepare(without(given, [FORMAT, VERBOSE]), target, to_launch=False)
    if style == "json":
        text = json.dumps(plan_document(launch.plan)) + "\n"
    elif style == "shell":
        text = plan_script(launch.plan)
    elif style == "svg":
        from bindlaunch.report.picture import picture

        text = picture(launch.topology, launch.plan)
    else:
        text = plan_table(launch.plan) + plan_notes(launch.plan)
    sys.stdout.write(text)
    return 0


plan_command = Command(
    plan,
    "[OPTIONS] [TARGET [ARGS...]]",
    {"Output": [FORMAT], "Placement": SECTIONS["Placement"]},
    "bindlaunch plan --nproc_per_node 8 --ib single\n"
    "bindlaunch plan --topology node.tar.gz --nproc_per_node auto --format svg > plan.svg",
    also={**OPTIONS, "verbose": VERBOSE},
)
