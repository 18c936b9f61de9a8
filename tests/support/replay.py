"""The pure engine on a clock of the test's: a node and its coordinator, or a coordinator and what nodes tell it."""

from collections import deque

from bindlaunch.control.coordinator import JOURNAL, Coordinator
from bindlaunch.control.node import STOPPING, Node
from bindlaunch.job import events, local
from bindlaunch.job.cause import Ending
from bindlaunch.job.codec import decode, encode
from bindlaunch.job.events import NEVER, OWN, Offer, Rules, Start, Terms
from bindlaunch.notes import Message
from bindlaunch.options.supervision import Supervision
from bindlaunch.planning.spec import job_spec
from bindlaunch.policies.plan import Memory, Plan, RankPlan

A, B = "rank 0", "rank 1"
ALL_GONE, IDLE, LAUNCHER_GONE = map(local.Noticed, ("all gone", "idle", "launcher gone"))
PLAN = Plan(tuple(RankPlan(rank, rank, (0,), Memory(), (), (0,), (), 1, "") for rank in range(2)), 2)


class Replay:
    """Two ranks that do only what the history says: (second, event, ...). `at_start` follows each start of theirs.

    `errors` has the exception that a rank has printed when it fails.
    """

    def __init__(self, *history, at_start=(), refusal=None, stuck=None, errors=None, stopping=STOPPING, **options):
        self._history, self._now, self._inbox = list(history), 0, deque()
        self._at_start, self._refusal, self._stuck, self._errors = at_start, refusal, stuck, errors or {}
        spec = job_spec(PLAN, Supervision(**options))
        self._node, self._coordinator = Node(spec, stopping, 0), Coordinator("job", spec.rules, 0)
        self.done = []
        self._hear(local.Connection("up"))
        for action in self._node.actions():
            self._do(action)
            self._hear(events.Tick())
        self.outcome, self.status = self._node.outcome, self._node.outcome.status

    def _do(self, action):
        self.done.append((self._now, action))
        if isinstance(action, local.Wait):
            self._wait(min(action.deadline, self._node.deadline(), self._coordinator.deadline()))
        elif isinstance(action, local.Tell):
            self._tell(action.event)
        elif isinstance(action, Start):
            self._statuses = {A: None, B: None}
            self._progress, self._progress_at = events.Progress(has_begun=False), self._now
            self._hear(local.Started(A), local.Started(B), *self._at_start)
            self._tell(events.Running([events.RankProcess(rank, 1, self._now) for rank in range(2)]))
            self._hear(self._refusal or local.Done())
        elif action == events.Ask("life"):
            last, age_s = self._progress, self._now - self._progress_at
            still_s = None if last.still_s is None else last.still_s + age_s
            self._hear(last._replace(idle_s=last.idle_s + age_s, still_s=still_s, looks=last.looks + 1))
        elif isinstance(action, events.Ask):
            self._tell(events.Stacks(()))
        elif isinstance(action, local.KillAll):
            self._hear(*[local.Exited(rank, 137) for rank, status in self._statuses.items() if status is None])
            self._hear(*[local.Done(self._stuck)] if self._stuck else [ALL_GONE, local.Done()])
        elif isinstance(action, local.Report):
            endings = [self._ending(name, name in action.stopped) for name in self._statuses]
            self._tell(events.Failed(endings) if action.ranks else events.Ended(endings, (), *action[2:]))
            self._hear(local.Done())
        elif isinstance(action, (local.AskToEnd, events.JobEnded)):
            self._hear(local.Done())

    def _ending(self, name, is_stopped):
        status, rank = self._statuses[name], int(name[5:]) if name.startswith("rank ") else name
        return Ending(rank, "host", status, None, None, is_stopped, self._errors.get(name) if status else None, ())

    def _wait(self, deadline):
        if self._history and self._history[0][0] <= deadline:
            self._now, *happened = self._history.pop(0)
            self._hear(*happened)
        else:
            assert self._now < deadline < NEVER, "it would spin, or wait for ever"
            self._now = deadline
        self._tell(events.Tick(), sender="")

    def _hear(self, *happened):
        for event in happened:
            if isinstance(event, events.Progress):
                looks = max(event.looks, self._progress.looks)
                self._progress, self._progress_at = event._replace(looks=looks), self._now
                self._tell(self._progress)
                continue
            if isinstance(event, local.Exited):
                self._statuses[event.rank] = event.status
            for action in self._node.hear(event, self._now):
                self._do(action)

    def _tell(self, event, sender=OWN):
        self._inbox.append((sender, event))
        if len(self._inbox) == 1:
            while self._inbox:
                for recipients, order in self._coordinator.hear(*self._inbox[0], self._now):
                    self._hear(*[order] * (OWN in recipients))
                self._inbox.popleft()

    def of(self, kind):
        """Return the time and the fields of each action of this kind."""
        return [(time, *action) for time, action in self.done if type(action) is kind]

    def times(self, kind):
        return [time for time, *_ in self.of(kind)]

    @property
    def attempts(self):
        return [action for _, action in self.done if isinstance(action, events.AttemptEnded)]

    @property
    def said(self):
        return [str(action) for _, action in self.done if isinstance(action, Message)]


