"""`--warm`, with small libraries of our own making. Each notes the pid that imported it, which shows who did."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import bindlaunch
from tests.support import needs
from tests.support.running import (
    BINDLAUNCH,
    RANK,
    ROOT,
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

TWO = ("--nproc-per-node", 2)
# Prints those of the libraries that came from the parent.
REPORT = """
import os, sys
names = [name for name, module in sys.modules.items() if getattr(module, "PID", os.getpid()) != os.getpid()]
sys.stdout.write(" ".join(["warm:", *sorted(names)]) + "\\n")
"""


@pytest.fixture(autouse=True)
def _an_installation_and_a_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    install("library")


def install(name, text=""):
    write(f"site-packages/{name}.py", f"import os, sys\nPID = os.getpid()\n{text}\n")


def script(text, name="train.py"):
    write(name, f"{text}\n{REPORT}")
    return name


def warm(*arguments, **options):
    """Return the libraries that a rank had from the parent, and what the launcher said."""
    done = run("--warm", *arguments, **options)
    (names,) = {line for line in lines(done) if line.startswith("warm:")}
    return names.split()[1:], done.stderr


def parents(jobs):
    return [each for each in jobs.alive() if each.cmdline()[:1] == ["bindlaunch: warm parent of"]]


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
        "CPUS, THREADS = len(os.sched_getaffinity(0)), os.environ.get('OMP_NUM_THREADS')\n"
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


@needs.module("numpy")
def test_machine_code_is_left_alone_if_the_script_chooses_its_threads():
    script("import os, sys\nos.environ['OMP_NUM_THREADS'] = sys.argv[1]\nimport library, numpy")
    names, said = warm("-v", "train.py", 1)
    assert names == ["library"] and "which may read the OMP_NUM_THREADS that the script sets" in said


def test_ranks_with_other_thread_counts_have_another_parent():
    install("library", "THREADS = os.environ['OMP_NUM_THREADS']")
    script("import library, os\nassert library.THREADS == os.environ['RANK']")
    assert warm(*TWO, "--env", "OMP_NUM_THREADS={rank}", "train.py") == (["library"], "")


CRASHES_THE_PARENT = "import os\nif 'warm parent' in open('/proc/self/cmdline').read(): os._exit(3)"


@pytest.mark.parametrize(
    ("words", "files", "reason"),
    [
        (["sh", "-c", f"exec {sys.executable} train.py"], {}, "sh is not Python with a script"),
        pytest.param(["--binder", "taskset", "train.py"], {}, "--binder taskset", marks=needs.programs("taskset")),
        ([sys.executable, "-S", "train.py"], {}, "is started with -E, -I, -S or -i"),
        (["train.py"], {"json.py": ""}, "your own module json hides one of the standard library"),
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


RESTARTING = """
import library, os, signal, edited
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
with open(f"draft{os.getpid()}", "w") as file:
    print(os.getpid(), library.PID, edited.VALUE, file=file)
