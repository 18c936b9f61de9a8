import json
import random
import signal
from itertools import combinations

import pytest

from bindlaunch.jobs.comparison import chance_of, judge, runs_needed
from tests.support import needs
from tests.support.running import PATIENCE_S, output, read, run, wait_for, write

METRIC = ("--metric", r"score (\S+)")
TWO_SETTINGS = ("--try=--threads 1", "--try=--threads 2")


def tuned(*arguments):
    return json.loads(output(run("tune", "--format", "json", *arguments)))


def test_the_p_value_is_the_share_of_orderings_that_are_as_extreme():
    def out_of_order(lower):
        return sum(low > high for low in lower for high in set(range(9)) - set(lower))

    every = [out_of_order(lower) for lower in combinations(range(9), 4)]
    for lower in ((0, 1, 2, 3), (0, 1, 3, 6), (1, 2, 4, 5)):
        expected = 2 * sum(count <= out_of_order(lower) for count in every) / len(every)
        assert chance_of(lower, sorted(set(range(9)) - set(lower))) == pytest.approx(expected)


def test_among_equal_settings_a_winner_is_named_about_once_in_a_hundred_at_most():
    noise, runs = random.Random(1), runs_needed(6)
    verdicts = [
        judge({name: [noise.lognormvariate(0, 0.2) for _ in range(runs)] for name in "abcdef"}, False)
        for _ in range(1000)
    ]
    assert sum(verdict.best is not None for verdict in verdicts) <= 15 and all(
        verdict.enough_runs for verdict in verdicts
    )


@needs.two_cpus
def test_a_planted_difference_is_found_among_the_placements_that_differ_here():
    found = tuned("--nproc-per-node", 2, *METRIC, "sh", "-c", "echo score $(OMP_NUM_THREADS= nproc)")
    names = [setting["options"] for setting in found["settings"]]
    assert found["winner"] == names[0] != "--cpu=off --mem=off" in names and "(the defaults)" in names
    assert f"best: {names[0]}\nit beats " in found["conclusion"]


def test_wall_time_is_compared_and_the_runs_are_interleaved():
    found = tuned(
        *TWO_SETTINGS, "--warmup", 0, "sh", "-c", "printf $OMP_NUM_THREADS >> order; sleep 0.0$OMP_NUM_THREADS"
    )
    order = read("order")
    assert [sorted(order[at : at + 2]) for at in range(0, len(order), 2)] == [["1", "2"]] * runs_needed(2)
    assert {setting["options"]: min(setting["samples"]) > 0.01 for setting in found["settings"]} == {
        "--threads=1": True,
        "--threads=2": True,
    }


def test_equal_settings_give_no_measurable_difference():
    script = "echo . >> runs; echo score $((100 + $(wc -l < runs) % 5))"
    assert output(run("tune", *TWO_SETTINGS, *METRIC, "sh", "-c", script)).endswith("\nno measurable difference\n")
    assert (
        "would take"
        in tuned(*TWO_SETTINGS, *METRIC, "--repeat", 2, "sh", "-c", "echo score $OMP_NUM_THREADS")["conclusion"]
    )


def test_higher_can_be_better():
    assert (
        tuned(*TWO_SETTINGS, *METRIC, "--higher-is-better", "sh", "-c", "echo score $OMP_NUM_THREADS")["winner"]
        == "--threads=2"
    )


def test_ctrl_c_keeps_what_was_measured(jobs):
    write("run.sh", "echo . >> runs; [ $(wc -l < runs) -lt 4 ] || sleep 1000")
    tuner = jobs.start("tune", *TWO_SETTINGS, "--format", "json", "sh", "run.sh")
    wait_for(lambda: read("runs").count(".") == 4)
    tuner.send_signal(signal.SIGINT)
    assert tuner.wait(PATIENCE_S) == 130 and [
        len(setting["samples"]) for setting in json.loads(read("out"))["settings"]
    ] == [1, 1]


def test_a_failing_command_or_a_missing_number_ends_it_with_the_output():
    failed, silent = (
        run("tune", *TWO_SETTINGS, "sh", "-c", "echo broken; exit 3"),
        run("tune", *TWO_SETTINGS, *METRIC, "echo", "quiet"),
    )
    assert (
        (failed.returncode, silent.returncode) == (3, 125)
        and "| broken" in failed.stderr
        and "| quiet" in silent.stderr
    )


def test_another_ranks_output_does_not_spoil_the_metric():
    first = "printf 'score 1'; : > half; until [ -e other ]; do sleep 0.01; done; echo; rm half other"
    second = "until [ -e half ]; do sleep 0.01; done; echo 000; : > other"
    job = ("--nproc-per-node", 2, "sh", "-c", f"if [ $RANK = 0 ]; then {first}; else {second}; fi")
    printed = output(run("tune", *METRIC, "--try=--threads 3", "--repeat", 1, "--format", "json", *job))
    assert [setting["samples"] for setting in json.loads(printed)["settings"]] == [[1], [1]]
