"""What the user sets with --env and --env-file."""

from __future__ import annotations

from collections.abc import Mapping

from bindlaunch.environment.placeholders import fill, placeholders_in
from bindlaunch.environment.subject import Subject, Values
from bindlaunch.masking import secret_values


def variables(subject: Subject) -> Values:
    typed, values = dict(subject.options.program.env), placeholders_in(subject.rank, subject.job)
    for name in subject.topology.runtime.visibility_variables:
        if name in typed and "{device_id" not in typed[name]:
            subject.notes.warn(
                f"--env {name} may give the ranks other devices than those that they are bound next to",
                remedy="choose them with --devices",
            )
    return {name: fill(value, values) for name, value in typed.items()}


def as_options(own: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the options that hand these variables to another launcher, and the variables to start it with.

    Anyone can read a command line, with ps or in Slurm's accounts, so one that may be a secret is not put there.
    Nor is it set under its own name, which could change the launcher itself.
    """
    options, carriers = [], dict[str, str]()
    for name, value in own.items():
        if secret_values({name: value}, [name]):
            carrier = f"BINDLAUNCH_SECRET_{len(carriers)}"
            carriers[carrier] = f"{name}={value}"
            options.append(f"--env-from={carrier}")
        else:
            options.append(f"--env={name}={value}")
    return options, carriers
