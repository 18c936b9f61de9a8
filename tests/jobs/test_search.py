"""With the real Optuna."""

import json
import statistics
from pathlib import Path

import pytest

from bindlaunch.jobs.sweep.measuring import MetricValues
from bindlaunch.jobs.sweep.store import TrialFolder
from bindlaunch.options.jobs import Results
from tests.support import needs
from tests.support.running import output, read, refusal, run, wait_for, wait_for_files, write

pytestmark = needs.module("optuna")
BOWL = """awk "BEGIN { print \\"loss\\", ($2 - 1) ^ 2 + ($4 + 2) ^ 2 }" """


def search(script, axes="{x: {min: -5.0, max: 5.0}, y: {min: -5.0, max: 5.0}}"):
    write("trial.sh", "set -- $(echo $* | tr = ' '); echo $BINDLAUNCH_TRIAL_ID >> ran; " + script)
    return write("g.yaml", f"command: sh trial.sh\nhyperparameters: {axes}\nsweep: {{goal: loss=min, parallel: 1}}")


def trials(*options):
    return json.loads(output(run("sweep", "g.yaml", "--format", "json", *options)))["trials"]


@pytest.mark.long
def test_bayes_beats_random_at_an_equal_budget():
    search(BOWL)
    best = {
        kind: [
            trials("--search-type", kind, "--trials", 60, "--seed", seed, "--dir", f"{kind}{seed}")[0]["metrics"][
                "loss"
            ]
            for seed in range(7)
        ]
        for kind in ("bayes", "random")
    }
    assert statistics.median(best["bayes"]) < statistics.median(best["random"]) / 3, best


def test_a_search_resumes_after_sigkill_and_learns(jobs):
    search(f"[ $(wc -l < ran) != 12 ] || {{ touch waiting; sleep 1000; }}; {BOWL}")
    options = ("--search-type", "bayes", "--trials", 40)
    first = jobs.start("sweep", "g.yaml", *options)
    wait_for_files("waiting", 1)
    first.kill()
    wait_for(lambda: not jobs.alive())
    with open("g.sweep/optuna.journal", "a") as journal:
        journal.write('{"op_code":4,"wor')
    found, ran = {trial["id"]: trial for trial in trials(*options)}, read("ran").split()
    assert (len(found), len(ran), ran[11]) == (40, 41, ran[12])
    assert {trial["state"] for trial in found.values()} == {"succeeded"}
    losses = [found[each]["metrics"]["loss"] for each in ran]
    assert statistics.median(losses[-15:]) < statistics.median(losses[:10]) / 2


def test_a_search_of_few_points_runs_each_once_and_ends():
    write(search("echo loss $2", "{x: [1, 2, 3]}"), read("g.yaml") + "\nexclude: [{x: 2}]")
    assert [trial["parameters"]["x"] for trial in trials("--search-type", "bayes", "--trials", 9)] == ["1", "3"]
    assert "--goal" in refusal(run("sweep", write("h.yaml", "command: p"), "--search-type", "bayes", "--trials", 9))


def test_a_trial_that_lags_is_stopped_with_its_grace_and_stays_stopped():
    script = """
        trap 'sleep 0.3; echo saved; exit 0' TERM
        echo loss 9; echo loss $2
        [ $2 != 5 ] || while :; do sleep 0.05; done
    """
    search(script, "{x: [2, 5, 1]}")
    for _ in range(2):
        found = trials("--early-stop", 2)
        assert [(trial["parameters"]["x"], trial["state"], trial["attempts"]) for trial in found] == [
            ("1", "succeeded", 1),
            ("2", "succeeded", 1),
            ("5", "stopped", 1),
        ]
    folder = Path("g.sweep", found[2]["id"])
    assert "saved\n" in read(folder / "attempt-1.log") and json.loads(read(folder / "status.json"))["format"] == 2


def learnt():
    """Return the costs in the newest study, as Optuna's own tools read them."""
    import optuna

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("g.sweep/optuna.journal"))
    study = optuna.load_study(study_name=optuna.get_all_study_names(storage)[-1], storage=storage)
    return sorted(trial.value for trial in study.trials if trial.value is not None and len(trial.params) == 2)


def test_a_search_learns_what_the_table_shows_after_a_new_metric_an_edit_and_a_rerun():
    def losses(*options):
        return sorted(trial["metrics"].get("loss") for trial in trials("--search-type", "bayes", *options))

    search("echo cost $2$(cat more)", "{x: {min: 1, max: 99}, y: [a, b]}")
    write("more", "")
    assert losses("--trials", 1) == [None]
    assert losses("--trials", 3, "--metric", r"loss=cost (\S+)") == learnt()
    write("g.yaml", read("g.yaml").replace("[a, b]", "[c, b, a]"))
    assert losses("--trials", 4) == learnt()
    write("more", "000")
    assert losses("--trials", 4, "--rerun") == learnt() and learnt()[0] >= 1000


def test_a_small_search_does_not_stay_random():
    def points(goal):
        trials("--search-type", "bayes", "--trials", 8, "--goal", goal, "--dir", goal)
        return read("ran").split()[-8:]

    search(BOWL)
    low, high = points("loss=min"), points("loss=max")
    assert low[:3] == high[:3] and low[3] != high[3]


def test_the_values_of_one_rank_count_towards_stopping():
    write("t/log", "[1] loss 5\n[0] loss 5\n[0] loss 4\n[1] loss 4\n[1] val loss 9\n")
    values = MetricValues("loss", TrialFolder(".", "t"), {"attempts": [{"started": 0, "log": "log"}]}, Results())
    assert list(values.new_numbers(is_complete=False)) == [5, 4]
