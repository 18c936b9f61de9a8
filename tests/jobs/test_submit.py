import os
import sys
from pathlib import Path

import pytest
from hypothesis import given

from bindlaunch.jobs.submit.resources import least_share
from bindlaunch.slurm.client import listed_nodes
from tests.support.damage import damaged
from tests.support.running import call, output, read, refusal, run, write
from tests.support.tables import saved, table


@pytest.fixture(autouse=True)
def _without_slurm_or_a_site_file(monkeypatch):
    """The real sbatch must never be run without the test cluster."""
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.path.dirname(sys.executable)}")
    monkeypatch.setenv("BINDLAUNCH_SITE", str(write("site.yaml", "")))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    write("train.py", "import os, sys\nprint(os.environ['PYTHON_EXEC'], sys.argv[1:])")


def script(*arguments):
    return output(run("submit", "--print", *arguments))


def directives(*arguments):
    return {line[8:] for line in script(*arguments).splitlines() if line.startswith("#SBATCH ")}


def test_what_joins_nodes_is_passed_on_and_a_range_outlives_a_node():
    joined = script("--nodes", 2, "--time", "1h", "--max-restarts", 2, "--join", "on", "--rdzv-conf", "a=1", "train.py")
    assert "--join=on --max-restarts=2" in joined and "--kill-on-bad-exit" in joined
    ranged = script("--nodes", 4, "--time", "1h", "--nnodes", "2:3", "train.py")
    assert "--nodes=4" in ranged and "--nnodes=2:3" in ranged and ranged.count("--no-kill") == 2
    assert "--kill-on-bad-exit" not in ranged
    assert "joined nodes" in refusal(run("submit", "--print", "--time=1h", "--nnodes=2:3", "--join=off", "train.py"))


def test_the_whole_script():
    slurm = ("-N2", "--gpus", "a100:8", "--cores", 64, "--memory", "480GiB", "--time", "2d", "-p", "gpu", "-A", "lab")
    extras = ("--signal", "USR1@2m", "--requeue", "--modules", "cuda/12.4", "--sbatch=--qos=high")
    launch = ("--nproc_per_node", 8, "--mem", "node", "train.py", "--name", "a b")
    assert script(*slurm, *extras, *launch).splitlines() == [
        "#!/bin/bash -l",
        *(
            f"#SBATCH --{directive}"
            for directive in (
                "job-name=train.py", "output=./slurm-%j.out", "nodes=2", "ntasks-per-node=1", "gres=gpu:a100:8",
                "cpus-per-task=64", "threads-per-core=1", "mem=480G", "time=48:00:00", "partition=gpu", "account=lab",
                "signal=USR1@120", "requeue", "open-mode=append", "qos=high",
            )
        ),
        "set -e",
        "unset MASTER_ADDR MASTER_PORT",
        f"cd {os.getcwd()}",
        "module load cuda/12.4",
        "export PYTHON_EXEC=python3",
        "read -r BINDLAUNCH_KEY < /proc/sys/kernel/random/uuid; export BINDLAUNCH_KEY",
        'export BINDLAUNCH_FAILURE_FILE=./failure."$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"',
        f"exec {sys.executable} -m bindlaunch submit --in-job=. --requeue -- \\",
        "    srun --ntasks=2 --ntasks-per-node=1 --kill-on-bad-exit "
"--export=ALL --cpu-bind=none --cpus-per-task=64 \\",
        f"    {sys.executable} -m bindlaunch run --join=on --nproc-per-node=8 --mem=node -- train.py --name 'a b'",
    ]  # fmt: skip
    assert sorted(os.listdir()) == ["site.yaml", "train.py"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--nproc-per-node", 2, "--devices-per-rank", 2), "--gres=gpu:4"),
        (("--nproc-per-node", 4, "--cores-per-rank", 8), "--cpus-per-task=32"),
        (("--gres", "dcu:4", "--nproc-per-node", "auto", "--cores-per-rank", 8), "--cpus-per-task=32"),
        (("--gpus", 4, "--nproc-per-node", 4), "--cpus-per-task=4"),
        (("--nproc-per-node", 4, "--mpi", "pmix"), "--ntasks-per-node=4"),
        (("--gpus", 4), "--cpus-per-task=4"),
        (("--exclusive",), "--mem=0"),
        (("--continue", 3, "--time", "1h"), "--signal=B:USR1@120"),
        (("--nnodes", 3), "--nodes=3"),
        (("--time", "90m"), "--time=1:30:00"),
    ],
)
def test_the_request_follows_from_the_launch(options, expected):
    assert expected in directives(*options, "train.py")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (("--gpus", 1, "--nproc-per-node", 4), "would not fit"),
        (("--gpus", 4, "--nproc-per-node", 2), "would not fit"),
        (("--gpus", 2, "--devices", "2,3"), "from 0"),
        (("--nproc-per-node", "gpu"), "--gpus"),
        (("--cores", 4, "--nproc-per-node", 8), "too few"),
        (("--nodes", 2, "--nnodes", 3), "--nodes alone"),
        (("--time", 48), "no unit"),
        (("--time", "1:30"), "no unit"),
        (("--mem", "64G"), "--memory"),
        (("--sbatch=--ntasks=8",), "--nproc-per-node"),
        (("--sbatch=--cpus-per-t=8",), "--cores"),
        (("--job-name", "a\n#SBATCH --exclusive"), "line end"),
        (("--master-addr", "h"), "Slurm decides"),
        (("--continue", 2), "add --time"),
        (("--continue", 2, "--time", "1m", "--signal", "USR1@2m"), "raise --time"),
        (("--requeue", "--sbatch=--no-requeue"), "either it or --requeue"),
        (("--launcher", " "), "--launcher: the value is empty"),
        (("--retries", 1), "single launch"),
        (("--max-running", 2), "single launch"),
        (("--time", "1m", "--signal", "USR1@5m"), "300 s before the end of 0:01:00"),
        (("--account", "mine", "--sbatch=--account=other"), "use --account"),
        (("--partition", "gpu", "--sbatch=--part=debug"), "use --partition"),
        (("--nodes", 2, "--rank-table", "auto"), "one server"),
    ],
)
def test_what_would_disagree_is_refused(options, hint):
    assert hint in refusal(run("submit", *options, "train.py"))
    assert not os.path.exists("bindlaunch-jobs")


