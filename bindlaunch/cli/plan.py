"""`plan`."""

import json
import os
import sys
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

from bindlaunch.cli.command import Command
from bindlaunch.cli.run import LAUNCH_OPTIONS, PLACEMENT_OPTIONS, checked
from bindlaunch.masking import MASKED_SCRIPT, MASKED_SCRIPT_EXIT, secret_values
from bindlaunch.messages import say
from bindlaunch.options.declaration import FORMAT, Given, Option, options_of, read
from bindlaunch.options.launch import WITHOUT_WAITING, LaunchOptions
from bindlaunch.planning.host import described_host
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan, RankPlan, masked_plan
from bindlaunch.report.picture import picture
from bindlaunch.report.plan import plan_notes, plan_place, plan_script, plan_table


class View(NamedTuple):
    format: Annotated[Literal["table", "json", "shell", "svg"], FORMAT] = "table"
    show_secrets: Annotated[bool, Option(help="mask nothing in the JSON or the script")] = False


def show_plan(given: Given, target: Sequence[str]) -> int:
    """Show what `run` would do, and start nothing. All its options are taken."""
    (style, show_secrets), options = read(View, given), read(LaunchOptions, {**WITHOUT_WAITING, **given})
    launch = checked(plan(observe(options, target, described_host(options))))
    if style == "json":
        text = json.dumps(plan_document(launch.plan if show_secrets else _masked(launch.plan))) + "\n"
    elif style == "shell":
        # A script is meant to run, so what was typed stays unless it is named like a secret.
        shown = launch.plan if show_secrets else _masked(launch.plan, dict(options.program.env))
        text = plan_script(shown)
        if text != plan_script(launch.plan):
            text = text.replace("\n", f"\n{MASKED_SCRIPT_EXIT}\n", 1)
            say(MASKED_SCRIPT)
    elif style == "svg":
        text = picture(launch.observed.host.topology, launch.plan)
    else:
        text = plan_place(launch.job, os.uname().nodename) + plan_table(launch.plan) + plan_notes(launch.plan)
    sys.stdout.write(text)
    return 0


def _masked(whole: Plan, typed: Collection[str] = ()) -> Plan:
    """Of the user's own variables, show those that cannot be secrets: paths, and values such as 1 or INFO."""

    def narrowed(rank: RankPlan) -> RankPlan:
        own = (name for name in rank.own if name not in typed and secret_values({name: rank.env[name]}, [name]))
        return rank._replace(own=tuple(own))

    ranks, helpers = tuple(map(narrowed, whole.ranks)), tuple(map(narrowed, whole.helpers))
    return masked_plan(whole._replace(ranks=ranks, helpers=helpers), os.environ)


plan_command = Command(
    show_plan,
    "[OPTIONS] [TARGET [ARGS...]]",
    {"Output": options_of(View), "Placement": PLACEMENT_OPTIONS},
    "bindlaunch plan --nproc_per_node 8 --ib single\n"
    "bindlaunch plan --topology node.tar.gz --nproc_per_node auto --format svg > plan.svg",
    also=LAUNCH_OPTIONS,
)
