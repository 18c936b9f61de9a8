"""Decides for all nodes, on the one that hosts the store. Pure: letters and the time come in, and letters go out.

With one decider there is nothing to vote on. Each node's letters arrive in order, and it is ready again only after a
verdict, so none can be taken for a later attempt's.
"""

from __future__ import annotations

from collections.abc import Iterable

from bindlaunch.control.folding import folded_report
from bindlaunch.control.suspect import suspect
from bindlaunch.errors import REFUSED, abridged
from bindlaunch.launch.join import letters, roster
from bindlaunch.launch.join.attempt import DEPARTURES, FINAL, JobAttempt
from bindlaunch.launch.join.letters import Letter, Note, Ready, Terms, Trouble, Verdict
from bindlaunch.launch.join.meeting import JoinWait, Patience
from bindlaunch.launch.join.roster import Node
from bindlaunch.options.supervision import TIMED_OUT


class Coordinator:
    def __init__(
        self, own_box: str, terms: Terms, launchers: int | None, patience: Patience, on_failure: str | None, now: float
    ) -> None:
        self._own_box, self._terms, self._launchers = own_box, terms, launchers
        self._patience, self._on_failure = patience, on_failure
        self._now = self._last_arrival = now
        self._wait = JoinWait(patience.join_s, now)
        self._unready: set[str] = set()
        self._attempt: JobAttempt | None = None
        self._arrivals = self._attempts = self._restarts = 0
        self._said: set[str] = set()
        self._outbox: list[tuple[str, Letter]] = []
        self._by_number: dict[int | None, Node] = {}  # the last to arrive with each
        self.nodes: dict[str, Node] = {}
        self.end: Verdict | None = None

    def hear(self, box: str, letter: Letter, now: float) -> list[tuple[str, Letter]]:
        """Return the letters to send, each with its mailbox."""
        self._now = now
        if node := self.nodes.get(box):
            node.heard = now
            self._from_node(node, letter)
        elif isinstance(letter, Ready):
            self._admit(box, letter)
        return self._proceed()

    def tick(self, now: float) -> list[tuple[str, Letter]]:
        self._now, patience = now, self._patience
        for node in [node for node in self.nodes.values() if now - node.heard > patience.node_s]:
            lost = Trouble("lost", REFUSED, f"was lost: it has not answered for {patience.node_s:g} s (--node-timeout)")
            self._post([node], Verdict(REFUSED, f"{node.name} {lost.text}"))
            self._drop(node, lost)
        if self._attempt:
            self._grow(self._attempt)
        elif not self.end and len(roster.chosen(self.nodes.values(), self._terms)) < self._terms.fewest:
            news = self._wait.news(roster.missing(self.nodes.values(), self._terms, self._launchers), now)
            if isinstance(news, Verdict):
                self._finish(news)
            elif news:
                self._post(self.nodes.values(), news)
        return self._proceed()

    def _admit(self, box: str, offer: Ready) -> None:
        self._arrivals += 1
        node = Node(box, offer, 0 if box == self._own_box else self._arrivals, self._now)
        if offer.terms != self._terms:
            text = f"{node.name} was turned away: it has {offer.terms}; give it the job's {self._terms}"
            self._post([node], Verdict(REFUSED, text))
            self._say_once(text)
            if not (self._attempt or self._can_go_on()):
                self._finish(Verdict(REFUSED, text))
            return
        self.nodes[box] = self._by_number[offer.number] = node
        self._last_arrival = self._now
        self._post([node], self.end or letters.Welcome(self._own_box))
        if self._attempt and not self.end:
            self._post([node], Note("the job is running; this node waits until there is a place for it"))

    def _from_node(self, node: Node, letter: Letter) -> None:
        attempt = self._attempt
        if isinstance(letter, letters.Gone):
            self._drop(node, node.departure or Trouble("lost", REFUSED, "was lost: its launcher has gone"))
        elif isinstance(letter, letters.Beat):
            self._post([node], letter)
            self._refuse_a_twin_of(node)
        elif isinstance(letter, Ready):
            node.offer = node.offer._replace(port=letter.port)
            self._unready.discard(node.box)
        elif isinstance(letter, Trouble) and letter.kind in (*DEPARTURES, "timeout"):
            self._leave(node, letter)
        elif attempt and node.box in attempt.running:
            self._from_member(attempt, node, letter)

    def _refuse_a_twin_of(self, node: Node) -> None:
        """Until the earlier of the two has been heard again, it may be dead, and the later its replacement."""
        twin = self._by_number[node.offer.number]
        if self._terms.is_numbered and twin is not node and twin.box in self.nodes and not self._attempts:
            text = f"{node.offer.host} and {twin.offer.host} are both node {node.offer.number}"
            self._finish(Verdict(REFUSED, f"{text}; give each its own --node-rank"))

    def _from_member(self, attempt: JobAttempt, node: Node, letter: Letter) -> None:
        if isinstance(letter, Trouble):
            self._trouble(attempt, node, letter)
        elif isinstance(letter, letters.Progressed) and not attempt.has_progressed:
            attempt.has_progressed, attempt.active = True, set(attempt.running)
            self._post(attempt.members, letter)
        elif isinstance(letter, letters.Quiet):
            attempt.silence = letter.reason or attempt.silence
            (attempt.active.discard if letter.reason else attempt.active.add)(node.box)
        elif isinstance(letter, letters.Stacks) and node.box in attempt.looking:
            attempt.views += letter.views
            self._has_looked(attempt, node)
        elif isinstance(letter, letters.Ended):
            attempt.endings[node] = letter.endings
            self._is_out(attempt, node)
        if attempt.running and not (attempt.active or attempt.is_halted):
            self._trouble(attempt, node, Trouble("hang", TIMED_OUT, attempt.silence))

    def _leave(self, node: Node, trouble: Trouble) -> None:
        """A member stays to hear the verdict."""
        node.departure = trouble
        if self.end:
            return
        if self._attempt and node in self._attempt.members:
            self._trouble(self._attempt, node, trouble)
        else:
            self._post([node], Verdict(trouble.status))
            self._drop(node, trouble)

    def _drop(self, node: Node, trouble: Trouble) -> None:
        del self.nodes[node.box]
        self._unready.discard(node.box)
        verdict = Verdict(trouble.status, trouble.text if trouble.kind == "timeout" else f"{node.name} {trouble.text}")
        if self.end:
            return
        if node.box == self._own_box or not (self._attempt or self._can_go_on()):
            self._finish(verdict)
        elif self._attempt and node.box in self._attempt.running:
            self._trouble(self._attempt, node, trouble)
            self._is_out(self._attempt, node)
        else:
            self._post(self.nodes.values(), Note(verdict.text))

    def _trouble(self, attempt: JobAttempt, node: Node, trouble: Trouble) -> None:
        attempt.troubles.append((node, trouble))
        if attempt.is_halted or (trouble.kind == "failure" and self._on_failure == "wait"):
            return
        attempt.is_halted = True
        if trouble.kind == "hang" or (trouble.kind == "failure" and self._on_failure == "stacks"):
            attempt.looking = set(attempt.running)
        self._post(attempt.members, letters.Look() if attempt.looking else attempt.stop)

    def _is_out(self, attempt: JobAttempt, node: Node) -> None:
        attempt.running.discard(node.box)
        attempt.active.discard(node.box)
        if node.box in attempt.looking:
            self._has_looked(attempt, node)

    def _has_looked(self, attempt: JobAttempt, node: Node) -> None:
        attempt.looking.discard(node.box)
        if not attempt.looking:
            attempt.views.sort(key=lambda view: f"{view.rank:>9}")
            if attempt.views:
                report = folded_report(attempt.views, suspect(attempt.views))
                self._post(attempt.members, Note(f"where the ranks stand:\n{report}"))
            self._post(attempt.members, attempt.stop)

    def _grow(self, attempt: JobAttempt) -> None:
        size = len(attempt.members)
        if attempt.troubles or attempt.endings or size >= min(len(self.nodes), self._terms.most):
            return
        if len(self.nodes) >= self._terms.most or self._now >= self._last_arrival + self._patience.last_call_s:
            text = f"the job grows from {size} to {min(len(self.nodes), self._terms.most)} nodes"
            self._trouble(attempt, attempt.members[0], Trouble("growth", REFUSED, text))

    def _proceed(self) -> list[tuple[str, Letter]]:
        if self._attempt and not (self._attempt.running or self.end):
            self._conclude(self._attempt)
        if not (self._attempt or self._unready or self.end) and self._all_have_come():
            members = roster.chosen(self.nodes.values(), self._terms)
            if len(members) >= self._terms.fewest:
                self._start(members)
        sent, self._outbox = self._outbox, []
        return sent

    def _all_have_come(self) -> bool:
        if self._own_box not in self.nodes or len(self.nodes) < self._terms.fewest:
            return False
        is_full = len(self.nodes) >= (self._launchers or self._terms.most)
        return is_full or self._attempts > 0 or self._now >= self._last_arrival + self._patience.last_call_s

    def _start(self, members: list[Node]) -> None:
        self._attempt, places = JobAttempt(members), {node: place for place, node in enumerate(members)}
        for node in self.nodes.values():
            if node not in places and node.failures >= roster.REPEATEDLY:
                self._say_once(f"{node.name} is left out, and a spare takes its place")
            node.place = places.get(node)
        if spares := [node.name for node in self.nodes.values() if node not in places]:
            self._say_once(f"held as spares: {abridged(spares)}")
        for text in roster.oddities(members):
            self._say_once(text)
        master, size, first = members[0].offer, sum(node.offer.ranks for node in members), 0
        for node, place in places.items():
            numbers = (self._attempts, first, size, place, len(members))
            self._post([node], letters.Start(*numbers, master.address, master.port))
            first += node.offer.ranks
        self._attempts += 1

    def _conclude(self, attempt: JobAttempt) -> None:
        verdict, kind = attempt.verdict()
        leavers = {node.box: node for node, trouble in attempt.troubles if trouble.kind in DEPARTURES}
        staying, terms = len(self.nodes.keys() - leavers.keys()), self._terms
        is_free = kind == "growth" or (kind in DEPARTURES and terms.fewest < terms.most and staying >= terms.fewest)
        is_final = self._own_box in leavers or any(trouble.kind in FINAL for _, trouble in attempt.troubles)
        has_restart = is_free or self._restarts < terms.max_restarts
        if not verdict.status or is_final or not has_restart or not self._can_go_on(leavers):
            self._finish(verdict)
            return
        self._restarts += not is_free
        for box in leavers.keys() & self.nodes.keys():
            self._post([self.nodes.pop(box)], verdict)
        self._post(self.nodes.values(), verdict._replace(restart=0 if is_free else self._restarts))
        self._attempt, self._unready = None, set(self.nodes)
        self._wait = JoinWait(self._patience.join_s, self._now)

    def _can_go_on(self, leavers: Iterable[str] = ()) -> bool:
        """A scheduler replaces no launcher."""
        staying = len(self.nodes.keys() - leavers)
        return self._launchers is None or staying + self._launchers - self._arrivals >= self._terms.fewest

    def _finish(self, verdict: Verdict) -> None:
        self.end = self.end or verdict
        self._post(self.nodes.values(), self.end)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._post(self.nodes.values(), Note(text))

    def _post(self, nodes: Iterable[Node], letter: Letter) -> None:
        self._outbox += [(node.box, letter) for node in nodes]
