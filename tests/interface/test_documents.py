"""The JSON that releases print, and the files that they wrote (tests/stored/write.sh). Later ones may add keys."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.running import ROOT, output, planned, read, refusal, run, wait_for_files, write

STORED = ROOT / "tests/stored"


RELEASES = ("0.1.0", "0.2.0")
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def release():
    return RELEASES[-1]


@pytest.fixture(autouse=True)
def _among_stored_files(_in_an_empty_folder, release):
    shutil.copytree(STORED / release, ".", dirs_exist_ok=True)


def printed(*arguments):
    return json.loads(output(run(*arguments, "--format", "json")))


def stored(pattern):
    (path,) = Path().glob(pattern)
    return json.loads(path.read_text())


def as_far_as(new, old):
    """Return `new` without the keys that `old` lacks. A reason is prose, and may be reworded."""
    if isinstance(old, dict):
        return {key: old[key] if key == "reason" and new[key] else as_far_as(new[key], old[key]) for key in old}
    if isinstance(old, list) and len(old) == len(new):
        return list(map(as_far_as, new, old))
    return new


def keys(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, above)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {above + name, *keys(item, f"{above}{name}.")}}
    return set()


def assert_keys(document, top, **below):
    wanted = {*top.split(), *(f"{name}.{key}" for name, text in below.items() for key in text.split())}
    assert document["format"] == 1 and wanted - keys(document) == set()


def states(*arguments):
    return [(trial["state"], trial["attempts"]) for trial in printed("sweep", *arguments, "--results")["trials"]]


@each_release
def test_a_capture_is_the_same_machine_and_gives_the_same_plan():
    machine, plan = stored("topo.json"), stored("plan.json")
    assert as_far_as(printed("topo", "--topology", "capture.tar.gz"), machine) == machine
    assert as_far_as(planned("--topology", "capture.tar.gz", "--nproc-per-node", 8, "--ib", "single"), plan) == plan


@each_release
def test_a_run_record_has_the_same_keys_and_the_logs_the_same_names():
    script = '[ "$RANK$TORCHELASTIC_RESTART_COUNT" != 10 ] || exit 7'
    output(run("--nproc-per-node", 2, "--cpu", "off", "--log-dir", "new", "--max-restarts", 1, "sh", "-c", script))
    (path,), old = Path("new").glob("*/run.json"), stored("logs/*/run.json")
    new = json.loads(path.read_text())
    assert new["format"] == 1 and keys(old) - keys(new) == set()
    assert [(attempt["status"], attempt["failed_rank"]) for attempt in new["attempts"]] == [(7, 1), (0, None)]
    assert all((path.parent / rank["logs"][0]).exists() for attempt in old["attempts"] for rank in attempt["ranks"])


def test_the_keys_of_check(jobs):
    job = jobs.start("--nproc-per-node", 2, "--cpu", "off", "sh", "-c", "touch ready.$RANK; exec sleep 60")
    wait_for_files("ready.*", 2)
    done = run("check", "--format", "json", "--interval", "0.01", job.pid)
    assert "PID" in run("check", "--format", "table", "--interval", "0.01", job.pid).stdout
    job.terminate()
    assert (done.returncode, job.wait()) == (1, 143)
    assert_keys(
        json.loads(done.stdout),
        "ranks findings",
        ranks="""rank local_rank pid cpus planned_cpus memory_bytes_by_node device nic
            threads.pid threads.tid threads.name threads.cpus threads.busy""",
        findings="kind pids text remedy",
    )


def test_the_keys_of_tune():
    settings = ["--try=--threads 1", "--try=--threads 2"]
    document = json.loads(output(run("tune", "--repeat", 1, "--warmup", 0, *settings, "--format", "json", "true")))
    assert_keys(document, "winner conclusion", settings="options median samples")


@needs.module("mpi4py")
@needs.programs("mpirun")
def test_the_keys_of_survey():
    assert_keys(printed("survey"), "groups", groups="hosts facts differences")


@each_release
def test_a_job_file_gives_the_same_trials():
    assert output(run("sweep", "search.yaml", "--topology", "capture.tar.gz", "--print")) == read("search.txt")
    script = output(run("submit", "--print", "search.yaml")).splitlines()
    assert {"#SBATCH --time=2:00:00", "#SBATCH --gres=gpu:1", "#SBATCH --partition=gpu"} <= set(script)


@pytest.mark.parametrize(
    ("release", "file"),
    [*(("0.1.0", file) for file in ("finished.yaml", "utf-16.yaml", "windows-1252.yaml")), ("0.2.0", "finished.yaml")],
)
def test_a_finished_sweep_has_the_same_results_and_runs_nothing(file):
    sweep, old = ["sweep", file, "--dir", "finished.sweep"], stored("finished.json")
    assert run(*sweep).returncode == 1
    assert as_far_as(printed(*sweep, "--results", "--metric", r"accuracy=accuracy (\S+)"), old) == old
    assert read("ran") == ""


@each_release
def test_only_the_failed_trial_is_retried():
    output(run("sweep", "finished.yaml", "--retry-failed"))
    assert read("ran") == "2\n"
    assert states("finished.yaml") == [("succeeded", 1), ("succeeded", 2), ("succeeded", 1)]


@each_release
def test_an_interrupted_sweep_goes_on_where_it_was_and_writes_the_same_files():
    assert states("interrupted.yaml") == [("succeeded", 1), ("interrupted", 1), ("pending", 0)]
    output(run("sweep", "interrupted.yaml", "--vendor", "none"))
    assert read("ran") == "2\n3\n"
    assert states("interrupted.yaml") == [("succeeded", 1), ("succeeded", 2), ("succeeded", 1)]
    for name in ("trial", "plan", "status", "metrics"):
        file = f"7630dba10152f83f/{name}.json"
        old = keys(stored(f"finished.sweep/{file}")) - {"attempts.script"}  # which is now part of a version
        assert old - keys(json.loads(read(f"interrupted.sweep/{file}"))) == set()


@each_release
def test_a_queued_array_runs_each_trial_once():
    (manifest,) = Path().glob("queued.sweep/submissions/*/manifest.json")
    for part in (1, 0, 1):
        output(run("sweep", f"--manifest={manifest}", "--part", part))
    assert read("ran") == "3\n1\n2\n"
    assert states("--dir", "queued.sweep") == [("succeeded", 1)] * 3


def test_a_manifest_retries_in_a_folder_that_has_no_plans():
    shutil.copytree(STORED / "sweep-1", ".", dirs_exist_ok=True)
    trials = printed("sweep", "g.yaml", "--results")["trials"]
    assert [(trial["state"], trial["metrics"]) for trial in trials] == [
        ("succeeded", {"loss": 1}),
        ("failed", {"loss": 2}),
    ]
    output(run("sweep", "--manifest", "manifest.json", "--part", 0))
    assert states("g.yaml") == [("succeeded", 1), ("succeeded", 2)]


@pytest.mark.parametrize(("folder", "file"), [("logs", "why.json"), ("hung", "hung.json")])
def test_a_run_record_tells_the_same(folder, file):
    def facts(account):
        attempts = [(each["state"], each["status"], (each["cause"] or {}).get("rank")) for each in account["attempts"]]
        ranks = [(rank["rank"], rank["host"], rank["status"], rank["last_line"]) for rank in account["ranks"]]
        groups = [(group["ranks"], group["stack"]) for group in account["groups"]]
        return [account[key] for key in ("host", "command", "state", "status")], attempts, ranks, groups

    assert facts(printed("why", folder)) == facts(stored(file))


@needs.module("optuna")
@pytest.mark.parametrize(
    ("name", "line"),
    [
        *((name, f"{name}.yaml --env TYPED=1") for name in ("bayes", "stopped", "wandb")),
        ("multirun", "--dir multirun.sweep --multirun -- sh curve.sh x=1,2"),
    ],
)
def test_each_kind_of_sweep_resumes_with_nothing_run_again(name, line):
    old = stored(f"{name}.json")["trials"]
    assert as_far_as(printed("sweep", f"{name}.sweep")["trials"], old) == old
    new = json.loads(output(run("sweep", "--format", "json", *line.split())))["trials"]
    kept = old[:-1] if name == "wandb" else old  # W&B's grid leaves out the max
    assert as_far_as(new, kept) == kept and read("ran") == ""


@needs.module("optuna")
def test_a_search_goes_on_in_its_study():
    journal = read("bayes.sweep/optuna.journal")
    trials = printed("sweep", "bayes.yaml", "--env", "TYPED=1", "--trials", 4, "--booleans", "flag")["trials"]
    assert len(read("ran").split()) == 1 and [trial["version"] for trial in trials] == [1] * 4
    added = read("bayes.sweep/optuna.journal").removeprefix(journal)
    assert added.count('"bindlaunch_id"') == 1


@needs.module("optuna")
def test_a_queued_search_runs_its_trials():
    (manifest,) = Path().glob("queued-bayes.sweep/submissions/*/manifest.json")
    for part in (1, 0):
        output(run("sweep", f"--manifest={manifest}", "--part", part))
    assert states("queued-bayes.sweep") == [("succeeded", 1)] * 3


@needs.module("optuna")
def test_changes_since_a_release_ran_a_sweep_are_noticed():
    write("curve.sh", "echo loss 0")
    said = refusal(run("sweep", "stopped.yaml", "--env", "TYPED=2", "--nproc-per-node", 2))
    assert "the variable TYPED, --nproc-per-node, curve.sh have changed since 2" in said
