"""On a real Slurm of two nodes, n1 and n2."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.cluster import ALL_REDUCE, SLURM, mpich, slurm_cluster
from tests.support.machines import Machine
from tests.support.running import (
    BINDLAUNCH,
    EXAMPLES,
    PATIENCE_S,
    RANK,
    TRAIN,
    assert_trained,
    call,
    lines,
    output,
    read,
    run,
    wait_for,
    wait_for_files,
    write,
)

pytestmark = [*SLURM, pytest.mark.xdist_group("slurm")]
SCRIPTS = EXAMPLES / "slurm"
PLACE = ("sh", "-c", "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $(uname -n) $MASTER_ADDR")
A_TASK_A_NODE = ("srun", "-N2", "--ntasks-per-node=1")


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture(autouse=True)
def _reaching_it(cluster, monkeypatch):
    for name, value in {**cluster, "CPU_POLICY": "auto", "RANKS_PER_NODE": "1"}.items():
        monkeypatch.setenv(name, value)
    yield
    call("scancel", f"--user={os.getuid()}")
    wait_for(lambda: not call("squeue", "--noheader").stdout)


def queued(*arguments, **options):
    return output(call("sbatch", "--parsable", "--output=job.out", *arguments, **options)).strip()


def ended(job):
    """Return the job's state and exit code."""
    wait_for(lambda: not call("squeue", "--noheader", f"--jobs={job}").stdout, 2 * PATIENCE_S)
    return re.search(r"JobState=(\w+).*ExitCode=(\d+)", output(call("scontrol", "-o", "show", "job", job))).groups()


@needs.module("torch")
@pytest.mark.parametrize(
    ("launch", "ranks"),
    [(("srun", "-N2", "-n3", "bindlaunch", "exec"), 3), ((*A_TASK_A_NODE, "bindlaunch", "--nproc_per_node=2"), 4)],
)
@pytest.mark.long
def test_the_example_trains_across_two_nodes_with_no_address_typed(launch, ranks):
    assert_trained(output(call(*launch, TRAIN, "--steps", 40)), ranks)


def test_uneven_and_cyclic_layouts():
    done = call("srun", "-N2", "-n3", "--ntasks-per-node=2", "--distribution=cyclic", "bindlaunch", *PLACE)
    assert lines(done) == ["0/3 0/2 n1 n1", "1/3 0/1 n2 n1", "2/3 1/2 n1 n1"]


def test_a_heterogeneous_step_has_rank_0_on_its_master():
    done = call("srun", "-n1", "-wn2", "bindlaunch", "exec", *PLACE, ":", "-n2", "-wn1", "bindlaunch", "exec", *PLACE)
    assert lines(done) == ["0/3 0/2 n1 n1", "1/3 1/2 n1 n1", "2/3 0/1 n2 n1"]


def test_a_warning_comes_once_a_node_and_ranks_within_ranks_are_refused():
    step = ("srun", "-N2", "--ntasks-per-node=3", "bindlaunch")
    assert call(*step, "exec", "--ib=single", "true").stderr.count("no active adapter") == 2
    done = call(*step, "--nproc-per-node=3", "touch", "started")
    assert done.returncode == 125 and not os.path.exists("started")


def test_with_a_gpu_per_task_each_is_told_device_0():
    assert lines(
        call("srun", "-N1", "-n2", "--gpus-per-task=1", "bindlaunch", "exec", "sh", "-c", "echo $LOCAL_RANK $DEVICE_ID")
    ) == ["0 0", "1 0"]


def test_a_step_that_did_not_inherit_its_cpus_names_the_option():
    assert ended(queued("-n1", "-c4", "--wrap", "srun --exact bindlaunch exec true")) == ("COMPLETED", "0")
    assert "give srun --cpus-per-task=4" in read("job.out")


@needs.module("mpi4py")
@needs.programs("mpirun.mpich", "mpirun.openmpi")
@pytest.mark.parametrize("launcher", ["srun --mpi=pmi2", "mpirun.openmpi"])
def test_an_all_reduce_works_through_exec_in_a_batch_job(launcher):
    write("reduce.py", ALL_REDUCE)
    job = queued(
        "-N2",
        "--ntasks-per-node=2",
        "--wrap",
        f"{launcher} bindlaunch exec reduce.py",
        env=mpich() if "srun" in launcher else {},
    )
    assert ended(job) == ("COMPLETED", "0"), read("job.out")
    assert sorted(re.findall(r"\d \d of .*", read("job.out"))) == [f"{rank} {rank} of 4 sum 10" for rank in range(4)]


