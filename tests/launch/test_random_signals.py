"""Random signals at random moments leave no hang, no survivor and no traceback of ours, in every kind of launch."""

import contextlib
import os
import random
import re
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from bindlaunch.system.network import claim_port
from tests.support.running import BINDLAUNCH, PATIENCE_S, ROOT, read, wait_for, write
from tests.support.terminal import Terminal

ROUNDS, LONG_ROUNDS = int(os.environ.get("BINDLAUNCH_FAULT_ROUNDS", 10)), 200
SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "USR1", "TSTP", "CONT", "KILL")]
KEYS = ["\x03", "\x1c", "\x1a", "\x1a", "fg\n", "bg\n", "\x13"]  # Ctrl with C, \, Z and S
TREE = """
    sleep 1000 & setsid sleep 1000 & (setsid sh -c 'trap "" TERM; sleep 1000' &)
    : > up; while echo line; do sleep 0.01; done
"""
IN_PYTHON = "import decimal, os; os.system('. ./tree.sh')"
# Until `main` is called, Ctrl-C ends Python's first imports as it does any program's.
OUR_FRAME = rf'File "{re.escape(str(ROOT))}/bindlaunch/.*", line \d+, in [a-z_]'
WORKERS = 'for i in 0 1; do LOCAL_RANK=$i LOCAL_WORLD_SIZE=2 "$@" & done; wait'


class Kind(NamedTuple):
    joined: bool
    warm: bool
    follow: bool
    terminal: bool

    def __str__(self):
        return "+".join(name for name, is_on in self._asdict().items() if is_on) or "plain"


def kind_of(seed):
    chance = random.Random(f"round {seed}")
    return Kind(*(chance.random() < share for share in (0.25, 0.3, 0.2, 0.3)))


def command_lines(kind, chance):
    """Return one for each node."""
    options = chance.choice([(), ("--label",), ("--log-dir", "logs"), ("--max-restarts", 1)])
    target = (sys.executable, "tree.py") if kind.warm or kind.follow else ("sh", "tree.sh")
    words = [*BINDLAUNCH, "--grace", 0.1, *options, *(("--preload", "json") if kind.warm else ())]
    if kind.follow:
        words, target = [*words, "--follow"], ("sh", "-c", WORKERS, "-", *target)
    else:
        words += ["--nproc-per-node", chance.randint(1, 6)]
    if not kind.joined:
        return [[*words, *target]]
    words += ["--join", "on", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", claim_port()]
    return [[*words, "--node-rank", node, *target] for node in chance.sample((0, 1), 2)]


class Launch:
    """The launchers of one round. With a terminal, the first is a job of its shell."""

    def __init__(self, jobs, lines, terminal):
        self._jobs, self._terminal, self._shell = jobs, terminal, jobs.alive()
        self._is_one_of_ours_killed = False
        pids = [self._type(lines[0])] if terminal else []
        pids += [jobs.popen(*line).pid for line in lines[len(pids) :]]
        self.launchers = [psutil.Process(pid) for pid in pids]

    def _type(self, line):
        write("launch.sh", f"echo $$ > pid; exec {shlex.join(map(str, line))}")
        self._terminal.type("sh launch.sh\n")
        return int(wait_for(lambda: read("pid")))

    def processes(self):
        return [each for each in self._jobs.alive() if each not in self._shell]

    def send(self, victim, number):
        """With both of our processes killed outright, nobody is left to clean up: a stated limit."""
        with contextlib.suppress(psutil.Error):
            if number == signal.SIGKILL and "bindlaunch" in victim.cmdline():
                number = signal.SIGTERM if self._is_one_of_ours_killed else number
                self._is_one_of_ours_killed = True
            victim.send_signal(number)

    def disturb(self, chance):
        victims, place, number = self.processes(), chance.random(), chance.choice(SIGNALS)
        if self._terminal and chance.random() < 0.5:
            self._terminal.resize(chance.randint(0, 50), chance.randint(0, 200))
            self._terminal.type(chance.choice(KEYS))
        elif victims:  # the oldest are ours, and get more than their share
            self.send(victims[int(place**2 * len(victims))], number)

    def has_ended(self):
        if self._terminal:  # a job that Ctrl-S or Ctrl-Z holds is not hung
            self._terminal.type("\x11")
            self.send(self.launchers[0], signal.SIGCONT)
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in self.launchers):
                return False
        return not self.processes()

    def said(self):
        screen = None
        while self._terminal and screen != self._terminal.screen:
            screen = self._terminal.screen
            self._terminal.expect("")
        return "".join([screen or "", read("err"), *map(read, Path().glob("logs/**/*.log"))])


def seeds():
    for seed in range(ROUNDS + LONG_ROUNDS):
        yield pytest.param(seed, id=f"{seed}-{kind_of(seed)}", marks=[pytest.mark.long] * (seed >= ROUNDS))


@pytest.mark.parametrize("seed", list(seeds()))
def test_a_round(jobs, monkeypatch, tmp_path, seed):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write("tree.sh", TREE), write("tree.py", IN_PYTHON)
    kind, chance = kind_of(seed), random.Random(seed)
    lines = command_lines(kind, chance)
    terminal = Terminal(jobs) if kind.terminal else None
    launch = Launch(jobs, lines, terminal)
    try:
        # A start is slower on a busy machine, so the moments count from one of its stages.
        stage = chance.choice(["launcher", "supervisor", "ranks", "ranks"])
        if stage == "supervisor":
            wait_for(launch.launchers[0].children)
        elif stage == "ranks":
            wait_for(lambda: os.path.exists("up"), 3 * PATIENCE_S)
        for _ in range(chance.randint(1, 4)):
            time.sleep(chance.uniform(0, 0.15))  # the moment is the input here
            launch.disturb(chance)
        ends_as_one = stage == "ranks" and "--max-restarts" not in lines[0]
        for launcher in launch.launchers[: 1 if ends_as_one else None]:
            launch.send(launcher, chance.choice([signal.SIGTERM, signal.SIGKILL]))
        wait_for(launch.has_ended)
    finally:
        print(
            said := launch.said(), [each.as_dict(["pid", "ppid", "status", "cmdline"]) for each in launch.processes()]
        )
        if terminal:
            terminal.close()
    assert not re.search(OUR_FRAME, said)
