import json
import signal

from bindlaunch.jobs.tune import tune_report
from bindlaunch.options.jobs import Method
from tests.support import needs
from tests.support.running import PATIENCE_S, output, read, run, wait_for, write

METRIC = ("--metric", r"score (\S+)")
TWO_SETTINGS = ("--try=--threads 1", "--try=--threads 2")


def tuned(*arguments):
    return json.loads(output(run("tune", "--format", "json", *arguments)))


@needs.two_cpus
def test_a_planted_difference_is_found_among_the_placements_that_differ_here():
    found = tuned("--nproc-per-node", 2, *METRIC, "sh", "-c", "echo score $(OMP_NUM_THREADS= nproc)")
    names = [setting["options"] for setting in found["settings"]]
    assert found["winner"] == names[0] != "--cpu=off --mem=off" in names and "(the defaults)" in names
    assert f"best: {names[0]}\nit beats " in found["conclusion"]


def test_wall_time_is_compared_and_the_runs_are_interleaved():
    found = tuned(
        *TWO_SETTINGS,
        "--warmup",
        0,
        "--repeat",
        6,
        "sh",
        "-c",
        "printf $OMP_NUM_THREADS >> order; sleep 0.0$OMP_NUM_THREADS",
    )
    order = read("order")
    assert [sorted(order[at : at + 2]) for at in range(0, len(order), 2)] == [["1", "2"]] * 6
    assert {setting["options"]: min(setting["samples"]) > 0.01 for setting in found["settings"]} == {
        "--threads=1": True,
        "--threads=2": True,
    }


def test_equal_settings_give_no_measurable_difference():
    script = "echo . >> runs; echo score $((1000 + $(wc -l < runs) % 5))"
    assert output(run("tune", *TWO_SETTINGS, *METRIC, "sh", "-c", script)).endswith("\nno measurable difference\n")
    assert (
        "would take"
        in tuned(*TWO_SETTINGS, *METRIC, "--repeat", 2, "sh", "-c", "echo score $OMP_NUM_THREADS")["conclusion"]
    )


def test_the_runs_are_doubled_while_a_gain_could_hide_and_a_fixed_number_says_what_is_missing():
    noisy = (
        "sh",
        "-c",
        "echo . >> runs; echo score $((1000 + 60 * OMP_NUM_THREADS + $(cksum < runs | cut -c3-4 | sed s/^/1/)))",
    )
    found, few = tuned(*TWO_SETTINGS, *METRIC, *noisy), tuned(*TWO_SETTINGS, *METRIC, "--repeat", 6, *noisy)
    assert (found["winner"], found["more_runs"]) == ("--threads=1", 0) and len(found["settings"][0]["samples"]) > 7
    assert few["winner"] is None and few["conclusion"].endswith(f"--repeat {6 + few['more_runs']}")


@needs.two_cpus
def test_shielding_is_among_the_settings_and_the_unbound_run_does_without():
    def names(*options):
        return {setting["options"] for setting in tuned("--repeat", 1, *options, "true")["settings"]}

    assert "--shield-cores=1" in names() and "--cpu=off --mem=off --shield-cores=0" in names("--shield-cores", 1)


def test_more_runs_than_repeat_takes_are_not_advised():
    report = tune_report({"a": [1, 9] * 4, "b": [9, 1] * 4}, Method(), "table")
    assert "more runs" in report and "quieter machine" in report and "--repeat" not in report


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