@pytest.mark.parametrize(("script", "python"), [("task_per_rank.sbatch", [sys.executable]), ("dcu_node.sbatch", [])])
class TestTheExampleScripts:
    def test_succeed(self, script, python):
        assert ended(queued("-c2", SCRIPTS / script, *python, EXAMPLES / "show_binding.py")) == ("COMPLETED", "0"), (
            read("job.out")
        )
        assert sorted(re.findall(r"rank (\d) of 4", read("job.out"))) == list("0123")

    def test_fail_with_a_rank(self, script, python, jobs):
        write(
            "rank.py",
            f"import sys\nsys.argv[1:] = ['ready', 'meet', '2:exit=7', 'forever']\nexec(open('{RANK}').read())",
        )
        state, status = ended(queued("-c2", SCRIPTS / script, *python, "rank.py", env=jobs.env))
        assert state == "FAILED" and status in ("7", "143" if python else "7")  # srun returns its tasks' highest


def test_scancel_leaves_nothing(jobs):
    job = queued(SCRIPTS / "preemptible.sbatch", RANK, "family", "count=TERM", "ready", "forever", env=jobs.env)
    wait_for_files("ready.*", 2)
    output(call("scancel", job))
    assert ended(job)[0] == "CANCELLED" and (read("got.0"), read("got.1")) == ("TERM\n", "TERM\n")


def test_a_signal_from_slurm_reaches_each_rank_once(jobs):
    job = queued(SCRIPTS / "preemptible.sbatch", RANK, "count=USR1", "count=USR2", "ready", "wait=go", env=jobs.env)
    wait_for_files("ready.*", 2)
    for name in ("USR1", "USR2"):
        output(call("scancel", f"--signal={name}", job))
        wait_for(lambda name=name: name in read("got.0") and name in read("got.1"))
    write("go", "")
    assert (ended(job), read("got.0"), read("got.1")) == (("COMPLETED", "0"), "USR1\nUSR2\n", "USR1\nUSR2\n")


