"""Tell the coordinator what the verdict needs beyond the ranks' endings: evidence, dumps, and followed workers."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Union

from bindlaunch.environment.recorder import DUMP_VARIABLES, dump_prefixes, recorder_variables, wants_recorder
from bindlaunch.job import events, local
from bindlaunch.job.cause import Ending, Evidence
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.policies.plan import RankPlan
from bindlaunch.userfile import absolute

GATHER_S = 10.0
XID_WATCH_AFTER_S = 2.0  # a short job needs none, and NVML takes a while to start
Finding = Union[Evidence, events.Findings]


def recorder_environment(context: Context, rank: RankPlan) -> dict[str, str]:
    """Return the variables that we add. The dumps lie with the logs, if the job keeps any."""
    spec, workers = context.spec, context.workers
    if not (wants_recorder(rank, spec.supervision) and workers.scratch_folder()):
        return {}
    dumps = absolute(spec.run_folder) if spec.run_folder else None
    return recorder_variables(rank, spec.supervision, workers.inherited, workers.scratch_folder(), dumps)


class FindingsObserver(Observer):
    def __init__(self, context: Context) -> None:
        self._context, self._workers = context, context.workers
        self._failed: list[Ending] = []
        self._has_failed = False  # here or on another node
        self._xids: list[bytes] = []
        self._began = min((each.started for each in context.workers.all), default=time.time())
        if any(device.vendor == "nvidia" for rank in context.spec.plan.ranks for device in rank.devices):
            context.loop.call_later(self._watch_devices, XID_WATCH_AFTER_S)

    def variables(self, rank: RankPlan) -> Mapping[str, str]:
        env = recorder_environment(self._context, rank)
        if env and not dump_prefixes([rank], self._workers.inherited):  # the user's dumps are never removed
            with contextlib.suppress(OSError, KeyError):  # the last attempt's
                os.unlink(f"{env[DUMP_VARIABLES[0]]}{rank.rank}")
        return env

    def see(self, record: Seen) -> None:
        if isinstance(record, events.Start):
            self._failed, self._has_failed, self._began = [], False, time.time()
            self._xids.clear()
        elif isinstance(record, events.Failed):
            self._failed += [each for each in record.endings if each.status]
            self._has_failed = True
        elif isinstance(record, local.AskToEnd):
            self._has_failed |= bool(self._context.spec.joining) and self._context.is_stopping()

    async def before(self, action: local.Action) -> None:
        if not (isinstance(action, local.Report) and action.ranks is None and self._has_failed):
            return
        lines = b"".join(self._xids)
        if self._is_worth_a_look() and not self._context.is_hurried():
            with contextlib.suppress(OSError):
                pid, chunks = self._context.forks.with_output(lambda sink: _send(sink, self._look))
                await self._context.loop.until(lambda: b"" in chunks[-1:] or self._context.is_hurried(), GATHER_S)
                self._context.forks.kill(pid)
                lines = b"".join([*self._xids, *chunks])
        for line in dict.fromkeys(lines.split(b"\n")[:-1]):
            from bindlaunch.job.codec import decode

            with contextlib.suppress(ValueError):
                self._context.tell(decode(line, Finding))

    def _is_worth_a_look(self) -> bool:
        """It delays a restart, so it is left out where nothing that can be found would change the verdict."""
        from bindlaunch.control.failures import OF_FILES

        failures = {each.error.failure if each.error else None for each in self._failed}
        if self._context.spec.plan.following or failures & OF_FILES or any(e.signal == "SIGBUS" for e in self._failed):
            return True
        has_hardware = any(rank.devices or rank.nics for rank in self._workers.plan.ranks)
        is_recording = dump_prefixes(self._workers.plan.ranks, self._workers.inherited)
        return bool(has_hardware or is_recording) and not (failures and failures <= {"bug", "import", "usage"})

    def _look(self, report: Callable[[Finding], None]) -> None:
        """In a fork, with what is least likely to block first."""
        from bindlaunch.launch.evidence import damaged_checkpoint, gather
        from bindlaunch.topology.probe import open_source

        for finding in (*self._followed(), *self._dumps()):
            report(finding)
        plan, run_folder = self._workers.plan, self._context.spec.run_folder
        folders = [".", *filter(None, (run_folder, os.environ.get("TMPDIR")))]
        if any(each.error and each.error.failure == "torn-checkpoint" for each in self._failed):
            for evidence in damaged_checkpoint("."):
                report(evidence)
        source = open_source(plan.recipe.options.machine.topology if plan.recipe else None)
        pids = {each.id: each.pid for each in self._workers.all}
        for evidence in gather(plan.ranks, pids, folders, self._began, source):
            report(evidence)

    def _followed(self) -> Iterator[Finding]:
        from bindlaunch.control.mixed_output import worker_endings
        from bindlaunch.masking import masked_text

        if not self._context.spec.plan.following:
            return
        target = self._workers.all[0]
        output = b"\n".join(reversed(self._context.output.tails(target.rank))).decode(errors="replace")
        endings = worker_endings(masked_text(output, self._workers.secrets), os.uname().nodename)
        yield events.Findings(workers=[each._replace(host=os.uname().nodename) for each in endings], target=target.id)

    def _dumps(self) -> Iterator[Finding]:
        """The ranks write them when a collective times out."""
        ranks = self._workers.plan.ranks
        env = {**self._workers.inherited, **recorder_environment(self._context, ranks[0])}
        if prefixes := dump_prefixes(ranks, env):
            from bindlaunch.job.codec import plain
            from bindlaunch.launch.flight import dumps_between, read_dumps

            paths = set(dumps_between(prefixes, os.geteuid(), self._began, time.time()))
            if not self._context.spec.plan.following:  # in a shared folder, each node reads its own
                paths &= {f"{prefix}{rank.rank}" for prefix in prefixes for rank in ranks}
            yield events.Findings(plain(read_dumps(sorted(paths), [])))

    def _watch_devices(self) -> None:
        def watch(report: Callable[[Finding], None]) -> None:
            from bindlaunch.launch.evidence import watch_devices

            watch_devices(self._workers.plan.ranks, report)

        with contextlib.suppress(OSError):
            _, self._xids = self._context.forks.with_output(lambda sink: _send(sink, watch))


def _send(sink: int, find: Callable[[Callable[[Finding], None]], None]) -> None:
    from bindlaunch.job.codec import encode

    with open(sink, "wb") as pipe:

        def report(finding: Finding) -> None:
            pipe.write(encode(finding))
            pipe.flush()

        find(report)
