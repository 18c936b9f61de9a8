"""A rank for the supervision tests. It does what its arguments say in turn; `1:exit=7` is for rank 1 alone."""

import os
import signal
import sys
import time

RANK = os.environ["RANK"]


def note(name, text=""):
    with open(name, "a") as file:
        file.write(text)


def wait(name):
    while not os.path.exists(name):
        time.sleep(0.005)


def forever():
    while True:
        signal.pause()


def family():
    """Start a plain child, one in a session of its own, and one that was forked twice."""
    for kind in ("plain", "session", "orphan"):
        if os.fork() == 0:
            if kind != "plain":
                os.setsid()
            if kind == "orphan" and os.fork():
                os._exit(0)
            note(f"child.{RANK}.{kind}")
            forever()
        wait(f"child.{RANK}.{kind}")


def count(name):
    signal.signal(signal.Signals[f"SIG{name}"], lambda *_: note(f"got.{RANK}", f"{name}\n"))


def save_on_term(gate):
    def save(*_):
        note(f"saving.{RANK}")
        wait(gate)
        note(f"saved.{RANK}")
        os._exit(0)

    signal.signal(signal.SIGTERM, save)


STEPS = {
    "family": family,
    "count": count,
    "save-on-term": save_on_term,
    "deaf": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "ready": lambda: note(f"ready.{RANK}"),
    "meet": lambda: [wait(f"ready.{rank}") for rank in range(int(os.environ["WORLD_SIZE"]))],
    "wait": wait,
    "say": lambda text: print(text, file=sys.stderr, flush=True),
    "exit": lambda status: os._exit(int(status)),
    "die": lambda name: os.kill(os.getpid(), signal.Signals[f"SIG{name}"]),
    "forever": forever,
}

for step in sys.argv[1:]:
    only, _, step = step.partition(":") if step[0].isdigit() else (RANK, "", step)
    name, *arguments = step.split("=", 1)
    if only == RANK:
        STEPS[name](*arguments)
