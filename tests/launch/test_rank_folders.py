import os
import re
import resource
import signal
from pathlib import Path

import pytest

from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    RANK,
    call,
    lines,
    output,
    read,
    refusal,
    run,
    wait_for,
    wait_for_files,
    write,
)

FOLDERS = ("--nproc-per-node", 2, "--rank-dir", "LOG{rank}")
WHERE = "import os, sys, helper\nprint(os.path.basename(os.getcwd()), helper.NAME); print('err', file=sys.stderr)\n"


@pytest.mark.parametrize(
    "target", [("train.py",), ("env", "A=1", "python", "-W", "ignore", "train.py"), ("-m", "train"), ("./start.sh",)]
)
def test_each_rank_runs_in_its_folder_and_a_relative_target_is_still_found(target):
    write("train.py", WHERE)
    write("helper.py", "NAME = 'here'")
    write("start.sh", "#!/bin/sh\nexec python -u -m train", 0o755)
    assert output(run(*FOLDERS, *target)) == ""
    assert [read(f"LOG{rank}/log.txt") for rank in (0, 1)] == ["LOG0 here\nerr\n", "LOG1 here\nerr\n"]


@pytest.mark.parametrize("script", ["train.py", "../train.py"])
def test_the_staged_copy_is_what_runs(monkeypatch, script):
    write("train.py", "import src.model as model\nprint(model.__file__)\n")
    write("src/model.py", "")
    monkeypatch.chdir(write("scripts/keep", "").parent)
    output(run(*FOLDERS, "--stage", "../*.py", "--stage", "../src", script))
    assert read("LOG1/log.txt").strip() == os.path.abspath("LOG1/src/model.py")


def test_a_rerun_leaves_checkpoints_and_moves_logs_and_staged_files_aside():
    for version in ("one", "two", "three"):
        write("src/model.txt", version)
        write(f"{version}.txt", "")
        output(
            run(
                *FOLDERS,
                "--stage",
                "*",
                "sh",
                "-c",
                "cat src/model.txt; echo . >> model.ckpt; echo . >> src/inner.ckpt",
            )
        )
        os.unlink(f"{version}.txt")
    assert read("LOG0/model.ckpt") == read("LOG0/src/inner.ckpt") == ".\n" * 3
    for folder, version in (("LOG0/earlier/run", "one"), ("LOG0/earlier/run.2", "two"), ("LOG0", "three")):
        assert read(f"{folder}/log.txt") == read(f"{folder}/src/model.txt") == version
        assert [path.name for path in Path(folder).glob("[ot]*.txt")] == [f"{version}.txt"]
    assert not list(Path().glob("LOG*/LOG*"))


def test_a_staged_copy_is_as_private_as_its_source_and_so_is_an_earlier_one():
    def modes(folder):
        names = ("keys", "keys/a", "src", "src/own", "src/own/b", "c")
        return [os.stat(f"{folder}/{name}").st_mode & 0o777 for name in names]

    for name in ("keys/a", "src/own/b", "hidden/c"):
        write(name, "text")
    for name, mode in (("keys", 0o700), ("src", 0o555), ("src/own", 0o750), ("hidden", 0o700)):
        os.chmod(name, mode)
    for _ in range(2):
        output(run(*FOLDERS, "--stage", "keys", "--stage", "src", "--stage", "hidden/*", "true", umask=0o022))
    assert modes("LOG1") == modes("LOG1/earlier/run") == [0o700, 0o644, 0o755, 0o750, 0o644, 0o600]
    os.chmod("src", 0o700)
    output(run(*FOLDERS, "--stage", "src", "true"))
    assert os.stat("LOG1/src").st_mode & 0o777 == 0o700


def test_env_log_masks_secrets():
    env = {
        "HF_TOKEN": "hush",
        "aws_secret_access_key": "hush",
        "WANDB_API_KEY": "hush",
        "ACCESSKEY": "hush",
        "ftp_proxy": "me:hush@proxy",
        "DB": "pg://u:a@hush/@h",
        "https_proxy": "http://me:hush@proxy:80",
        "SLURM_EXPORT_ENV": "ALL,HF_TOKEN=hush,hush",
        "U": "https://h/x?v=1&token=hush",
        "SIGNED": "https://h/x?X-Amz-Signature=hush",
        "ARGS": "--max-tokens 5 --api-key hush",
        "CONFIG": '{"user": "me", "password": "hush hush"}',
        "HEADER": "Authorization: Bearer hush",
        "ODBC": "Server=a;Pwd=hush",
        "FOLDERS": "/opt/auth:/opt/keys:/bin",
    }
    output(run(*FOLDERS, "true", env={**env, "TOKENIZERS_PARALLELISM": "false"}))
    logged = read("LOG1/env.log").splitlines()
    assert {"RANK_ID=1", "HF_TOKEN=***", "https_proxy=http://***@proxy:80", "TOKENIZERS_PARALLELISM=false"} <= set(
        logged
    )
    assert {"U=https://h/x?v=1&token=***", "ARGS=--max-tokens 5 --api-key ***"} <= set(logged)
    assert "hush" not in "".join(logged) and f"FOLDERS={env['FOLDERS']}" in logged