def test_site_defaults_yield_to_the_job_file_and_the_command_line():
    write("site.yaml", "slurm:\n  partition: gpu\n  account: lab\n  time: 1h\n  sbatch: [--qos=low]\n")
    write("job.yaml", "command: train.py\nslurm: {time: 12:00:00, account: mine}")
    expected = {"--partition=gpu", "--account=other", "--time=12:00:00", "--qos=low", "--exclusive"}
    assert directives("--account", "other", "--sbatch=--exclusive", "job.yaml") >= expected


def test_an_array_stays_below_the_sites_limit():
    write("g.yaml", "command: train.py\nhyperparameters: {a: {min: 1, max: 25, step: 1}}")
    assert "--array=0-8%2" in directives("--max-array-size", 10, "--max-running", 2, "g.yaml")
    assert "--array=0-6" in directives("--gpus", 4, "g.yaml")
    assert "--cpus-per-task=16" in directives("--gpus", 4, "--trials-per-device", 2, "--cores-per-rank", 2, "g.yaml")


@pytest.mark.parametrize("case", ["none", "V100"])
def test_a_job_that_asked_for_gpus_never_falls_back_to_cpus(case):
    write("bin/sbatch", "#!/bin/sh\necho '77;cluster'", 0o755)
    write("g.yaml", f"command: train.py\ndevice_parameters:\n  {case}: {{fast: true}}")
    assert output(run("submit", "--gpus", 2, "--vendor", "none", "g.yaml")) == "77\n"
    assert "needs an accelerator" in refusal(run("sweep", "--manifest", next(Path().rglob("manifest.json"))))


