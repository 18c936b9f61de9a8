"""From a wheel, an sdist and a git URL, outside the checkout, on the oldest and the newest Python that we support."""

import os
import re
import shutil
import sys

import pytest

from tests.support import needs
from tests.support.running import ROOT, call, lines, output, read, write

pytestmark = [needs.module("build"), needs.programs("git"), pytest.mark.xdist_group("installation")]
OLDEST, NEWEST = (
    pytest.param(name, marks=needs.programs(name)) for name in ("supported-python3.9", "supported-python3.14")
)
PROJECT = (
    "bindlaunch",
    "bind_launch.py",
    "bindlaunch_breakpoint.py",
    "CHANGELOG.rst",
    "examples",
    "MANIFEST.in",
    "pyproject.toml",
    "README.rst",
    "setup.cfg",
)


def copy_of_the_project(folder):
    folder.mkdir()
    output(call("cp", "-r", *(ROOT / name for name in PROJECT), folder))
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = copy_of_the_project(tmp_path_factory.mktemp("sources") / "clone")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm test"
    output(call("sh", "-c", commit, cwd=clone))
    output(call(sys.executable, "-m", "build", "--outdir", clone.parent, clone, timeout=600))
    return {
        "wheel": next(clone.parent.glob("*.whl")),
        "sdist": next(clone.parent.glob("*.tar.gz")),
        "git": f"git+file://{clone}",
    }


@pytest.mark.parametrize("python", [OLDEST, pytest.param(*NEWEST.values, marks=[*NEWEST.marks, pytest.mark.long])])
def test_each_form_installs_and_the_main_job_runs(sources, python):
    output(call(os.path.realpath(shutil.which(python)), "-m", "venv", "env"))
    write("grid.yaml", "hyperparameters: {a: [1, 2]}")
    for source in sources.values():
        output(call("env/bin/pip", "uninstall", "--yes", "bindlaunch"))
        output(call("env/bin/pip", "install", source, timeout=600))
        for launcher in (
            ["env/bin/bindlaunch"],
            ["env/bin/python", "-m", "bindlaunch"],
            ["env/bin/python", "-m", "bind_launch"],
        ):
            assert len(lines(call(*launcher, "--nproc_per_node", 8, "--label", ROOT / "examples/show_binding.py"))) == 8
    for command in (
        ["topo"],
        ["sweep", "grid.yaml", "true"],
        ["submit", "--print", "true"],
        ["tune", "true"],
        ["check", "-h"],
    ):
        assert output(call("env/bin/bindlaunch", *command))
    typed = "import bindlaunch, os; print(os.path.exists(bindlaunch.__path__[0] + '/py.typed'), bindlaunch.__file__)"
    assert output(call("env/bin/python", "-c", typed)).startswith(f"True {os.getcwd()}/env/")


def test_the_readmes_first_command_works_in_a_fresh_clone(tmp_path):
    command = re.search(r"python3 -m venv .*show_binding\.py", read(ROOT / "README.rst"))[0]
    done = call("sh", "-c", command, cwd=copy_of_the_project(tmp_path / "clone"), timeout=600)
    assert sorted(re.findall(r"rank (\d) of 8", output(done))) == list("01234567")
