"""--progress and --start-timeout."""

import pytest

from bindlaunch.job.codec import decode
from bindlaunch.job.events import AttemptEnded
from tests.support.running import read, refusal, run, write

WARNINGS = "while echo warning; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("first", "limit"), [("true", "2 s (--start-timeout)"), ("echo step 1", "0.3 s (--hang-timeout)")]
)
def test_a_loop_of_warnings_is_no_progress(first, limit):
    done = run(
        "--progress", r"step \d", "--start-timeout", 2, "--hang-timeout", 0.3, "sh", "-c", f"{first}; {WARNINGS}"
    )
    assert done.returncode == 124 and f"matches --progress for {limit}" in done.stderr


def test_a_slow_start_and_matching_lines_are_no_hang():
    script = r"sleep 1.5; for i in $(seq 15); do printf '\rstep %s' $i; sleep 0.1; done"
    assert run("--progress", "^step", "--start-timeout", "1m", "--hang-timeout", 1, "sh", "-c", script).returncode == 0


def test_each_attempt_starts_anew_and_any_output_ends_its_start():
    script = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] || sleep 1000; echo up; sleep 1.5; exit 3"
    done = run("--start-timeout", 1, "--max-restarts", 1, "sh", "-c", script)
    assert done.returncode == 124 and "status 3" in done.stderr and done.stderr.count("--start-timeout") == 1


def test_a_pattern_needs_a_clock_and_must_be_valid():
    assert "add --hang-timeout" in refusal(run("--progress", "step", "true"))
    assert "not a regular expression" in refusal(run("--progress", "(", "--hang-timeout", 1, "true"))


def test_a_sweeps_trials_are_watched_too(tmp_path):
    grid = (
        f"command: [sh, -c, '{WARNINGS}']\nhyperparameters: {{x: [1]}}\nlaunch: {{progress: step, start-timeout: 0.3}}"
    )
    assert run("sweep", write("g.yaml", grid)).returncode
    (log,) = tmp_path.glob("g.sweep/*/attempt-1.log")
    assert "matches --progress for 0.3 s (--start-timeout)" in read(log)


def paces(tmp_path, *words):
    run(*words, env={"BINDLAUNCH_HISTORY": str(tmp_path / "history")})
    lines = (
        line for path in tmp_path.glob("history/**/*") if path.is_file() for line in path.read_bytes().splitlines()
    )
    return [decode(line, AttemptEnded).pace for line in lines if b'"type":"AttemptEnded"' in line]


def test_each_attempt_has_its_steps_and_their_times(tmp_path):
    script = "n=$TORCHELASTIC_RESTART_COUNT; echo step ${n}1; sleep 0.3; echo step ${n}2; exit $((1 - n))"
    first, second = paces(tmp_path, "--progress", r"step (?P<step>\d+)", "--max-restarts", 1, "sh", "-c", script)
    assert [(each.first_step, each.last_step) for each in (first, second)] == [(1, 2), (11, 12)]
    assert first.first_step_at < first.last_step_at < second.first_step_at


def test_steps_are_known_with_no_option(tmp_path):
    (pace,) = paces(tmp_path, "sh", "-c", 'for n in 5 10; do echo " iteration $n/ 99 |"; sleep 0.5; done')
    assert (pace.first_step, pace.last_step) == (5, 10)


def test_a_costly_pattern_is_named_and_the_time_limit_still_holds():
    script = "echo one two three four five six seven eight nine and then ten words; sleep 1000"
    done = run("--timeout", 1, "--hang-timeout", 60, "--progress", r"(\w+ ?)+: loss", "sh", "-c", script)
    assert done.returncode == 124 and "is too costly" in done.stderr and "--timeout of 1 s" in done.stderr