def test_the_script_loads_modules_and_enters_the_image():
    write(
        "bin/srun",
        '#!/bin/sh\nfor word; do case $word in --*) echo "$word" >> srun; shift;; *) exec "$@";; esac; done',
        0o755,
    )
    write("bin/module", '#!/bin/sh\necho "$@" >> loaded', 0o755)
    image = ("--container-image", "registry#pytorch:24.07", "--container-mounts", "/my data:/data")
    write("job", script(*image, "--modules", "a/1,b;c", "train.py", "$x"))
    assert output(call("/bin/bash", "job")) == "python3 ['$x']\n" and read("loaded") == "load a/1\nload b;c\n"
    assert f"--container-image=registry#pytorch:24.07\n--container-mounts=/my data:/data,{os.getcwd()}:" in read("srun")


def test_without_sbatch_or_when_it_refuses_the_script_is_kept():
    assert "is saved as" in refusal(run("submit", "train.py"))
    write("bin/sbatch", "#!/bin/sh\nexit 1", 0o755)
    assert "did not accept" in refusal(run("submit", "train.py")) and len(list(Path().rglob("job.sbatch"))) == 2


def test_a_request_for_devices_replaces_the_sites():
    write("site.yaml", "slurm: {gpus: 1}")
    assert "--gres=dcu:4" in directives("--gres", "dcu:4", "train.py")
    assert "gres" not in script("--gpus", 0, "train.py")
    assert "--cpus-per-task=2" in directives("--gres", "gpu:0", "--nproc-per-node", 2, "train.py")


def test_a_job_file_that_is_one_run_may_span_nodes():
    write(
        "job.yaml", "command: train.py\ndefault_parameters: {lr: 1e-3}\nlaunch: {nproc-per-node: 2}\nslurm: {nodes: 2}"
    )
    assert script("job.yaml").endswith(" run --join=on --nproc-per-node=2 --expand -- train.py --lr 1e-3\n")


def test_the_request_follows_from_a_rank_table():
    path = saved(table(("a", range(4)), ("b", range(4))))
    assert directives("--rank-table", path, "train.py") >= {"--nodes=2", "--cpus-per-task=4"}
    assert "has 2 servers, not 3" in refusal(run("submit", "--nodes", 3, "--rank-table", path, "train.py"))


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (("--gpus", 2, "--parallel", 4), "room for 2"),
        (("--trials-per-device", 2), "add --gpus"),
        (("--gpus", 4, "--trials-per-job", 1), "idle"),
    ],
)
def test_a_sweep_that_disagrees_with_its_request_is_refused(options, hint):
    write("g.yaml", "command: train.py\nhyperparameters: {a: [1, 2, 3, 4]}")
    assert hint in refusal(run("submit", *options, "g.yaml"))


def test_a_job_file_keeps_its_placeholders_on_several_nodes():
    write("bin/sbatch", "#!/bin/sh\necho 77", 0o755)
    write("job.yaml", "default_parameters: {id: '{rank}', out: '{trial_dir}'}")
    output(run("submit", "--nodes", 2, "job.yaml", "--", "train.py"))
    text = read(next(Path().rglob("job.sbatch")))
    assert "--expand -- train.py --id '{rank}' --out " in text and os.path.isdir(text.split()[-1])


def test_setup_lines_run_first_an_active_venv_stays_and_variables_stay_text():
    write("bin/srun", '#!/bin/sh\nfor word; do case $word in --*) shift;; *) exec "$@";; esac; done', 0o755)
    write("bin/module", "#!/bin/sh", 0o755)
    write("my venv/bin/python3", '#!/bin/sh\necho "venv $WORD"', 0o755)
    write("job.yaml", "variables: {V: x}\nslurm:\n  modules: a\n  setup:\n  - export WORD={V}")
    changed, env = ("--set", "V=$(echo no); 'it'"), {"VIRTUAL_ENV": os.path.abspath("my venv")}
    write("bin/sbatch", "#!/bin/sh\necho 77", 0o755)
    output(run("submit", *changed, "job.yaml", "--", "train.py", env=env))
    output(call("/bin/bash", next(Path().rglob("job.sbatch")), env={"SLURM_ARRAY_TASK_ID": "0"}))
    assert read(next(Path().rglob("attempt-1.log"))) == "venv $(echo no); 'it'\n"
    write("job.yaml", 'variables: {V: x}\nslurm:\n  setup: export WORD="{V}"')
    assert "line 3: {V} is" in refusal(run("submit", *changed, "job.yaml", "--", "train.py"))