def test_a_copy_that_was_cut_short_is_never_used():
    write("src/data", "x" * 100_000)
    launch = ("--rank-dir", "R{rank}", "--stage", "src", "true")
    output(run(*launch))
    assert "too large" in refusal(call("sh", "-c", 'ulimit -f 10; exec "$@"', "-", *BINDLAUNCH, *launch))
    assert os.listdir("R0/src") == []
    done = run(*launch)
    assert (done.returncode, done.stderr, read("R0/src/data")) == (0, "", read("src/data"))


@pytest.mark.parametrize("pattern", ["LOG", "LOG{world_size}", "LOG{rank}/.."])
def test_two_ranks_never_get_one_folder(pattern):
    assert "one folder" in refusal(run("--nproc-per-node", 2, "--rank-dir", pattern, "true"))


def test_local_rank_in_a_folder_name_is_warned_of_on_several_nodes():
    done = run("--nnodes", 2, "--node-rank", 1, "--master-addr", "localhost", "--rank-dir", "L{local_rank}", "true")
    assert done.returncode == 0 and "same on every node" in done.stderr


def test_staging_never_moves_the_users_own_files():
    write("train.py", "")
    assert "already" in refusal(run("--rank-dir", ".", "--stage", "*.py", "true"))
    assert "matches nothing" in refusal(run(*FOLDERS, "--stage", "*.cpp", "true"))
    assert os.listdir() == ["train.py"]


def test_a_folder_in_use_is_refused(jobs):
    launcher = jobs.start(*FOLDERS, RANK, "ready", "forever")
    wait_for_files("LOG*/ready.*", 2)
    assert "still running" in refusal(run(*FOLDERS, "true"))
    assert "still running in LOG1" in refusal(run("--rank-dir", "LOG1", "true"))
    launcher.terminate()


def test_limits_are_raised_as_far_as_allowed():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    done = run("--ulimit", "nofile=unlimited", "--ulimit", "core=0", "sh", "-c", "ulimit -n; ulimit -c")
    assert lines(done) == ["0", str(hard)] and f"raised to {hard}" in done.stderr


@pytest.mark.parametrize("ending", ["stop", "failure"])
def test_detach_returns_once_the_ranks_are_up_and_the_job_stays_supervised(jobs, ending):
    done = run(*FOLDERS, "--detach", RANK, "family", "ready", "1:wait=go", "1:exit=7", "forever", env=jobs.env)
    assert done.returncode == 0 and "tail -f LOG0/log.txt" in done.stderr
    assert {process.environ().get("RANK") for process in jobs.alive()} == {None, "0", "1"}
    wait_for_files("LOG*/ready.*", 2)
    if ending == "stop":
        os.kill(int(re.search(r"kill (\d+)", done.stderr)[1]), signal.SIGTERM)
    else:
        write("LOG1/go", "")
    wait_for(lambda: not jobs.alive())
    assert f"status {143 if ending == 'stop' else 7}" in read(next(Path().glob("bindlaunch-*.log")))


def test_detach_reports_a_start_that_fails():
    done = run("--detach", write("bad", "#!/no/such/shell\n", 0o755))
    assert done.returncode == 127 and "#! line" in done.stderr


def test_a_staged_checkpoint_that_a_rank_has_advanced_stays():
    write("last.ckpt", "0")
    for _ in range(2):
        done = run(*FOLDERS, "--stage", "last.ckpt", "sh", "-c", "printf 1 >> last.ckpt")
    assert read("LOG0/last.ckpt") == "011" and "last.ckpt" in done.stderr


def test_a_recursive_pattern_keeps_the_tree_and_skips_earlier_copies():
    write("src/deep/model.py", "")
    for _ in range(2):
        output(run(*FOLDERS, "--stage", "**/*.py", "true"))
    assert sorted(map(str, Path("LOG0").rglob("*.py"))) == [
        "LOG0/earlier/run/src/deep/model.py",
        "LOG0/src/deep/model.py",
    ]


def test_a_lowered_limit_binds_the_ranks_and_not_the_supervisor():
    assert lines(run("--ulimit", "fsize=0", "--ulimit", "nofile=16", "--log-dir", "logs", "sh", "-c", "ulimit -n")) == [
        "16"
    ]


@pytest.mark.parametrize(
    ("pattern", "copy"), [(".", "conf/c.yaml"), ("./", "conf/c.yaml"), ("conf/.", "c.yaml"), ("conf/", "conf/c.yaml")]
)
def test_a_dot_stages_what_the_folder_holds(pattern, copy):
    write("conf/c.yaml", "found")
    for _ in range(2):
        output(run(*FOLDERS, "--stage", pattern, "sh", "-c", f"cat {copy}"))
    assert read("LOG1/log.txt") == "found" and not os.path.exists("LOG1/LOG0")


def test_a_copy_that_hangs_delays_no_signal(jobs):
    os.mkdir("LOG0")
    os.mkfifo("LOG0/.bindlaunch-staged")  # reading it blocks, as on a file system that has stopped
    launcher = jobs.start("--grace", "1h", *FOLDERS, "--stage", write("train.py", ""), "touch", "ran")
    wait_for(lambda: any("pipe_read" in read(f"/proc/{each.pid}/wchan") for each in jobs.alive()))
    launcher.terminate()
    assert (launcher.wait(PATIENCE_S), read("err")) == (143, "bindlaunch: stopping on SIGTERM\n")
    assert not os.path.exists("LOG0/ran")
