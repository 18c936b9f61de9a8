"""Tell the coordinator when this node's ranks make progress, and which steps they have reached."""

from __future__ import annotations

import time

from bindlaunch import processes
from bindlaunch.control.pace import LOOK_LIMIT_S, sample_every_s
from bindlaunch.job.events import Ask, Ended, Progress, Running, Start
from bindlaunch.job.local import Action, AskToEnd, KillAll, Suspend
from bindlaunch.launch.observer import Context, Observer, Seen
from bindlaunch.launch.output.terminals import is_at_a_prompt
from bindlaunch.launch.progress.output import OutputReader
from bindlaunch.launch.progress.signs import Look, Writers
from bindlaunch.launch.stacks.observer import open_memories
from bindlaunch.notes import remark

SAVE_PAUSE_S = 5.0  # past the grace, a save that has not grown for this long is over


class ProgressObserver(Observer):
    def __init__(self, context: Context) -> None:
        """It may be made while the ranks run, and then reads what they have written so far."""
        self._context, self._rules = context, context.spec.rules
        self._pattern, self._is_suspended = context.spec.supervision.progress, False
        self._begin()
        context.output.listen(lambda rank, stream, data, now: self._output.add(rank, stream, data, now))

    def _begin(self) -> None:
        self._output = OutputReader(self._pattern, self._context.output.say, self._rules.learns_limit)
        self._writers, self._look, self._looks = Writers(), Look(), 0
        self._sampled = self._progressed = self._lived = 0.0  # when. Life is progress, unless there is a pattern
        self._has_begun = self._is_stopping = self._stood_still = False
        self._told: object = None

    def see(self, record: Seen) -> None:
        loop = self._context.loop
        if isinstance(record, Start):
            self._pattern = self._output.pattern
            self._begin()
        elif isinstance(record, Running):
            loop.call_later(self._sample_again, sample_every_s(self._rules))
        elif isinstance(record, Suspend):
            self._sample()
            self._is_suspended = record.is_suspended
        elif isinstance(record, Ask) and record.what == "life":
            loop.start(self._answer())
        elif isinstance(record, (AskToEnd, Ended)):
            loop.cancel(self._sample_again)
            self._sample(is_last=True)
            self._is_stopping = True

    async def before(self, action: Action) -> None:
        """The grace of a hung job lasts as long as a save is being written, unless the job goes on training."""
        if not (isinstance(action, KillAll) and self._stood_still):
            return
        self._output.catch_up()
        context, step, has_said = self._context, self._output.last_step, False
        while step == self._output.last_step:
            if context.is_hurried() or not (await self._look_again(for_moves=False)).is_saving:
                return
            if not has_said:
                has_said = True
                context.output.say(remark("but first waiting for a save to be written", remedy="Ctrl-C ends the wait"))
            end = time.monotonic() + SAVE_PAUSE_S
            while time.monotonic() < end and context.tree.everyone() and not context.is_hurried():
                await context.loop.sleep(0.1)
            self._output.catch_up()

    def _sample_again(self) -> None:
        self._context.loop.call_later(self._sample_again, sample_every_s(self._rules))
        self._sample()

    def _sample(self, is_last: bool = False) -> None:
        context, output, now = self._context, self._output, time.monotonic()
        output.catch_up()
        has_output = output.last_output > self._sampled
        by_main, by_others = self._writers.since_last_time(self._ranks()) if not self._is_stopping else (False, True)
        if has_output and (by_main or not by_others):
            self._lived = max(self._lived, output.last_output)
        elif by_main and not is_last:
            self._lived = now
            output.beat_in_silence(now)
        self._sampled = now
        self._has_begun = bool(output.last_step if output.pattern else output.last_output)
        self._lived = max(self._lived, output.last_step)
        # The ranks may be waiting for us. What they have left running is bounded by the grace.
        is_held_up = self._is_suspended or any(stream.is_held_up for stream in context.output.streams())
        if not is_last and (is_held_up or is_at_a_prompt() or not context.tree.running):
            self._progressed = self._lived = now
        last = max(self._progressed, output.last_step if output.pattern else self._lived)
        self._stood_still &= self._is_stopping or last == self._progressed
        self._progressed = last
        self._report(now)

    def _report(self, now: float) -> None:
        output, count = self._output, self._output.count(now)
        news = self._progressed, self._lived, self._has_begun, self._looks, count and count.last
        if news == self._told:
            return
        self._told = news
        progress = Progress(now - self._progressed, self._has_begun, looks=self._looks)
        if self._pattern:
            progress = progress._replace(still_s=now - self._lived)
        if self._rules.learns_limit:
            progress = progress._replace(beats=output.beats, longest_pause_s=output.longest_pause_s)
        if count and count.first:
            progress = progress._replace(
                step=count.last[0],
                step_s=now - count.last[1],
                first_step=count.first[0],
                first_step_s=now - count.first[1],
                stride=count.stride or 1,
                total_steps=count.total,
            )
        self._context.tell(progress)

    def _ranks(self) -> list[int]:
        if not processes.proc_is_ours():
            return []
        workers = self._context.workers
        running = [each for each in workers.all if each.status is None and not each.rank.helper]
        return [each.pid for each in [each for each in workers.followed() if each.status is None] or running]

    async def _answer(self) -> None:
        output, for_moves = self._output, not (self._output.pattern and self._rules.hang_s)
        self._sample()
        if self._look.at < (self._lived if for_moves else self._progressed):
            self._look = Look()  # what has changed since is known already, and when
        seen = await self._look_again(for_moves)
        if output is not self._output or self._is_stopping:
            return
        if seen.is_saving or seen.moves:
            self._lived = max(self._lived, seen.at)
        if seen.is_saving:
            self._progressed = max(self._progressed, seen.at)
        self._looks, self._stood_still = self._looks + 1, True
        self._sample()

    async def _look_again(self, for_moves: bool) -> Look:
        context, pids = self._context, [each.pid for each in self._context.tree.everyone()]

        def look() -> Look:
            from bindlaunch.launch.progress import life

            has_devices = any(rank.devices for rank in context.workers.plan.ranks)
            watch = life.Watch(self._ranks(), memories, self._output.last_output > self._lived, has_devices)
            return life.look(self._look, pids, watch if for_moves else None)

        def is_too_late() -> bool:
            return context.is_hurried() or (for_moves and context.is_stopping())

        with open_memories(context.tree) as memories:
            seen = await context.forks.call(look, Look, is_too_late, LOOK_LIMIT_S - 1, memories.values())
        self._look = seen or Look()
        return self._look
