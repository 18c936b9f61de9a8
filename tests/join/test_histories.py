"""The coordinator, given histories of letters. The races are those that torchrun and NVIDIA's ft_launcher have had."""

import pytest

from bindlaunch.job.cause import Ending
from bindlaunch.launch.join.coordinator import Coordinator
from bindlaunch.launch.join.letters import (
    Beat,
    Ended,
    Gone,
    Look,
    Note,
    Progressed,
    Quiet,
    Ready,
    Stacks,
    Start,
    Stop,
    Terms,
    Trouble,
    Verdict,
    opened,
    sealed,
)
from bindlaunch.launch.join.meeting import Patience

TERM = Trouble("signal", 143, "was stopped by SIGTERM")
VICTIM = "Connection closed by peer"


class Job:
    """Its nodes go by their hosts' names, and `a` hosts the store."""

    def __init__(self, hosts, fewest=2, most=None, restarts=0, numbered=True, launchers=None):
        self.terms, self.now, self.mail, self.port = Terms(fewest, most or fewest, restarts, numbered), 0, [], 1000
        self.coordinator = Coordinator("a", self.terms, launchers, Patience(), None, 0)
        for number, host in enumerate(hosts):
            self.ready(host, number if numbered or launchers else None)

    def send(self, host, *letters):
        for letter in letters:
            self.mail += self.coordinator.hear(host, opened(sealed(host, letter))[1], self.now)

    def ready(self, hosts, number=None, **offer):
        for host in hosts:
            self.port += 1
            self.send(host, Ready(self.terms, host, number, 1, 1, 1, "same", host, self.port)._replace(**offer))

    def wait(self, seconds, alive):
        for _ in range(seconds):
            self.now += 1
            for host in alive:
                self.send(host, Beat())
            self.mail += self.coordinator.tick(self.now)

    def end(self, hosts, status=143, stopped=True, **more):
        for host in hosts:
            self.send(host, Ended([Ending(self.last(host, Start).first_rank, host, status, stopped=stopped, **more)]))

    def fail(self, host, others, status=3, **more):
        self.send(host, Trouble("failure", status))
        self.end(host, status, False, **more)
        self.end(others)

    def got(self, host, kind):
        return [letter for box, letter in self.mail if box == host and isinstance(letter, kind)]

    def last(self, host, kind):
        return self.got(host, kind)[-1]

    def notes(self, host="a"):
        return "\n".join(note.text for note in self.got(host, Note))

    def members(self):
        newest = max(letter.attempt for _, letter in self.mail if isinstance(letter, Start))
        return "".join(box for box, letter in self.mail if isinstance(letter, Start) and letter.attempt == newest)

    def verdict(self, hosts):
        (verdict,) = {self.last(host, Verdict) for host in hosts}
        return verdict


def test_ranks_follow_the_nodes_numbers_and_real_counts_and_odd_nodes_are_named():
    job = Job("", 3)
    job.ready("c", 2, ranks=4, devices=4, command="else")
    job.ready("b", 1, ranks=3, devices=3, active_ports=0)
    job.ready("a", 0, ranks=4, devices=4)
    assert [job.last(host, Start)[1:6] for host in "abc"] == [
        (0, 11, 0, 3, "a"),
        (4, 11, 1, 3, "a"),
        (7, 11, 2, 3, "a"),
    ]
    for text in (
        "(b) has 3 devices, where the others have 4",
        "(b) has 0 active network ports",
        "command on node 2 (c)",
    ):
        assert all(text in job.notes(host) for host in "abc")


def test_the_missing_are_named_while_waiting_and_when_time_is_up():
    job = Job("ab", 4)
    job.wait(599, "ab")
    assert "for nodes 2-3 of 4" in job.notes("b") and not job.got("a", Verdict)
    job.wait(1, "ab")
    assert job.verdict("ab").status == 125
    assert job.verdict("ab").text.startswith("waited 600 s (--join-timeout) in vain for nodes 2-3 of 4; check")


def test_two_nodes_with_one_number_are_named():
    job = Job("a")
    job.ready("b", 0)
    job.wait(1, "ab")
    assert job.verdict("ab").text.startswith("a and b are both node 0")


def test_a_node_with_other_terms_is_turned_away_and_the_job_goes_on():
    job = Job("a")
    job.ready("x", 1, terms=Terms(2, 2, 5, True))
    job.ready("b", 1)
    assert (job.members(), job.verdict("x").status) == ("ab", 125)
    assert "it has --nnodes 2 --max-restarts 5; give it the job's --nnodes 2 --max-restarts 0" in job.notes()


def test_race_a_node_that_fails_twice_leaves_one_count_and_nothing_of_the_last_attempt():
    job = Job("ab", restarts=5)
    for _ in range(2):
        job.fail("b", "a")
        job.ready("ab")
    assert [[start.attempt for start in job.got(host, Start)] for host in "ab"] == [[0, 1, 2]] * 2
    assert len({start.port for host in "ab" for start in job.got(host, Start)}) == 3
    assert job.verdict("ab").restart == 2 and "node 1 (b) has now been the cause 2 times" in job.verdict("ab").text


