"""The manual's lines for a long job, as printed. The one for Slurm is run by tests/real/test_docs.py."""

import os
import shutil

import pytest
import yaml

from tests.support import needs
from tests.support.manual import LONG_JOB, assert_recovered, recommended
from tests.support.nodes import FIRST, statuses
from tests.support.running import write
from tests.support.tables import saved, table

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter")]
SHELL = ("bash", "-ec")


@pytest.fixture(autouse=True)
def _the_script():
    write("train.py", LONG_JOB)


def test_on_kubernetes(nodes):
    container = yaml.safe_load(recommended("Kubernetes", "yaml"))
    secret = os.urandom(32).hex()
    env = {each["name"]: each.get("value", secret) for each in container["env"]}
    env.update(PET_NNODES="2", PET_MASTER_ADDR=FIRST, PET_MASTER_PORT="23456")
    own = [{"PET_NODE_RANK": str(n), "XDG_CONFIG_HOME": os.path.abspath(f"home{n}")} for n in range(2)]
    pods = [nodes.start(n, program=container["command"], env={**env, **own[n]}) for n in range(2)]
    assert statuses(pods) == [0, 0], [pod.said for pod in pods]
    assert_recovered(["n0", "n1"], env=env)


@needs.programs("ssh", "sshd", "tcsh")
def test_on_plain_machines(nodes, servers):
    names = f"Host node1\nHostName {FIRST}\nHost node2\nHostName 10.77.0.2\nHost *\nInclude {servers}/config\n"
    write("bin/ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {write("config", names)} "$@"', 0o755)
    path = os.pathsep.join([os.path.abspath("bin"), os.environ["PATH"]])
    launcher = nodes.start(0, recommended("Plain machines"), program=SHELL, env={"PATH": path})
    assert launcher.status() == 0, launcher.said
    assert_recovered(["n0", "n1"])


def test_on_ascend(nodes):
    saved(table((FIRST, (0,)), ("10.77.0.2", (0,))))
    servers = [nodes.start(n, recommended("Ascend"), program=SHELL) for n in range(2)]
    assert statuses(servers) == [0, 0], [server.said for server in servers]
    assert_recovered(["n0", "n1"])
