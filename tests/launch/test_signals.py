import os
import signal
import sys

import psutil
import pytest

from tests.support.running import BINDLAUNCH, PATIENCE_S, RANK, call, lines, read, wait_for, wait_for_files, write

TWO = ("--nproc-per-node", 2)


@pytest.mark.parametrize("how", [{"options": ["--grace", "10m"]}, {"env": {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}}])
def test_a_checkpoint_finishes_within_the_grace_period(jobs, how):
    launcher = jobs.start(
        *TWO, *how.get("options", ()), RANK, "save-on-term=done", "ready", "forever", env=how.get("env")
    )
    wait_for_files("ready.*", 2)
    launcher.terminate()
    wait_for(lambda: "waiting up to 600 s" in read("err"))
    launcher.terminate()  # schedulers repeat themselves; only Ctrl-C forces
    write("done", "")
    assert launcher.wait(PATIENCE_S) == 143
    assert os.path.exists("saved.0") and os.path.exists("saved.1")


def test_term_comes_once_and_kill_follows(jobs):
    launcher = jobs.start(*TWO, "--shutdown-timeout", "0.5", RANK, "count=TERM", "ready", "forever")
    wait_for_files("ready.*", 2)
    launcher.terminate()
    assert (launcher.wait(PATIENCE_S), read("got.0"), read("got.1")) == (143, "TERM\n", "TERM\n")
    assert "did not end within the --grace of 0.5 s" in read("err")


def test_the_grace_after_a_failure_can_be_shorter(jobs):
    assert (
        jobs.run(*TWO, "--grace", "1h", "--failure-grace", 0, RANK, "deaf", "ready", "meet", "0:exit=3", "forever") == 3
    )


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_usr1_and_usr2_reach_each_rank_once_and_not_its_children(jobs, with_supervisor):
    launcher = jobs.start(*TWO, RANK, "family", "count=USR1", "count=USR2", "ready", "wait=go")
    wait_for_files("ready.*", 2)
    before = set(jobs.alive())
    receivers = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()][: 1 + with_supervisor]
    for name in ("USR1", "USR2"):
        for receiver in receivers:  # as pkill does
            os.kill(receiver.pid, signal.Signals[f"SIG{name}"])
        wait_for(lambda name=name: name in read("got.0") and name in read("got.1"))
    assert set(jobs.alive()) == before
    write("go", "")
    assert (launcher.wait(PATIENCE_S), read("got.0"), read("got.1")) == (0, "USR1\nUSR2\n", "USR1\nUSR2\n")


def test_signals_to_handle_makes_usr1_a_stopping_signal(jobs):
    launcher = jobs.start(
        "--signals-to-handle", "SIGTERM,SIGUSR1", "--grace", 0.5, RANK, "count=USR1", "ready", "forever"
    )
    wait_for_files("ready.*", 1)
    launcher.send_signal(signal.SIGUSR1)
    assert (launcher.wait(PATIENCE_S), read("got.0")) == (138, "USR1\n")


def test_under_nohup_a_hangup_changes_nothing(jobs):
    launcher = jobs.popen("nohup", *BINDLAUNCH, RANK, "count=USR1", "ready", "wait=go")
    wait_for_files("ready.*", 1)
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR1)
    wait_for_files("got.*", 1)
    write("go", "")
    assert launcher.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("command", ["run", "exec"])
@pytest.mark.parametrize(("ignored", "mask"), [([], 0), (["--ignore-signal=HUP"], 1)])
def test_ranks_start_with_clean_signal_state(command, ignored, mask):
    done = call(
        "env", "--default-signal", *ignored, *BINDLAUNCH, command, "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"
    )
    standard = [int(line.split()[1], 16) & 0x7FFFFFFF for line in lines(done)]
    assert standard == [0, mask]


def test_an_inherited_ignore_of_sigchld_does_not_lose_the_status():
    assert call("env", "--ignore-signal=CHLD", *BINDLAUNCH, "sh", "-c", "exit 9").returncode == 9


def test_ctrl_c_stops_and_a_second_forces(jobs, terminal):
    terminal.type(f"bindlaunch --nproc-per-node 2 --grace 1h {RANK} count=TERM count=INT ready forever\n")
    wait_for_files("ready.*", 2)
    terminal.type("\x03")
    wait_for_files("got.*", 2)
    terminal.type("\x03")
    assert (terminal.status(), read("got.0"), len(jobs.alive())) == (130, "TERM\n", 1)


def test_ctrl_z_stops_every_process_and_fg_resumes_them(jobs, terminal):
    terminal.type(f"bindlaunch --nproc-per-node 2 {RANK} family ready wait=go\n")
    wait_for_files("ready.*", 2)
    family = [process for process in jobs.alive() if "RANK" in process.environ()]
    terminal.type("\x1a")
    terminal.expect("Stopped.*\n")
    terminal.expect("ready> ")
    wait_for(lambda: {process.status() for process in family} == {psutil.STATUS_STOPPED})
    write("go", "")
    terminal.type("fg\n")
    assert (len(family), terminal.status()) == (8, 0)


@pytest.mark.parametrize("options", ["", "--label"])
def test_pdb_works_in_the_rank_that_has_stdin(terminal, options):
    write("debug.py", "import os\nif os.environ['RANK'] == '1':\n    breakpoint()\nprint('done')\n")
    terminal.type(f"{sys.executable} -m bindlaunch --nproc-per-node 2 --stdin-rank 1 {options} debug.py\n")
    terminal.expect(r"\(Pdb\) ")
    terminal.type("p 6 * 7000\n")
    terminal.expect("42000")
    terminal.type("continue\n")
    assert terminal.status() == 0


def test_a_long_wait_after_a_failure_says_who_failed(jobs):
    launcher = jobs.start(*TWO, "--grace", "1h", RANK, "save-on-term=done", "ready", "meet", "1:exit=7", "forever")
    wait_for(lambda: "rank 1 failed with status 7; waiting" in read("err"))
    write("done", "")
    assert launcher.wait(PATIENCE_S) == 7


def test_ctrl_c_ends_the_shells_loop_too(terminal):
    terminal.type(f"for run in 1 2; do bindlaunch {RANK} ready forever; touch went-on; done\n")
    wait_for_files("ready.*", 1)
    terminal.type("\x03")
    terminal.status()
    assert not os.path.exists("went-on")


def test_a_job_in_the_background_does_not_take_the_shells_keys(terminal):
    terminal.type("bindlaunch readlink /proc/self/fd/0 & wait\n")
    terminal.expect("/dev/null")
