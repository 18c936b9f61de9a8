"""The trials' commands as lines of shell, for --print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bindlaunch.environment.placeholders import RANK_PLACEHOLDERS
from bindlaunch.errors import InputError
from bindlaunch.jobs.sweep.arguments import shell_line
from bindlaunch.jobs.sweep.description import Sweep, Trial, no_command
from bindlaunch.jobs.sweep.placing import Placer, plan_sweep
from bindlaunch.jobs.sweep.words import TrialWords, without_secrets
from bindlaunch.messages import say
from bindlaunch.options.launch import Program
from bindlaunch.planning.host import described_topology
from bindlaunch.planning.target import is_script
from bindlaunch.policies.plan import RankPlan
from bindlaunch.policies.slots import Slot


def command_lines(sweep: Sweep, shell_start: str | None = None, secrets: Sequence[str] = ()) -> Iterator[str]:
    """Yield each trial's command as typed. What depends on the machine is filled in for its first slot."""
    trial_words, slot = TrialWords(sweep), None
    if not (sweep.command or shell_start):
        raise no_command()
    if sweep.is_bayes:
        raise InputError("a bayes search chooses its trials as it goes", remedy="print --search-type random instead")
    start = () if shell_start else (*_python_for(sweep.command[0], sweep.launch.program), *sweep.command)

    def line(trial: Trial, rank: RankPlan | None = None, ranks: int = 1) -> str:
        env = [f"{name}={value}" for name, value in trial_words.env(trial, rank, ranks).items()]
        groups = (env and ["env", *env], [shell_start or ""], trial_words.of(trial, start, rank, ranks))
        before, (typed,), words = (without_secrets(group, secrets) for group in groups)
        return " ".join(filter(None, (shell_line(before), typed, shell_line(words))))

    for trial in sweep.trials():
        text = "" if slot or sweep.by_device else line(trial)
        if not text or ("{" in text and any(name in text for name in RANK_PLACEHOLDERS)):
            slot = slot or _first_slot(sweep)
            text = line(trial, slot[0], len(slot))
        yield text


def _python_for(first_word: str, program: Program) -> tuple[str, ...]:
    return ("python", "-m") if program.module else ("python",) if is_script(first_word, program) else ()


def _first_slot(sweep: Sweep) -> Slot:
    launch = plan_sweep(sweep, described_topology(sweep.launch.machine))
    for warning in launch.warnings:
        say(warning)
    return Placer(sweep, launch).slots[0]