def test_race_when_rank_0s_node_goes_its_heir_is_the_master():
    job = Job("bac", 2, 3, numbered=False, launchers=3)
    assert job.last("c", Start).address == "b"
    job.send("b", Gone())
    job.end("ac")
    job.ready("ac")
    assert (job.members(), job.last("c", Start).address, job.last("a", Start).first_rank) == ("ac", "a", 0)


def test_race_a_node_may_leave_and_join_again():
    job = Job("ab", restarts=1)
    job.send("b", TERM)
    job.end("ab")
    assert (job.verdict("a").restart, job.verdict("b").restart) == (1, None)
    job.ready("a")
    job.ready("c", 1)
    assert job.members() == "ac"


def test_race_a_node_that_has_finished_takes_part_in_a_later_restart():
    job = Job("ab", restarts=1)
    job.end("a", 0, False)
    job.wait(900, "ab")
    assert not job.got("a", Verdict)
    job.fail("b", "")
    job.ready("ab")
    assert job.last("a", Start).attempt == 1


def test_race_a_node_that_was_paused_across_a_restart_cannot_touch_the_next_attempt():
    job = Job("abc", 2, 3, numbered=False)
    job.wait(31, "ab")
    job.end("ab")
    job.ready("ab")
    before = len(job.mail)
    job.fail("c", "")
    assert (job.members(), job.mail[before:], job.verdict("c").status) == ("ab", [], 125)


def test_race_a_node_that_goes_between_joining_and_the_start_is_not_counted():
    job = Job("ab", 3, numbered=False)
    job.send("b", Gone())
    job.ready("c")
    assert not job.got("a", Start)
    job.ready("d")
    assert job.members() == "acd"


def test_race_a_replacement_that_comes_before_its_node_is_missed_waits_and_takes_its_place():
    job = Job("ab", restarts=1)
    job.ready("c", 1)
    job.wait(3, "abc")
    assert not job.got("a", Verdict) + job.got("a", Stop)
    job.wait(31, "ac")
    job.end("a")
    job.ready("ac")
    assert job.members() == "ac"


def test_race_when_the_restarts_are_used_up_all_fail_alike_spares_too():
    job = Job("abc", restarts=1, numbered=False)
    job.fail("b", "a")
    job.ready("abc")
    job.fail("a", "b", 7)
    assert (job.verdict("abc").status, job.verdict("abc").restart) == (7, None)


def test_race_a_signal_ends_the_wait_and_spares_end_with_a_success():
    job = Job("ab", 3)
    job.send("a", TERM)
    assert job.verdict("b")[:2] == (143, "node 0 (a) was stopped by SIGTERM")
    job = Job("abc", numbered=False)
    job.end("ab", 0, False)
    assert job.verdict("abc").status == 0


def test_a_node_that_keeps_failing_gives_way_to_a_spare():
    job = Job("abc", restarts=9, numbered=False)
    for expected in ("ab", "ac"):
        job.fail("b", "a")
        job.ready("abc")
        assert job.members() == expected
    assert "node 1 (b) is left out" in job.notes()


def test_a_range_starts_after_its_last_call_and_grows_without_using_a_restart():
    job = Job("a", 1, 3, numbered=False)
    job.wait(10, "a")
    job.ready("b")
    job.wait(10, "ab")
    job.end("a")
    assert job.verdict("ab")[1:4] == ("the job grows from 1 to 2 nodes", None, 0)
    job.ready("ab")
    assert job.members() == "ab"


def test_the_job_hangs_only_when_all_nodes_are_quiet_and_no_rank_is_touched_until_all_have_looked():
    job = Job("ab")
    job.send("b", Quiet("silence"), Quiet(None))
    job.send("a", Quiet("silence"), Progressed())
    job.send("b", Quiet("silence"))
    assert not job.got("a", Look)
    job.send("a", Quiet("silence"), Stacks([]))
    assert job.got("b", Look) and not job.got("a", Stop)
    job.send("b", Stacks([]))
    job.end("ab")
    assert (job.verdict("ab").status, job.verdict("ab").state) == (124, "hung")


def test_the_cause_is_the_culprit_or_the_lost_node_though_a_victim_is_heard_first():
    job = Job("ab")
    job.send("a", Trouble("failure", 1))
    job.end("a", 1, False, exception=VICTIM)
    job.end("b", 1, False, exception="ValueError: bad batch")
    assert job.verdict("ab").text == "cause: rank 1 on b raised ValueError: bad batch"
    job = Job("ab")
    job.fail("a", "", 1)
    job.send("b", Gone())
    assert job.verdict("a")[:2] == (125, "node 1 (b) was lost: its launcher has gone")


@pytest.mark.parametrize("trouble", [Trouble("slurm", 143, "was stopped by Slurm"), TERM])
def test_a_job_that_cannot_be_whole_again_does_not_wait(trouble):
    job = Job("ab", restarts=3, launchers=2)
    job.send("b", trouble)
    job.end("ab")
    assert (job.verdict("ab").status, job.verdict("ab").restart) == (143, None)
