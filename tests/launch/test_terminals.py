"""Relayed output feels like direct output."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from bindlaunch.launch.output.text import last_lines
from tests.support import needs
from tests.support.running import PATIENCE_S, read, wait_for, wait_for_files, write

TWO = "--nproc-per-node 2"
BAR = """
    import os, sys, time, tqdm
    with tqdm.tqdm(total=100, ascii=True, mininterval=0, miniters=1, disable=eval(sys.argv[1])) as bar:
        for gate in "first", "second":
            while not os.path.exists(gate):
                bar.update(0 if bar.n % 40 == 39 and gate[0] == "fs"[bar.n // 40] else 1)
                bar.refresh()
                time.sleep(0.01)
        bar.update(100 - bar.n)
    print("done", file=sys.stderr)
"""
KINDS = 'for fd in 1 2; do [ -t $fd ] && kind="$kind terminal" || kind="$kind pipe"; done; echo $kind > kinds.$RANK'


def test_tqdm_draws_on_a_terminal_as_wide_as_the_label_leaves_and_ranks_share_the_line(terminal):
    write("bar.py", BAR)
    terminal.resize(30, 90)
    terminal.type(f"bindlaunch {TWO} --label --log-dir logs bar.py None\n")  # None: no bar but on a terminal
    for rank in 0, 1, 0, 1:
        assert len(terminal.expect(rf"\r(\[{rank}\]  39%[^\r]*/s\])")[1]) == 89  # tqdm spares the last column
    assert "\n" not in terminal.screen[terminal.screen.index("%|") :]
    write("first", ""), write("second", "")
    assert terminal.status() == 0
    log = next(Path().glob("logs/*/attempt_0/1/output.log")).read_bytes()
    assert b"\r 39%" in log and log.endswith(b"]\ndone\n")


def test_colours_reach_the_terminal_and_stay_out_of_the_report(terminal):
    write("red.sh", r"[ -t 2 ] && printf '\033[31mbroken\033[0m\n' >&2; exit 3")
    terminal.type("bindlaunch --label sh red.sh\n")
    terminal.expect(r"\[0\] \x1b\[31mbroken\x1b\[0m\r\n")
    terminal.expect(r"\| broken\r\n")
    assert terminal.status() == 3


@pytest.mark.parametrize(
    ("options", "redirection", "kinds"),
    [
        ("", "", ["terminal terminal"] * 2),
        ("", "> file", ["pipe terminal"] * 2),
        ("--label", "> file", ["pipe terminal"] * 2),
        ("--label", "2>&1 | cat", ["pipe pipe"] * 2),
        ("--local-ranks-filter 1", "", ["pipe pipe", "terminal terminal"]),
    ],
)
def test_only_what_is_shown_on_a_terminal_is_written_to_one(terminal, options, redirection, kinds):
    write("kinds.sh", KINDS)
    terminal.type(f"bindlaunch {TWO} {options} sh kinds.sh {redirection}\n")
    assert (terminal.status(), [read(f"kinds.{rank}").strip() for rank in (0, 1)]) == (0, kinds)


def test_with_no_option_a_prompt_is_shown_before_its_line_ends_and_the_answer_arrives(terminal):
    write("ask.py", "import sys; print('\\r 50%', end='', file=sys.stderr); print('got', input(' name? '))")
    terminal.type("bindlaunch ask.py\n")
    terminal.expect(r"\r 50% name\? $")
    terminal.type("Ada\n")
    terminal.expect("Ada\r\ngot Ada\r\n")
    assert terminal.status() == 0


def test_nothing_written_to_a_terminal_just_before_the_end_is_lost(terminal):
    terminal.type(f"bindlaunch {TWO} --label --log-dir logs seq 20000\n")
    assert terminal.status() == 0 and terminal.screen.count("20000\r\n") == 3  # with the command's echo
    expected = "".join(f"{number + 1}\n" for number in range(20000)).encode()
    assert [log.read_bytes() for log in Path().rglob("output.log")] == [expected] * 2


@needs.namespaces
def test_ranks_beyond_the_last_pseudo_terminal_get_pipes_and_that_is_said(terminal):
    write("kinds.sh", f"{KINDS}; until [ -e kinds.2 ]; do sleep 0.01; done")
    mounts = "mount -t devpts -o newinstance,max=1 none /dev/pts && mount --bind /dev/pts/ptmx /dev/ptmx"
    terminal.type(f"unshare --mount sh -c '{mounts} && bindlaunch --nproc-per-node 3 --label sh kinds.sh'\n")
    assert terminal.status() == 0 and terminal.screen.count("the system has none left") == 1
    assert [read(f"kinds.{rank}").split()[0] for rank in range(3)] == ["terminal", "pipe", "pipe"]


def test_ranks_short_of_descriptors_keep_a_terminal_and_that_is_said(terminal):
    write("kinds.sh", KINDS)
    terminal.type("(ulimit -n 90; bindlaunch --nproc-per-node 40 --log-dir logs --tee 3 sh kinds.sh)\n")
    assert terminal.status() == 0 and terminal.screen.count("too few open files") == 1
    assert {read(f"kinds.{rank}") for rank in range(40)} == {"terminal terminal\n"}


def test_in_a_file_a_bars_latest_state_becomes_a_whole_line(jobs):
    launcher = jobs.start(*TWO.split(), "--label", write("bar.py", BAR), "False")
    for gate, state in ("first", 39), ("second", 79):
        wait_for(lambda state=state: all(f"[{rank}]  {state}%" in read("err") for rank in (0, 1)))
        write(gate, "")
    assert launcher.wait(PATIENCE_S) == 0
    *written, end = Path("err").read_bytes().decode().split("\n")
    assert not end and all(re.fullmatch(r"\[\d\] ( *\d+%\|[^\r|]*\|[^\r|]*\]|done)", line) for line in written), written
    assert [line[4:8] for line in written if line.startswith("[1]")][-2:] == ["100%", "done"]


def test_a_bar_too_fast_for_memory_is_shown_and_binary_data_is_no_bar(jobs):
    script = r"""
        import os, sys, time
        os.write(1, b"\0\1\r\2")
        sys.stderr.write("".join(f"step {step}\r" for step in range(50000)))
        open("written", "w")
        while not os.path.exists("go"):
            time.sleep(0.01)
        print(file=sys.stderr)
    """
    launcher = jobs.start("--label", sys.executable, write("fast.py", script), stdout=subprocess.PIPE)
    wait_for_files("written", 1)
    wait_for(lambda: "step 49999\n" in read("err"))
    write("go", "")
    assert (launcher.stdout.read(), launcher.wait(PATIENCE_S)) == (b"[0] \0\1\r\2", 0)
    assert re.fullmatch(rb"(\[0\] step \d+\n)+", Path("err").read_bytes())


def test_plain_lines_are_what_a_terminal_would_be_left_with():
    drawn = b"\x1b[1;31mError\x1b[0m: \xff\r\n\n\r 1%\r99%\r   \r\n\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\"
    assert last_lines(drawn) == ["Error: \ufffd", "99%", "link"]


@pytest.mark.parametrize(("options", "label"), [("--label", 4), ("", 0)])
def test_ranks_are_told_of_a_new_size(terminal, options, label):
    script = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("size", *os.get_terminal_size())
        signal.sigwait([signal.SIGWINCH])
        print("size", *os.get_terminal_size())
    """
    write("size.py", script)
    terminal.resize(30, 90)
    terminal.type(f"bindlaunch {options} size.py\n")
    terminal.expect(f"size {90 - label} 30")
    terminal.resize(50, 132)
    terminal.expect(f"size {132 - label} 50")
    assert terminal.status() == 0
