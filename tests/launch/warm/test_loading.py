"""What the parent loads, what it leaves to the ranks, and when they start cold."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    call,
    output,
    refusal,
    run,
    write,
)
from tests.support.warm import TWO, install, script, warm


def test_the_first_run_follows_own_modules_and_the_next_has_what_the_ranks_imported():
    for name in ("deep", "late", "asked_for", "never", "absent"):
        install(name)
    write("model/__init__.py", "from . import layers")
    write(
        "model/layers.py", "import os\nPID = os.getpid()\ntry:\n  import deep, not_installed\nexcept ImportError: pass"
    )
    script(
        "import library, model, importlib.util\n"
        "def main(): import late\n"
        "def unused(): import never\n"
        "main(); importlib.util.find_spec('absent')"
    )
    assert warm("train.py") == (["deep", "library"], "")
    assert warm("train.py") == (["deep", "late", "library"], "")
    write("site-packages/late-2.0.dist-info/METADATA", "")
    assert warm("train.py") == (["deep", "library"], "")
    names, said = warm("--preload", "asked_for,model", "--preload", "no.such", "train.py")
    assert names == ["asked_for", "deep", "library"]
    assert re.findall(r"--preload (\S+) is left to the ranks: it is not an installed", said) == ["model", "no.such"]
    assert "is not the name of a module" in refusal(run("--preload", "late.py;", "train.py"))


def test_a_job_that_is_killed_has_taught_its_imports_too():
    install("late", "import time; time.sleep(0.3)")
    script("import os, sys\n__import__('late'); __import__('colorsys')\nif sys.argv[1:]: os.kill(os.getpid(), 9)")
    assert run("--warm", "train.py", "die").returncode == 128 + signal.SIGKILL
    assert warm("train.py")[0] == ["late"]


def test_a_damaged_or_unwritable_cache_costs_only_time():
    install("late")
    warm(script("import library\n__import__('late')"))
    (path,) = Path("cache/bindlaunch/warm").iterdir()
    stale = {"format": 1, "modules": ["gone", "", 5, "a..b"], "variables": [None], "unsafe": {}}
    for content in (b"\xff{", b"[]", b'{"format": 1, "unsafe": 3}', b'{"format": 2}', json.dumps(stale).encode()):
        path.write_bytes(content)
        assert warm("train.py") == (["library"], "")
    assert warm("train.py") == (["late", "library"], "")
    install("library", "os.environ.get('RANK')")
    assert warm("train.py", env={"XDG_CACHE_HOME": os.path.abspath("train.py")}) == ([], "")


def test_unsafe_libraries_are_found_out_and_their_own_imports_are_still_shared():
    reasons = {
        "ranked": ("import library\nRANK = os.getenv('RANK')", "reads RANK"),
        "above": ("import ranked", "imports ranked"),
        "chosen": ("'OWN' in os.environ", "reads OWN"),
        "threaded": ("import _thread, time; _thread.start_new_thread(time.sleep, (100,))", "starts a thread"),
        "device": ("FILE = open('/dev/zero')", "opens /dev/zero"),
        "spawner": ("CHILD = os.posix_spawnp('sleep', ['sleep', '100'], {})", "starts a process"),
        "wrapper": ("sys.stderr = open(2, 'w', closefd=False)", "replaces sys.stderr"),
        "nosy": ("import settings", "imports settings, which is your own"),
    }  # fmt: skip
    for name, (text, _) in reasons.items():
        install(name, text)
    install("copier", "ENV = dict(os.environ), os.environ.copy(); import importlib.util as u; u.find_spec('ranked')")
    write("settings.py", "")
    script(
        f"import os, {', '.join(reasons)}, copier\n"
        "os.kill(spawner.CHILD, 9); os.wait(); assert ranked.RANK == os.environ['RANK']"
    )
    names, said = warm(*TWO, "-v", "--env", "OWN={rank}", "train.py")
    assert names == ["copier", "library"]
    for name, (_, reason) in reasons.items():
        assert said.count(f"bindlaunch: {name} is left to the ranks: it {reason}") == 1, said
    assert warm(*TWO, "--env", "OWN={rank}", "train.py") == (names, "")


def test_what_the_script_does_before_its_imports_still_comes_first():
    for name in ("early", "home", "device", "forked", "tuned"):
        install(name, f"VALUE = os.environ.get('{name.upper()}')")
    install("noisy", "import warnings; warnings.warn('old')")
    write("fork/forked.py", "VALUE = 'my fork'")
    script(
        "import os, sys, warnings\n"
        "warnings.filterwarnings('ignore')\n"
        "import early, noisy\n"
        "assert 'HOME' in os.environ and 'EARLY' not in os.environ\n"
        "os.environ['EARLY'] = 'too late'\n"
        "os.environ['HOME'] += '/models'\n"
        "os.environ['DEVICE'] = os.environ['LOCAL_RANK']\n"
        "HERE = os.path.dirname(os.path.abspath(__file__))\n"
        "sys.path.insert(0, os.path.join(HERE, 'fork'))\n"
        "import home, device, forked\n"
        "def main():\n"
        "    os.environ.update({'TUNED': 'yes'}); import tuned; return tuned.VALUE\n"
        "values = early.VALUE, home.VALUE, device.VALUE, forked.VALUE, main(), os.environ['HOME']\n"
        "assert values == (None, '/h/models', os.environ['RANK'], 'my fork', 'yes', '/h/models'), values"
    )
    for _ in range(2):
        assert warm(*TWO, "train.py", env={"HOME": "/h"}) == (["early", "home", "noisy"], "")
    names, said = warm(*TWO, script("import early, os\ndef load(): os.environ.update(A='1')\nload()\nimport home"))
    assert names == ["early"] and said.count("\n") == 1 and "after line 3 of" in said


def test_a_variable_that_depends_on_an_exception_is_known_only_to_the_rank():
    install("tuned", "VALUE = os.environ['TUNED']")
    script(
        "import os\n"
        "try:\n    import not_installed\n    os.environ['TUNED'] = 'fast'\n"
        "except ImportError:\n    os.environ['TUNED'] = 'plain'\n"
        "import library, tuned\n"
        "assert tuned.VALUE == 'plain'"
    )
    assert warm("train.py") == (["library"], "")


@pytest.mark.parametrize(
    ("text", "reason"),
    [("#" * (4 << 20), "larger than 4 MiB"), ("x = " + "+".join("1" * 900), "too intricate")],
    ids=["large", "deep"],
)
def test_what_comes_after_a_module_that_cannot_be_read_is_left_to_the_ranks(text, reason):
    install("late")
    write("table.py", f"{text}\n")
    names, said = warm(script("import library, table, late"))
    assert names == ["library"] and "table.py is left to the ranks" in said and reason in said


@pytest.mark.parametrize("words", [["-bb", "train.py"], ["-um", "train"], ["-mtrain"]], ids=" ".join)
def test_pythons_options_may_be_spelled_in_any_way(words):
    script("import library, sys\nassert sys.argv[1:] == ['-m', 'x']")
    assert warm(sys.executable, *words, "-m", "x") == (["library"], "")


def test_a_script_in_a_pipe_is_left_for_the_rank_to_read():
    done = call("bash", "-c", '"$@" <(echo "print(42)")', "-", *BINDLAUNCH, "--warm", sys.executable)
    assert output(done) == "42\n"


def test_a_user_without_a_home_gets_no_cache_in_the_working_folder():
    install("late")
    warm(script("__import__('late')"), env={"XDG_CACHE_HOME": "", "HOME": "nowhere"})
    assert not os.path.exists("nowhere")


@needs.module("numpy")
def test_machine_code_is_left_alone_if_the_script_chooses_its_threads():
    script("import os, sys\nos.environ['OMP_NUM_THREADS'] = sys.argv[1]\nimport library, numpy")
    names, said = warm("-v", "train.py", 1)
    assert names == ["library"] and "which may read the OMP_NUM_THREADS that the script sets" in said


def test_ranks_with_other_thread_counts_have_another_parent():
    install("library", "THREADS = os.environ['OMP_NUM_THREADS']")
    script("import library, os\nassert library.THREADS == os.environ['RANK']")
    assert warm(*TWO, "--env", "OMP_NUM_THREADS={rank}", "train.py") == (["library"], "")


FAILS_THE_PARENT = "import os\nos.sched_setaffinity = None"
CRASHES_THE_PARENT = "import os\nif 'warm parent' in open('/proc/self/cmdline').read(): os._exit(3)"


@pytest.mark.parametrize(
    ("words", "files", "reason"),
    [
        (["sh", "-c", f"exec {sys.executable} train.py"], {}, "sh, is not Python with a script"),
        pytest.param(["--binder", "taskset", "train.py"], {}, "--binder taskset", marks=needs.programs("taskset")),
        ([sys.executable, "-S", "train.py"], {}, "is started with -E, -I, -S or -i"),
        (["train.py"], {"json.py": ""}, "your own module json hides one of the standard library"),
        (["train.py"], {"site-packages/library.py": FAILS_THE_PARENT}, "failed with TypeError: 'NoneType'"),
        (["train.py"], {"site-packages/library.py": CRASHES_THE_PARENT}, "ended while"),
    ],
)
def test_what_cannot_be_warm_starts_cold_and_says_so_once(words, files, reason):
    for name, text in files.items():
        write(name, text)
    script("import library, os, sys\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)")
    names, said = warm(*TWO, "--max-restarts", 1, *words)
    (line,) = (line for line in said.splitlines() if "cold" in line)
    assert not names and reason in line
