"""These tests run on a real Slurm of two nodes, n1 and n2."""

import os

import pytest

from tests.support.cluster import slurm_cluster
from tests.support.running import call, wait_for


@pytest.fixture(scope="package")
def cluster():
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture(autouse=True)
def _reaching_it(cluster, monkeypatch):
    for name, value in {**cluster, "CPU_POLICY": "auto", "RANKS_PER_NODE": "1"}.items():
        monkeypatch.setenv(name, value)
    yield
    call("scancel", f"--user={os.getuid()}")
    wait_for(lambda: not call("squeue", "--noheader").stdout)
