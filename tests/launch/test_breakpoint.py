"""breakpoint() on any rank, with real pdb."""

import sys
from pathlib import Path

import pytest

from tests.support.running import call, lines, output, read, run, wait_for, wait_for_files, write

TWO = "--nproc-per-node 2"
ON_RANK_1 = """
    import os
    rank = int(os.environ["RANK"])
    if rank == 1:
        breakpoint()
    print("done", rank)
"""
ON_ALL = """
    import os, time
    def meet():
        open(f"met.{rank}", "w").close()
        while not all(os.path.exists(f"met.{other}") for other in range(int(os.environ["WORLD_SIZE"]))):
            time.sleep(0.01)
    rank = int(os.environ["RANK"])
    open(f"ready.{rank}", "w").close()
    breakpoint()
    meet()
    del rank
"""
PROMPT = r"\[(\d)\] \(Pdb\) "
SUPPORTED = sorted(map(str, Path(sys.executable).parent.glob("supported-python*")))


@pytest.mark.parametrize("options", ["", "--label --log-dir logs", "--rank-dir R{rank}"])
def test_any_rank_gets_a_prompt_and_afterwards_its_own_streams_back(terminal, options):
    write("debug.py", ON_RANK_1)
    terminal.type(f"bindlaunch {TWO} {options} debug.py\n")
    assert terminal.expect(PROMPT)[1] == "1"
    terminal.type("print(rank * 42000)\n")
    terminal.expect("42000\r\n")
    terminal.type("continue\n")
    assert terminal.status() == 0
    logs = [*Path().glob("logs/*/*/1/output.log"), *Path().glob("R1/log.txt")]
    assert [read(log) for log in logs] == ["done 1\n"] if options else "done 1" in terminal.screen


@pytest.mark.parametrize("python", [sys.executable, *SUPPORTED])
def test_ranks_take_turns_in_a_python_without_bindlaunch_and_a_waiting_step_gives_way(terminal, python):
    bare = [python, "-S"]
    assert "No module named 'bindlaunch'" in call(*bare, "-c", "import bindlaunch", env={"PYTHONPATH": ""}).stderr
    write("debug.py", ON_ALL)
    terminal.type(f"PYTHONPATH= bindlaunch --nproc-per-node 3 --cpu off --label {' '.join(bare)} debug.py\n")
    wait_for_files("ready.*", 3)
    order = []
    for command in "until 10", "continue", "continue", "continue":  # the first steps into the meeting
        order.append(terminal.expect(PROMPT)[1])
        terminal.type("p rank + 7000\n")
        assert terminal.expect(rf"(?s)\n700(\d)\r\n.*?{PROMPT}").groups() == (order[-1], order[-1])
        terminal.type(f"{command}\n")
    assert (terminal.status(), sorted(order[:3]), order[3]) == (0, ["0", "1", "2"], order[0])


@pytest.mark.parametrize(("keys", "status"), [("\x03", 130), ("p 1\nos._exit(5)\n", 5)])
def test_a_job_that_ends_at_a_prompt_leaves_the_terminal_usable(terminal, keys, status):
    write("debug.py", ON_ALL)
    terminal.type(f"bindlaunch {TWO} debug.py\n")
    terminal.expect(PROMPT)
    wait_for(lambda: not terminal.echoes())  # there is line editing
    terminal.type(keys)
    assert terminal.status() == status and terminal.echoes()


def test_a_prompt_is_no_hang_but_a_hang_after_it_is(terminal):
    write("debug.py", "import signal\nbreakpoint()\nsignal.pause()\n")
    terminal.type("bindlaunch --hang-timeout 2 debug.py\n")
    terminal.expect(PROMPT)
    terminal.type("import time; time.sleep(3); 6 * 7000\n")
    terminal.expect(f"(?s)42000.*{PROMPT}")
    assert "bindlaunch:" not in terminal.screen
    terminal.type("continue\n")
    assert terminal.status() == 124


def test_threads_and_forked_workers_get_a_prompt_too(terminal):
    script = """
        import multiprocessing, threading
        def work(number):
            breakpoint()
            return number
        for number, kind in enumerate((threading.Thread, multiprocessing.get_context("fork").Process)):
            worker = kind(target=work, args=(number,))
            worker.start()
            worker.join()
    """
    write("debug.py", script)
    terminal.type("bindlaunch debug.py\n")
    for number in 0, 1:
        terminal.expect(PROMPT)
        terminal.type("p number + 7000\n")
        terminal.expect(f"(?s)\n700{number}.*?{PROMPT}")
        terminal.type("continue\n")
    assert terminal.status() == 0


def test_a_script_that_replaces_pythonpath_keeps_the_prompt_where_bindlaunch_is_installed(terminal):
    write("debug.py", ON_RANK_1)
    terminal.type(f"bindlaunch {TWO} env PYTHONPATH=src {sys.executable} debug.py\n")
    terminal.expect(PROMPT)
    terminal.type("continue\n")
    assert terminal.status() == 0


def test_without_a_terminal_nothing_is_added_to_the_ranks_variables():
    assert (
        output(run("sh", "-c", "echo $PYTHONBREAKPOINT$BINDLAUNCH_TERMINAL$PYTHONPATH", env={"PYTHONPATH": ""})) == "\n"
    )


def test_commands_still_come_from_a_pipe_to_the_rank_that_reads_it():
    done = run(*TWO.split(), "--stdin-rank", 1, write("debug.py", ON_RANK_1), input="p rank * 42000\ncontinue\n")
    assert "42000" in output(done) and "done 1" in done.stdout


def test_a_users_own_choice_is_left_alone_and_so_is_the_order_of_their_path(terminal):
    show = "PYTHONPATH=a:b bindlaunch sh -c 'echo =$PYTHONBREAKPOINT $PYTHONPATH='"
    terminal.type(f"PYTHONBREAKPOINT=ipdb.set_trace {show}; {show}\n")
    assert terminal.expect(r"(?s)=ipdb.set_trace a:b=.*=bindlaunch_breakpoint.set_trace a:b:/")
    skipped = run(*TWO.split(), "--label", write("debug.py", ON_RANK_1), env={"PYTHONBREAKPOINT": "0"})
    assert lines(skipped) == ["[0] done 0", "[1] done 1"]
