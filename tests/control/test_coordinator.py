"""The coordinator of several nodes, given histories. The races are those that torchrun and ft_launcher have had."""

import pytest

from bindlaunch.control.rank_errors import read_error
from bindlaunch.job.events import (
    Ask,
    AttemptEnded,
    Failed,
    JobEnded,
    Leaving,
    Lost,
    Progress,
    Signal,
    Stacks,
    Start,
    Stop,
    Terms,
)
from tests.support.replay import Cluster

TERM = Leaving("signal", 143, "was stopped by SIGTERM")
VICTIM = "RuntimeError: Connection closed by peer"


def test_ranks_follow_the_nodes_numbers_and_real_counts_and_odd_nodes_are_named():
    job = Cluster("", 3)
    job.offer("c", 2, ranks=4, devices=4, command="else")
    job.offer("b", 1, ranks=3, devices=3, active_ports=0)
    job.offer("a", 0, ranks=4, devices=4)
    places = [(0, 11, 0, 3, "a"), (4, 11, 1, 3, "a"), (7, 11, 2, 3, "a")]
    assert [job.last(host, Start)[2:7] for host in "abc"] == places
    oddities = "(b) has 3 devices, where the others have 4", "(b) has 0 active network ports", "command on node 2 (c)"
    assert all(text in job.said(host) for text in oddities for host in "abc")


def test_the_missing_are_named_while_waiting_and_when_time_is_up():
    job = Cluster("ab", 4)
    job.wait(599)
    assert "for nodes 2-3 of 4" in job.said("b") and not job.got("a", JobEnded)
    job.wait(1)
    assert job.status("ab") == 125 and "waited 600 s (--join-timeout) in vain for nodes 2-3 of 4; check" in job.said()


def test_two_nodes_with_one_number_are_named_if_the_first_still_answers():
    job = Cluster("ab", 3)
    job.offer("x", 1)
    job.offer("c", 2)
    assert job.got("b", Ask) and not job.got("a", Start)
    job.offer("b", 1)
    assert job.status("abcx") == 125 and "b and x are both node 1" in job.said()
    job = Cluster("ab", 3)
    job.offer("x", 1)
    job.offer("c", 2)
    job.send("b", Lost())
    assert job.members() == "axc"


def test_a_node_with_other_terms_is_turned_away_and_the_job_goes_on():
    job = Cluster("a")
    job.offer("x", 1, terms=Terms(2, 2, 5, True))
    job.offer("b", 1)
    assert (job.members(), job.status("x")) == ("ab", 125)
    assert all("has --nnodes 2 --max-restarts 5; give it the job's --nnodes 2 --max" in job.said(each) for each in "ax")


def test_race_a_node_that_fails_twice_leaves_one_count_and_nothing_of_the_last_attempt():
    job = Cluster("ab", restarts=5)
    for _ in range(2):
        job.fail("b", "a")
        job.restart("ab")
    assert [[start.attempt for start in job.got(host, Start)] for host in "ab"] == [[0, 1, 2]] * 2
    assert len({start.port for host in "ab" for start in job.got(host, Start)}) == 3
    assert {job.last(host, AttemptEnded).decision.restart for host in "ab"} == {2}


def test_race_when_rank_0s_node_goes_its_heir_is_the_master():
    job = Cluster("bac", 2, 3, numbered=False, launchers=3)
    assert job.last("c", Start).address == "b"
    job.send("b", Lost())
    job.end("ac")
    job.restart("ac")
    assert (job.members(), job.last("c", Start).address, job.last("a", Start).first_rank) == ("ac", "a", 0)


def test_race_a_node_may_leave_and_join_again():
    job = Cluster("ab", restarts=1)
    job.send("b", TERM)
    job.end("ab")
    assert job.status("b") == 143 and not job.got("a", JobEnded)
    job.restart("a")
    job.offer("c", 1)
    assert job.members() == "ac"


def test_race_a_node_that_has_finished_takes_part_in_a_later_restart():
    job = Cluster("ab", restarts=1)
    job.end("a", 0, False)
    job.wait(900)
    assert not job.got("a", JobEnded)
    job.fail("b", "")
    job.restart("ab")
    assert job.last("a", Start).attempt == 1


def test_race_a_node_that_was_paused_across_a_restart_cannot_touch_the_next_attempt():
    job = Cluster("abc", 2, 3, numbered=False)
    job.send("c", Lost())
    job.end("ab")
    job.restart("ab")
    before = len(job.mail)
    job.fail("c", "")
    assert (job.members(), job.mail[before:]) == ("ab", [])


def test_race_a_node_that_goes_between_joining_and_the_start_is_not_counted():
    job = Cluster("ab", 3, numbered=False)
    job.send("b", Lost())
    job.offer("c")
    assert not job.got("a", Start)
    job.offer("d")
    assert job.members() == "acd"


def test_race_a_replacement_that_comes_before_its_node_is_missed_waits_and_takes_its_place():
    job = Cluster("ab", restarts=1)
    job.offer("c", 1)
    job.wait(30)
    assert not job.got("a", JobEnded) + job.got("a", Stop)
    job.send("b", Lost())
    job.end("a")
    job.restart("ac")
    assert job.members() == "ac"


def test_race_when_the_restarts_are_used_up_all_fail_alike_spares_too():
    job = Cluster("abc", restarts=1, numbered=False)
    job.fail("b", "a")
    job.restart("abc")
    job.fail("a", "b", 7)
    assert job.status("abc") == 7


