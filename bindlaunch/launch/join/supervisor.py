"""The supervisor of a joined node: it also carries letters, and on the store's host runs the coordinator."""

from __future__ import annotations

import ipaddress
import os
import time
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from bindlaunch.control.verdict import gist
from bindlaunch.errors import BindlaunchError
from bindlaunch.job.stacks import RankView
from bindlaunch.launch.join import letters
from bindlaunch.launch.join.coordinator import Coordinator
from bindlaunch.launch.join.helper import COORDINATOR, MAX_LETTER_BYTES
from bindlaunch.launch.join.letters import Letter
from bindlaunch.launch.join.link import HELPER, Link, start_helper
from bindlaunch.launch.join.meeting import Meeting
from bindlaunch.launch.join.member import MemberDecisions, MemberState
from bindlaunch.launch.supervise import actions, events
from bindlaunch.launch.supervise.supervisor import Supervisor
from bindlaunch.masking import without_secrets
from bindlaunch.notes import warning
from bindlaunch.system.rankdir import prepare_folders

LINGER_S = 3.0  # for the others to fetch the verdict from our store


class JoinedSupervisor(Supervisor):
    _state: MemberState

    def __init__(self, meeting: Meeting, *arguments: Any) -> None:
        self._meeting, self._box, self._address = meeting, os.urandom(8).hex(), meeting.offer.address
        super().__init__(*arguments)
        self._coordinator: Coordinator | None = None
        self._own_mail: deque[Letter] = deque()
        self._locks: list[int] | None = None
        self._link = Link(self._loop, meeting, self._box, self._on_letter)
        self._link.open(self._start_helper)
        self._beat()

    def _start_helper(self, channel: int) -> int:
        python = self._meeting.python
        # A parent starts in its first rank's folder, which has no name until the nodes have met.
        if self._parents and not self._plan.ranks[0].folder:
            self._parents.prepare(self._plan, self._inherited, self._limits)
            if pid := self._parents.fork_helper(python, HELPER, channel):
                return pid
        return start_helper(python, self._inherited, channel)

    def _is_last(self, attempt: int) -> bool:
        return False  # a node that joins or leaves starts the ranks anew too

    def _new_decisions(self, stopping: Collection[int]) -> tuple[MemberState, MemberDecisions]:
        state = MemberState(stopping, time.monotonic(), self._meeting, self._supervision)
        return state, MemberDecisions(self._supervision, len(self._plan.ranks), state)

    def _close(self) -> None:
        self._loop.cancel(self._beat)
        self._state.has_ended = True
        if coordinator := self._coordinator:
            self._tell(letters.Gone())
            self._loop.until(lambda: not (coordinator.nodes and self._link.is_open), LINGER_S)
        self._link.close()
        super()._close()

    def _beat(self) -> None:
        self._loop.call_soon(self._beat, self._meeting.patience.beat_s / 2)
        self._tick()
        if self._coordinator:
            self._deliver(self._coordinator.tick(time.monotonic()))

    def _on_letter(self, sender: str, letter: Letter) -> None:
        meeting = self._meeting
        if isinstance(letter, letters.Connected):
            # Of several launchers on one host, any may serve the store. The others reach it over loopback.
            is_on_its_host = letter.hosts_the_store or ipaddress.ip_address(letter.address).is_loopback
            self._address = self._address or (meeting.address if is_on_its_host else letter.address)
            if letter.hosts_the_store:
                terms, on_failure = meeting.offer.terms, self._supervision.on_failure
                self._coordinator = Coordinator(
                    self._box, terms, meeting.launchers, meeting.patience, on_failure, time.monotonic()
                )
        if not self._coordinator or isinstance(letter, letters.HELPERS_OWN):
            self._read(letter)
        elif sender != self._box:
            self._deliver(self._coordinator.hear(sender, letter, time.monotonic()))

    def _tell(self, letter: Letter) -> None:
        if isinstance(letter, letters.Ready):
            letter = letter._replace(address=self._address, port=self._meeting.free_port())
        if self._coordinator:
            self._deliver(self._coordinator.hear(self._box, letter, time.monotonic()))
        else:
            self._link.send(COORDINATOR, letter)

    def _deliver(self, mail: Iterable[tuple[str, Letter]]) -> None:
        for box, letter in mail:
            if box == self._box:
                self._own_mail.append(letter)
            else:
                self._link.send(box, letter)
        while self._own_mail:
            self._read(self._own_mail.popleft())

    def _read(self, letter: Letter) -> None:
        if isinstance(letter, letters.Welcome) and self._record:
            self._record.amend({"job": letter.run}, {}, self._output.say)
        self._hear(events.Heard(letter))

    def _do(self, action: actions.Action) -> None:
        if isinstance(action, actions.Tell):
            self._tell(action.letter)
        elif isinstance(action, actions.ShowStacks):
            self._lookout.show_stacks(self._state.told_to_stop, self._share_stacks)
        elif isinstance(action, actions.ReportEndings):
            self._report(action.stopped)
        elif isinstance(action, actions.EndAttempt):
            self._end_attempt(action)
        else:
            super()._do(action)

    def _share_stacks(self, views: list[RankView]) -> None:
        state = self._state
        stacks = letters.Stacks([view._replace(last_line=None) for view in views])
        if len(letters.sealed(self._box, stacks)) > MAX_LETTER_BYTES:
            self._output.say(warning(f"this node's stacks are left out: they exceed {MAX_LETTER_BYTES >> 20} MiB"))
            stacks = letters.Stacks(())
        self._tell(stacks)
        self._loop.until(lambda: state.stop or state.verdicts or state.told_to_stop(), float("inf"))

    def _begin_attempt(self, action: actions.StartRanks) -> None:
        start, self._workers = self._state.start, []
        assert start
        try:
            self._plan = self._meeting.plan_for(start)
            if self._locks is None and self._plan.ranks[0].folder:
                self._locks = prepare_folders([rank.folder or "" for rank in self._plan.ranks], self._plan.stage)
        except BindlaunchError as error:
            self._hear(events.Refused(error.status, error.message))
            if self._record:
                self._record.begin_attempt([], self._output)
        else:
            super()._begin_attempt(action)
        if self._record:
            self._record.replan(self._plan, start.attempt, self._output.say)

    def _report(self, stopped: frozenset[str]) -> None:
        self._wind_up(stopped)
        if not self._meeting.offer.terms.is_numbered:  # another node may get these ranks, and so their folders
            for lock in self._locks or ():
                os.close(lock)
            self._locks = None
        endings = [gist(ending) for ending in self._endings().values()]
        env = {**self._inherited, **self._plan.ranks[0].env}
        masked = [e._replace(exception=e.exception and without_secrets(e.exception, env)) for e in endings]
        self._tell(letters.Ended(masked))

    def _end_attempt(self, action: actions.EndAttempt) -> None:
        super()._end_attempt(action)
        if not self._state.verdicts:
            return
        status, text, cause, _, state = self._state.verdicts[0]
        self._lookout.overrule(state, status, cause)
        if self._record:
            agreed = {"verdict": text, "cause": cause and cause._asdict(), "state": state}
            self._record.amend({}, agreed, self._output.say)
