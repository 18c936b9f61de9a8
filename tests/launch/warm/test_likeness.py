"""A warm rank cannot tell that it is one."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    ROOT,
    call,
    read,
    run,
    write,
)
from tests.support.warm import TWO, install, script


def another_python(name):
    path = os.path.realpath(shutil.which(name, path=os.path.dirname(sys.executable)) or name)
    return pytest.param([path, "sees.py"], (), marks=needs.programs(name), id=name)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (["sees.py"], ()),
        (["sees.py"], ("--label", "--rank-dir", "r{rank}", "--max-restarts", 1, "--hang-timeout", 100)),
        (["-m", "sees"], ("--ulimit", "nofile=200", "--threads", 3, "--cpu", "off", "--mem", "off")),
        ([sys.executable, "-W", "error", "-OXutf8", "sees.py"], ("--stdin-rank", 1, "--local-rank-arg", "dash")),
        another_python("supported-python3.9"),
        another_python("supported-python3.14"),
    ],
)
def test_a_rank_sees_the_same_as_a_cold_one(target, options):
    shutil.copy(ROOT / "tests/support/all_it_sees.py", "sees.py")
    install(
        "library",
        "import atexit, logging\n"
        "THREADS = os.environ.get('OMP_NUM_THREADS')\n"
        "os.environ['SET_BY_THE_LIBRARY'] = 'yes'\n"
        "LOG = logging.getLogger('library'); LOG.addHandler(logging.StreamHandler())\n"
        "atexit.register(print, 'the exit handler of the library')\n"
        "print('a banner'); print('a warning', file=sys.stderr)",
    )
    write("site-packages/sitecustomize.py", "import sys; sys.customized = getattr(sys, 'customized', 0) + 1")
    results = []
    for how in ((), ("--warm",)):
        os.makedirs("seen", exist_ok=True)
        with open("errors", "w") as errors, open("output", "w") as printed:
            words = [*TWO, *how, "--env", "OWN=of {rank}", *options, *target, "a b", "", b"\xff", "é"]
            streams = {"input": "typed", "stdout": printed, "stderr": errors}
            assert not run(*words, env={"SEEN": os.path.abspath("seen")}, **streams).returncode, read("errors")
        seen = [json.loads(read(f"seen/{rank}")) for rank in range(2)]
        assert [each.pop("is_warm") for each in seen] == [bool(how)] * 2
        facts = {(rank, name): fact for rank, each in enumerate(seen) for name, fact in each.items()}
        results.append({**facts, "output": sorted(read("output")), "errors": sorted(read("errors"))})  # writes mingle
    cold, hot = results
    assert {name: (fact, hot[name]) for name, fact in cold.items() if hot[name] != fact} == {}
    assert "banner" in read("output") and "a warning" in read("errors")


@pytest.mark.parametrize(
    "ending",
    [
        "def fail(): raise ValueError('bad batch')\nfail()",
        "sys.exit('a message')",
        "threading.Timer(0.1, print, ['a thread is waited for']).start(); sys.exit(7)",
        "raise KeyboardInterrupt",
        "def (",
    ],
)
def test_it_ends_as_a_cold_one(ending):
    write("train.py", f"import library, os, sys, threading\nos.getpid() == library.PID or os.mkdir('warm')\n{ending}")
    cold, hot = (run(*how, "train.py") for how in ((), ("--warm",)))
    assert os.path.exists("warm") != (ending == "def (")
    assert cold.returncode and (hot.returncode, hot.stdout) == (cold.returncode, cold.stdout)
    assert re.sub(r"pid \d+", "", hot.stderr) == re.sub(r"pid \d+", "", cold.stderr)


@needs.x86
@needs.two_cpus
def test_a_rank_that_cannot_be_bound_is_refused_as_a_cold_one_is():
    forbidding = [sys.executable, ROOT / "tests/support/seccomp.py", "sched_setaffinity", "EPERM"]
    cold, hot = (call(*forbidding, *BINDLAUNCH, *TWO, *how, script("")) for how in ((), ("--warm",)))
    assert hot.returncode == cold.returncode == 125 and "in its place" in hot.stderr
