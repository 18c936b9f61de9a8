"""Decides for the whole job, whether it has one node or many. Events and the time come in, and orders go out.

With one decider there is nothing to vote on. Each node's events arrive in order, and it offers again only when asked,
so none can be taken for a later attempt's. The modules that weigh a failure are imported when there is one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Union

from bindlaunch.control import roster
from bindlaunch.control.attempt import Attempt, Growth, Hang, Trouble
from bindlaunch.control.roster import JoinWait, Member
from bindlaunch.errors import REFUSED, abridged
from bindlaunch.job import events
from bindlaunch.job.cause import Ending
from bindlaunch.job.events import NEVER, OWN, AttemptEnded, JobEnded, Leaving, Offer, Order, Record, Rules
from bindlaunch.notes import warning
from bindlaunch.options.supervision import TIMED_OUT

JOURNAL = ""  # takes orders as a node does
WEIGH_EVERY_S = 0.1  # when a thousand nodes fail one after the other
SET_UP_S, LONGEST_SKEW_S = 120.0, 1.0
SAME_SIGNAL_S = 5.0  # srun and mpirun pass one signal to every launcher
FINAL = ("refusal", "timeout", "slurm")  # no restart follows these
Mail = list[tuple[Collection[str], Union[Order, events.Stall]]]


class Coordinator:
    def __init__(self, job: str, rules: Rules, now: float) -> None:
        self._job, self._rules, self._terms = job, rules, rules.terms
        self._is_alone = rules.terms.most == 1 and not rules.launchers
        self._now = self._last_arrival = self._pause_end = now
        self._join_wait = JoinWait(rules.join_s, now)
        self._unready: set[str] = set()
        self._attempt: Attempt | None = None
        self._history: list[AttemptEnded] = []
        self._arrivals = 0
        self._by_number: dict[int | None, Member] = {}  # the last to arrive with each
        self._signals: dict[int, tuple[float, set[str]]] = {}  # when each was passed on, and who has reported it
        self._was_interrupted = False
        self._said: set[str] = set()
        self._mail: Mail = []
        self.nodes: dict[str, Member] = {}
        self.end: JobEnded | None = None

    def hear(self, sender: str, event: Record, now: float) -> Mail:
        """Return the orders to send, each with its recipients."""
        self._now = now
        if node := self.nodes.get(sender):
            self._from_node(node, event)
        elif isinstance(event, Offer):
            self._admit(sender, event)
        if self._attempt and not self.end:
            self._watch(self._attempt)
        if not (self._attempt or self.end):
            self._gather()
        mail, self._mail = self._mail, []
        return mail

    def deadline(self) -> float:
        """Return when the coordinator has to hear that time has passed."""
        times = [self._last_arrival + self._rules.last_call_s] if self._terms.fewest < self._full_size else []
        if not (attempt := self._attempt):
            times += [self._pause_end, self._join_wait.due]
        elif attempt.halted is None:
            weighing = attempt.weigh_at if attempt.has_news else NEVER
            clock = attempt.clock
            times += [attempt.halt_by, clock.look_deadline, clock.deadline, clock.stall_deadline, weighing]
        return NEVER if self.end else min((time for time in times if time > self._now), default=NEVER)

    # Nodes come and go

    def _admit(self, sender: str, offer: Offer) -> None:
        self._arrivals += 1
        node = Member(sender, offer, 0 if sender == OWN else self._arrivals)
        if offer.terms != self._terms:
            text = f"{node.name} was turned away: it has {offer.terms}; give it the job's {self._terms}"
            self._say_once(text, also=[node])
            self._send([node], JobEnded(REFUSED, "failed"))
            if not (self._attempt or self._can_go_on()):
                self._finish(JobEnded(REFUSED, "failed", text))
            return
        twin = self._by_number.get(offer.number)
        is_taken = self._terms.is_numbered and self._attempt and twin and twin.id in self._attempt.running
        if is_taken and twin and (twin.id == OWN or twin.offer.command != offer.command):  # so it is no replacement
            text = f"the port is taken by another job with this target, whose {twin.name} is running"
            self._send([node], warning(text, remedy="choose another port for this one"))
            self._send([node], JobEnded(REFUSED, "failed"))
            return
        self.nodes[sender] = self._by_number[offer.number] = node
        self._last_arrival = self._now
        if self.end:
            self._send([node], self.end)
        elif self._attempt:
            self._send([node], warning("the job is running; this node waits until there is a place for it"))
        elif twin and twin.id in self.nodes and self._terms.is_numbered and not self._history:
            self._send([twin], events.Ask("offer"))  # if it does not answer, it is dead and this one replaces it
            self._unready.add(twin.id)

    def _from_node(self, node: Member, event: Record) -> None:
        attempt = self._attempt
        if isinstance(event, events.Lost):
            self._drop(node, node.leaving or Leaving("lost", REFUSED, f"was lost: {event.text}"), is_lost=True)
        elif self.end:
            return
        elif isinstance(event, Offer):
            self._offers_again(node, event)
        elif isinstance(event, Leaving):
            self._leave(node, event)
        elif isinstance(event, events.Signal):
            self._pass_on(node, event)
        elif attempt and node.id in attempt.running:
            self._from_member(attempt, node, event)

    def _offers_again(self, node: Member, offer: Offer) -> None:
        node.offer = node.offer._replace(port=offer.port)
        self._unready.discard(node.id)
        twin = self._by_number[node.offer.number]
        if self._terms.is_numbered and twin is not node and twin.id in self.nodes and not self._history:
            text = f"{node.offer.host} and {twin.offer.host} are both node {node.offer.number}"
            self._refuse(f"{text}; give each its own --node-rank")

    def _leave(self, node: Member, leaving: Leaving) -> None:
        """A member stays to hear the verdict, unless its ranks have finished."""
        node.leaving, attempt = leaving, self._attempt
        self._was_interrupted |= node.id == OWN and leaving.kind in ("signal", "slurm", "lost")
        if not attempt or node.place is None:
            self._drop(node, leaving)
        elif not leaving.has_finished:
            self._trouble(attempt, node, leaving)
        elif node.id not in attempt.running:
            self._drop(node, leaving)

    def _drop(self, node: Member, leaving: Leaving, is_lost: bool = False) -> None:
        attempt = self._attempt
        if attempt and _has_finished(attempt, node) and not attempt.troubles and not self.end:
            self._let_go(node)
        elif attempt and node.leaving and node.leaving.has_finished and not is_lost:
            return  # it hears the verdict on the others' trouble
        elif node.id == OWN or not (attempt or self._can_go_on(without=1)):
            self._end_for(node, leaving)
        elif attempt and node.id in attempt.running and not self.end:
            self._trouble(attempt, node, leaving)
            self._is_out(attempt, node)
        elif not self.end:
            if not (attempt and (node, leaving) in attempt.troubles):  # or the verdict says it
                self._say(f"{node.name} {leaving.text}")
            self._send([node], JobEnded(leaving.status))
        self.nodes.pop(node.id, None)
        self._unready.discard(node.id)

    def _let_go(self, node: Member) -> None:
        """Its ranks have finished, and the others' go on. Without the coordinator, each node ends with its own."""
        if node.id == OWN:
            text = f"{node.name} left when its ranks had finished, so how the others ended is not known"
            self._finish(JobEnded(0, "succeeded", text))
        else:
            self._send([node], JobEnded(0, "succeeded"))

    def _end_for(self, node: Member, leaving: Leaving) -> None:
        if self.end:
            return
        from bindlaunch.control.outcome import departure_text

        text = departure_text(node, leaving, self._is_alone)
        if leaving.kind == "timeout" or not self._is_alone:
            self._say(text)
        self._finish(JobEnded(leaving.status, "stopped", text))

    def _pass_on(self, node: Member, signal: events.Signal) -> None:
        when, reporters = self._signals.get(signal.number, (-NEVER, set()))
        if self._now - when > SAME_SIGNAL_S or node.id in reporters:
            self._signals[signal.number] = self._now, {node.id}
            self._send(self._attempt.members if self._attempt else self.nodes.values(), signal)
        else:
            reporters.add(node.id)

    # Between attempts

    @property
    def _full_size(self) -> int:
        return self._rules.launchers or self._terms.most

    def _gather(self) -> None:
        count, fewest = len(self.nodes), self._terms.fewest
        is_last_call_over = self._now >= self._last_arrival + self._rules.last_call_s
        has_all = count >= fewest and (count >= self._full_size or self._history or is_last_call_over)
        is_ready = has_all and OWN in self.nodes and not self._unready and self._now >= self._pause_end
        if is_ready and len(members := roster.chosen(self.nodes.values(), self._terms)) >= fewest:
            return self._start(members)
        if self._now >= self._join_wait.due and len(roster.chosen(self.nodes.values(), self._terms)) < fewest:
            text = self._join_wait.news(
                roster.missing(self.nodes.values(), self._terms, self._rules.launchers), self._now
            )
            return self._refuse(text) if self._join_wait.is_over(self._now) else self._say(text)
        return None

    def _start(self, members: list[Member]) -> None:
        self._attempt = Attempt(members, self._rules, self._history, self._now)
        places = {node: place for place, node in enumerate(members)}
        for node in self.nodes.values():
            if node not in places and node.blamed:
                has_spare = len(members) >= len(self._history[-1].hosts)
                self._say_once(f"{node.name} is left out{', and a spare takes its place' * has_spare}")
            node.place = places.get(node)
        if spares := [node.name for node in self.nodes.values() if node not in places and not node.blamed]:
            self._say_once(f"held as spares: {abridged(spares)}")
        for text in roster.oddities(members):
            self._say_once(text)
        master, size = members[0].offer, sum(node.offer.ranks for node in members)
        start = events.Start(len(self._history), self._job, 0, size, 0, len(members), master.address, master.port)
        used = max((each.decision.restart for each in self._history if each.decision), default=0)
        if 0 < self._terms.max_restarts <= used and not self._rules.restart_window_s:
            start = start._replace(are_restarts_used_up=True)
        self._mail.append(((JOURNAL,), start))
        # The master's own address may be a name that means loopback on its host.
        other = next((node.offer.address for node in members if node.offer.address != master.address), "")
        for node, place in places.items():
            neighbour = other if node.offer.address == master.address else master.address
            self._send([node], start._replace(node_rank=place, neighbour=neighbour))
            start = start._replace(first_rank=start.first_rank + node.offer.ranks)

    # During an attempt

    def _from_member(self, attempt: Attempt, node: Member, event: Record) -> None:
        if isinstance(event, events.Running):
            attempt.note(node, [Ending(each.rank, node.offer.host) for each in event.ranks])
            attempt.starting.discard(node.id)
            if not attempt.starting:
                attempt.clock.start(self._now)
        elif isinstance(event, events.Progress):
            attempt.clock.hear(node.id, event, self._now)
        elif isinstance(event, events.Stacks):
            if node.id in attempt.looking:
                attempt.views += event.views
                self._has_looked(attempt, node)
        elif isinstance(event, (events.Failed, events.Ended)):
            attempt.note(node, event.endings)
            failed = [each for each in event.endings if each.status and not each.stopped]
            if failed and not attempt.has_failed:
                attempt.has_failed = True
                self._trouble(attempt, node, min(failed, key=lambda each: each.ended or NEVER))
            if isinstance(event, events.Ended):
                attempt.ended[node.id] = event
                self._is_out(attempt, node)
                if node.leaving and node.leaving.has_finished and attempt.running:
                    self._drop(node, node.leaving)
        else:
            attempt.findings.append(event)

    def _trouble(self, attempt: Attempt, node: Member, trouble: Trouble) -> None:
        attempt.troubles.append((node, trouble))
        if not isinstance(trouble, Ending):
            self._halt(attempt, looks=isinstance(trouble, Hang) and not attempt.troubles[1:])
        elif self._rules.on_failure == "wait" and attempt.halted is None:
            if any(each.status is None for _, each in attempt.endings.values()):
                self._say(f"{events.rank_name(trouble.rank)} failed; --on-failure wait leaves the others running")
        else:
            attempt.halt_by = self._now + self._rules.culprit_wait_s
            # A mistake in the set-up meets every rank in turn. Stopped too soon, the others would seem sound.
            age_s, is_exception = self._now - attempt.started, trouble.error and trouble.error.is_exception
            if is_exception and age_s < SET_UP_S and attempt.clock.pace.last_step is None:
                attempt.weigh_at = self._now + min(age_s / 4, LONGEST_SKEW_S)

    def _watch(self, attempt: Attempt) -> None:
        if not attempt.running:
            return self._conclude(attempt)
        if attempt.halted is not None:
            return None
        if attempt.halt_by < NEVER:
            if self._now >= attempt.halt_by or self._knows_the_culprit(attempt):
                self._halt(attempt, looks=self._rules.on_failure == "stacks")
        elif self._now >= attempt.clock.look_deadline:
            attempt.clock.look(attempt.running, self._now)
            self._send((node for node in attempt.members if node.id in attempt.running), events.Ask("life"))
        elif self._now >= attempt.clock.deadline:
            self._trouble(attempt, attempt.members[0], Hang(attempt.clock.text))
        elif self._now >= attempt.clock.stall_deadline:
            attempt.stall = attempt.clock.stalled(self._now)
            self._look(attempt)
        elif size := self._larger_size(attempt):
            self._trouble(attempt, attempt.members[0], Growth(size))
        return None

    def _knows_the_culprit(self, attempt: Attempt) -> bool:
        """A rank that closes its sockets and dies slowly has yet to print its error, and TERM would prevent that."""
        if not attempt.has_news or self._now < attempt.weigh_at:
            return False
        from bindlaunch.control.verdict import lacks_culprit

        attempt.weigh_at, attempt.has_news = self._now + WEIGH_EVERY_S, False
        return not lacks_culprit(attempt.ordered_endings())

    def _larger_size(self, attempt: Attempt) -> int:
        if len(attempt.members) >= min(len(self.nodes), self._terms.most):
            return 0
        size = min(roster.sound(self.nodes.values()), self._terms.most)
        is_time = size == self._terms.most or self._now >= self._last_arrival + self._rules.last_call_s
        return size if size > len(attempt.members) and is_time and not (attempt.troubles or attempt.ended) else 0

    def _halt(self, attempt: Attempt, looks: bool) -> None:
        """With `looks`, no rank is touched until all nodes have sent their stacks."""
        if attempt.halted is not None:
            return
        attempt.halted, attempt.stall = self._now, ""
        if not looks:
            attempt.looking = set()
            self._send(attempt.members, _stop(attempt))
        elif not attempt.looking:
            self._look(attempt)

    def _look(self, attempt: Attempt) -> None:
        attempt.looking, attempt.views = set(attempt.running), []
        self._send(attempt.members, events.Ask("stacks"))

    def _is_out(self, attempt: Attempt, node: Member) -> None:
        attempt.running.discard(node.id)
        if node.id in attempt.looking:
            self._has_looked(attempt, node)

    def _has_looked(self, attempt: Attempt, node: Member) -> None:
        attempt.looking.discard(node.id)
        if attempt.looking:
            return
        from bindlaunch.control.folding import cause_line, folded_report
        from bindlaunch.control.outcome import hang_suspects

        attempt.views.sort(key=lambda view: f"{view.rank:>9}")
        cause = next(iter(hang_suspects(attempt)), None)
        if attempt.stall:
            self._mail.append(((JOURNAL,), events.Stall(attempt.number, attempt.stall, cause)))
            self._say(f"{attempt.stall}\n  {cause_line(cause) if cause else 'no rank stands out'}")
            return
        if any(view.status is None for view in attempt.views):
            self._say(f"where the ranks stand:\n{folded_report(attempt.views, cause)}")
        self._send(attempt.members, _stop(attempt))

    # After an attempt

    def _conclude(self, attempt: Attempt) -> None:
        ended = self._outcome(attempt)
        ended = ended._replace(decision=self._decision(attempt, ended)) if ended.status else ended
        self._history.append(ended)
        self._attempt = None
        self._mail.append(((JOURNAL,), ended))
        self._send(self.nodes.values(), ended._replace(hosts=()))
        if ended.status:
            self._announce(attempt, ended)
        if ended.decision and ended.decision.action != "give-up":
            self._restart(ended, ended.decision)
        elif self._is_cut_short(attempt, ended):
            self._finish(JobEnded(TIMED_OUT, "stopped"))
        else:
            self._finish(JobEnded(ended.status, ended.state))

    def _outcome(self, attempt: Attempt) -> AttemptEnded:
        ended = AttemptEnded(attempt.number, attempt.started, self._now, "succeeded", 0)
        if not attempt.has_succeeded():
            from bindlaunch.control.outcome import outcome

            ended = outcome(attempt, self._is_alone, self._now)
        if ended.cause or attempt.findings:
            from bindlaunch.control.counters import with_readings

            ended = with_readings(ended, attempt)
        return ended._replace(pace=attempt.clock.pace, hosts=tuple(node.offer.host for node in attempt.members))

    def _decision(self, attempt: Attempt, ended: AttemptEnded) -> events.Decision | None:
        from bindlaunch.control.restarts import decide

        leavers = [node for node in attempt.members if node.leaving and node.id in self.nodes]
        is_final = any(node.id == OWN or (node.leaving and node.leaving.kind in FINAL) for node in leavers)
        is_stuck = any(each.is_stuck for each in attempt.ended.values())
        if is_final or is_stuck or ended.trouble in FINAL or ended.warning:
            return None
        if not self._can_go_on(without=len(leavers)):
            return events.Decision("give-up")
        return decide([*self._history, ended], self._rules, roster.sound(self.nodes.values()))

    def _is_cut_short(self, attempt: Attempt, ended: AttemptEnded) -> bool:
        """Say whether only --timeout keeps the job from a restart."""
        if not (ended.status and _timeout(attempt)):
            return False
        from bindlaunch.control.restarts import decide

        return decide(self._history, self._rules, len(self.nodes)).action != "give-up"

    def _announce(self, attempt: Attempt, ended: AttemptEnded) -> None:
        """The culprit's node adds its own report, which on one node says it all."""
        from bindlaunch.control.folding import cause_line

        lines = [trouble.text for _, trouble in attempt.troubles if isinstance(trouble, Hang)]
        if not self._is_alone and ended.trouble != "timeout":
            lines = list(filter(None, [ended.text, ended.cause and cause_line(ended.cause)]))
        for text in filter(None, ("\n  ".join(lines), _timeout(attempt))):
            self._say(text)
        if (decision := ended.decision) and decision.reason:
            restart = f"restart {decision.restart} of {self._terms.max_restarts} in {decision.pause_s:g} s: "
            self._say(restart * bool(decision.restart) + decision.reason, decision.remedy)

    def _restart(self, ended: AttemptEnded, decision: events.Decision) -> None:
        for node in [node for node in self.nodes.values() if node.leaving]:
            self._send([self.nodes.pop(node.id)], JobEnded(ended.status, ended.state))
        if decision.node in self.nodes:
            self.nodes[decision.node].blamed += 1
        self._unready, self._pause_end = set(self.nodes), self._now + decision.pause_s
        self._join_wait = JoinWait(self._rules.join_s, self._now)
        self._send(self.nodes.values(), events.Ask("offer"))

    def _can_go_on(self, without: int = 0) -> bool:
        """A scheduler replaces no launcher."""
        launchers = self._rules.launchers
        return launchers is None or len(self.nodes) - without + launchers - self._arrivals >= self._terms.fewest

    def _refuse(self, text: str) -> None:
        self._say(text)
        self._finish(JobEnded(REFUSED, "failed", text))

    def _finish(self, end: JobEnded) -> None:
        if not self.end:
            self.end = end._replace(was_interrupted=self._was_interrupted)
            self._mail.append(((JOURNAL, *self.nodes), self.end))

    # Orders

    def _say_once(self, text: str, also: Iterable[Member] = ()) -> None:
        if text not in self._said or also:
            self._said.add(text)
            self._say(text, also=also)

    def _say(self, text: str, remedy: str = "", also: Iterable[Member] = ()) -> None:
        """Have it printed once on each console: by our own node, or else by the one that came first."""
        speakers: dict[str, Member] = {}
        for node in (*filter(None, [self.nodes.get(OWN)]), *self.nodes.values(), *also):
            speakers.setdefault(node.offer.console or node.id, node)
        self._send(speakers.values(), warning(text, remedy=remedy))

    def _send(self, nodes: Iterable[Member], order: Order) -> None:
        self._mail.append(([node.id for node in nodes], order))


def _stop(attempt: Attempt) -> events.Stop:
    _, first = attempt.troubles[0]
    return events.Stop(first.status or 0 if isinstance(first, Ending) else 0)


def _timeout(attempt: Attempt) -> str:
    troubles = (trouble for _, trouble in attempt.troubles if isinstance(trouble, Leaving))
    return next((trouble.text for trouble in troubles if trouble.kind == "timeout"), "")


def _has_finished(attempt: Attempt, node: Member) -> bool:
    ended = attempt.ended.get(node.id)
    return bool(
        ended and ended.endings and all(each.status == 0 for each in ended.endings if isinstance(each.rank, int))
    )
