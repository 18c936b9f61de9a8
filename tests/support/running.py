"""Run real processes, wait for conditions, and find what is left."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
RANK = ROOT / "tests/support/rank.py"
TRAIN = EXAMPLES / "train_ddp.py"
BINDLAUNCH = [sys.executable, "-m", "bindlaunch"]
# Not root, and no tracer. It may open every file, since Python and the project may lie in root's own folders.
# The emulated machine is some hundred times slower than the time limits allow for.
PATIENT = (
    "from bindlaunch.job import stacks as model; from bindlaunch.launch.stacks import spy, taking; "
    "model.ANSWER_S, spy.LIMIT_S, taking.ROUND_LIMIT_S = 600, 200, 300; "
    "from bindlaunch.cli.main import main; main()"
)
OTHER_USER = (
    "setpriv --reuid 54321 --regid 54321 --clear-groups --securebits +no_setuid_fixup"
    " --inh-caps +dac_override --ambient-caps +dac_override"
)
PATIENCE_S = 60
TAG = "BINDLAUNCH_TEST_TAG"


def call(*command, env=None, timeout=PATIENCE_S * 3, **options):
    options = {"capture_output": "stdout" not in options, "text": True, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    return subprocess.run(words, env={**os.environ, **(env or {})}, timeout=timeout, **options)


def run(*arguments, **options):
    return call(*BINDLAUNCH, *arguments, **options)


def output(done):
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def lines(done):
    return sorted(output(done).splitlines())


def planned(*arguments, **options):
    return json.loads(output(run("plan", "--format", "json", *arguments, **options)))


def refusal(done, status=125):
    """Return the one message of a refusal."""
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert done.stderr.startswith("bindlaunch: ") and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def write(name, text, mode=0o644):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    path.chmod(mode)
    return path


def read(name):
    return Path(name).read_text(errors="replace") if os.path.exists(name) else ""


def wait_for(condition, limit_s=PATIENCE_S):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.01)
    return result


def wait_for_files(pattern, count):
    wait_for(lambda: len(list(Path().glob(pattern))) >= count)


class Jobs:
    """Every process started here carries a tag in its environment, by which survivors are found."""

    def __init__(self):
        self.env = {TAG: uuid.uuid4().hex}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            if not any(error):
                wait_for(lambda: not self.alive(), 15)
        finally:
            self.kill_all()
            for process in self._started:
                with process:
                    pass

    def kill_all(self):
        """Return those that were alive."""
        for process in (alive := self.alive()):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        return alive

    def popen(self, *command, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        with open("out", "ab") as out, open("err", "ab") as err:
            options = {"stdout": out, "stderr": err, **options}
            process = subprocess.Popen(
                list(map(str, command)), env={**os.environ, **self.env, **(env or {})}, **options
            )
        self._started.append(process)
        return process

    def start(self, *arguments, **options):
        return self.popen(*BINDLAUNCH, *arguments, **options)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait(PATIENCE_S)

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(TAG) == self.env[TAG] and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def assert_trained(text, ranks):
    """Check the output of the training example: every rank's loss fell, and all ended with the same weights."""
    found = re.findall(r"rank (\d+): world (\d+), loss (\S+) -> (\S+), weights (\w+)", text)
    assert sorted((int(rank), int(world)) for rank, world, *_ in found) == [(rank, ranks) for rank in range(ranks)], (
        text
    )
    assert all(float(last) < float(first) / 2 for *_, first, last, _ in found), text
    assert len({weights for *_, weights in found}) == 1, text
