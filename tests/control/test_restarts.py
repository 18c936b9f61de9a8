"""The restart policy, given what ranks have printed. Most cases are those in which giving up would be wrong."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.control.counters import began_again, reached_total, read_counters
from bindlaunch.control.failures import FAILURES
from bindlaunch.control.rank_errors import read_error
from bindlaunch.control.restarts import decide
from bindlaunch.control.verdict import classified
from bindlaunch.job.cause import Cause, Evidence
from bindlaunch.job.events import AttemptEnded, Lost, Pace, Progress, Reading, Rules, Terms
from tests.support.replay import Cluster

NAN, TYPO = "ValueError: loss is nan", "NameError: name 'modle' is not defined"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.5 GiB free"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def raised(error, before=""):
    return f'{before}Traceback (most recent call last):\n  File "t.py", line 9, in <module>\n    run()\n{error}\n'


def counting(first, last, line="step {} loss 0.25\n"):
    return "".join(map(line.format, range(first, last + 1)))


def fail(job, output, host="b", lasts_s=10, others="", step=None, status=1, evidence=None):
    """Run one attempt, in which the other ranks have printed `others`. Return the decision."""
    members = job.members()
    job.run(members)
    job.wait(lasts_s)
    for each in members:
        rank = job.ending(each, None, False).rank
        job.send(each, Reading(rank, read_counters(output if each == host else others)))
    job.send(host, *[Progress(step=step, first_step=1)] * bool(step), *[evidence] * bool(evidence))
    job.fail(host, members.replace(host, ""), status, error=read_error(output))
    decision = job.last("journal", AttemptEnded).decision
    if decision.action != "give-up":
        job.restart([node.offer.host for node in job.coordinator.nodes.values()])
    return decision


def actions(outputs, nodes="ab", lasts_s=10, **rules):
    job = Cluster(nodes, restarts=9, numbered=False, **rules)
    return [fail(job, output, lasts_s=lasts_s).action for output in outputs]


@pytest.mark.parametrize(
    "outputs",
    [
        [raised(TYPO)] * 2,
        [raised(TYPO, f"attempt {n}, pid {4000 + n}, at 12:0{n}:01, loaded in {n}.5 s\n") for n in (1, 2)],
        [raised("ModuleNotFoundError: No module named 'trochvision'", "")] * 2,
        [raised(NAN, counting(first, 14)) for first in (0, 10)],
        [raised("ValueError: bad batch on rank 1")] * 2,
        [raised("RuntimeError: PytorchStreamReader failed reading zip archive")],
        [raised("OSError: [Errno 28] No space left on device")],
    ],
)
def test_a_fault_of_the_program_ends_the_job_with_the_ranks_status_and_costs_no_node(outputs):
    job = Cluster("abc", restarts=9, numbered=False)
    decisions = [fail(job, output) for output in outputs]
    assert [each.action for each in decisions] == ["restart"] * (len(outputs) - 1) + ["give-up"]
    assert job.status("abc") == 1 and f"{decisions[-1].reason}; {decisions[-1].remedy}" in job.said()


SPANS = [(1, 15), (11, 30), (21, 45), (41, 60)]


@pytest.mark.parametrize(
    "outputs",
    [
        *(
            [raised(NAN, counting(*span, line)) for span in SPANS]
            for line in (
                "step {} loss 0.25\n",
                "2026-01-02 10:11:12,345 INFO iter={}: 0.25\n",
                "{} 0.25 32\n",
                "Schritt {}\n",
                "\r 5%|#  | {}/900 [00:01<00:09, 9.1it/s]",
                '{{"loss": 0.25, "global_step": {}}}\n',
                "\x1b[32mEpoch {}\x1b[0m\n",
            )
        ),
        [raised(NAN, f"epoch {n}\n" + counting(1, 15)) for n in range(4)],  # the steps begin anew in each epoch
        [raised(NAN, f"step {n}\n") for n in range(4)],  # one step each time
        [raised(OOM, counting(1, 15, f"\r| {{}}/{900 - 15 * n} [")) for n in range(4)],  # a bar over what is left
        [raised(f"ValueError: bad record {1500 * n}") for n in range(4)],
        [raised(NAN, counting(1, last)) for last in (50, 31, 44, 12)],  # by chance
        [raised(each) for each in (NAN, TYPO, OOM, NAN)],
        [raised("RuntimeError: the moon is full")] * 4,
        [raised("ConnectionResetError: [Errno 104] Connection reset")] * 4,
        [raised("OSError: [Errno 116] Stale file handle")] * 4,
        ["Fatal Python error: Segmentation fault\n"] * 4,
        [raised(ECC)] * 4,
        [""] * 4,
    ],
)
def test_what_progresses_passes_or_is_unknown_gets_its_restarts(outputs):
    assert actions(outputs) == ["restart"] * 4


def test_a_long_attempt_may_have_saved_unseen_unless_it_shows_its_steps():
    assert actions([raised(NAN, "warmup step 500\n")] * 4, lasts_s=3600) == ["restart"] * 4
    assert actions([raised(NAN, counting(10, 14))] * 2, lasts_s=3600) == ["restart", "give-up"]


def test_progress_counts_on_whichever_rank_it_shows():
    job = Cluster("ab", restarts=9)
    assert {fail(job, raised(NAN), others=counting(*span)).action for span in SPANS} == {"restart"}
    assert {fail(job, raised(NAN, "step 0\n"), step=last).action for _, last in SPANS} == {"restart"}


def test_the_third_error_short_of_the_first_ends_the_job():
    job = Cluster("ab", restarts=9)
    assert [fail(job, raised(NAN), step=step).action for step in (50, 44, 47)] == ["restart", "restart", "give-up"]


CAUSES = st.builds(
    lambda row, host, certain: classified(Cause(1, host, "exception", "", certain, fingerprint=row.name), row.name),
    st.sampled_from([row for row in FAILURES if row.name != "local-disk-full"]),
    st.sampled_from("ab"),
    st.booleans(),
)


@given(st.lists(CAUSES, min_size=1, max_size=6), st.booleans(), st.integers(2, 4))
def test_only_a_certain_fault_of_the_program_ends_the_restarts_and_never_a_recurrence_after_progress(
    causes, moves, nodes
):
    history = [
        AttemptEnded(
            n, n, n + 1, "failed", 1, "failure", "", [cause], node=cause.host, pace=Pace(None, 1, 0, 5 + n * moves)
        )
        for n, cause in enumerate(causes)
    ]
    decision, last = decide(history, Rules(Terms(2, 2, 9)), nodes), causes[-1]
    assert decision.reason and (decision.action != "replace" or nodes > 2)
    if decision.action == "give-up":
        assert last.certain and last.fault == "program" and (last.advice == "stop" or not moves)


def test_faulty_hardware_is_replaced_at_once_and_comes_back_only_if_the_job_cannot_do_without():
    job = Cluster("abc", restarts=9, numbered=False)
    assert (fail(job, raised(ECC)).action, job.members()) == ("replace", "ac")
    assert (fail(job, raised(ECC), "c").action, job.members()) == ("restart", "ac")
    job.send("c", Lost())
    job.end("a")
    job.restart("ab")
    assert job.members() == "ab"


def test_a_range_goes_on_without_faulty_hardware_and_does_not_grow_onto_it():
    job = Cluster("abc", 2, 3, restarts=9, numbered=False)
    fail(job, raised(ECC))
    job.wait(600)
    assert job.members() == "ac" and len(job.got("journal", AttemptEnded)) == 1


def test_failures_that_stay_with_the_step_or_the_rank_are_not_the_nodes():
    crash = "Fatal Python error: Segmentation fault\n"
    assert actions([counting(10, 14) + crash] * 3, "abc") == ["restart"] * 3
    job = Cluster("abcd", restarts=9, numbered=False)
    assert [fail(job, crash, host).action for host in "bbccc"] == ["restart", "replace", *["restart"] * 3]


def test_a_full_local_disk_takes_a_spare_or_ends_the_job():
    full, error = Evidence("b", "local-disk-full", "the disk at /scratch is full"), "OSError: No space left on device"
    decisions = [
        fail(Cluster(each, restarts=9, numbered=False), raised(error), evidence=full) for each in ("abc", "ab")
    ]
    assert [each.action for each in decisions] == ["replace", "give-up"] and "/scratch" in decisions[1].reason


def test_the_options():
    assert actions([raised(TYPO)] * 3, restarts_on_any=True) == ["restart"] * 3
    job = Cluster("ab", restarts=9, restarts_on_any=True, give_up_statuses=(42,))
    assert [fail(job, "", status=status).action for status in (41, 42)] == ["restart", "give-up"]
    job = Cluster("ab", restarts=2, restart_window_s=3600)
    assert [fail(job, "", lasts_s=seconds).restart for seconds in (10, 10, 4000, 10, 10)] == [1, 2, 1, 2, 0]
    assert "giving up after 2 restarts within 3600 s" in job.said()


def round_of(output):
    return AttemptEnded(0, 0, 1, "succeeded", 0, counters=read_counters(output))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (counting(1, 100), counting(1, 103), True),
        (counting(1, 100), counting(81, 90), False),
        ("epoch 0\n" + counting(1, 100), "epoch 1\n" + counting(1, 100), False),
        (counting(1, 100, "step {}/900\n"), counting(1, 100, "step {}/800\n"), False),
        (counting(1, 4, "loading {}/4\n"), counting(1, 4, "loading {}/4\n"), False),
        ("step 0\n", "step 0\n", False),
        ("", "", False),
    ],
)
def test_a_round_began_again_only_if_its_steps_show_that(first, second, expected):
    assert began_again(round_of(first), round_of(second)) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("step 9/9", True),
        ("step 8/9", False),
        ("epoch 1 step 9/9", False),
        ("step 8/9\nsaving 4/4", False),
        ("4/4", False),
    ],
)
def test_a_program_has_finished_when_its_steps_reach_their_total(output, expected):
    assert reached_total(round_of(output)) == expected


def test_the_port_in_a_victims_error_is_no_progress():
    job, victim = (
        Cluster("ab", restarts=9),
        "    run(randn(8, 64))\nRuntimeError: closed by peer [10.0.0.2]:{}. This is",
    )
    assert [fail(job, raised(TYPO), others=victim.format(port)).action for port in (9452, 51885)][-1] == "give-up"


def test_new_steps_end_the_back_off():
    job = Cluster("ab", restarts=9, restarts_on_any=True)
    assert [fail(job, raised(NAN), step=step).pause_s for step in (5, 5, 5, 9, 9)] == [0.5, 1, 2, 0.5, 1]
