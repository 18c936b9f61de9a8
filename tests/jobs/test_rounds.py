"""What follows a round of `submit --continue`, given its attempts."""

import pytest

from bindlaunch.job.cause import Cause
from bindlaunch.job.events import AttemptEnded, Pace, Rules, Terms
from bindlaunch.jobs.submit.rounds import after_end, after_warning
from bindlaunch.slurm.client import listed_nodes, nodes_alike


def attempt(first=None, last=None, total=None, state="succeeded", warning="heeded"):
    pace = Pace(first_step=first, last_step=last, total_steps=total)
    return AttemptEnded(0, 0, 1, state, int(state != "succeeded"), pace=pace, warning=warning)


@pytest.mark.parametrize(
    ("rounds", "goes_on"),
    [
        ([[attempt()]], True),
        ([[]], True),
        ([[attempt(1, 90, 100)]], True),
        ([[attempt(1, 100, 100)]], None),
        ([[attempt(warning="unheeded")]], None),
        ([[attempt(warning=None)]], None),
        ([[attempt(state="failed")]], True),
        ([[attempt(state="failed", warning="unheeded")]], None),
        ([[attempt(1, 40, 100)], [attempt(1, 41, 100)]], False),
        ([[attempt(1, 40, 100)], [attempt(31, 35, 100)]], True),
        ([[attempt(1, 40, 100)], [attempt(1, 40, 60)]], True),
        ([[attempt(1, 40, state="failed", warning=None)], [attempt(1, 40)]], True),
        ([[attempt(1, 40, state="failed", warning=None), attempt(31, 35)], [attempt(31, 70)]], True),
    ],
)
def test_after_the_warning(rounds, goes_on):
    sequel = after_warning(rounds, "USR1")
    assert (sequel and sequel.goes_on) == goes_on


def test_a_node_is_left_out_at_its_second_failure_and_the_end_by_slurm_is_final():
    crash = AttemptEnded(0, 0, 1, "failed", 139, "failure", "", [Cause(0, "n1", "signal", "", True)], node="n1")
    rules = Rules(Terms(max_restarts=9))
    sequels = [after_end([[crash]] * count, 139, rules, 2, True) for count in (1, 2)]
    assert [(each.goes_on, each.blamed) for each in sequels] == [(True, []), (True, ["n1"])]
    assert not after_end([[crash]], 139, rules, 2, False).goes_on
    assert not after_end([[crash._replace(trouble="slurm")]], 143, rules, 2, True).goes_on


def test_only_working_nodes_of_the_same_kind_and_partition_can_take_a_nodes_place():
    differences = ["", "", "State=ALLOCATED", "State=IDLE+POWERED_DOWN", "Gres=gpu:8(S:1)", "State=IDLE+DRAIN"]
    differences += ["State=DOWN", "State=MIXED+NOT_RESPONDING", "Gres=gpu:4", "Partitions=other"]
    lines = [f"NodeName=n{n} {each} Gres=gpu:8(S:0) State=IDLE Partitions=a,b" for n, each in enumerate(differences)]
    assert nodes_alike(listed_nodes(lines), ["n0"], ["n1"], "b") == ["n2", "n3", "n4"]
