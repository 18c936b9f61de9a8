import os
import signal
import sys

import pytest

import bindlaunch
from tests.support import needs
from tests.support.machines import dgx_a100
from tests.support.running import PATIENCE_S, RANK, call, lines, output, planned, read, wait_for, wait_for_files, write


def test_an_option_of_the_other_function_is_refused_with_its_place():
    with pytest.raises(bindlaunch.InputError, match="give it to run"):
        bindlaunch.make_plan(["true"], max_restarts=1)
    with pytest.raises(bindlaunch.InputError, match="give it to make_plan"):
        bindlaunch.run(bindlaunch.make_plan(["true"]), rank_dir="LOG{rank}")


def test_the_public_names():
    assert all(hasattr(bindlaunch, name) for name in bindlaunch.__all__)
    assert not hasattr(bindlaunch, "supervise")


def test_importing_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import bindlaunch; print(*set(sys.modules) - before)"
    assert output(call(sys.executable, "-c", code)) == "bindlaunch\n"


def test_a_plan_for_another_machine_is_the_command_lines_and_is_frozen():
    path = dgx_a100().write()
    plan = bindlaunch.make_plan(topology=bindlaunch.probe(path), nproc_per_node=2, devices=[2, 3], no_hyperthreads=True)
    expected = planned("--topology", path, "--nproc-per-node", 2, "--devices", "2,3", "--no-hyperthreads")["ranks"]
    assert [(list(rank.cpus), dict(rank.env)) for rank in plan.ranks] == [
        (rank["cpus"], rank["env"]) for rank in expected
    ]
    with pytest.raises(TypeError):
        plan.ranks[0].env["RANK"] = "9"


def test_run_returns_the_status_and_leaves_the_callers_signals_alone():
    plan = bindlaunch.make_plan([RANK, "ready", "meet", "1:exit=7", "forever"], nproc_per_node=2)
    assert bindlaunch.run(plan, grace=1, log_dir="logs") == 7
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) and len(os.listdir("logs")) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(jobs, number):
    code = (
        "import bindlaunch, signal; signal.signal(2, signal.default_int_handler); "
        f"bindlaunch.run(bindlaunch.make_plan(['{RANK}', 'family', 'ready', 'forever']))"
    )
    caller = jobs.popen(sys.executable, "-c", code)
    wait_for_files("ready.*", 1)
    caller.send_signal(number)
    wait_for(lambda: not jobs.alive())
    assert ("KeyboardInterrupt" in read("err")) == (number == signal.SIGINT)


@pytest.mark.parametrize(
    ("attempt", "error"),
    [
        (lambda: bindlaunch.make_plan(nproc=2), bindlaunch.InputError),
        (lambda: bindlaunch.make_plan("train.py"), bindlaunch.InputError),
        (lambda: bindlaunch.make_plan(no_hyperthreads="no"), bindlaunch.InputError),
        (lambda: bindlaunch.make_plan(nproc_per_node=4096, cores_per_rank=99), bindlaunch.PlacementError),
        (lambda: bindlaunch.make_plan(["missing.py"]), bindlaunch.LaunchError),
        (lambda: bindlaunch.run(bindlaunch.make_plan()), bindlaunch.InputError),
        (lambda: bindlaunch.probe("missing"), bindlaunch.InputError),
        (lambda: bindlaunch.run(["true"]), bindlaunch.InputError),
        (lambda: bindlaunch.make_plan(tee=3), bindlaunch.InputError),
        (lambda: bindlaunch.bind("x"), bindlaunch.InputError),
        (lambda: bindlaunch.bind(2, 2), bindlaunch.InputError),
    ],
)
def test_errors_are_our_own(attempt, error):
    with pytest.raises(error):
        attempt()


@needs.two_cpus
def test_bind_reaches_threads_that_exist_and_children_of_a_bound_rank_find_their_own_share():
    script = """
        import os, subprocess, sys, threading, bindlaunch
        thread = threading.Thread(target=threading.Event().wait, daemon=True); thread.start()
        rank = bindlaunch.bind(0, 2) if "LOCAL_RANK" not in os.environ else bindlaunch.bind(local_size=2)
        print(rank.local_rank, sorted(os.sched_getaffinity(thread.native_id)), "MASTER_PORT" in os.environ, flush=True)
        if rank.local_rank == 0:  # as Lightning starts its other ranks
            subprocess.run([sys.executable, __file__], env={**os.environ, "LOCAL_RANK": "1"})
    """
    expected = [f"{rank['rank']} {rank['cpus']} False" for rank in planned("--nproc-per-node", 2)["ranks"]]
    assert lines(call(sys.executable, write("lightning.py", script))) == expected


def test_the_ranks_have_their_grace_when_the_caller_is_terminated(jobs):
    write("go", "")
    code = f"import bindlaunch as b; b.run(b.make_plan(['{RANK}', 'save-on-term=go', 'ready', 'forever']))"
    caller = jobs.popen(sys.executable, "-c", code)
    wait_for_files("ready.*", 1)
    caller.terminate()
    wait_for_files("saved.0", 1)


def test_the_status_reaches_a_caller_that_ignores_its_children():
    code = (
        "import bindlaunch, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
        "print(bindlaunch.run(bindlaunch.make_plan(['sh', '-c', 'exit 7'])))"
    )
    assert output(call(sys.executable, "-c", code)) == "7\n"


def test_an_exception_stops_the_job_of_a_caller_that_ignores_ctrl_c(jobs):
    code = (
        "import bindlaunch, signal, sys; signal.signal(2, signal.SIG_IGN); signal.signal(15, lambda *_: sys.exit(3)); "
        f"bindlaunch.run(bindlaunch.make_plan(['{RANK}', 'ready', 'forever']))"
    )
    caller = jobs.popen(sys.executable, "-c", code)
    wait_for_files("ready.*", 1)
    caller.terminate()
    assert caller.wait(PATIENCE_S) == 3


def test_a_large_plan_reaches_the_launcher_whatever_the_default_timeout():
    code = (
        "import bindlaunch, socket; socket.setdefaulttimeout(60); "
        "print(bindlaunch.run(bindlaunch.make_plan(['true', *(str(n) * 50000 for n in range(15))])))"
    )
    assert output(call(sys.executable, "-c", code)) == "0\n"


def test_a_warning_signal_reaches_the_ranks_and_spares_the_caller(jobs):
    code = "import sys, bindlaunch; sys.exit(bindlaunch.run(bindlaunch.make_plan(sys.argv[1:])))"
    caller = jobs.popen(sys.executable, "-c", code, RANK, "count=USR1", "ready", "wait=go")
    wait_for_files("ready.*", 1)
    caller.send_signal(signal.SIGUSR1)
    wait_for(lambda: read("got.0"))
    write("go", "")
    assert (caller.wait(PATIENCE_S), read("got.0")) == (0, "USR1\n")
