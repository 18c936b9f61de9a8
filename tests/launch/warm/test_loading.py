"""What the parent loads, what it leaves to the ranks, and when they start cold."""

import re
import shutil
import sys

import pytest

from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    ROOT,
    call,
    output,
    read,
    refusal,
    run,
    write,
)
from tests.support.warm import TWO, install, script, warm


def test_the_imports_that_come_first_are_loaded_through_own_modules_too():
    for name in ("deep", "late"):
        install(name)
    write("model/__init__.py", "from . import layers")
    write("model/layers.py", "import deep\nprint()")
    assert warm(script("import library, model, late")) == (["deep", "library"], "")


def test_the_parent_does_not_take_its_own_code_for_a_library_when_it_is_installed():
    shutil.copytree(ROOT / "bindlaunch", "site-packages/bindlaunch")
    install("late")
    assert warm("--preload", "late", script("import library, late")) == (["late", "library"], "")


def test_preload_adds_libraries_and_names_those_that_it_cannot():
    install("late", "import time; open('loaded', 'a').write(f'{time.time()}\\n')")
    install("ranked", "os.getenv('RANK')")
    write("model.py", "")
    script("def main(): import late, ranked\nmain()")
    names, said = warm(*TWO, "--preload", "late,model,xml.dom", "--preload", "no.such,ranked", "train.py")
    assert names == ["late"] and read("loaded").count("\n") == 2  # the parent has started again for `ranked`
    left = [("model", "is not"), ("no.such", "is not"), ("ranked", "uses RANK")]
    assert sorted(re.findall(r"(\S+) is left to the ranks: it (\w+ \w+)", said)) == left
    assert "is not the name of a module" in refusal(run("--preload", "late.py;", "train.py"))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import _thread, time; _thread.start_new_thread(time.sleep, (100,))", "starts a thread"),
        ("FILE = open('/dev/zero')", "opens /dev/zero"),
        ("CHILD = os.posix_spawnp('sleep', ['sleep', '100'], {})", "starts a process"),
        ("sys.stderr = open(2, 'w', closefd=False)", "replaces sys.stderr"),
        ("import settings", "looks for settings, which is your own"),
    ],
)
def test_a_library_that_holds_what_a_fork_cannot_share_is_left_to_the_ranks(text, reason):
    install("holder", text)
    write("settings.py", "")
    script("import library, holder, os\nif child := vars(holder).get('CHILD'): os.kill(child, 9); os.wait()")
    assert warm("--preload", "holder", "train.py") == (
        ["library"],
        f"bindlaunch: holder is left to the ranks: it {reason}\n",
    )


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("site-packages/library.py", "VERSION = 2"),
        ("site-packages/optional.py", ""),
        ("library.py", "VERSION = 2"),
        ("edited.py", "import os; os.environ['VERSION'] = '2'"),
    ],
)
def test_a_restart_is_cold_if_the_parent_would_now_load_something_else(file, text):
    install(
        "library", "VERSION = int(os.getenv('VERSION', 1))\ntry: import optional; VERSION = 2\nexcept ImportError: 0"
    )
    write("edited.py", "")
    write(
        "train.py",
        "import edited, library, os, pathlib\nos.write(1, b'%d' % library.VERSION)\n"
        f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': pathlib.Path({file!r}).write_text({text!r}); exit(1)",
    )
    done = run("--warm", "--max-restarts", 1, "train.py")
    assert output(done) == "12" and done.stderr.count("has changed since the warm parent loaded it") == 1


def test_the_cache_of_earlier_releases_is_neither_read_nor_changed():
    stored = '{"format": 1, "modules": ["late"], "variables": [], "unsafe": {"library": "fails"}}'
    path = write(f"cache/bindlaunch/warm/{'0' * 32}.json", stored)
    install("late")
    assert warm(script("import library\n__import__('late')")) == (["library"], "")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == stored


@pytest.mark.parametrize("words", [["-bb", "train.py"], ["-um", "train"], ["-mtrain"]], ids=" ".join)
def test_pythons_options_may_be_spelled_in_any_way(words):
    script("import library, sys\nassert sys.argv[1:] == ['-m', 'x']")
    assert warm(sys.executable, *words, "-m", "x") == (["library"], "")


def test_a_script_in_a_pipe_is_left_for_the_rank_to_read():
    done = call("bash", "-c", '"$@" <(echo "print(42)")', "-", *BINDLAUNCH, "--warm", sys.executable)
    assert output(done) == "42\n"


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
        (["--preload", "library", "train.py"], {"site-packages/library.py": CRASHES_THE_PARENT}, "ended while"),
    ],
)
def test_what_cannot_be_warm_starts_cold_and_says_so_once(words, files, reason):
    for name, text in files.items():
        write(name, text)
    script("import library, os, sys\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)")
    names, said = warm(*TWO, "--max-restarts", 1, *words)
    (line,) = (line for line in said.splitlines() if "cold" in line)
    assert not names and reason in line
