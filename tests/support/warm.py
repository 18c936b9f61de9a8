"""Small libraries of our own making, and the comparison of a warm job with a cold one."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.support.running import lines, run, write

TWO = ("--nproc-per-node", 2)
# Prints those of the libraries that came from the parent.
REPORT = """
import os, sys
names = [name for name, module in sys.modules.items() if getattr(module, "PID", os.getpid()) != os.getpid()]
sys.stdout.write(" ".join(["warm:", *sorted(names)]) + "\\n")
"""


# `PID` is that of the process that imported the library. To ask for it during the import would make the library unsafe.
IMPORTER = """
import os, sys
_forkers = []
os.register_at_fork(before=lambda: _forkers.append(os.getpid()))
def __getattr__(name):
    if name != "PID":
        raise AttributeError(name)
    return [*_forkers, os.getpid()][0]
"""
# Scripts add to `seen` what should be the same cold and warm, and to `drawn` what should be each rank's own.
HEAD = "import os, random, sys, warnings\n{}\nseen, drawn = [], []\n"
TAIL = """
import json
with open(f"{os.environ['RESULTS']}/seen.{os.environ['RANK']}", "a") as file:
    print(json.dumps([seen, drawn, "bindlaunch-inherited" in open("/proc/self/maps").read()], default=repr), file=file)
"""
EFFECT = """open(f"{os.environ['RESULTS']}/effect.{os.environ['RANK']}", "a").write("once")"""


def install(name, text=""):
    write(f"site-packages/{name}.py", f"{IMPORTER}{text}\n")


def script(text, name="train.py"):
    write(name, f"{text}\n{REPORT}")
    return name


def warm(*arguments, **options):
    """Return the libraries that a rank had from the parent, and what the launcher said."""
    done = run("--warm", *arguments, **options)
    (names,) = {line for line in lines(done) if line.startswith("warm:")}
    return names.split()[1:], done.stderr


class Comparison(NamedTuple):
    status: int
    is_warm: bool  # in both ranks, to the end
    said: str


def compare(imports, statements, preload="", options=(), python=(), warm_runs=1):
    """Run a script in two ranks, cold and warm, and require the same outcome."""
    write("train.py", HEAD.format("\n".join(imports)) + "\n".join(statements) + TAIL)
    cold, _, _ = _outcome(python, *options)
    for _ in range(warm_runs):
        outcome, is_warm, said = _outcome(python, "-v", *(("--preload", preload) if preload else ("--warm",)), *options)
        assert outcome == cold, f"{Path('train.py').read_text()}\n{said}\n{outcome}\n{cold}"
    return Comparison(cold["status"], is_warm, said)


def _outcome(python, *words):
    shutil.rmtree(results := Path("results").absolute(), ignore_errors=True)
    results.mkdir()
    words = *TWO, "--label", "--on-failure", "wait", "--env", "OWN={rank}", *words, *python, "train.py", "--lr", 7
    done = run(*words, env={"RESULTS": str(results)}, timeout=900)
    ranks = [json.loads(path.read_text()) for path in sorted(results.glob("seen.*"))]
    outcome = {
        "status": done.returncode,
        "output": sorted(done.stdout.splitlines()),
        "errors": sorted(set(re.findall(r"\b\w+(?:Error|Warning)(?=: )", done.stderr))),
        "seen": [seen for seen, _, _ in ranks],
        "shared draws": [len(set(draws)) == 1 and draws for draws in zip(*(drawn for _, drawn, _ in ranks))],
        "files": {path.name: path.read_text() for path in results.iterdir() if not path.name.startswith("seen.")},
    }
    return outcome, bool(ranks) and all(is_warm for _, _, is_warm in ranks), done.stderr
