"""What the user sets with --env and --env-file."""

from __future__ import annotations

from bindlaunch.environment.placeholders import fill, placeholders_in
from bindlaunch.environment.subject import Subject, Values


def variables(subject: Subject) -> Values:
    typed, values = dict(subject.options.program.env), placeholders_in(subject.rank, subject.job)
    for name in subject.topology.runtime.visibility_variables:
        if name in typed and "{device_id" not in typed[name]:
            subject.notes.warn(
                f"--env {name} may give the ranks other devices than those that they are bound next to",
                remedy="choose them with --devices",
            )
    return {name: fill(value, values) for name, value in typed.items()}