@needs.module("torch")
@pytest.mark.long
def test_ranks_checkpoint_on_the_preemption_signal_and_the_requeued_job_resumes():
    job = queued(SCRIPTS / "preemptible.sbatch", TRAIN, "--steps", 10**7, "--checkpoint", "state.pt")
    wait_for(lambda: read("job.out").count(": training") == 2, 2 * PATIENCE_S)
    output(call("scancel", "--signal=USR1", job))
    wait_for(lambda: read("job.out").count("checkpoint at") == 2)
    output(call("scontrol", "requeue", job))
    wait_for(lambda: call("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout == "PENDING\n")
    # Slurm would wait two minutes. It revokes a job that comes back within the second in which it was ended.
    requeued = time.time()
    wait_for(lambda: time.time() > requeued + 2)
    output(call("scontrol", "update", f"job={job}", "StartTime=now"))
    wait_for(lambda: read("job.out").count("resumed at") == 2, 2 * PATIENCE_S)
    saved = re.findall(r"rank (\d): checkpoint at step (\d+)", read("job.out"))
    assert len(saved) == 2 and set(re.findall(r"resumed at step (\d+)", read("job.out"))) == {dict(saved)["0"]}


def test_check_finds_the_tasks_of_an_srun(jobs):
    srun = jobs.popen("srun", "-N1", "-n2", "bindlaunch", RANK, "ready", "wait=go")
    wait_for_files("ready.*", 2)
    done = call("nsenter", "--target", srun.pid, "--net", "bindlaunch", "check", "--format", "json", srun.pid)
    write("go", "")
    assert [rank["rank"] for rank in json.loads(done.stdout)["ranks"]] == [0, 1]


@needs.module("mpi4py")
def test_survey_folds_equal_nodes_and_names_the_odd_one():
    step = (*A_TASK_A_NODE, "--exclusive", "--mpi=pmi2")
    assert output(call(*step, "bindlaunch", "survey", env=mpich())).startswith("n[1-2] (2 nodes): sockets ")
    Machine().nvidia(1, 0).nvidia(2, 1).nic("mlx5_0", 3, 0).nic("mlx5_1", 4, 1).write("n1")
    Machine(threads=1).nvidia(1, 0).nic("mlx5_0", 3, 0, gbps=100).nic("mlx5_1", 4, 1, ports=(False,)).write("n2")
    done = call(*step, "sh", "-c", "exec bindlaunch survey --topology $SLURMD_NODENAME", env=mpich())
    assert done.returncode == 1 and "n2 differs:" in done.stdout
    for difference in (
        "threads a core: 1, not 2",
        "devices: 1 x nvidia",
        "mlx5_0:1: infiniband 100 Gb/s, not",
        "mlx5_1:1: down",
    ):
        assert difference in done.stdout
    plain = call(*A_TASK_A_NODE, "--exclusive", "sh", "-c", "exec bindlaunch survey --topology $SLURMD_NODENAME")
    assert (plain.returncode, plain.stdout) == (1, done.stdout) and "n2: broken: port mlx5_1:1 is down" in plain.stdout
    assert not list(Path().glob(".bindlaunch-survey*"))


def test_a_survey_under_plain_srun_names_a_node_that_does_not_answer():
    done = call(*A_TASK_A_NODE, "sh", "-c", "[ $SLURMD_NODENAME = n2 ] || exec bindlaunch survey --wait 0.2")
    assert done.returncode == 1 and "n2 differs:\n  error: no answer in 0.2 s" in done.stdout


def test_a_job_that_submits_another_keeps_its_own_request_out_of_it():
    outer = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "100", "SLURM_GPUS_PER_TASK": "1"}
    output(run("submit", "--wait", "--memory", "200M", "--nodes", 2, "echo", "arrived", env=outer))
    assert logs().count("arrived") == 2


def logs():
    return "".join(read(path) for path in Path().rglob("slurm-*.out"))


def test_submit_on_two_nodes_from_an_awkward_folder_with_awkward_arguments(monkeypatch):
    monkeypatch.chdir(write('it\'s a "50%j" $HOME #dir/keep', "").parent)
    words = ["a b", "it's", '"$HOME"', "`id`;*", "two\nlines", ""]
    write(
        "my script.py",
        "import json, os, sys\nsys.stdout.write(json.dumps([os.environ['RANK'], os.getcwd(), *sys.argv[1:]]) + '\\n')",
    )
    slurm = (
        "--nodes",
        2,
        "--gres",
        "dcu:2",
        "--cores",
        2,
        "--memory",
        "1G",
        "--time",
        "10m",
        '--sbatch=--comment=a "b" \\c #d',
    )
    job = output(
        run("submit", *slurm, "--job-name", "it's $5", "--nproc-per-node", 2, "--mem", "off", "my script.py", *words)
    ).strip()
    assert ended(job) == ("COMPLETED", "0"), logs()
    found = sorted(json.loads(line) for line in logs().splitlines() if line.startswith("["))
    assert found == [[str(rank), os.getcwd(), *words] for rank in range(4)]
    again = queued("--hold", next(Path().rglob("job.sbatch")))  # the saved script alone asks for the same
    for shown in (output(call("scontrol", "show", "job", each)) for each in (job, again)):
        assert all(
            part in shown
            for part in ("JobName=it's $5", 'Comment=a "b" \\c #d', "TimeLimit=00:10:00", "dcu:2", "CPUs/Task=2")
        )


def test_submit_waits_and_returns_the_failing_ranks_status():
    done = run("submit", "--wait", "--nodes", 2, RANK, "ready", "meet", "1:exit=7", "forever")
    assert (done.returncode, done.stdout.strip().isdigit()) == (7, True), logs()


def test_submit_prints_the_id_at_once_and_a_cancelled_job_is_no_success(jobs):
    waiting = jobs.start("submit", "--wait", "--sbatch=--hold", "true")
    output(call("scancel", wait_for(lambda: read("out").strip())))
    assert waiting.wait(PATIENCE_S) == 1


def test_a_sweep_is_an_array_over_a_frozen_list_and_submitting_again_covers_what_is_unfinished():
    command = shlex.join(["sh", "-c", 'echo "$2" >> ran; [ "$2" != "c d" ] || [ -e mended ]', "-"])
    grid = f"command: {json.dumps(command)}\nhyperparameters:\n  x: [%s]\n"
    write("my grid.yaml", grid % "a, $b, c d")
    job = output(run("submit", "--sbatch=--hold", "my grid.yaml", "--max-running", 2)).strip()
    write("my grid.yaml", grid % "a, $b, c d, e")
    output(call("scontrol", "release", job))
    ended(job)
    assert sorted(read("ran").splitlines()) == ["$b", "a", "c d"], logs()
    write("mended", "")
    ended(output(run("submit", "--retry-failed", "--trials-per-job", 2, "my grid.yaml")).strip())
    assert sorted(read("ran").splitlines()) == ["$b", "a", "c d", "c d", "e"]
    assert output(run("submit", "my grid.yaml")) == ""
    assert output(run("sweep", "my grid.yaml", "--results")).count("succeeded") == 4


def states():
    return [
        trial["state"]
        for trial in json.loads(output(run("sweep", "g.yaml", "--results", "--format", "json")))["trials"]
    ]


@pytest.mark.parametrize(("handler", "how"), [("-", []), ("'exit 0'", []), ("'exit 0'", ["--signal=USR1"])])
def test_trials_that_slurm_ends_are_interrupted_however_they_exit(handler, how):
    write("trial.sh", f"trap {handler} TERM USR1; touch up.$2; sleep 1000 & wait")
    write("g.yaml", "command: sh trial.sh\nhyperparameters: {x: [1, 2, 3, 4, 5, 6]}")
    job = output(run("submit", "--signal", "USR1@1m", "--time", "1h", "g.yaml")).strip()
    wait_for_files("up.*", 6)
    assert output(run("submit", "g.yaml")) == ""
    output(call("scancel", *how, job))
    ended(job)
    assert states() == ["interrupted"] * 6


def test_max_failures_holds_across_an_array():
    write("g.yaml", "command: 'false'\nhyperparameters: {x: [1, 2, 3]}")
    ended(output(run("submit", "--max-failures", 1, "--max-running", 1, "g.yaml")).strip())
    assert sorted(states()) == ["failed", "pending", "pending"]


@needs.module("mpi4py")
def test_submit_gives_mpi_a_task_for_each_rank_and_makes_the_logs_folder():
    options = ("--mpi", "pmi2", "--nodes", 2, "--gpus", 2, "--nproc-per-node", 2, "--sbatch=--output=new/log")
    assert ended(output(run("submit", *options, write("reduce.py", ALL_REDUCE), env=mpich())).strip())[0] == "COMPLETED"
    assert read("new/log").count("of 4 sum 10") == 4


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        (("--gpus", 4, "--nproc-per-node", 4), "8"),
        (("--gres", "dcu:2"), "4"),
        (("--sbatch=--exclusive", "--nproc-per-node", 2), "8"),
        (("--exclusive", "--cores", 2), "8"),
    ],
)
def test_submit_gives_the_ranks_the_cores_that_go_with_the_request(options, cores):
    job = output(run("submit", *options, "printenv", "SLURM_CPUS_ON_NODE")).strip()
    assert ended(job)[0] == "COMPLETED" and set(re.findall(r"(?m)^\d+$", logs())) == {cores}, logs()


