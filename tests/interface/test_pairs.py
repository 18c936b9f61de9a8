"""Every pair of features, on one job: a rank crashes, and the job restarts and succeeds. Or the pair is refused."""

import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from bindlaunch.inspect.why.finding import accounts
from bindlaunch.inspect.why.rendering import as_text
from bindlaunch.job import history
from tests.support import needs
from tests.support.nodes import DESK, FIRST
from tests.support.running import BINDLAUNCH, PATIENCE_S, read, wait_for, write
from tests.support.tables import saved, table

pytestmark = [needs.namespaces, needs.two_cpus, needs.programs("ip", "nsenter", "ssh", "sshd", "tcsh")]
SCRIPT = """
    import sys
    is_warm = "colorsys" in sys.modules
    import json, os, subprocess, time
    if "followed" in sys.argv and "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = "0"
        sys.exit(subprocess.call([sys.executable, __file__, *sys.argv[1:]]))
    host, here = os.uname().nodename, os.path.dirname(os.path.abspath(__file__))
    if not os.path.exists(f"{here}/crashed"):
        if host == sys.argv[1]:
            while not os.path.exists(f"{here}/up.n0") and host != "n0":
                time.sleep(0.01)
            open(f"{here}/crashed", "w").close()
            raise ValueError("bad batch")
        open(f"{here}/up.n0", "w").close()
        time.sleep(600)
    facts = {"warm": is_warm, "terminal": os.isatty(1), "folders": "/LOG" in os.getcwd()}
    facts["table"] = "RANK_TABLE_FILE" in os.environ
    facts["sweep"] = "BINDLAUNCH_TRIAL_ID" in os.environ
    facts["followed"] = "RANK" not in os.environ
    if "shield" in sys.argv:
        child = "import os, time\\nwhile len(os.sched_getaffinity(0)) > 1: time.sleep(0.02)"
        helper, deadline = subprocess.Popen([sys.executable, "-c", child]), time.monotonic() + 30
        while helper.poll() is None and time.monotonic() < deadline:
            pass  # the child of an idle Python may be the trainer, and is left alone
        facts["shield"] = helper.poll() == 0
    with open(f"{here}/seen.{host}", "w") as file:
        json.dump([name for name in facts if facts[name]], file)
"""
CALLER = """
    import json, sys, bindlaunch
    command, planning, running = json.loads(sys.argv[1])
    try:
        sys.exit(bindlaunch.run(bindlaunch.make_plan(command, **planning), **running))
    except bindlaunch.BindlaunchError as error:
        print("bindlaunch:", error, file=sys.stderr)
        sys.exit(error.status)
"""
OPTIONS = {
    "joined": {"nnodes": 2, "master_addr": FIRST},
    "hosts": {"hosts": "a,b"},
    "warm": {"preload": "colorsys"},
    "followed": {"follow": True},
    "sweep": {},
    "api": {},
    "table": {"rank_table": "hccl.json"},
    "detached": {"detach": True},
    "terminal": {},
    "hook": {"on_event": "cat >> events"},
    "auto": {"hang_timeout": "auto"},
    "shield": {"shield_cores": 1},
    "folders": {"rank_dir": "LOG{rank}"},
}
OF_RUN = {"preload", "detach", "on_event", "hang_timeout", "max_restarts"}  # the API gives the others to make_plan
SEEN_BY_RANKS = {"warm", "terminal", "folders", "table", "sweep", "followed", "shield"}
REFUSED = {
    "joined+sweep": "`bindlaunch submit` spreads",
    "hosts+sweep": "`bindlaunch submit` spreads",
    "sweep+table": "its trials run on this node",
    "sweep+hook": "put your command after the sweep's",
    "sweep+folders": "each trial has a folder",
    "hosts+api": "a plan is for one node",
    "hosts+detached": "put nohup before the command",
    "api+detached": "put the caller in the background",
}
# The feature that does not show in the ranks, and what is said of that.
LOST = {
    "warm+followed": ("warm", "ranks start cold, since under --follow"),
    "sweep+terminal": ("terminal", ""),  # their output goes to a log, as in the next two
    "detached+terminal": ("terminal", ""),
    "terminal+folders": ("terminal", ""),
}
# Each feature is in some of these. The API has no sweep.
QUICK = {
    *REFUSED,
    *("joined+followed", "joined+api", "joined+detached", "hosts+warm", "hosts+terminal", "hosts+hook", "hosts+table"),
    *("warm+sweep", "warm+followed", "warm+folders", "sweep+auto", "followed+shield"),
}
PAIRS = [name for name in map("+".join, itertools.combinations(OPTIONS, 2)) if name != "sweep+api"]


