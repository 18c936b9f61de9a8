"""Plant secrets, run each command, and search what it prints and all that another user could read."""

import gzip
import os
import re
import shlex
import stat
import sys
from pathlib import Path

import pytest

from tests.support.running import call, output, planned, read, run, wait_for_files, write

SECRET = r"hush-[a-z-]+"
OWN = "--env-file job.env --env API_KEY=hush-typed-telling --env COLOUR=hush-typed-innocent"
ARGUMENTS = "--hub_token hush-option db=pg://me:hush-url@host logger.password=hush-key --from hush-inherited"
TRAIN = f"train.py {ARGUMENTS}"
NO_HISTORY = {"BINDLAUNCH_HISTORY": "off"}
LINES = [
    f"plan {OWN} {TRAIN}",
    f"plan --format json {OWN} {TRAIN}",
    f"plan --format svg {OWN} {TRAIN}",
    f"plan --format shell --env-file job.env --env API_KEY=hush-typed {TRAIN}",
    f"run --verbose --rank-dir R{{rank}} --stage private --stage job.env {OWN} {TRAIN}",
    f"run --log-dir logs {OWN} {TRAIN}",
    f"run --log-dir logs --warm {OWN} {TRAIN}",
    f"run --log-dir logs --follow {OWN} {TRAIN}",
    f"exec {OWN} {TRAIN}",
    f"tune --repeat 1 --warmup 0 --try=--env=A_KEY=hush-tried {OWN} {TRAIN}",
    f"submit --setup 'export A_TOKEN=hush-setup' {OWN} {TRAIN}",
    f"submit --print --setup 'export A_TOKEN=hush-setup' --sbatch=--export=KEY=hush-export --env KEY=hush-a {TRAIN}",
    f"submit --nodes 2 {OWN} single.yaml",
    f"sweep grid.yaml --goal loss=min {OWN}",
    f"sweep --format json grid.yaml --goal loss=min {OWN}",
    f"sweep --dry-run grid.yaml {OWN}",
    f"submit {OWN} grid.yaml",
    f"submit --nodes 2 {OWN} grid.yaml",
    "capture node.tar.gz",
    "survey --format json",
    "doctor --format json",
    "topo --format json",
    f"run --rank-table auto --hccn-conf hccn.conf {OWN} {TRAIN}",
]


@pytest.fixture(autouse=True)
def _planted(_in_an_empty_folder, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_API_KEY", "hush-inherited")
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.path.dirname(sys.executable)}")  # with no real Slurm
    write("bin/sbatch", "#!/bin/sh\necho 77", 0o755)
    write("job.env", "HF_TOKEN=hush-file-telling\nSHAPE=hush-file-innocent", 0o600)
    single = f"command: {TRAIN}\nenv: {{A_SECRET: hush-job-telling, SIZE: hush-job-innocent}}\n"
    write("single.yaml", single, 0o600)
    write("grid.yaml", single + "hyperparameters: {lr: [1, 2]}", 0o600)
    write("private/notes", "hush-staged").parent.chmod(0o700)
    write("hccn.conf", "address_0=192.168.0.1")
    write("train.py", "print('loss 1')")
    write("raises.py", "import os, sys\nraise ValueError(f'refused {os.environ[\"SHAPE\"]} and {sys.argv[2]}')")
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def readable_by_others(folder=Path()):
    for path in folder.iterdir():
        if path.is_dir() and path.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            yield from readable_by_others(path)
        elif path.is_file() and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            yield path


def leaks(done):
    texts = {"stdout": done.stdout, "stderr": done.stderr}
    for path in readable_by_others():
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        texts[str(path)] = data.decode(errors="replace")
    return {name: found for name, text in texts.items() if (found := set(re.findall(SECRET, text)))}


def test_the_search_finds_a_secret_where_others_can_read_it():
    assert leaks(call("/bin/cp", "private/notes", "copy")) == {"copy": {"hush-staged"}}


@pytest.mark.parametrize("line", LINES, ids=lambda line: "-".join(line.split()[:3]))
def test_no_secret_is_printed_or_readable_by_others(line):
    done = run(*shlex.split(line))
    assert done.returncode == 0 or line.startswith("doctor"), done.stderr
    assert leaks(done) == {}


def test_tune_masks_the_output_of_a_run_that_failed():
    done = run(*shlex.split(f"tune --try=--threads=7 {OWN} raises.py {ARGUMENTS}"))
    assert "refused *** and ***" in done.stderr and leaks(done) == {}


