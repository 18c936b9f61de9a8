"""What spares buy: a trace of node faults, replayed through the restart policy.

FAULT_TRACE names `fault_trace.json` of stepfun-ai/InfiniteHBD-Trace, which has 400 servers. It lists those with faults.
"""

from __future__ import annotations

import json
import os
import random
import statistics
import sys
from collections import Counter
from pathlib import Path

from bindlaunch.control.restarts import decide
from bindlaunch.job.cause import Cause
from bindlaunch.job.events import AttemptEnded, Rules, Terms

SERVERS, NODES, SPARES, DRAWS = 400, 256, (0, 4, 16), 20
DAY_S, ROUND_S = 86400, 7 * 86400
RESTART_S, REDONE_S, QUEUE_S = 300, 900, (600, 7200)  # assumed; the work since a checkpoint every half hour is redone
RULES = Rules(Terms(NODES, NODES, 1000, is_numbered=False))
# The node lives, and a rank fails with an error that names the hardware. With any other fault the node is lost.
SEEN_BY_A_RANK = ("GPU", "NIC", "Parameter Plane Cable")
Event = tuple[float, str, bool, str]  # when, the server, whether the fault begins, and its class


class Job:
    """One job that runs for the whole trace, in allocations of a week. A scheduler replaces no node within one."""

    def __init__(self, spares: int, queue_s: float, servers: list[str], seed: int) -> None:
        self._size, self._queue_s, self._servers, self._chance = NODES + spares, queue_s, servers, random.Random(seed)
        self._faults: Counter[str] = Counter()
        self._nodes: list[str] = []  # the first are the members
        self._history: list[AttemptEnded] = []
        self._allocated_at = self._works_from = 0.0
        self.tally: Counter[str] = Counter()

    def replay(self, events: list[Event]) -> Counter[str]:
        for now, server, begins, kind in events:
            self._pass_time(now)
            self._faults[server] += 1 if begins else -1
            if begins and server in self._nodes:
                self._fault(now, server, kind)
        self._stop_work(events[-1][0], 0)
        return self.tally

    def _pass_time(self, now: float) -> None:
        while True:
            if not self._nodes and now >= self._allocated_at:
                sound = [each for each in self._servers if self._faults[each] <= 0]
                self._nodes, self._history = self._chance.sample(sound, self._size), []
            if now < (end := self._allocated_at + ROUND_S):
                return
            self._stop_work(end, 0)
            self._requeue(end)

    def _fault(self, now: float, server: str, kind: str) -> None:
        is_member = self._nodes.index(server) < NODES
        self._nodes.remove(server)
        if not is_member:
            return
        self._stop_work(now, REDONE_S)
        ended = AttemptEnded(len(self._history), 0, now, "failed", 1, "lost", node=server, hosts=[""] * NODES)
        if is_seen := kind in SEEN_BY_A_RANK:
            cause = Cause(0, server, "hardware", kind, True, "node", advice="swap")
            ended = ended._replace(trouble="failure", culprits=[cause])
        decision = decide([*self._history, ended], RULES, len(self._nodes) + is_seen)
        self._history.append(ended._replace(decision=decision))
        if decision.action == "replace":
            self.tally["replaced"] += 1
            self._works_from = now + RESTART_S
        else:  # a restart on the faulty node fails, and the next round leaves it out
            self.tally["requeued"] += 1
            self._requeue(now + RESTART_S * is_seen)

    def _stop_work(self, now: float, redone_s: float) -> None:
        self.tally["useful_s"] += round(max(0.0, now - self._works_from - redone_s))

    def _requeue(self, now: float) -> None:
        self._nodes, self._allocated_at = [], now + self._queue_s
        self._works_from = self._allocated_at + RESTART_S


def spares() -> None:
    if not (path := os.environ.get("FAULT_TRACE")):
        sys.exit("name the trace's absolute path in FAULT_TRACE")
    events = sorted(
        (each["event_time"] * DAY_S, each["node_id"], each["event_type"] == "fault_start", each["fault_type"]["Class"])
        for each in json.loads(Path(path).read_bytes())
    )
    faulty, span_s = sorted({server for _, server, _, _ in events}), events[-1][0]
    servers = [*faulty, *map(str, range(SERVERS - len(faulty)))]
    print(f"{sum(event[2] for event in events)} faults in {span_s / DAY_S:.0f} days; means of {DRAWS} draws of nodes")
    for queue_s in QUEUE_S:
        for count in SPARES:
            tallies = [Job(count, queue_s, servers, seed).replay(events) for seed in range(DRAWS)]
            replaced, requeued, useful_s = (
                statistics.mean(tally[key] for tally in tallies) for key in ("replaced", "requeued", "useful_s")
            )
            share = useful_s / span_s
            print(
                f"  {queue_s // 60} min in the queue, {count} spares: {replaced:.0f} nodes replaced, {requeued:.0f} "
                f"requeues for faults, useful {share:.1%} ({share * NODES / (NODES + count):.1%} per node)"
            )