def words_of(options):
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]


def command(pair, options, target):
    if "sweep" in pair:
        write("grid.yaml", "hyperparameters: {x: [1]}")
        return [*BINDLAUNCH, "sweep", "grid.yaml", "--retries=1", "--parallel=1", *words_of(options), "--", *target]
    options = {**options, "max_restarts": 1}
    if "api" in pair:
        parts = [{name: options[name] for name in options if (name in OF_RUN) == of_run} for of_run in (False, True)]
        return [sys.executable, write("caller.py", CALLER), json.dumps([target, *parts])]
    return [*BINDLAUNCH, *words_of(options), *target]


def launch(pair, hosts, request):
    """Return the launchers' statuses and all that they said, once nothing of the job is left."""
    network, jobs = map(request.getfixturevalue, ("network", "jobs"))
    options = {name: value for feature in pair for name, value in OPTIONS[feature].items()}
    places = {0: {"node_rank": 0}, 1: {"node_rank": 1}} if "joined" in pair else {0: {}}
    if "hosts" in pair:
        places = {DESK: {"ssh": f"ssh -F {request.getfixturevalue('servers')}/config"}}
    saved(table(*((f"10.77.0.{node + 1}", [0]) for node in range(len(hosts)))))
    target = [str(write("train.py", SCRIPT)), hosts[-1], *pair]
    lines = [(*network.on(node), *command(pair, {**options, **own}, target)) for node, own in places.items()]
    launchers, statuses, said = [jobs.popen(*line) for line in lines["terminal" in pair :]], [], ""
    if "terminal" in pair:
        terminal = request.getfixturevalue("terminal")
        terminal.type(shlex.join(map(str, lines[0])) + "\n")
        statuses, said = [terminal.status()], terminal.screen
        terminal.type("exit\n")
    statuses += [each.wait(PATIENCE_S) for each in launchers]
    wait_for(lambda: not jobs.alive())
    return set(statuses), said + "".join(map(read, ("err", *Path().glob("bindlaunch-*.log"))))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in PAIRS])
def test_a_pair_works_or_is_refused_with_a_reason(name, request):
    pair = name.split("+")
    hosts = ["n0", "n1"] if {"joined", "hosts"} & {*pair} else ["n0"]
    statuses, said = launch(pair, hosts, request)
    if name in REFUSED:
        assert statuses == {125} and REFUSED[name] in said and not Path("crashed").exists(), said
        return
    lost, warning = LOST.get(name, ("", ""))
    assert statuses == {0} and warning in said, said
    for host in hosts:
        expected = SEEN_BY_RANKS & {*pair} - {lost, "terminal" if host == "n1" and "joined" in pair else ""}
        assert {*json.loads(read(f"seen.{host}"))} == expected, said
    assert "sweep" in pair or said.count("restart 1 of 1") == 1 + (name in ("joined+detached", "joined+terminal")), said
    if "hook" in pair:
        assert [json.loads(line)["event"] for line in read("events").splitlines()] == ["failure", "restart", "end"]
    first, second = (attempt for job in history.journals()[::-1] for attempt in history.read(job).attempts)
    assert (first.cause.host, first.cause.text, second.status) == (hosts[-1], "raised ValueError: bad batch", 0)
    assert re.search("attempt 0 failed, cause: .* raised ValueError", as_text(accounts("last", 0)))