os.rename(file.name, f"up.{attempt}.{os.environ['RANK']}")
signal.pause()
"""


def test_restarts_come_from_the_parent_with_edits_and_cold_once_it_has_died(jobs):
    def attempt(number):
        wait_for_files(f"up.{number}.*", 2)
        pid, importer, value = map(int, read(f"up.{number}.1").split())
        return psutil.Process(pid), importer, value

    write("edited.py", "VALUE = 1")
    launcher = jobs.start(*TWO, "--warm", "--max-restarts", 3, write("train.py", RESTARTING))
    rank, first, _ = attempt(0)
    write("edited.py", "VALUE = 22")
    os.kill(first, signal.SIGUSR1)  # as a scheduler sends to every process
    rank.kill()
    rank, importer, value = attempt(1)
    assert (importer, value) == (first, 22) and [each.pid for each in parents(jobs)] == [first]
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(first))
    for number in (2, 3):
        assert launcher.poll() is None and rank.status() != psutil.STATUS_ZOMBIE
        rank.kill()
        rank, importer, _ = attempt(number)
        assert importer == rank.pid
    launcher.terminate()
    assert launcher.wait() == 128 + signal.SIGTERM
    assert "restart 1 of 3 in 0 s" in read("err") and read("err").count("ranks start cold") == 1


@pytest.mark.parametrize("victim", ["launcher", "supervisor", "rank"])
@pytest.mark.parametrize("command", [("run", "--max-restarts", 1), ("sweep", "grid.yaml")], ids=["run", "sweep"])
def test_nothing_outlives_a_warm_job(jobs, command, victim):
    write("grid.yaml", "hyperparameters: {say: [a]}\n")
    write(
        "train.py",
        f"import library, runpy, sys\nsys.argv[1:] = 'family ready forever'.split()\nrunpy.run_path('{RANK}')",
    )
    launcher = jobs.start(*command, *TWO, "--warm", "train.py")
    for _ in range(2 if (command[0], victim) == ("run", "rank") else 1):
        wait_for_files("ready.*", 2)
        (rank,) = (
            each
            for each in jobs.alive()
            if each.environ().get("RANK") == "1" and each.pid == os.getpgid(each.pid) != os.getsid(each.pid)
        )
        assert "bindlaunch-inherited" in read(f"/proc/{rank.pid}/maps")
        for path in [*Path().glob("ready.*"), *Path().glob("child.*")]:
            path.unlink()
        {"launcher": launcher, "supervisor": rank.parent(), "rank": rank}[victim].kill()
    assert launcher.wait(60)


@pytest.mark.parametrize("command", [["run"], ["sweep", "grid.yaml"]], ids=["run", "sweep"])
def test_a_stop_ends_a_parent_that_is_still_loading(jobs, command):
    write("grid.yaml", "hyperparameters: {a: [1]}\n")
    install("library", "open('loading', 'w').close(); import time; time.sleep(1000)")
    launcher = jobs.start(*command, "--warm", script("import library"))
    wait_for_files("loading", 1)
    launcher.terminate()
    assert launcher.wait(60) == 128 + signal.SIGTERM and "cold" not in read("err")


def test_a_parent_that_hangs_is_held_to_the_start_timeout(jobs):
    install("library", "import time; time.sleep(1000)")
    assert jobs.run("--warm", "--start-timeout", 1, "--grace", 0, script("import library")) == 124


def test_check_and_why_see_warm_ranks_and_not_their_parent(jobs):
    write("edited.py", "VALUE = 1")
    launcher = jobs.start(*TWO, "--warm", "--max-restarts", 1, write("train.py", RESTARTING))
    wait_for_files("up.*", 2)
    expected = [(rank, int(read(f"up.0.{rank}").split()[0])) for rank in range(2)]
    audit, account = (json.loads(run(each, "--format", "json", launcher.pid).stdout) for each in ("check", "why"))
    assert [(each["rank"], each["pid"]) for each in audit["ranks"]] == expected and parents(jobs)
    assert [each["cpus"] for each in audit["ranks"]] == [each["planned_cpus"] for each in audit["ranks"]]
    assert [(each["rank"], each["pid"]) for each in account["ranks"]] == expected
    (group,) = account["groups"]
    assert group["ranks"] == [0, 1] and "train.py" in str(group["stack"]) and "warm/parent" not in str(group["stack"])
    launcher.terminate()


@needs.module("torch")
@needs.namespaces
@needs.programs("ip")
def test_joined_nodes_restart_warm_and_their_helpers_come_from_the_parents_and_outlive_them(jobs):
    def attempt(number):
        wait_for_files(f"up.{number}.*", 2)
        return [tuple(map(int, read(f"up.{number}.{rank}").split()[:2])) for rank in range(2)]

    write("edited.py", "VALUE = 1")
    write("train.py", RESTARTING)
    both = 'ip link set lo up; for n in 0 1; do { "$@" --node-rank $n train.py; echo $? >status.$n; } & done; wait'
    node = ("--warm", "--nnodes", 2, "--master-addr", "127.0.0.1", "--max-restarts", 2)
    shell = jobs.popen("unshare", "--net", "sh", "-c", both, "-", *BINDLAUNCH, *node)
    importers = [importer for _, importer in attempt(0)]
    helpers = [each for each in jobs.alive() if each.cmdline()[-1].endswith("join/helper.py")]
    assert sorted(each.ppid() for each in helpers) == sorted(importers)
    os.kill(attempt(0)[1][0], signal.SIGKILL)
    assert [importer for _, importer in attempt(1)] == importers
    os.kill(importers[0], signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(importers[0]))
    os.kill(attempt(1)[1][0], signal.SIGKILL)
    (pid, importer), (_, other) = attempt(2)
    assert (importer, other) == (pid, importers[1])
    os.kill(pid, signal.SIGKILL)
    assert shell.wait(60) == 0 and read("status.0") == read("status.1") == "137\n"


NOTE_THE_PARENT = "import library, os, sys\nprint(library.PID, os.getpid(), *sys.argv[1:], file=open('noted', 'a'))"


def importers():
    rows = [line.split() for line in read("noted").splitlines()]
    return ["cold" if importer == pid else importer for importer, pid, *_ in rows]


def test_one_parent_serves_all_trials_and_they_fail_as_cold_ones_do(jobs):
    write("grid.yaml", "launch: {warm: true, nproc_per_node: 2}\nhyperparameters: {a: [1, 2, 3, 4]}\n")
    write("train.py", f"{NOTE_THE_PARENT}\nprint('loss', sys.argv[-1]); sys.exit(7 * sys.argv[-1].endswith('3'))")
    assert jobs.run("sweep", "grid.yaml", "--on-failure", "wait", "train.py") == 1
    assert len(importers()) == 8 and len({*importers()} - {"cold"}) == 1 and "cold" not in importers()
    trials = json.loads(output(run("sweep", "grid.yaml", "--results", "--format", "json")))["trials"]
    assert sorted((int(each["parameters"]["a"]), each["status"]) for each in trials) == [(1, 0), (2, 0), (3, 7), (4, 0)]
    logs = map(read, Path().glob("grid.sweep/*/attempt-1.log"))
    assert [sorted(re.findall(r"(?m)^\[(\d)\] loss", log)) for log in logs] == [["0", "1"]] * 4


def test_one_trial_can_be_stopped_through_the_process_that_the_sweep_takes_for_its_supervisor(jobs):
    write("grid.yaml", "hyperparameters: {a: [1]}\n")
    write("train.py", f"{NOTE_THE_PARENT}\nimport signal; signal.pause()")
    launcher = jobs.start("sweep", "grid.yaml", "--warm", "train.py")
    (importer,) = wait_for(lambda: read("noted").endswith("\n") and importers())
    (stand_in,) = (each for each in psutil.Process(launcher.pid).children() if each.pid != int(importer))
    stand_in.terminate()
    launcher.wait(60)
    assert "stopping on SIGTERM" in read(next(Path().glob("grid.sweep/*/attempt-1.log")))


def test_a_sweep_goes_on_cold_if_its_parent_dies(jobs):
    write("grid.yaml", "hyperparameters: {a: [1, 2, 3]}\n")
    killing = "import psutil\nif library.PID != os.getpid(): (p := psutil.Process(library.PID)).kill(); p.wait()"
    write("train.py", f"{NOTE_THE_PARENT}\n{killing}")
    assert jobs.run("sweep", "grid.yaml", "--parallel", 1, "--warm", "train.py") == 0
    assert importers()[1:] == ["cold", "cold"] != importers()[:2] and read("err").count("ranks start cold") == 1


def test_tune_the_api_and_submit_take_it(jobs):
    write("train.py", NOTE_THE_PARENT)
    settings = ("--try=--grace 1", "--try=--grace 2", "--repeat", 2, "--warmup", 0)
    assert jobs.run("tune", "--warm", *settings, "train.py") == 0
    assert len(importers()) == 4 and len({*importers()}) == 1 and "cold" not in importers()
    assert bindlaunch.run(bindlaunch.make_plan(["train.py"]), preload=["library"]) == 0
    assert len(importers()) == 5 and "cold" not in importers()
    assert "--warm" in output(run("submit", "--print", "--warm", "train.py"))


@needs.x86
@needs.two_cpus
def test_a_rank_that_cannot_be_bound_is_refused_as_a_cold_one_is():
    forbidding = [sys.executable, ROOT / "tests/support/seccomp.py", "sched_setaffinity", "EPERM"]
    cold, hot = (call(*forbidding, *BINDLAUNCH, *TWO, *how, script("")) for how in ((), ("--warm",)))
    assert hot.returncode == cold.returncode == 125 and "in its place" in hot.stderr