def in_journals():
    paths = list(Path().rglob("*.journal"))
    assert paths
    return re.findall(SECRET, "".join(map(read, paths)))


def test_an_exception_that_quotes_a_secret_is_masked_in_all_but_the_ranks_own_log():
    done = run(*shlex.split(f"--log-dir logs --redirects 3 {OWN} raises.py {ARGUMENTS}"))
    told = [run("why", "logs"), run("why", "last", "--format", "json"), run("why", "logs", env=NO_HISTORY)]
    for asked in (done, *told):
        assert "refused *** and ***" in asked.stdout + asked.stderr
    for asked in (done, *told, run("history"), run("history", "--format", "json")):
        assert [name for name in leaks(asked) if not name.endswith("/stderr.log")] == []
    assert in_journals() == []


def test_a_live_job_and_its_hang_are_masked_in_the_command_and_the_last_line(jobs):
    write("waits.py", "import os, time\nprint(os.environ['SHAPE']); open('ready', 'w'); time.sleep(600)")
    words = shlex.split(f"--log-dir logs --redirects 3 {OWN} waits.py {ARGUMENTS}")
    job = jobs.start(*words)
    wait_for_files("ready", 1)
    live = run("why", "--format", "json", job.pid)
    job.terminate()
    job.wait()
    for asked in (
        live,
        run("--hang-timeout", 0.5, "--start-timeout", "1m", *words),
        run("why", "--format", "json", "last"),
    ):
        assert [name for name in leaks(asked) if not name.endswith("/stdout.log")] == []
    assert '"last_line": "***"' in live.stdout and '"last_line": "***"' in asked.stdout and in_journals() == []


def test_a_submitted_jobs_variables_reach_the_ranks_and_no_command_line():
    write("bin/srun", '#!/bin/sh\necho "$@" > asked\nwhile [ "${1#--}" != "$1" ]; do shift; done; exec "$@"', 0o755)
    odd = "hush-it's $HOME\n{rank}"
    job = write("job.yaml", "command: /usr/bin/printenv SIZE ODD\nenv: {SIZE: hush-job-innocent}", 0o600)
    output(run("submit", "--mpi", "pmix", "--env", f"ODD={odd}", job))
    done = call("/bin/bash", next(Path().rglob("job.sbatch")))
    assert output(done) == f"hush-job-innocent\n{odd.format(rank=0)}\n"
    assert "printenv" in read("asked") and "hush" not in read("asked")


def test_a_team_can_read_the_logs_and_the_jobs_folder():
    output(run(*shlex.split(f"--rank-dir R {OWN} {TRAIN}")))
    output(run(*shlex.split(f"submit {OWN} {TRAIN}")))
    assert {"log.txt", "job-id"} <= {path.name for path in readable_by_others()}
    assert "hush-typed-innocent" in read(next(Path().rglob("job.sbatch")))


def test_a_plan_shows_what_cannot_be_a_secret_and_all_on_request():
    options = ("--env", "LEVEL=INFO", "--env", "CACHE=/tmp/cache{rank}", "--env", "COLOUR=hush-it")
    names = ("LEVEL", "CACHE", "COLOUR")
    assert list(map(planned(*options)["ranks"][0]["env"].get, names)) == ["INFO", "/tmp/cache0", "***"]
    assert planned("--show-secrets", *options)["ranks"][0]["env"]["COLOUR"] == "hush-it"


@pytest.mark.parametrize("printing", ["plan --format shell --mem off", "submit --print"])
def test_a_masked_script_refuses_to_run_and_a_whole_one_runs(printing):
    write("bin/srun", '#!/bin/sh\nfor word; do case $word in --*) shift;; *) exec "$@";; esac; done', 0o755)

    def result(*options):
        script = output(run(*printing.split(), *options, "/usr/bin/printenv", "A_KEY", "COLOUR"))
        done = call("/bin/bash", "-c", script, env={"PATH": f"{os.environ['PATH']}:{os.defpath}", "A_KEY": "outer"})
        return done.returncode, done.stdout.split()

    assert result("--env", "COLOUR=light-blue") == (0, ["outer", "light-blue"])
    assert result("--env", "COLOUR=red", "--env", "A_KEY=hush-it") == (125, [])
    assert result("--env", "COLOUR=red", "--env", "A_KEY=hush-it", "--show-secrets") == (0, ["hush-it", "red"])