def test_race_a_signal_ends_the_wait_and_spares_end_with_a_success():
    job = Cluster("ab", 3)
    job.send("a", TERM)
    assert (job.status("ab"), job.said("b")) == (143, "node 0 (a) was stopped by SIGTERM")
    job = Cluster("abc", numbered=False)
    job.end("ab", 0, False)
    assert job.status("abc") == 0


def test_a_node_that_keeps_failing_gives_way_to_a_spare():
    job = Cluster("abc", restarts=9, numbered=False)
    for expected in ("ab", "ac"):
        job.fail("b", "a")
        job.restart("abc")
        assert job.members() == expected
    assert "node 1 (b) is left out" in job.said()


def test_a_range_starts_after_its_last_call_and_grows_without_using_a_restart():
    job = Cluster("a", 1, 3, numbered=False)
    job.wait(10)
    job.offer("b")
    job.wait(10)
    job.end("a")
    assert "the job grows from 1 to 2 nodes" in job.said("b") and not job.last("b", AttemptEnded).decision.restart
    job.restart("ab")
    assert job.members() == "ab"


def test_the_job_hangs_only_when_all_nodes_are_quiet_and_no_rank_is_touched_until_all_have_looked():
    job = Cluster("ab", hang_s=100)
    job.run("ab")
    for _ in range(5):
        job.wait(90)
        job.send("b", Progress())
    assert Ask("stacks") not in job.got("a", Ask)
    job.wait(120)
    job.send("a", Stacks([]))
    assert job.last("b", Ask) == Ask("stacks") and not job.got("a", Stop)
    job.send("b", Stacks([]))
    job.end("ab")
    assert (job.status("ab"), job.last("a", JobEnded).state) == (124, "hung")


def test_a_node_that_goes_before_the_verdict_is_named_once():
    job = Cluster("ab")
    job.send("b", Leaving("lost", 125, "was lost: its launcher was killed"))
    job.end("b")
    job.send("b", Lost())
    job.end("a")
    assert job.said() == "node 1 (b) was lost: its launcher was killed"


def test_the_cause_is_the_culprit_or_the_lost_node_though_a_victim_is_heard_first():
    job = Cluster("ab")
    job.run("ab")
    job.fail("a", "", 1, exception=VICTIM)
    assert not job.got("b", Stop)
    job.end("b", 1, False, exception="ValueError: bad batch")
    assert job.said().startswith("cause: rank 1 on b raised ValueError: bad batch")
    job = Cluster("ab")
    job.fail("a", "", 1)
    job.send("b", Lost())
    assert (job.status("a"), job.said()) == (125, "node 1 (b) was lost: its launcher has gone")


@pytest.mark.parametrize("leaving", [Leaving("slurm", 143, "was stopped by Slurm"), TERM])
def test_a_job_that_cannot_be_whole_again_does_not_wait(leaving):
    job = Cluster("ab", restarts=3, launchers=2)
    job.send("b", leaving)
    job.end("ab")
    assert job.status("ab") == 143
    assert job.said().startswith("the job was stopped" if leaving.kind == "slurm" else "node 1 (b) was stopped")


def test_a_signal_that_all_nodes_get_is_the_jobs():
    job = Cluster("ab")
    job.send("b", TERM)
    job.send("a", TERM)
    job.end("ab")
    assert job.said().startswith(f"the job {TERM.text}; ")


@pytest.mark.parametrize("event", [TERM._replace(has_finished=True), Lost()])
def test_a_node_whose_ranks_have_finished_may_leave(event):
    job = Cluster("ab")
    job.end("b", 0, False)
    job.send("b", event)
    assert not job.got("a", Stop) and job.status("b") == 0
    job.end("a", 0, False)
    assert job.status("a") == 0


def test_a_node_that_finishes_and_leaves_while_others_are_stopped_hears_their_verdict():
    job = Cluster("abc", 3)
    job.end("c", 0, False)
    job.send("b", Failed([job.ending("b", 4, False)]))
    job.send("c", TERM._replace(has_finished=True))
    job.end("b", 4, False)
    job.end("a")
    assert job.status("abc") == 4


def test_a_signal_that_comes_through_every_launcher_reaches_the_ranks_once():
    job = Cluster("abc", 3)
    for host in "bac":
        job.send(host, Signal(10))
    assert [len(job.got(host, Signal)) for host in "abc"] == [1] * 3
    job.send("c", Signal(10), Signal(12))
    assert [len(job.got(host, Signal)) for host in "abc"] == [3] * 3


def test_launchers_that_share_a_console_say_each_thing_once():
    job = Cluster("", 3)
    for number, (host, console) in enumerate(zip("abc", "xxy")):
        job.offer(host, number, console=console)
    job.fail("b", "ac")
    assert ["cause: rank 1" in job.said(host) for host in "abc"] == [True, False, True]


@pytest.mark.parametrize(("age_s", "waits"), [(20, True), (600, False)])
def test_an_exception_during_the_set_up_gives_the_others_a_second_to_raise_it_too(age_s, waits):
    job, error = Cluster("ab"), read_error("", "ValueError: bad config")
    job.run("ab")
    job.wait(age_s)
    job.send("a", Failed([job.ending("a", 1, False, error=error)]))
    assert (not job.got("b", Stop)) == waits
    job.wait(1)
    assert job.got("b", Stop)
