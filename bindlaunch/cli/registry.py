"""The commands. Each one's module is imported only when it is wanted."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module

from bindlaunch.cli.command import Command

# name: (module, summary)
COMMANDS = {
    "run": ("run", "start and supervise this node's ranks (the default)"),
    "exec": ("run", "bind one task of srun, mpirun or torchrun, and become it"),
    "plan": ("plan", "show what `run` would do"),
    "topo": ("machine", "show the machine"),
    "capture": ("machine", "save the machine for --topology and for bug reports"),
    "why": ("why", "show what a job is doing, or why it ended"),
    "history": ("history", "list your jobs"),
    "check": ("check", "audit running ranks"),
    "doctor": ("doctor", "check a node before a job"),
    "survey": ("survey", "compare the nodes of a job"),
    "tune": ("tune", "time a command under the placements that differ here"),
    "ranktable": ("ranktable", "new, merge, check: Ascend rank tables"),
    "sweep": ("sweep", "print or run the trials of a YAML grid"),
    "submit": ("submit", "submit a launch or a sweep to Slurm"),
}


def load(name: str) -> Command | Mapping[str, Command]:
    """Return the command, or its subcommands."""
    found: Command | Mapping[str, Command] = getattr(
        import_module(f"bindlaunch.cli.{COMMANDS[name][0]}"), f"{name}_command"
    )
    return found