class Cluster:
    """A coordinator whose nodes go by their hosts' names, which are letters. It runs on `a`."""

    def __init__(self, hosts, fewest=2, most=None, restarts=0, numbered=True, launchers=None, **rules):
        self.terms, self.now, self.mail, self.port = Terms(fewest, most or fewest, restarts, numbered), 0, [], 1000
        self.coordinator = Coordinator("job", Rules(self.terms, launchers, **rules), 0)
        for number, host in enumerate(hosts):
            self.offer(host, number if numbered or launchers else None)

    def send(self, host, *sent):
        for event in sent:
            mail = self.coordinator.hear(OWN if host == "a" else host, decode(encode(event), events.Record), self.now)
            names = {OWN: "a", JOURNAL: "journal"}
            self.mail += [(names.get(node, node), order) for recipients, order in mail for node in recipients]

    def offer(self, hosts, number=None, **more):
        for host in hosts:
            self.port += 1
            self.send(host, Offer(self.terms, host, number, 1, 1, 1, "same", host, host, self.port)._replace(**more))

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.coordinator.deadline()) <= end:
            self.now = deadline
            self.send("", events.Tick())
        self.now = end

    def restart(self, hosts):
        self.offer(hosts)
        self.wait(self.last("journal", events.AttemptEnded).decision.pause_s)

    def run(self, hosts):
        for host in hosts:
            self.send(host, events.Running([events.RankProcess(self.last(host, Start).first_rank, 1, self.now)]))

    def ending(self, host, status, stopped, **more):
        return Ending(self.last(host, Start).first_rank, host, status, stopped=stopped, **more)

    def end(self, hosts, status=143, stopped=True, **more):
        for host in hosts:
            self.send(host, events.Ended([self.ending(host, status, stopped, **more)]))

    def fail(self, host, others, status=3, **more):
        self.send(host, events.Failed([self.ending(host, status, False, **more)]))
        self.end(host, status, False, **more)
        self.end(others)

    def got(self, host, kind):
        return [order for node, order in self.mail if node == host and type(order) is kind]

    def last(self, host, kind):
        return self.got(host, kind)[-1]

    def said(self, host="a"):
        return "\n".join(map(str, self.got(host, Message)))

    def members(self):
        newest = self.last("journal", Start).attempt
        starts = (node for node, order in self.mail if isinstance(order, Start) and order.attempt == newest)
        return "".join(node for node in starts if node != "journal")

    def status(self, hosts):
        """Return the one status with which all of these have ended."""
        (status,) = {self.last(host, events.JobEnded).status for host in hosts}
        return status
