"""Two hundred random faults on three nodes: no hang, no survivor, and one verdict."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.nodes import RANK, statuses
from tests.support.running import read, wait_for, write

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter")]
OF_A_RANK = ("exit", "exit", "two exits", "rank killed")
OF_A_NODE = ("launcher stopped", "launcher killed", "supervisor killed", "node killed", "cut", "frozen")


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def inflict(fault, node, attempt, launchers, network):
    everyone = launchers[node].everyone()
    if fault in ("exit", "two exits"):
        for rank in {node, (node + (fault != "exit")) % 3}:
            write(f"exit.{attempt}.{rank}", str(10 + rank))
    elif fault == "rank killed":
        wait_for(lambda: read(f"up.{attempt}.{node}"))
        shells = [each for each in launchers[node].everyone() if _is_shell(each)]
        signal_all(shells, signal.SIGKILL)
    elif fault == "cut":
        network.link(node, "down")
    elif fault == "frozen":
        signal_all(everyone, signal.SIGSTOP)
        statuses([each for each in launchers if each is not launchers[node]])
        signal_all(everyone, signal.SIGCONT)
    else:
        supervisor = [each for each in everyone[0].children() if each.cmdline() == everyone[0].cmdline()]
        targets = {"supervisor killed": supervisor, "node killed": everyone}.get(fault, everyone[:1])
        signal_all(targets, signal.SIGTERM if fault == "launcher stopped" else signal.SIGKILL)


def _is_shell(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "sh"


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100))
def test_two_random_faults_leave_one_verdict(nodes, seed):
    """The first uses up the one restart. The second comes at any moment from the next attempt's first rank on."""
    pick = random.Random(seed)
    launchers = nodes.numbered(3, "--max-restarts", 1, "--node-timeout", 3, *RANK)
    for attempt, fault in enumerate((pick.choice(OF_A_RANK), pick.choice(OF_A_RANK + OF_A_NODE * 2))):
        wait_for(lambda: list(Path().glob(f"up.{attempt}.*")))  # noqa: B023
        time.sleep(pick.choice((0, 0, 0.01, 0.3)))
        inflict(fault, node := pick.randrange(3), attempt, launchers, nodes.network)
    ended, story = statuses(launchers), (fault, node, [each.said for each in launchers])
    witnesses = [each for each in range(3) if each != node or "killed" not in fault or fault == "rank killed"]
    assert len({ended[each] for each in witnesses}) == 1 and 0 not in ended, story
    in_touch = [each for each in witnesses if each != node or fault not in ("cut", "frozen")]
    assert len({tuple(launchers[each].cause) for each in in_touch}) == 1, story
    assert not any("Traceback" in each.said for each in launchers) and not os.path.exists("up.2.0"), story