def test_a_failing_squeue_is_no_empty_queue():
    write("bin/sbatch", "#!/bin/sh\necho 77; echo >> submitted", 0o755)
    write("bin/squeue", "#!/bin/sh\necho 'Socket timed out' >&2; exit 1", 0o755)
    output(run("submit", write("g.yaml", "command: train.py")))
    assert "Socket timed out" in refusal(run("submit", "g.yaml")) and read("submitted") == "\n"


def test_a_term_before_the_time_limit_leaves_that_long_to_save():
    assert " run --grace=300 -- " in script("--signal", "TERM@5m", "train.py")
    done = run("submit", "--print", "--nodes", 2, "--signal", "TERM@5m", "--grace", "1m", "train.py")
    assert " run --grace=1m --join=on -- " in output(done)


def test_a_log_is_never_overwritten():
    assert "--open-mode=append" in directives("train.py") & directives(write("g.yaml", "command: train.py"))


def test_a_filter_in_the_users_profile_hides_no_queued_trial():
    write("bin/sbatch", "#!/bin/sh\necho 77; echo >> submitted", 0o755)
    write("bin/squeue", '#!/bin/sh\n[ "$SQUEUE_PARTITION" ] || echo 77 0', 0o755)
    for _ in range(2):
        output(run("submit", write("g.yaml", "command: train.py"), env={"SQUEUE_PARTITION": "other"}))
    assert read("submitted") == "\n"


def test_a_trials_folder_is_made_where_only_a_variable_names_it():
    write("bin/sbatch", "#!/bin/sh\necho 77", 0o755)
    output(run("submit", "--nodes", 2, write("job.yaml", "command: train.py\nenv: {OUT: '{trial_dir}'}")))
    (folder,) = Path().glob("job.sweep/*")
    assert f"--env=OUT={folder.absolute()} " in read(next(Path().rglob("job.sbatch")))


NODES = (
    "NodeName=a CPUEfctv=124 CPUTot=128 Gres=gpu:a100:8(S:0,1) ThreadsPerCore=2 Partitions=big,all Comment=CPUEfctv=2\n"
    "NodeName=b CPUTot=16 Gres=gpu:t4:2,gpu:v100:2,dcu:4 ThreadsPerCore=1 Partitions=small,all"
)


@pytest.mark.parametrize(
    ("partitions", "resource", "count", "cores"),
    [("big", "gpu", 4, 31), (None, "gpu", 4, 16), ("all", "gpu:t4", 1, 8), ("big", "dcu", 1, None)],
)
def test_the_devices_share_of_the_cores(partitions, resource, count, cores):
    assert least_share(listed_nodes(NODES.split("\n")), partitions, resource, count) == cores


@given(damaged(NODES))
def test_any_listing_of_nodes_gives_a_share_or_none(listing):
    assert (least_share(listed_nodes(listing.split("\n")), "all", "gpu", 2) or 0) >= 0


def test_a_nodes_reason_need_not_be_utf_8():
    write("bin/scontrol", "#!/bin/sh\nprintf 'CPUTot=8 Gres=gpu:2 ThreadsPerCore=1 Reason=d\\351fekt'", 0o755)
    assert "--cpus-per-task=4" in output(run("submit", "--print", "--gpus", 1, "train.py", env={"SLURM_CONF": "none"}))


@pytest.mark.parametrize(
    ("line", "is_lightning"),
    [
        ("import os, lightning as L", True),
        ("from pytorch_lightning import Trainer", True),
        ("import lightning_x", False),
    ],
)
def test_rounds_find_lightning_in_the_scripts_own_modules(line, is_lightning):
    write("model.py", line)
    assert (
        "--framework=lightning" in script("--time", "1h", "--continue", 2, write("t.py", "import model"))
    ) == is_lightning
