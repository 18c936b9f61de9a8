"""Time the user's own command under each placement that differs on this machine."""

from __future__ import annotations

import json
import math
import os
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from statistics import median

from bindlaunch.errors import InputError, LaunchError, PlacementError, counted, excerpt
from bindlaunch.jobs.comparison import SOUGHT_GAIN, Comparison, compare, schedule
from bindlaunch.jobs.metrics import as_number, last_match
from bindlaunch.jobs.progress import Progress
from bindlaunch.launch.launcher import Launcher
from bindlaunch.masking import masked_arguments, masked_text, secret_values
from bindlaunch.messages import say
from bindlaunch.options.declaration import (
    Given,
    TableOrJson,
    among,
    as_words,
    given_by,
    read,
)
from bindlaunch.options.jobs import MOST_ROUNDS, Method
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Placement
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.host import this_host
from bindlaunch.planning.launch import Launch
from bindlaunch.planning.observe import observe
from bindlaunch.planning.plan import plan
from bindlaunch.planning.reserve import reserve
from bindlaunch.planning.spec import job_spec
from bindlaunch.report.columns import table

FORMAT = 1
DEFAULTS = "(the defaults)"
UNBOUND = given_by(Placement(cpu="off", mem="off"))
VARIATIONS = (
    Placement(no_hyperthreads=True),
    Placement(scope="node"),
    Placement(share="grant"),
    Placement(cpu="node"),
    Placement(cpu="socket"),
    Placement(cpu="l3"),
    Placement(mem="interleave"),
    Placement(shield_cores=1),
)
BUDGET_S = 600  # the rounds are not doubled beyond this


class Tuner:
    def __init__(self, given: Given, target: Sequence[str], settings: Sequence[Given], method: Method) -> None:
        """`settings` are the user's own to compare; without any, the placements that differ here are."""
        self._given, self._target, self._method = given, target, method
        self._host = this_host(read(LaunchOptions, given))
        self._base = self._prepared({})
        if self._base.plan.world_size != len(self._base.plan.ranks):
            raise InputError(
                "tune compares the placements of one node", remedy="run it on one, outside srun and mpirun"
            )
        self._settings = {_name(setting): setting for setting in settings or self._differing()}
        if len(settings) == 1:
            self._settings = {DEFAULTS: {}, **self._settings}
        if settings and len(self._settings) < 2:
            raise InputError("the settings of --try are the same", remedy="give different ones")
        for setting in self._settings.values():
            self._prepared(setting)
        self.samples: dict[str, list[float]] = {name: [] for name in self._settings}

    def measure(self) -> int:
        """Run the settings in turn, in another order each round, so that drift hits all alike. Return a status."""
        for warning in self._base.warnings:
            say(warning)
        if len(self._settings) < 2:
            return 0
        method, launcher = self._method, Launcher(self._base.observed.options.supervision)
        warmups, halfway = [next(iter(self._settings))] * method.warmup, time.monotonic() + BUDGET_S / 2
        for batch in schedule(self.samples, method.higher_is_better, method.repeat, lambda: time.monotonic() < halfway):
            with Progress(len(warmups) + len(batch), "runs", launcher) as progress:
                if any(self.samples.values()):
                    progress.say(f"a gain of {SOUGHT_GAIN:.0%} could still hide in the noise, so the runs are doubled")
                for number, name in enumerate([*warmups, *batch]):
                    value = self._run(name, launcher, progress)
                    if launcher.stop_signal:
                        return 128 + launcher.stop_signal
                    if number >= len(warmups):
                        self.samples[name].append(value)
                    progress.advance(f"{name}: {value:.4g}" + (" (warm-up)" if number < len(warmups) else ""))
            warmups = []
        return 0

    def _prepared(self, setting: Given) -> Launch:
        options = read(LaunchOptions, {**self._given, **setting})
        return reserve(plan(observe(options, self._target, self._host)))

    def _differing(self) -> list[Given]:
        several_nodes = sum(node.memory_bytes != 0 for node in self._host.topology.nodes) > 1
        # What the user has chosen stays, except in the unbound run.
        variations = [variation for variation in map(given_by, VARIATIONS) if not among(variation, self._given)]
        by_effect: dict[object, Given] = {}
        is_shielded = self._base.observed.options.placement.shield_cores
        unbound = {**UNBOUND, **(given_by(Placement(shield_cores=0)) if is_shielded else {})}
        for setting in ({}, unbound, *variations):
            try:
                planned = self._prepared(setting).plan
            except (InputError, LaunchError, PlacementError) as error:
                if setting is unbound:
                    say(f"there is no unbound run to compare with: {error}")
                continue
            ranks = planned.following.workers if planned.following else planned.ranks
            effect = tuple((rank.cpus, several_nodes and rank.memory, rank.threads, rank.shielded) for rank in ranks)
            by_effect.setdefault(effect, setting)
        return list(by_effect.values())

    def _run(self, name: str, launcher: Launcher, progress: Progress) -> float:
        launch = self._prepared(self._settings[name])
        supervision = launch.observed.options.supervision
        if self._method.metric:
            supervision = _with_whole_lines(supervision, len(launch.plan.ranks))
        with tempfile.NamedTemporaryFile("ab+", buffering=0, prefix="bindlaunch-tune-") as log:
            launcher.warm_up(spec := job_spec(launch.plan, supervision))
            began = time.perf_counter()
            pid = launcher.start(spec, output=log.fileno())
            while pid not in (ended := launcher.wait(progress.refresh_s)):
                progress.refresh()
            seconds, pattern = time.perf_counter() - began, self._method.metric
            text = last_match(pattern, log.name) if pattern else None
            value = as_number(text or "") if pattern else seconds
            if launcher.stop_signal or (not ended[pid] and value is not None and math.isfinite(value)):
                return value or 0.0
            log.seek(max(0, os.path.getsize(log.name) - 2000))
            said = log.read().decode(errors="replace")
        rank = launch.plan.ranks[0]
        said = masked_text(said, secret_values({**os.environ, **rank.env}, rank.own, rank.argv))
        ending = "".join(f"\n  | {line}" for line in said.splitlines()[-10:])
        if ended[pid]:
            raise LaunchError(f"the run with {name} failed with status {ended[pid]}{ending}", ended[pid])
        found = f"gives {excerpt(text)}, which is not a finite number" if text else "matches nothing in the output"
        raise InputError(
            f"--metric {found}", remedy=f"put the number's part of the pattern, and no more, in ( ){ending}"
        )


