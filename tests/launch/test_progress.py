"""--progress and --start-timeout."""

import pytest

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
    script = r"sleep 2.5; for i in $(seq 25); do printf '\rstep %s' $i; sleep 0.1; done"
    assert run("--progress", "^step", "--start-timeout", "1m", "--hang-timeout", 2, "sh", "-c", script).returncode == 0


def test_each_attempt_starts_anew_and_any_output_ends_its_start():
    script = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] || sleep 1000; echo up; sleep 2.5; exit 3"
    done = run("--start-timeout", 2, "--max-restarts", 1, "sh", "-c", script)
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
