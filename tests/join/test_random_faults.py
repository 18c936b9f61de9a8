"""Two hundred rounds of random faults on three nodes: no hang, no survivor, and one verdict."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.nodes import RANK, STATIC, statuses
from tests.support.running import read, wait_for, write

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter")]
OF_A_RANK = ("exit", "exit", "two exits", "rank killed")
OF_A_NODE = ("launcher stopped", "launcher killed", "supervisor killed", "node killed", "cut", "frozen")


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def inflict(fault, node, attempt, launchers, network):
    """Return the processes that it has frozen."""
    everyone = launchers[node].everyone()
    if fault in ("exit", "two exits"):
        for rank in {node, (node + (fault != "exit")) % 3}:
            write(f"exit.{attempt}.{rank}", str(10 + rank))
    elif fault == "rank killed":
        wait_for(lambda: read(f"up.{attempt}.{node}"))
        signal_all([each for each in launchers[node].everyone() if _is_shell(each)], signal.SIGKILL)
    elif fault == "cut":
        network.link(node, "down")
    elif fault == "frozen":
        signal_all(everyone, signal.SIGSTOP)
        return everyone
    else:
        targets = {"supervisor killed": everyone[1:2], "node killed": everyone}.get(fault, everyone[:1])
        signal_all(targets, signal.SIGTERM if fault == "launcher stopped" else signal.SIGKILL)
    return []


def _is_shell(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "sh"


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed not in (1, 2))) for seed in range(200)]
)
def test_the_job_outlives_one_random_fault_and_a_second_leaves_one_verdict(nodes, seed):
    """Each comes at any moment from an attempt's first rank on."""

    def start(node):
        words = ("--nnodes", 3, *STATIC, "--node-rank", node, "--max-restarts", 1, "--node-timeout", 2, *RANK)
        return nodes.start(node, *words)

    def strike(attempt, fault, node):
        wait_for(lambda: list(Path().glob(f"up.{attempt}.*")))
        time.sleep(pick.choice((0, 0, 0.01, 0.1)))
        return inflict(fault, node, attempt, launchers, nodes.network)

    pick, launchers = random.Random(seed), [start(node) for node in range(3)]
    fault = pick.choice(OF_A_RANK + OF_A_NODE)
    frozen = strike(0, fault, node := pick.randrange(fault in OF_A_NODE, 3))
    launchers[0].says("restart 1 of 1")
    signal_all(frozen, signal.SIGCONT), nodes.network.mend()
    if fault in OF_A_NODE[:4]:
        launchers[node].status()
        launchers[node] = start(node)

    frozen = strike(1, fault := pick.choice(OF_A_RANK + OF_A_NODE * 2), node := pick.randrange(3))
    statuses([each for each in launchers if each is not launchers[node]])
    signal_all(frozen, signal.SIGCONT)
    ended, story = statuses(launchers), (fault, node, [each.said for each in launchers])
    witnesses = [each for each in range(3) if each != node or "killed" not in fault or fault == "rank killed"]
    assert len({ended[each] for each in witnesses}) == 1 and 0 not in ended, story
    in_touch = [each for each in witnesses if each != node or fault not in ("cut", "frozen")]
    is_judged = node or fault in (*OF_A_RANK, "launcher stopped", "launcher killed")
    assert not is_judged or len({launchers[each].cause[-1] for each in in_touch}) == 1, story
    assert not any("Traceback" in each.said for each in launchers) and not os.path.exists("up.2.0"), story