def _with_whole_lines(supervision: Supervision, rank_count: int) -> Supervision:
    """Unless it is taken line by line, one rank's output can land in the middle of another's number."""
    if supervision.wants_lines:
        return supervision
    return supervision._replace(output=supervision.output._replace(local_ranks_filter=frozenset(range(rank_count))))


def _name(setting: Given) -> str:
    return shlex.join(masked_arguments(as_words(setting))) or DEFAULTS


def tune_report(samples: Mapping[str, Sequence[float]], method: Method, style: TableOrJson) -> str:
    comparison = compare(samples, method.higher_is_better, method.repeat)
    winner, sign = comparison.leader if comparison and comparison.beaten else None, -1 if method.higher_is_better else 1
    measured = sorted(filter(samples.get, samples), key=lambda name: (name != winner, sign * median(samples[name])))
    conclusion = _conclusion(samples, comparison)
    if style == "json":
        settings = [{"options": name, "median": median(samples[name]), "samples": samples[name]} for name in measured]
        document = {"format": FORMAT, "settings": settings, "winner": winner, "conclusion": conclusion}
        return json.dumps({**document, "more_runs": comparison and comparison.more_runs}) + "\n"
    rows = [
        [name, f"{median(values):.4g}", f"{min(values):.4g} to {max(values):.4g}", len(values)]
        for name, values in ((name, samples[name]) for name in measured)
    ]
    heading = ["OPTIONS", "MEDIAN" if method.metric else "MEDIAN (s)", "SPREAD", "RUNS"]
    return (table([heading, *rows]) if rows else "") + conclusion + "\n"


def _conclusion(samples: Mapping[str, Sequence[float]], comparison: Comparison | None) -> str:
    if len(samples) < 2:
        return "no measurable difference: every placement is the same for this job on this machine"
    if not comparison:
        return "too few runs, so no measurable difference"
    leader, gains, more = comparison
    repeat = more + min(len(samples[name]) for name in (leader, *gains))
    needed = f"\nto find or rule out a gain of {SOUGHT_GAIN:.0%} would take about {counted(more, 'more run')} of each"
    way = f"--repeat {repeat}" if repeat <= MOST_ROUNDS else "use a quieter machine, or a steadier --metric"
    advice = f"{needed}: {way}" if more else ""
    if not comparison.beaten:
        return f"no measurable difference{advice}"
    beaten = (
        f"{name} by {gain.likely:.1%} ({gain.least:.1%} to {gain.most:.1%})"
        for name, gain in gains.items()
        if gain.is_real
    )
    equals = [name for name, gain in gains.items() if not gain.is_real]
    tied = f"\nit cannot be told from: {'; '.join(equals)}" if equals else ""
    return f"best: {leader}\nit beats {'; '.join(beaten)}{tied}{advice}"