@pytest.mark.parametrize(
    "submitter", [("srun", "-N2", "-n2"), ("srun", "-N1", "-n2"), ("bindlaunch", "--nproc-per-node=2")]
)
@pytest.mark.parametrize("start", ["", "exec"])
def test_a_batch_job_that_a_task_submitted_is_not_that_task(submitter, start):
    write("next", f"#!/bin/sh\n{start} bindlaunch --nproc-per-node 3 printenv WORLD_SIZE\n")
    submit = '[ "${RANK:-$SLURM_PROCID}" != 0 ] || sbatch --parsable -N1 -n1 -c3 --output=job.out next'
    job = output(call(*submitter, "sh", "-c", submit)).strip()
    assert ended(job)[0] == "COMPLETED" and read("job.out").splitlines().count("3") == 3, read("job.out")


@needs.programs("mpirun.mpich")
def test_uneven_mpich_tasks_learn_their_nodes_from_slurm():
    show = "echo $RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR"
    done = call("salloc", "-N2", "--ntasks-per-node=2", "mpirun.mpich", "-n", 3, "bindlaunch", "sh", "-c", show)
    assert lines(done) == ["0/3 0/2 n1", "1/3 0/2 n1", "2/3 1/2 n1"]


def test_in_an_arbitrary_layout_the_master_is_not_guessed():
    step = ("srun", "-n2", "--distribution=arbitrary", "--nodelist=n2,n1", "bindlaunch")
    assert "--master-addr" in call(*step, "true").stderr
    assert lines(call(*step, "--master-addr", "n2", *PLACE)) == ["0/2 0/1 n2 n2", "1/2 0/1 n1 n2"]


def test_bind_minds_no_master():
    code = "import bindlaunch; print(bindlaunch.bind().rank)"
    assert lines(call("srun", "-N2", "-n2", sys.executable, "-c", code, env={"MASTER_ADDR": "n2"})) == ["0", "1"]


def test_wait_on_a_sweep_covers_the_trials_of_earlier_submissions():
    write("trial.sh", "touch up; until [ -e go ]; do sleep 0.1; done; exit 3")
    write("g.yaml", "command: sh trial.sh")
    output(run("submit", "g.yaml"))
    wait_for_files("up", 1)
    with subprocess.Popen([*BINDLAUNCH, "submit", "--wait", "g.yaml"], stderr=subprocess.PIPE, text=True) as waiting:
        assert any("waiting" in line for line in waiting.stderr)
        write("go", "")
        assert waiting.wait(PATIENCE_S) == 1 and states() == ["failed"]


