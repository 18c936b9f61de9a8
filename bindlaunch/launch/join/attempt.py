"""One attempt on all its nodes, as the coordinator sees it, and the verdict on it. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.control.folding import cause_line
from bindlaunch.control.suspect import suspect
from bindlaunch.control.verdict import judge
from bindlaunch.job.cause import Cause, Ending
from bindlaunch.job.stacks import RankView
from bindlaunch.launch.join.letters import Stop, Trouble, Verdict
from bindlaunch.launch.join.roster import REPEATEDLY, Node

DEPARTURES = ("signal", "slurm", "lost")
STATES = {"failure": "failed", "refusal": "failed", "lost": "failed", "hang": "hung"}
FINAL = ("refusal", "timeout", "slurm")  # no restart follows these


class JobAttempt:
    def __init__(self, members: Sequence[Node]) -> None:
        self.members = members
        self.running = {node.box for node in members}
        self.active = set(self.running)  # whose hang clock has not run out
        self.looking: set[str] = set()
        self.views: list[RankView] = []
        self.endings: dict[Node, Sequence[Ending]] = {}
        self.troubles: list[tuple[Node, Trouble]] = []  # in the order in which we heard of them
        self.silence = ""
        self.has_progressed = self.is_halted = False

    @property
    def stop(self) -> Stop:
        _, first = self.troubles[0]
        return Stop(first.status if first.kind == "failure" else 0)

    def verdict(self) -> tuple[Verdict, str]:
        """Return the verdict, but for what follows, and the kind of its trouble. The culprit's node is charged."""
        endings = self._endings_in_order()
        is_done = len(self.endings) == len(self.members) and all(e.status == 0 and not e.stopped for e in endings)
        if not self.troubles or (is_done and self.troubles[0][1].kind in ("growth", "hang")):
            return Verdict(0, state="succeeded"), ""
        node, trouble = self.troubles[0]
        cause = {"failure": judge(endings), "hang": suspect(self.views)}.get(trouble.kind)
        if trouble.kind in ("failure", "hang") and not _is_own_fault(cause):
            # The ranks of the others often notice a lost node before we do.
            node, trouble = next((each for each in self.troubles if each[1].kind in DEPARTURES), (node, trouble))
        state = STATES.get(trouble.kind, "stopped")
        if trouble.kind not in ("failure", "hang"):
            text = trouble.text if trouble.kind in ("timeout", "growth") else f"{node.name} {trouble.text}"
            return Verdict(trouble.status, text, state=state), trouble.kind
        lines = [trouble.text] if trouble.text else []
        if cause:
            lines += [cause_line(cause), *self._charge(cause)]
        return Verdict(trouble.status, "\n  ".join(lines), cause, state=state), trouble.kind

    def _endings_in_order(self) -> list[Ending]:
        """The nodes' clocks may differ, so between nodes the order is that of their letters."""
        nodes = dict.fromkeys([*(node for node, _ in self.troubles), *self.endings])
        endings = [each for node in nodes for each in sorted(self.endings.get(node, ()), key=lambda e: e.ended or 0)]
        return [each._replace(ended=float(place)) for place, each in enumerate(endings, 1)]

    def _charge(self, cause: Cause) -> list[str]:
        node = next((node for node, endings in self.endings.items() if cause.rank in [e.rank for e in endings]), None)
        if not node or cause.kind == "victim":
            return []
        node.failures += 1
        return [f"{node.name} has now been the cause {node.failures} times"] if node.failures >= REPEATEDLY else []


def _is_own_fault(cause: Cause | None) -> bool:
    """A bare status 1 is how a rank ends that has lost a peer, where nobody reads its words."""
    return cause is not None and cause.certain and cause.kind != "victim" and not cause.text.endswith("status 1")
