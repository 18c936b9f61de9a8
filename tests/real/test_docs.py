"""Every `$` line of the README and the manual is run, and must print what stands below it. `...` is anything."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import SLURM, SLURM_UP, logs, slurm_cluster
from tests.support.manual import LONG_JOB, assert_recovered, blocks, recommended
from tests.support.running import EXAMPLES, ROOT, call, output, planned, read, run, wait_for, write
from tests.support.tables import saved, table

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture
def _the_files_that_the_pages_speak_of():
    os.symlink(EXAMPLES, "examples")
    write("train.py", "print('loss 0.5')")
    write("src/model.py", "")
    write("bin/marian", "", 0o755)
    write("grid.yaml", "hyperparameters: {a: [1, 2], b: [3, 4]}")
    saved(table(("10.0.0.1", (0, 1))))
    for node in (1, 2):
        write(f"node{node}/hccn.conf", "".join(f"address_{device}=10.1.{node}.{device}\n" for device in range(8)))


def with_every_tool(test):
    for mark in (
        *SLURM,
        needs.module("torch"),
        needs.module("mpi4py"),
        needs.programs("mpirun"),
        pytest.mark.xdist_group("docs"),
    ):
        test = mark(test)
    return test


@with_every_tool
@pytest.mark.usefixtures("_the_files_that_the_pages_speak_of")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands(page, cluster):
    inside = (SLURM_UP, "exec", Path(cluster["SLURM_CONF"]).parent, "bash", "-ec")
    for command, shown in re.findall(
        r"^\$ (.*)\n((?:(?!\$ |# ).+\n)*)", "\n".join(blocks(page, "console")), re.MULTILINE
    ):
        done = call(*inside, command, env={**cluster, "PATH": f"{cluster['PATH']}:bin"})
        printed = (output(done) + done.stderr).splitlines()
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert any(re.fullmatch(pattern, each) for each in printed), f"{command}\n{done.stdout}{done.stderr}"


@with_every_tool
def test_the_line_for_a_long_job_on_slurm(cluster):
    write("train.py", LONG_JOB)
    job = output(call("bash", "-ec", recommended("Slurm"), env=cluster)).strip()
    wait_for(lambda: not call("squeue", "--noheader", f"--jobs={job}", env=cluster).stdout)
    assert "JobState=COMPLETED" in output(call("scontrol", "show", "job", job, env=cluster)), logs()
    assert_recovered(["n1", "n2"])


@pytest.mark.usefixtures("_the_files_that_the_pages_speak_of")
def test_python():
    first, second = (output(call(sys.executable, "-c", block)) for block in blocks(ROOT / "docs/api.rst", "python"))
    assert "[1] loss 0.5" in first and second == "use device 0\n"


def test_the_table_of_cpu_policies():
    rows = re.findall(r"^``(--.*?)`` .* ([0-9,-]+)$", read(ROOT / "docs/placement.rst"), re.MULTILINE)
    assert len(rows) == 8
    for options, cpus in rows:
        plan = planned("--topology", EXAMPLES / "dgx-a100.tar.gz", "--nproc-per-node", 8, *options.split())
        assert plan["ranks"][0]["env"]["BINDLAUNCH_CPUS"] == cpus


def test_the_job_file_with_every_key():
    (text,) = blocks(ROOT / "docs/sweeps.rst", "yaml")
    commands = output(run("sweep", write("job.yaml", text), "--print")).splitlines()
    assert len(commands) == 6
    assert commands[-1].endswith("--model large --batch 8 --fp16 true --optimizer.lr 1e-4 --out runs/large")


def test_the_reference_of_options_is_current():
    made = output(call(sys.executable, ROOT / "docs/options.py"))
    assert read(ROOT / "docs/options.rst") == made, "run `python docs/options.py > docs/options.rst`"


def test_the_readme_leads_to_every_page_and_to_no_other():
    linked = set(re.findall(r"<docs/([\w-]+)\.rst>", read(ROOT / "README.rst")))
    assert linked == {page.stem for page in PAGES} - {"README", "index", "changelog"}