@needs.module("torch")
@pytest.mark.parametrize("outer", ["srun", "exec"])
def test_exec_may_stand_both_outside_and_inside_torchrun(outer):
    inner = "torchrun --nproc-per-node 2 --master-port 29514 --no-python bindlaunch exec printenv WORLD_SIZE"
    job = queued("-N1", "-n1", "-c2", write("job", f"#!/bin/sh\n{outer} bindlaunch exec {inner}\n"))
    assert ended(job)[0] == "COMPLETED" and read("job.out").splitlines().count("2") == 2, read("job.out")


@needs.programs("mpirun.mpich")
def test_check_follows_mpirun_through_the_step_of_its_daemons():
    script = """
        #!/bin/sh
        mpirun.mpich -n 2 sh -c 'touch up.$PMI_RANK; exec sleep 1000' &
        until [ -e up.0 ] && [ -e up.1 ]; do sleep 0.1; done
        bindlaunch check --format json $! > audit; kill $!
    """
    ended(queued("-N2", "-n2", write("job", script)))
    assert sorted(rank["rank"] for rank in json.loads(read("audit"))["ranks"]) == [0, 1]


UNTIL_STOPPED = ("sh", "-c", "touch up.$TORCHELASTIC_RESTART_COUNT.$RANK; exec sleep 600")


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=needs.module("torch"))])
def test_a_job_that_slurm_ends_is_no_failure_and_is_not_restarted(nodes):
    launch = ("srun", "bindlaunch", "--nproc-per-node=2", "--max-restarts=3", "--log-dir=logs", *UNTIL_STOPPED)
    job = queued(f"--nodes={nodes}", "--ntasks-per-node=1", "--cpus-per-task=2", f"--wrap={shlex.join(launch)}")
    wait_for_files("up.0.*", 2 * nodes)
    live = json.loads(output(run("why", "--format", "json", f"slurm:{job}")))
    assert [(rank["host"], rank["state"]) for rank in live["ranks"]] == [
        (f"n{1 + rank // 2}", "sleeping") for rank in range(2 * nodes)
    ]
    call("scancel", job)
    ended(job)
    assert "stopped by Slurm" in read("job.out") and not re.search("restart|rank [0-9]", read("job.out"))
    after = json.loads(output(run("why", "--format", "json", f"slurm:{job}")))
    assert (after["state"], after["cause"], len(after["ranks"])) == ("stopped", None, 2 * nodes)


@needs.module("torch")
@pytest.mark.long
def test_a_submitted_job_restarts_on_both_nodes_with_nothing_more_typed():
    script = "echo $TORCHELASTIC_RESTART_COUNT $RANK $(uname -n) >> seen; until [ $(wc -l < seen) -gt 1 ]; do :; done; "
    script += "[ $TORCHELASTIC_RESTART_COUNT$RANK != 01 ]"
    output(run("submit", "--nodes", 2, "--time", "5m", "--max-restarts", 1, "--wait", "sh", "-c", script))
    assert sorted(read("seen").splitlines()) == ["0 0 n1", "0 1 n2", "1 0 n1", "1 1 n2"]


@needs.module("torch")
@needs.programs("mpirun.mpich")
def test_the_nodes_of_mpirun_are_joined_with_nothing_more_typed():
    launch = ("mpirun.mpich", "-n", "2", "-ppn", "1", "bindlaunch", "--hang-timeout=1m", *PLACE)
    assert ended(queued("-N2", "-n2", f"--wrap={shlex.join(launch)}"))[0] == "COMPLETED", read("job.out")
    assert sorted(line for line in read("job.out").splitlines() if "waiting" not in line) == [
        "0/2 0/1 n1 n1",
        "1/2 0/1 n2 n1",
    ]


@needs.module("torch")
@pytest.mark.long
def test_a_range_under_srun_goes_on_without_a_launcher_that_is_killed():
    rank = "echo $PPID > up.$TORCHELASTIC_RESTART_COUNT.$RANK; [ $WORLD_SIZE = 1 ] || exec sleep 600"
    job = output(run("submit", "--nnodes", "1:2", "--time", "5m", "sh", "-c", rank)).split()[-1]
    psutil.Process(int(wait_for(lambda: read("up.0.0") and read("up.0.1")))).parent().kill()
    ended(job)
    assert read("up.1.0") and "node 1 (n2) was lost" in read(next(Path().glob("bindlaunch-jobs/*/*.out")))
